"""A profile for use without llamakiln. No export holds a secret."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from llamakiln.findings import BadInput, Finding, KilnError, Refused, note, warning, worst_first
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import DEFAULT_HOST, Argument
from llamakiln.llamacpp.translation import for_the_newest
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.saved import keep_secrets, load_profile
from llamakiln.profiles.secrets import is_misread, key_files_of, secret_variables_of
from llamakiln.server.preparing import arguments_for
from llamakiln.store.builds import CURRENT, build_if_any, current_link, current_name
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed, suggestion
from llamakiln.values import Value

_ROUTERS_OWN = (options.HOST, options.PORT, options.API_KEY_FILE)


@dataclass(frozen=True)
class Start:
    name: str
    program: str
    arguments: list[Argument]
    env: dict[str, str]
    libraries: str
    """Folders to put before whatever LD_LIBRARY_PATH already holds."""
    cwd: Path | None
    restart: bool

    @property
    def whole_env(self) -> dict[str, str]:
        """For the forms that cannot add to an inherited variable."""
        return self.env | {"LD_LIBRARY_PATH": self.libraries} if self.libraries else self.env


def cannot_hold(form: str, what: str) -> Refused:
    fix = "Change that setting, or export a script."
    return Refused("export-unsupported", f"{form} cannot hold {what}.", fix)


def script(start: Start) -> tuple[str, list[Finding]]:
    lines = ["#!/bin/sh", f"# The llamakiln profile {start.name}.", "set -e"]
    lines += [f"cd {shlex.quote(str(start.cwd))}"] if start.cwd else []
    lines += [f"export {name}={shlex.quote(value)}" for name, value in start.env.items()]
    if start.libraries:
        rest = '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
        lines.append(f"export LD_LIBRARY_PATH={shlex.quote(start.libraries)}{rest}")
    parts = [shlex.join(argument.written or argument.words) for argument in start.arguments]
    lines.append(" \\\n    ".join([f"exec {shlex.quote(start.program)}", *parts, '"$@"']))
    return "\n".join(lines) + "\n", []


def unit(start: Start) -> tuple[str, list[Finding]]:
    folder = str(start.cwd or "")
    if re.search(r"[\x00-\x1f]|[\\ ]$", folder):
        raise cannot_hold("A systemd unit", "that working folder")
    program = (
        start.program if "/" in start.program else shutil.which(start.program) or start.program
    )
    parts = [
        " ".join(_quoted(word.replace("$", "$$")) for word in argument.written or argument.words)
        for argument in start.arguments
    ]
    # systemd allows no quote or backslash in the program's own path, but env has no such limit.
    awkward = re.search(r"""["'\\$\x00-\x1f]""", program)
    head = f"/usr/bin/env {_quoted(program.replace('$', '$$'))}" if awkward else _quoted(program)
    service = [f"WorkingDirectory={folder.replace('%', '%%')}"] if folder else []
    service += [f"Environment={_quoted(f'{k}={v}')}" for k, v in start.whole_env.items()]
    service.append(" \\\n    ".join([f"ExecStart={head}", *parts]))
    service += ["Restart=on-failure", "RestartSec=5"] if start.restart else []
    lines = [
        "# Save in ~/.config/systemd/user/, then: systemctl --user enable --now FILE",
        "[Unit]",
        f"Description=llama-server for the llamakiln profile {start.name}",
        *(["StartLimitIntervalSec=600", "StartLimitBurst=3"] if start.restart else []),
        "",
        "[Service]",
        *service,
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n", []


def _quoted(word: str) -> str:
    """One word by systemd's rules, in which % starts a specifier and backslashes are C's."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'(["\\])', r"\\\1", word)
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", escaped) + '"'


def _entry_arguments(start: Start) -> tuple[list[Argument], list[Finding]]:
    """A router chooses the address and guards it, and starts every server in its own folder."""
    of_the_model = (one for one in start.arguments if one.option not in _ROUTERS_OWN)
    kept = [_anchored(argument, start) for argument in of_the_model]
    keyed = any(argument.option is options.API_KEY_FILE for argument in start.arguments)
    message = "The API key is left out: it is the router that clients talk to."
    return kept, [warning("secret-left-out", message, "Give the router a key.")] if keyed else []


def _anchored(argument: Argument, start: Start) -> Argument:
    if not start.cwd or not argument.value:
        return argument
    path = os.path.normpath(start.cwd / argument.value)
    known = argument.option and argument.option.key and argument.option.is_path
    is_path = known or (re.search(r"[./]", argument.value) and os.path.exists(path))  # noqa: PTH110
    return Argument(argument.flag, (path, *argument.values[1:])) if is_path else argument


def _scalar(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=float("inf"), allow_unicode=True).strip()


def swap_entry(start: Start) -> tuple[str, list[Finding]]:
    arguments, findings = _entry_arguments(start)
    lines = [shlex.quote(start.program), *(shlex.join(argument.words) for argument in arguments)]
    settings = [f"{name}={value}" for name, value in start.whole_env.items()]
    if any("${" in text or not text.isprintable() for text in (*lines, *settings)):
        raise cannot_hold("A llama-swap entry", "a value with ${ or a control character in it")
    text = f"models:\n  {_scalar(start.name)}:\n    cmd: |\n"
    address = f"{options.HOST.flag} {DEFAULT_HOST} {options.PORT.flag} ${{PORT}}"
    text += "".join(f"      {line}\n" for line in (*lines, address))
    if settings:
        text += "    env:\n" + "".join(f"      - {_scalar(setting)}\n" for setting in settings)
    return text, findings


def preset(start: Start) -> tuple[str, list[Finding]]:
    arguments, findings = _entry_arguments(start)
    settings = {
        name: value for name, value in start.env.items() if name.startswith(options.VARIABLE_PREFIX)
    }
    for argument in arguments:
        option, key = argument.option, _preset_key(argument)
        value = argument.value if argument.values else "true"
        if option is options.FLASH_ATTENTION:
            value = argument.text
        if len(argument.values) > 1 or not key:
            raise cannot_hold(
                "A router preset", f"{argument.flag or argument.value} with its values"
            )
        joins = (
            key in settings and option and option.adds_up and option is not options.CPU_MOE_LAYERS
        )
        settings[key] = f"{settings[key]},{value}" if joins else value
    for key, value in settings.items():
        if re.search(r"[;#\r\n]|^\s|\s$|^$", value):
            raise cannot_hold("A router preset", f"the value of {key}: its format has no quoting")
    if others := [name for name in start.env if name not in settings]:
        message = f"A preset cannot set {listed(others)}."
        findings.append(warning("export-dropped", message, "Set that for the router itself."))
    findings.append(
        note("export-usage", f"Serve it with: llama-server {options.MODELS_PRESET.flag} FILE")
    )
    # No `version` above the section: some routers would list a model named "default" for it.
    lines = [f"[{start.name}]", *(f"{k} = {v}" for k, v in settings.items())]
    return "\n".join(lines) + "\n", findings


def _preset_key(argument: Argument) -> str:
    option = argument.option
    if option is options.TENSOR_OVERRIDE:
        return option.flag.lstrip("-")
    return (option.long_flag if option and option.key else argument.flag).lstrip("-")


_WRITERS: dict[str, Callable[[Start], tuple[str, list[Finding]]]] = {
    "script": script,
    "systemd": unit,
    "llama-swap": swap_entry,
    "preset": preset,
}
FORMS = tuple(_WRITERS)
_FORM_BY_SUFFIX = {
    ".service": "systemd",
    ".yaml": "llama-swap",
    ".yml": "llama-swap",
    ".ini": "preset",
}


class Export(Value):
    text: str
    findings: tuple[Finding, ...] = ()


def export_saved(name: str, form: str, edits: Edits) -> Export:
    profile = load_profile(name).changed(**edits)
    export = export_profile(name, profile, form, build_if_any(profile.build))
    keep_secrets(name, profile.secrets)  # the export names the file of keys
    return export


def export_profile(name: str, profile: Profile, form: str, build: Build | None) -> Export:
    """In the build's own words. Without a build, as written, for a llama-server on PATH."""
    if form not in _WRITERS:
        fix = suggestion(form, FORMS) or f"Use {listed(FORMS, 'or')}."
        raise BadInput("export-unsupported", f"There is no export named {form}.", fix)
    start, findings = _start(name, profile, build)
    start = replace(start, arguments=[argument.without_secret for argument in start.arguments])
    text, remarks = _WRITERS[form](start)
    return Export(text=text, findings=worst_first([*findings, *remarks, *_secrets(profile)]))


def form_for(file: Path | None) -> str:
    """The kind of export that a file's name suggests."""
    return _FORM_BY_SUFFIX.get(file.suffix if file else "", "script")


def _start(name: str, profile: Profile, build: Build | None) -> tuple[Start, list[Finding]]:
    settings = profile.settings
    cwd, env = settings.cwd, dict(settings.env)
    if build is None:
        remark = note("build-missing", "There is no build, so it starts the llama-server on PATH.")
        start = Start(name, "llama-server", for_the_newest(settings), env, "", cwd, profile.restart)
        return start, [remark]
    arguments, findings = arguments_for(settings, build)
    program, libraries = build.server, build.library_path()
    stable = current_link() / "bin" / "llama-server"
    if profile.build == CURRENT and current_name() == build.name and stable.exists():
        program = stable
        libraries = _moved(libraries, build.bin, stable.parent)
        if findings:
            message = f"It follows the current build, but its flags are spelled for {build.name}."
            findings.append(note("flag-translated", message, "Export again after an upgrade."))
    if "LD_LIBRARY_PATH" in env:
        own = filter(None, [*libraries.split(":"), *env["LD_LIBRARY_PATH"].split(":")])
        env, libraries = env | {"LD_LIBRARY_PATH": ":".join(dict.fromkeys(own))}, ""
    findings = [finding.as_warning() for finding in findings]
    return Start(name, str(program), arguments, env, libraries, cwd, profile.restart), findings


def _moved(libraries: str, old: Path, new: Path) -> str:
    return ":".join(str(new) if folder == str(old) else folder for folder in libraries.split(":"))


def _secrets(profile: Profile) -> Iterator[Finding]:
    names = [options.KEY_VARIABLE] if profile.without_secrets()[2].api_keys else []
    with contextlib.suppress(KilnError):
        names += secret_variables_of(profile)
    if names:
        message = f"The export leaves out the secret {listed(names)}."
        fix = "Set that in the environment where the server starts."
        yield warning("secret-left-out", message, fix)
    for argument in profile.settings.arguments:
        if argument.without_secret != argument:
            message = f"The export leaves out the secret in the value of {argument.flag}."
            yield warning("secret-left-out", message, "Put it back by hand.")
    for file in filter(is_misread, key_files_of(profile)):
        message = f"Started this way, llama-server would misread {file} and reject its keys."
        fix = "Save it as UTF-8 with LF line endings, no byte-order mark and no blanks."
        yield warning("file-invalid", message, fix)
