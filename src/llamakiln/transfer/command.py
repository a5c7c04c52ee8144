"""A llama-server command as some file gives it, whatever that file's language."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llamakiln.findings import BadInput, Finding, Fix
from llamakiln.llamacpp import options
from llamakiln.toolbox.files import read_text

_SERVER = re.compile(r"([\w.+-]*[-_.])?llama[-_]?server([-_.+][\w.+-]*|\d+)?", re.IGNORECASE)
_NOT_PROGRAMS = (".sh", ".py", ".log", ".service", ".pid", ".bat", ".ps1")
_MODEL_FLAGS = {*options.MODEL.on_flags, *options.REPOSITORY.on_flags}
_QUESTIONS = {flag for option in options.QUESTIONS for flag in option.on_flags}

LARGEST_INPUT = 256 * 1024

_SETTING = re.compile(
    r"""^[ \t]*(?:export[ ]+)?([A-Za-z_]\w*)[ \t]*=[ \t]*
    (?:"((?:[^"\\]|\\.)*)"|'([^']*)'|((?:[^\\\n]|\\.)*))""",
    re.MULTILINE | re.DOTALL | re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True)
class Container:
    mounts: tuple[tuple[str, str], ...] = ()
    """Each as (the path on this machine, the path inside)."""
    ports: tuple[tuple[str, str, str], ...] = ()
    """Each as (the address on this machine, the port there, the port inside)."""
    host_network: bool = False
    cards: str = ""


@dataclass(frozen=True)
class Command:
    program: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    label: str = ""
    """What the user calls it where a file holds several: a name or a line number."""
    restart: bool = False
    container: Container | None = None
    findings: tuple[Finding, ...] = ()
    unset: tuple[str, ...] = ()
    """Variables that were read without having a value."""
    unread: tuple[str, ...] = ()
    """A sentence for each sourced file that was left out, and so may have set them."""
    refusal: BadInput | None = None
    """Why it cannot be imported. That matters only if it is the one chosen."""


def unsupported(message: str, fix: Fix | str = "") -> BadInput:
    fix = fix or Fix.by("import-running", "Start it your own way, then import the running server.")
    return BadInput("import-unsupported", message, fix)


def base_name(program: str) -> str:
    return re.split(r"[/\\]", program)[-1].removesuffix(".exe")


def server_arguments(words: Sequence[str]) -> tuple[str, ...] | None:
    """The arguments, if these words start a server."""
    if not words or _QUESTIONS.intersection(words):
        return None
    name, rest = base_name(words[0]), tuple(words[1:])
    if name == "llama":
        return rest[1:] if rest[:1] in (("serve",), ("server",)) else None
    if name.endswith(_NOT_PROGRAMS):
        return None
    renamed = "server" in name.lower() and looks_like_serving(rest)
    return rest if _SERVER.fullmatch(name) or renamed else None


def looks_like_serving(argv: Sequence[str]) -> bool:
    return bool(argv) and argv[0].startswith("-") and not _MODEL_FLAGS.isdisjoint(argv)


def read_beside(name: str, cwd: str | None, script: str | None) -> str | None:
    """A text file's content, looked for in the working folder and then beside the script."""
    for folder in (Path(cwd or "."), Path(script or "./script").parent):
        try:
            if (folder / name).is_file():
                text = read_text(folder / name, "script", LARGEST_INPUT)
                return None if "\0" in text else text
        except (BadInput, OSError, ValueError):
            continue
    return None


def settings_in(text: str) -> dict[str, str]:
    """The NAME=value lines of an environment file, in which nothing is expanded."""
    found = {}
    for name, double, single, bare in _SETTING.findall(text):
        escaped = re.sub(r"\\(.)", r"\1", bare.replace("\\\n", "").rstrip())
        found[name] = re.sub(r'\\(["\\`$])', r"\1", double.replace("\\\n", "")) or single or escaped
    return found
