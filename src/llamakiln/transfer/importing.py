"""Profiles from the ways people already start llama-server. Nothing here runs any of it."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil
from pydantic import Field

from llamakiln.findings import BadInput, Finding, Fix, note, warning, worst_first
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import arguments_in
from llamakiln.llamacpp.values import spelled
from llamakiln.profiles.groups import Group
from llamakiln.profiles.profile import TOP_KEYS, Profile
from llamakiln.store.adopt import adopted_from
from llamakiln.store.builds import builds_dir
from llamakiln.toolbox.files import decode, read_text, user_path
from llamakiln.toolbox.text import listed, plain, size, suggestion
from llamakiln.transfer import systemd, windows
from llamakiln.transfer.command import LARGEST_INPUT, Command, server_arguments, unsupported
from llamakiln.transfer.routers import (
    RouterFile,
    commands_in_preset,
    commands_in_yaml,
    whole_preset,
    whole_swap_file,
)
from llamakiln.transfer.shell import containers
from llamakiln.transfer.shell.pasted import unfenced
from llamakiln.transfer.shell.script import commands_in_script
from llamakiln.values import Value

_MOST_ARGUMENTS = 2000
_LIKE_A_FILE = re.compile(r"\.\.?/.*|[^\s=]+\.[a-z]{3,5}")


_SHELL, _UNIT, _YAML, _PRESET = "shell script", "systemd unit", "YAML file", "router preset"
_BATCH, _POWERSHELL, _QUADLET = "Windows batch file", "PowerShell script", "Podman quadlet"
_MODEL_FLAGS = "|".join(options.MODEL.on_flags)
_SIGNS = (
    (_SHELL, "", r"\A#!.*\b(ba|z|da|k)?sh\b|<<-?\s*['\"]?[A-Z]+\b"),
    (_QUADLET, ".container", r"^ *\[Container\]"),
    (_UNIT, ".service", r"^ *(\[Service\]|ExecStart *=)"),
    (_YAML, ".yaml .yml", r"^(services|models|macros):|^ *cmd:"),
    (_PRESET, ".ini", r"^\[[^\s\]][^\]\n]*\]([ \t]+[;#].*)?[ \t]*$"),
    (_POWERSHELL, ".ps1", r"^(\(\w+\) )?PS( [^>\n]*)?>|^\$[\w:]+ *=|^[^`\n]* `[ \t]*$"),
    (_BATCH, ".bat .cmd", r'(?i)^@echo off|^set "?\w+=| \^[ \t]*$|^[a-z]:\\'),
    (_BATCH, "", rf"(?i)^[^#\n]*([\w.]\\llama-server| ({_MODEL_FLAGS}) \W?[\w.:]+\\[\w.-])"),
)
_OTHER_LANGUAGES = (
    ("a Python program", r"\A#!.*python|^import \w+$|^from [\w.]+ import "),
    ("a Dockerfile", r"^FROM \S+"),
    ("a systemd unit that starts no program itself", r"^\[(Unit|Socket|Timer|Pod|Kube)\]"),
    ("a supervisord configuration", r"^\[program:"),
    ("a desktop entry", r"^\[Desktop Entry\]"),
    ("a fish script", r"\A#!.*fish|^set -[gl]?x [A-Z]"),
    ("a JSON file", r'\A\s*\{\s*"'),
    ("a llamakiln profile: copy it into the profiles folder", r"^format = \d+\s*$"),
)

# A process's environment is mostly its owner's session. These are the parts that llama.cpp reads.
_RELEVANT = ("LLAMA_", "GGML_", "CUDA_", "HF_", "MTMD_", "OMP_", "NCCL_", "LD_", "MODEL_ENDPOINT")
_LIBRARIES = "LD_LIBRARY_PATH"


class Imported(Value):
    profile: Profile
    """It may still hold secrets, which saving it puts away."""
    form: str
    program: Path | None = None
    """The binary that it ran, if that is on this machine and could be adopted."""
    adopted_program: Path | None = None
    """Instead, if that was adopted before. The profile names the build that it became."""
    findings: tuple[Finding, ...] = ()


class ImportedGroup(Value):
    group: Group
    """Its members are named only when it is saved."""
    models: dict[str, Imported]
    """By the name that clients ask for."""
    form: str
    api_keys: tuple[str, ...] = Field(default=(), repr=False)
    findings: tuple[Finding, ...] = ()


def imported_from(command: Command, form: str, source: Path | None) -> Imported:
    if command.refusal:
        raise command.refusal
    if len(command.argv) > _MOST_ARGUMENTS:
        raise unsupported(f"The command has over {_MOST_ARGUMENTS:,} arguments.")
    profile = _with_keys(Profile().changed(args=command.argv, env=command.env))
    findings = [*command.findings, *_unset(command, profile)]
    if not profile.settings.names_a_model:
        fix = (
            f"Give it {options.MODEL.flag} PATH, in quotes if the path has spaces, "
            f"or {options.REPOSITORY.flag} REPOSITORY."
        )
        raise unsupported(f"The llama-server command in this {form} names no model.", fix)
    folder = _folder(command, profile, source)
    if folder and not Path(command.cwd or "").is_absolute():
        message = f"Relative paths are taken to start from {folder}."
        findings.append(
            note("import-assumed", message, "If they do not, change the profile's cwd.")
        )
    typed = profile.without_secrets()[2]
    if secrets := [*(["the API key"] if typed.api_keys else []), *typed.variables]:
        message = f"Only you can read the files that will hold {listed(secrets)}."
        findings.append(note("secret-put-away", message))
    program, adopted = _program(command, folder, source), None
    if program and program.parent.resolve().is_relative_to(builds_dir().resolve()):
        own = program.parent.parent.name  # a build's name, or current
        folders = profile.env.get(_LIBRARIES, "").split(":")
        others = ":".join(one for one in folders if one and Path(one) != program.parent)
        profile = profile.changed(build=own, **{f"env.{_LIBRARIES}": others or None})
        program = None
    elif program and (twin := adopted_from(program)):
        profile, program, adopted = profile.changed(build=twin.name), None, program
    return Imported(
        profile=profile.changed(cwd=str(folder) if folder else None, restart=command.restart),
        form=form,
        program=program,
        adopted_program=adopted,
        findings=worst_first(findings),
    )


def _with_keys(written: Profile) -> Profile:
    """Only a value that its key gives back letter for letter is moved: a split of 3/2 stays."""
    given = {one.option: one.value for one in arguments_in(written.args)}
    same = [
        key for key in TOP_KEYS if spelled(written.value(key)) == given.get(options.BY_KEY[key])
    ]
    return written.with_keys(same)


def _unset(command: Command, profile: Profile) -> list[Finding]:
    """A shell reads an unset variable as nothing. That is fatal only if it leaves a gap."""
    unset = dict.fromkeys(command.unset)
    names = [f"${name}" for name in unset if not name.endswith("PATH") or "MODEL" in name]
    if not names:
        return []
    subject = f"{listed(names)} {'is' if len(names) == 1 else 'are'} not set"
    fix = "Set variables in the environment, and give a script's own arguments after --."

    def refusal(gap: str) -> BadInput:
        return unsupported(" ".join([f"{subject}, which leaves {gap}.", *command.unread]), fix)

    for argument in arguments_in(command.argv):
        option = argument.option
        if option and (option.key or option.is_free_text) and not argument.text:
            raise refusal(f"{argument.flag} without a value")
    if not profile.settings.names_a_model:
        raise refusal("the command without a model")
    return [warning("import-assumed", f"{subject}, and so stood for nothing.", fix)]


def _starts(source: Path | None) -> list[Path]:
    """Where someone who wrote relative paths may have been standing, the likeliest first."""
    return [Path.cwd(), *([source.parent] if source else []), Path.home()]


def _folder(command: Command, profile: Profile, source: Path | None) -> Path | None:
    if command.cwd and command.cwd.startswith(("/", "~")):
        return user_path(command.cwd)
    files = []
    for argument in profile.settings.in_order:
        if argument.option and argument.option.key and argument.option.is_path:
            files.append(argument.value)
        else:
            files += [word for word in argument.values if _LIKE_A_FILE.fullmatch(word)]
    relative = [file for file in files if file and not re.match(r"[/~]|[A-Za-z]:\\", file)]
    if not relative and not command.cwd:
        return None
    folders = [user_path(start / (command.cwd or ".")) for start in _starts(source)]
    clues = [*relative, *([command.program] if command.program else []), "."]
    likely = (folder for clue in clues for folder in folders if os.path.exists(folder / clue))  # noqa: PTH110
    return next(likely, folders[0])


def _program(command: Command, folder: Path | None, source: Path | None) -> Path | None:
    if "/" not in command.program:
        found = command.program and shutil.which(command.program, path=command.env.get("PATH"))
        return Path(found) if found else None
    places = (start / command.program for start in ([folder] if folder else _starts(source)))
    return next((user_path(path) for path in places if os.path.isfile(path)), None)  # noqa: PTH113


class SeveralServers(BadInput):
    entries: tuple[str, ...] = ()
    """What may be given as `entry`."""


def import_file(
    path: Path,
    *,
    entry: str | None = None,
    arguments: Sequence[str] = (),
    from_container: bool = False,
) -> Imported | ImportedGroup:
    """The path - is standard input."""
    if path == Path("-"):
        text = decode(sys.stdin.buffer.read(4 * LARGEST_INPUT + 4))
    else:
        text = read_text(path, "launch script", LARGEST_INPUT)
    source = user_path(path) if path.is_file() and path.parts[1:2] != ("dev",) else None
    return import_text(
        text, source, entry=entry, arguments=arguments, from_container=from_container
    )


def import_text(
    text: str,
    source: Path | None = None,
    *,
    entry: str | None = None,
    arguments: Sequence[str] = (),
    from_container: bool = False,
) -> Imported | ImportedGroup:
    """`entry` picks one of several commands. `arguments` are a script's own $1, $2 and so on.

    Without an entry, a preset or a llama-swap file with several models is a group.
    """
    if len(text) > LARGEST_INPUT or "\0" in text:
        message = f"This is not a launch command: it is binary, or over {size(LARGEST_INPUT)}."
        raise unsupported(message, "Import the script or the command that starts the server.")
    text = unfenced(re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")))
    form = _form_of(text, source)
    try:
        if entry is None and (whole := _router_file(form, text)) and len(whole.commands) > 1:
            return _group_from(whole, form, source, from_container=from_container)
        command = _chosen(_commands(form, text, source, arguments), entry, form)
        return imported_from(_on_this_machine(command, form, allowed=from_container), form, source)
    except RecursionError:
        raise unsupported(f"This {form} is nested too deeply to follow.") from None
    except (ValueError, TypeError) as failure:
        raise unsupported(f"This {form} cannot be read: {plain(str(failure))[:80]}.") from None


def _on_this_machine(command: Command, form: str, *, allowed: bool) -> Command:
    if command.container and not allowed:
        kind = form if form == _QUADLET else "Docker container (docker run or Compose)"
        message = f"This is a {kind}, so its paths and its port are not this machine's."
        fix = Fix.by("retry", "Have its mounts and published port translated.", from_container="")
        raise unsupported(message, fix)
    return containers.on_this_machine(command, command.container) if command.container else command


def _router_file(form: str, text: str) -> RouterFile | None:
    if form == _PRESET:
        return whole_preset(text)
    return whole_swap_file(text, os.environ) if form == _YAML else None


def _group_from(
    whole: RouterFile, form: str, source: Path | None, *, from_container: bool
) -> ImportedGroup:
    """A model that cannot be imported, such as another program's, is left out with a warning."""
    models, refusals = {}, {}
    for command in whole.commands:
        try:
            here = _on_this_machine(command, form, allowed=from_container)
            models[command.label] = imported_from(here, form, source)
        except BadInput as failure:
            refusals[command.label] = failure
    if not models:
        raise next(iter(refusals.values()))
    left_out = [
        warning("import-dropped", f"{name} is left out. {why.finding.message}", why.finding.fix)
        for name, why in refusals.items()
    ]
    group = Group.of(members="any", host=whole.host, port=whole.port, on_demand=whole.on_demand)
    return ImportedGroup(
        group=group, models=models, form=form, api_keys=whole.api_keys, findings=left_out
    )


