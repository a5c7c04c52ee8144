"""A systemd unit, read by systemd's own rules for quoting, variables and specifiers."""

import getpass
import os
import pwd
import re
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from llamakiln.findings import Finding, note, warning
from llamakiln.transfer.command import Command, read_beside, settings_in, unsupported
from llamakiln.transfer.shell import containers
from llamakiln.transfer.shell.script import commands_in_words
from llamakiln.transfer.shell.syntax import unescaped

_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\\.|[^\s"'\\])+|(\S)""")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|((?:\\.|[^"'\\])+)""")
_PODMAN_FLAGS = {
    "Volume": "--volume",
    "Mount": "--mount",
    "PublishPort": "--publish",
    "Network": "--network",
    "Environment": "--env",
    "EnvironmentFile": "--env-file",
    "Entrypoint": "--entrypoint",
}
_LOST = re.compile(r"ExecStartPre|ExecStartPost|CPUAffinity|NUMA\w+|Nice|Limit\w+|Memory\w+")


def unit_words(line: str) -> list[str]:
    words = []
    for word in _WORD.finditer(line):
        if word[1]:
            raise unsupported("A quote in the unit is not closed.", "Correct the unit.")
        parts = ("".join(part) for part in _QUOTED.findall(word[0]))
        words.append("".join(re.sub(r"\\(x..|[0-7]{3}|u....|.)", _escape, part) for part in parts))
    return words


def _escape(found: re.Match[str]) -> str:
    return {"\\s": " ", "\\;": ";"}.get(found[0]) or unescaped(found[0])


def _section(text: str, wanted: str) -> dict[str, list[str]]:
    """Every value of each key. An empty one starts the list again, as in a drop-in."""
    lines = [line.strip() for line in text.split("\n") if not line.lstrip().startswith(("#", ";"))]
    section, values = wanted, dict[str, list[str]]()
    for line in re.sub(r"(?<!\\)((?:\\\\)*)\\(\n|\Z)", r"\1 ", "\n".join(lines)).split("\n"):
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("["):
            section = line
        elif equals and section == wanted:
            values[key] = [*values.get(key, ()), value] if value else []
    return values


def _account(named: str) -> tuple[str, str]:
    """The name and the home of the user that a unit runs as."""
    if named in ("", "%u", "%U"):
        return getpass.getuser(), os.path.expanduser("~")  # noqa: PTH111
    try:
        entry = pwd.getpwuid(int(named)) if named.isdecimal() else pwd.getpwnam(named)
    except (KeyError, OverflowError):
        return named, f"/home/{named}"
    return entry.pw_name, entry.pw_dir


class _Unit:
    def __init__(self, text: str, path: Path | None, inherited: Mapping[str, str]) -> None:
        self.values = _section(text, "[Service]")
        self.findings: list[Finding] = []
        stem = path.stem if path else ""
        user, home = _account(self.last("User").replace("%i", stem.partition("@")[2]))
        self.given = {"HOME": home, "USER": user, "LOGNAME": user}
        """What systemd itself puts in the environment."""
        self._specifiers = {
            "%": "%",
            "h": home,
            "u": user,
            "U": str(os.getuid()),
            "H": socket.gethostname(),
            "t": inherited.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}"),
            "E": f"{home}/.config",
            "C": f"{home}/.cache",
            "S": f"{home}/.local/state",
            "L": f"{home}/.local/state/log",
            "T": "/tmp",
            "n": path.name if path else "",
            "N": stem,
            "p": stem.partition("@")[0],
            "i": stem.partition("@")[2],
            "I": stem.partition("@")[2].replace("-", "/"),
        }

    def last(self, key: str) -> str:
        return (self.values.get(key) or [""])[-1]

    @property
    def restarts(self) -> bool:
        return self.last("Restart") not in ("", "no")

    def specified(self, text: str) -> str:
        def meaning(found: re.Match[str]) -> str:
            if not self._specifiers.get(found[1]):
                message = f"The unit uses the specifier {found[0]}, which has no value here."
                raise unsupported(message, "Write the value in its place.")
            return self._specifiers[found[1]]

        return re.sub(r"%([%A-Za-z])", meaning, text)

    def environment(self) -> dict[str, str]:
        words = (word for line in self.values.get("Environment", ()) for word in unit_words(line))
        pairs = (self.specified(word).partition("=") for word in words)
        env = {name: value for name, equals, value in pairs if equals and name.isidentifier()}
        for entry in map(self.specified, self.values.get("EnvironmentFile", ())):
            text = read_beside(entry.removeprefix("-"), None, None)
            if text is None and not entry.startswith("-"):
                message = f"The unit's EnvironmentFile {entry} cannot be read."
                raise unsupported(message, "Import it on the machine that has that file.")
            if text is None:
                skipped = f"The optional EnvironmentFile {entry[1:]} cannot be read."
                self.findings.append(note("import-assumed", skipped))
            env |= settings_in(text or "")
        return env

    def folder(self) -> str | None:
        folder = self.specified(self.last("WorkingDirectory").removeprefix("-")).strip('"')
        return self.given["HOME"] if folder == "~" else folder or None


def commands_in_unit(text: str, path: Path | None, inherited: Mapping[str, str]) -> list[Command]:
    unit = _Unit(text, path, inherited)
    if not unit.last("ExecStart"):
        raise unsupported("This systemd unit has no ExecStart line.", "Import the unit that has.")
    env, unset = unit.environment(), list[str]()
    words = [unit.specified(word) for word in unit_words(unit.last("ExecStart"))]
    program = words[0].lstrip("-@:+!")
    prefixes = words[0].removesuffix(program)
    rest = words[2:] if "@" in prefixes else words[1:]
    if ":" not in prefixes:
        rest = [part for word in rest for part in _expanded(word, unit.given | env, unset)]
    if lost := [key for key, values in unit.values.items() if values and _LOST.fullmatch(key)]:
        message = f"A profile has no place for the unit's {', '.join(lost)}."
        unit.findings.append(warning("import-dropped", message))
    return [
        replace(
            command,
            restart=unit.restarts,
            findings=(*command.findings, *unit.findings),
            unset=(*command.unset, *unset),
        )
        for command in commands_in_words([program, *rest], env, unit.folder(), unit.given)
    ]


def commands_in_quadlet(
    text: str, path: Path | None, inherited: Mapping[str, str]
) -> list[Command]:
    """As the `podman run` that Podman makes of it."""
    unit, container = _Unit(text, path, inherited), _section(text, "[Container]")

    def words(key: str) -> list[str]:
        return [
            unit.specified(word) for line in container.get(key, ()) for word in unit_words(line)
        ]

    given = [f"{flag}={word}" for key, flag in _PODMAN_FLAGS.items() for word in words(key)]
    run = ["run", *given, *words("PodmanArgs"), *words("Image")[-1:], *words("Exec")]
    command = containers.from_run(run, inherited)
    if command is None:
        raise unsupported("This Podman quadlet starts no image of llama.cpp's server.")
    return [replace(command, restart=unit.restarts)]


def _expanded(word: str, env: Mapping[str, str], unset: list[str]) -> list[str]:
    """$NAME alone is split into words; ${NAME} never is; $NAME within a word stays."""

    def value(name: str) -> str:
        if name not in env:
            unset.append(name)
        return env.get(name, "")

    if alone := re.fullmatch(r"\$(\w+)", word):
        return unit_words(value(alone[1]).replace("\\", "\\\\"))
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda found: value(found[1]) if found[1] else "$", word)]
