"""A profile for use without llamakiln. No export holds a secret."""

import contextlib
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from llamakiln.findings import (
    BadInput,
    Finding,
    Fix,
    KilnError,
    Refused,
    note,
    warning,
    worst_first,
)
from llamakiln.llamacpp import options, presets
from llamakiln.llamacpp.settings import DEFAULT_HOST, Argument
from llamakiln.llamacpp.translation import for_the_newest
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.saved import keep_secrets, load_profile
from llamakiln.profiles.secrets import is_misread, key_files_of, secret_variables_of
from llamakiln.server.kernel_checks import check_tailoring
from llamakiln.server.launch import is_loopback
from llamakiln.server.preparing import arguments_for, polled_endpoints, settings_for
from llamakiln.store.abilities import flags_of
from llamakiln.store.builds import CURRENT, build_if_any, current_link, current_name
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed, suggestion
from llamakiln.transfer.units import unit_text
from llamakiln.values import Value

_FORGET_STARTS = "[ $$SERVICE_RESULT != success ] || systemctl --user reset-failed %n"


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
    polled: list[Argument]
    """What a launch adds for the Monitor."""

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
    program = start.program
    program = program if "/" in program else shutil.which(program) or program
    command = [(program,), *(one.written or one.words for one in (*start.arguments, *start.polled))]
    about, service = [f"Description=llama-server for the llamakiln profile {start.name}"], []
    if start.restart:
        about += ["StartLimitIntervalSec=600", "StartLimitBurst=3"]
        service = [
            "Restart=on-failure",
            "RestartSec=5",
            "# The limit is for crashes, so a stop by hand begins the count again.",
            f"ExecStopPost=-/bin/sh -c '{_FORGET_STARTS}'",
        ]
    comment = (
        "# Save in ~/.config/systemd/user/, then: systemctl --user enable --now FILE\n"
        "# It stops when you log out, unless you also run: loginctl enable-linger"
    )
    text = unit_text(comment, about, command, start.whole_env, start.cwd, service)
    message = "This unit keeps today's settings, and stops at logout unless lingering is on."
    fix = Fix.by("autostart", "For one that follows edits, have it installed.", start.name)
    return text, [note("export-usage", message, fix)]


def key_left_out() -> Finding:
    message = "The API key is left out: it is the router that clients talk to."
    return warning("secret-left-out", message, "Give the router a key.")


def _lost_behind_a_router(start: Start) -> list[Finding]:
    keyed = any(argument.option is options.API_KEY_FILE for argument in start.arguments)
    return [key_left_out()] if keyed else []


def yaml_text(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=float("inf"), allow_unicode=True).strip()


def swap_entry(start: Start) -> tuple[str, list[Finding]]:
    return f"models:\n{swap_model(start)}", _lost_behind_a_router(start)


def swap_model(start: Start) -> str:
    arguments = presets.behind_a_router(start.arguments, start.cwd)
    lines = [shlex.quote(start.program), *(shlex.join(argument.words) for argument in arguments)]
    settings = [f"{name}={value}" for name, value in start.whole_env.items()]
    if any("${" in text or not text.isprintable() for text in (*lines, *settings)):
        raise cannot_hold("A llama-swap entry", "a value with ${ or a control character in it")
    text = f"  {yaml_text(start.name)}:\n    cmd: |\n"
    address = f"{options.HOST.flag} {DEFAULT_HOST} {options.PORT.flag} ${{PORT}}"
    text += "".join(f"      {line}\n" for line in (*lines, address))
    if settings:
        text += "    env:\n" + "".join(f"      - {yaml_text(setting)}\n" for setting in settings)
    return text


def preset(start: Start) -> tuple[str, list[Finding]]:
    arguments = presets.behind_a_router(start.arguments, start.cwd)
    try:
        text = presets.section(start.name, arguments, start.env)
    except presets.Unsayable as what:
        raise cannot_hold("A router preset", str(what)) from None
    findings = _lost_behind_a_router(start)
    if others := [name for name in start.env if name not in presets.own_variables(start.env)]:
        message = f"A preset cannot set {listed(others)}."
        findings.append(warning("export-dropped", message, "Set that for the router itself."))
    usage = f"Serve it with: llama-server {options.MODELS_PRESET.flag} FILE"
    return text, [*findings, note("export-usage", usage)]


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
    start, findings = start_of(name, profile, build)
    text, remarks = _WRITERS[form](start)
    if form == "preset" and build and flags_of(build).by_hand:
        message = f"It is in the words of build {build.name}, which has no router to read it."
        remarks.append(warning("router-unsupported", message, "Export it for llama-swap."))
    return Export(
        text=text, findings=worst_first([*findings, *remarks, *secrets_left_out(profile)])
    )


def form_for(file: Path | None, usual: str = "script") -> str:
    """The kind of export that a file's name suggests."""
    return _FORM_BY_SUFFIX.get(file.suffix if file else "", usual)


def start_of(name: str, profile: Profile, build: Build | None) -> tuple[Start, list[Finding]]:
    settings, unread = settings_for(profile.settings, build) if build else (profile.settings, [])
    cwd, env = settings.cwd, dict(settings.env)
    if build is None:
        remark = note("build-missing", "There is no build, so it starts the llama-server on PATH.")
        arguments = [argument.without_secret for argument in for_the_newest(settings)]
        polled = [] if settings[options.METRICS] else [Argument.of(options.METRICS)]
        start = Start(name, "llama-server", arguments, env, "", cwd, profile.restart, polled)
        return start, [remark]
    arguments, findings = arguments_for(settings, build)
    arguments = [argument.without_secret for argument in arguments]
    guarded = is_loopback(settings.host) or options.API_KEY_FILE in settings
    polled = polled_endpoints(settings, flags_of(build), guarded=guarded)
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
    findings += check_tailoring(name, profile, build)
    findings = [finding.as_warning() for finding in (*findings, *unread)]
    start = Start(name, str(program), arguments, env, libraries, cwd, profile.restart, polled)
    return start, findings


def _moved(libraries: str, old: Path, new: Path) -> str:
    return ":".join(str(new) if folder == str(old) else folder for folder in libraries.split(":"))


def secrets_left_out(profile: Profile) -> Iterator[Finding]:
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