def _form_of(text: str, source: Path | None) -> str:
    suffix = source.suffix.lower() if source else ""
    by_name = (form for form, suffixes, _ in _SIGNS if suffix in suffixes.split())
    by_content = (form for form, _, signs in _SIGNS if re.search(signs, text, re.MULTILINE))
    form = next(by_name, None) or next(by_content, _SHELL)
    is_script = re.match(r"#!.*\b(ba|z|da|k)?sh\b", text)
    for language, signs in () if is_script or form not in (_SHELL, _PRESET) else _OTHER_LANGUAGES:
        if re.search(signs, text, re.MULTILINE):
            raise unsupported(f"This cannot be imported, because it is {language}.")
    return form


def _commands(form: str, text: str, source: Path | None, arguments: Sequence[str]) -> list[Command]:
    if form == _UNIT:
        return systemd.commands_in_unit(text, source, os.environ)
    if form == _QUADLET:
        return systemd.commands_in_quadlet(text, source, os.environ)
    if form == _YAML:
        return commands_in_yaml(text, source, os.environ)
    if form == _PRESET:
        return commands_in_preset(text)
    if form == _BATCH:
        return windows.commands_in_batch(text)
    if form == _POWERSHELL:
        return windows.commands_in_powershell(text)
    return commands_in_script(text, source, arguments, os.environ)


