"""A fix as the command that makes it."""

import itertools
import shlex
from collections.abc import Iterable
from typing import Any

from llamakiln.findings.fix import Action, Fix

# A word in capitals is the fix's subject, and stands as it is where the fix has none.
COMMANDS: dict[Action, str] = {
    "retry": "",
    "detect": "llamakiln detect",
    "write-machine-file": "llamakiln detect --json > machine.json",
    "plan": "llamakiln plan",
    "build": "llamakiln build",
    "add-kernels": "llamakiln builds add-kernels PROFILE",
    "fetch": "llamakiln build --fetch",
    "fetch-runtime": "llamakiln toolchain install --runtime-for BUILD",
    "list-toolchains": "llamakiln toolchain list",
    "list-builds": "llamakiln builds list",
    "use-build": "llamakiln builds use NAME",
    "remove-build": "llamakiln builds remove NAME",
    "prune": "llamakiln builds prune",
    "adopt": "llamakiln builds adopt PATH",
    "export-build": "llamakiln builds export",
    "inspect": "llamakiln inspect PATH",
    "verify": "llamakiln verify BUILD",
    "list-models": "llamakiln models",
    "get-model": "llamakiln hub get REPOSITORY",
    "list-profiles": "llamakiln profile list",
    "list-starters": "llamakiln profile starters",
    "new-profile": "llamakiln profile new NAME --model FILE",
    "import-running": "llamakiln profile import --running",
    "edit-profile": "llamakiln profile set NAME",
    "remove-profile": "llamakiln profile remove NAME",
    "make-key": "llamakiln profile key NAME",
    "fit": "llamakiln fit MODEL",
    "export-profile": "llamakiln profile export NAME",
    "list-groups": "llamakiln group list",
    "show-group": "llamakiln group show NAME",
    "edit-group": "llamakiln group set NAME",
    "remove-group": "llamakiln group remove NAME",
    "make-group-key": "llamakiln group key NAME",
    "autostart": "llamakiln autostart enable NAME",
    "no-autostart": "llamakiln autostart disable NAME",
    "run": "llamakiln run PROFILE",
    "restart": "llamakiln restart NAME",
    "stop": "llamakiln stop PROFILE",
    "list-servers": "llamakiln ps",
    "monitor": "llamakiln monitor PROFILE",
    "read-log": "llamakiln logs PROFILE",
    "explain-profile": "llamakiln explain --profile NAME",
    "explain-kernel-log": "journalctl -k | llamakiln explain -",
    "explain-end-of-log": "tail -c 1G LOG | llamakiln explain -",
    "report": "llamakiln report",
    "upgrade": "llamakiln upgrade",
    "bisect": "llamakiln bisect",
    "compare": "llamakiln compare",
    "tune": "llamakiln tune",
}


def command_for(fix: Fix) -> str:
    """For a retry, only the options to add. Empty for a fix that the user has to make."""
    if not fix.action:
        return ""
    words = COMMANDS[fix.action].split()
    if fix.subject:
        words = [
            *itertools.takewhile(lambda word: not word.isupper(), words),
            shlex.quote(fix.subject),
        ]
    for name, value in fix.details:
        if fix.action in ("edit-profile", "edit-group"):
            words.append(shlex.quote(f"{name}={value}"))
        else:
            words.append("-D" if name == "define" else f"--{name.replace('_', '-')}")
            words += [shlex.quote(value)] if value else []
    return " ".join(words)


def in_words(fix: Fix) -> str:
    """A line for each of its choices, so that a command ends its line and can be copied."""
    lines = []
    for choice in fix.choices:
        command = command_for(choice) or choice.command
        lines.append(f"{choice.text.removesuffix('.')}: {command}" if command else choice.text)
    return "\n".join(lines)


def documents_of(fixes: Iterable[Fix]) -> list[dict[str, Any]]:
    return [
        {
            "title": fix.text,
            "changes": [str(change) for change in fix.changes],
            "caveat": fix.caveat,
            "command": command_for(fix),
        }
        for fix in fixes
    ]
