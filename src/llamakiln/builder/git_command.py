"""Running git, and putting its reason for a failure into the user's terms."""

import math
import os
import re
import shlex
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from llamakiln.findings import BadInput, Fix, KilnError, Refused
from llamakiln.machine.fetched import find_program
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import without_credentials

_SECONDS = 3600
# Whatever the user has configured, reading must run none of their programs and write nothing.
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.autocrlf=false",
    "core.quotePath=false",
    "color.ui=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
    "log.showSignature=false",
    "apply.whitespace=nowarn",
    "fetch.unpackLimit=1",  # unpacking shows no progress, and would look like silence
)
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
_ANSWER_FROM_THE_ENVIRONMENT = (
    '!f() { printf "username=%s\\npassword=%s\\n" "$LLAMAKILN_USER" "$LLAMAKILN_PASSWORD"; }; f'
)
_NOT_A_REASON = re.compile(
    r"(remote: )?([A-Z][a-z]+ (objects|deltas):|Total [0-9])|From |hint:| [*=+!t -] |\s*$"
    r"|Please make sure you have|and the repository exists|warning: filtering not"
)
_ADVICE = {
    "Permission denied \\(|Too many authentication": (
        "The host refused your SSH key. Add it with ssh-add, or use the https:// address."
    ),
    "Host key verification failed": "Connect once with ssh, to accept the host's key.",
    "Authentication failed|could not read (Username|Password)|error: 40[13]": (
        "Check the name of the repository. If it is private, give git a login for it."
    ),
    "not found|does not appear to be a git|not exported|is this a git repository": (
        "Check the name of the repository."
    ),
    "early EOF|unexpected disconnect|RPC failed|bytes of body": (
        "The download was cut off. Try again."
    ),
    "certificate": "Add the host's certificate to the system's, or name one in GIT_SSL_CAINFO.",
}


def run_git(
    folder: Path,
    *arguments: str | Path,
    cancel: threading.Event | None = None,
    silence: float = math.inf,
    on_line: Callable[[str], object] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Outcome:
    """Git in this very folder, never in a repository that happens to enclose it."""
    program = find_program("git")
    if program is None:
        fix = Fix.by("fetch", "Fetch it, with no sudo.")
        raise Refused("dependency-missing", "git is not installed.", fix)
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
    env |= variables or {}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.resolve().parent)
    argv = [program, *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments]
    return run(
        argv, timeout=_SECONDS, silence=silence, env=env, cwd=folder, cancel=cancel, on_line=on_line
    )


def as_origin(url: str) -> tuple[list[str], dict[str, str]]:
    """Git's options and variables for this remote. A password is neither stored nor in `ps`."""
    public = without_credentials(url)
    settings, variables = [f"remote.origin.url={public}"], {}
    if public != url:
        scheme, host, *_ = urlsplit(public)
        user, password = urlsplit(url).username or "", urlsplit(url).password or ""
        variables = {"LLAMAKILN_USER": unquote(user), "LLAMAKILN_PASSWORD": unquote(password)}
        settings += ["credential.helper="] if password else []  # or the user's own would store it
        settings.append(f"credential.{scheme}://{host}.helper={_ANSWER_FROM_THE_ENVIRONMENT}")
    return [word for setting in settings for word in ("-c", setting)], variables


def failure_of(answer: Outcome, message: str, folder: Path, *, is_remote: bool) -> KilnError:
    lines = re.split(r"[\r\n]+", without_credentials(answer.stderr))
    said = "\n".join([line for line in lines if not _NOT_A_REASON.match(line)][:4])
    if "No space left" in answer.stderr:
        return Refused("disk-full", message, "Free some space.", said)
    if re.search("dubious ownership|unsafe repository", said) and not is_remote:
        trust = shlex.join(["git", "config", "--global", "--add", "safe.directory", str(folder)])
        message = f"git will not read {folder}, which belongs to another user."
        fix = f"If you trust it, run: {trust}"
        return BadInput("permission-denied", message, fix, said.splitlines()[0])
    if not is_remote:
        return Refused("source-unreachable", message, "", said)
    local = Fix.by("retry", "Or name a local checkout or archive.", source="PATH")
    advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, said))
    fix_first = next(advice, "Check the address and the network.")
    return Refused("source-unreachable", message, local.after(fix_first), said)