def _chosen(commands: list[Command], entry: str | None, form: str) -> Command:
    by_label: dict[str, Command] = {}
    for command in commands:
        launch = (command.argv, command.env, command.cwd)
        if command.label.isdigit() and any(
            launch == (other.argv, other.env, other.cwd) for other in by_label.values()
        ):
            continue  # the same launch, in both branches of a condition
        repeats = sum(label.partition(".")[0] == command.label for label in by_label)
        by_label[f"{command.label}.{repeats + 1}" if repeats else command.label] = command
    if entry in by_label or (entry is None and len(by_label) == 1):
        return by_label[entry or next(iter(by_label))]
    where = "on lines " if all(label[:1].isdigit() for label in by_label) else ""
    choices = listed(list(by_label)[:12])
    if entry is not None:
        fix = suggestion(entry, by_label) or f"It has {choices}."
        raise unsupported(f"This {form} has no entry {entry}.", fix)
    several = SeveralServers(
        "import-unsupported",
        f"This {form} starts {len(by_label)} different servers: {where}{choices}.",
        Fix.by("retry", "Choose one.", entry=next(iter(by_label))),
    )
    several.entries = tuple(by_label)
    raise several


def running_servers() -> list[tuple[int, str]]:
    """Each llama-server's process id, with a line that tells it apart and shows no secret."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if (argv := server_arguments(words)) is not None:
            telling = (options.MODEL, options.REPOSITORY, options.PORT)
            told = [str(argument) for argument in arguments_in(argv) if argument.option in telling]
            found.append((process.pid, " ".join([words[0], *told])))
    return found


def import_process(pid: int | None = None) -> Imported:
    """Without a process id, the only server that is running."""
    pid = _only_server() if pid is None else pid
    try:
        process = psutil.Process(pid)
        words = process.cmdline()
    except (psutil.Error, ValueError, OverflowError):
        raise _no_server(f"There is no process {pid} that you may read.") from None
    argv = server_arguments(words)
    if argv is None:
        raise _no_server(f"Process {pid} is not a llama-server.")
    try:
        env = {
            name: value for name, value in process.environ().items() if name.startswith(_RELEVANT)
        }
        env.pop("CUDA_VERSION", None)
        program = process.exe()
        # After an upgrade the file is gone; in a container it is some other file.
        same = Path(program).exists() and os.path.samefile(program, f"/proc/{pid}/exe")  # noqa: PTH121
        command = Command(program if same else "", argv, env, process.cwd())
    except (psutil.Error, OSError):
        hidden = note(
            "import-dropped",
            f"Process {pid} belongs to another user, so its variables and folder cannot be read.",
            "Import its unit or its script instead, to get those too.",
        )
        command = Command(words[0], argv, findings=(hidden,))
    return imported_from(command, "running process", None)


def _only_server() -> int:
    found = running_servers()
    if len(found) == 1:
        return found[0][0]
    if not found:
        fix = "Start it first, or import its script."
        raise BadInput("import-unsupported", "No llama-server is running.", fix)
    message = f"{len(found)} llama-servers are running."
    listing = "\n".join(f"{pid}  {line}" for pid, line in found)
    raise BadInput(
        "import-unsupported", message, Fix.by("retry", "Choose one.", pid=found[0][0]), listing
    )


def _no_server(message: str) -> BadInput:
    fix = Fix.by("import-running", "Let llamakiln find it.")
    return BadInput("import-unsupported", message, fix)
