"""What a build can do: the flags that it accepts and the model architectures that it knows."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from llamakiln import paths
from llamakiln.cuda import elf
from llamakiln.cuda.binaries import head_of
from llamakiln.cuda.elf import Damaged, Elf
from llamakiln.findings import Refused
from llamakiln.store.manifest import Build
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import decode, short_hash
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import MIB, describe_exit, last_lines, plain
from llamakiln.values import Value

_HELP_SECONDS = 60
_LONGEST_HELP = 1 * MIB
_LONGEST_LINE = 2000
_HEAD = re.compile(r"(--?[A-Za-z][\w.-]*(?:, +--?[A-Za-z][\w.-]*)*)( .*)?")
_BRACKETED = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\{[^{}]*\}")
_CHOICE_HINT = re.compile(r"\{([\w,-]+)\}|\[([\w-]+(?:\|[\w-]+)+)\]")
_ALLOWED = re.compile(r"allowed values: (\w+(?:, \w+)*)")

ARCHITECTURE_FILES = ("src/llama-arch.cpp", "src/llama.cpp")

_TABLE = re.compile(r"LLM_ARCH_NAMES\b[^;{]*\{(.*?)\}\s*;", re.DOTALL)
_ROW = re.compile(r'\{\s*LLM_ARCH_\w+\s*,\s*"([^"]+)"\s*\}')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PLACEHOLDERS = ("(unknown)", "clip")
# Names that every llama.cpp since 2023 has: a binary with these holds the table.
_ALWAYS_KNOWN = ("gptneox", "starcoder", "baichuan")


class Flag(Value):
    names: tuple[str, ...]
    hint: str = ""
    """What follows it, as in N or FNAME SCALE."""
    description: str = ""

    @property
    def arity(self) -> int:
        """How many values it takes. Brackets, as in [on|off|auto], do not make one optional."""
        return len(_BRACKETED.sub("x", self.hint).split())

    @property
    def removed(self) -> bool:
        """Still listed, but fatal to use."""
        return "has been removed" in self.description

    @property
    def choices(self) -> tuple[str, ...]:
        listing = _CHOICE_HINT.fullmatch(self.hint) or _ALLOWED.search(self.description)
        return tuple(re.findall(r"[\w-]+", listing[listing.lastindex or 1])) if listing else ()


class Flags(Value):
    format: int = 1
    flags: tuple[Flag, ...] = ()
    """Empty where the help is in a layout that we cannot read."""

    @cached_property
    def by_name(self) -> dict[str, Flag]:
        return {name: flag for flag in self.flags for name in flag.names}

    def get(self, name: str) -> Flag | None:
        return self.by_name.get(name)

    def accepts(self, name: str) -> bool:
        flag = self.get(name)
        return flag is not None and not flag.removed


def parse_help(text: str) -> Flags:
    """Options start in the first column, and their descriptions go on in indented lines."""
    entries: list[tuple[list[str], str, list[str]]] = []
    for line in plain(text[:_LONGEST_HELP]).splitlines():
        line = line[:_LONGEST_LINE].rstrip()
        if head := _HEAD.fullmatch(line):
            hint, _, description = (head[2] or "").partition("  ")
            entries.append((head[1].replace(",", " ").split(), hint.strip(), description.split()))
        elif entries and line.startswith(" "):
            entries[-1][2].extend(line.split())
    return Flags(
        flags=tuple(
            Flag(names=tuple(names), hint=hint, description=" ".join(words))
            for names, hint, words in entries
        )
    )


def flags_of(build: Build) -> Flags:
    """Asks the build once, and again whenever its server has been replaced."""
    cache = _cache_file(build)
    if known := try_read(cache, Flags):
        return known
    outcome = run([build.server, "--help"], timeout=_HELP_SECONDS, env=build.environment())
    flags = parse_help(outcome.stdout)
    if not flags.accepts("--model"):
        if not outcome.ok:
            raise _does_not_start(build, outcome)
        flags = Flags()
    try_write(cache, flags)
    return flags


def _cache_file(build: Build) -> Path:
    try:
        status = build.server.stat()
    except OSError:
        raise Refused(
            "build-missing",
            f"The server of build {build.name} is gone from {build.server}.",
            "Choose another build, or install it again.",
        ) from None
    key = short_hash(build.server.resolve(), status.st_size, status.st_ctime_ns)
    return paths.cache_dir() / "flags" / f"{key}.json"


def _does_not_start(build: Build, outcome: Outcome) -> Refused:
    ending = "did not answer" if outcome.status is None else describe_exit(outcome.status)
    missing_library = "error while loading shared libraries" in outcome.stderr
    return Refused(
        "library-missing" if missing_library else "build-does-not-start",
        f"Build {build.name} does not start: llama-server --help {ending}.",
        f"Find out why with: llamakiln verify {build.name}",
        last_lines(outcome.stderr, 3),
    )


def architectures_in(source_text: str) -> tuple[str, ...] | None:
    """The names in the text of src/llama-arch.cpp. None when its table cannot be found."""
    table = _TABLE.search(_COMMENT.sub("", source_text))
    names = _ROW.findall(table[1]) if table else []
    return tuple(sorted(set(names) - set(_PLACEHOLDERS))) or None


def architectures_of_tree(source: Path) -> tuple[str, ...] | None:
    for path in (source / name for name in ARCHITECTURE_FILES):
        if path.is_file() and (names := architectures_in(decode(path.read_bytes()))):
            return names
    return None


def knows_architecture(build: Build, architecture: str) -> bool | None:
    """Whether the build can load such a model. None: it cannot be told, so do not block."""
    listed = build.manifest.model_architectures
    if listed is not None and (architecture in listed or build.manifest.origin == "built"):
        return architecture in listed
    # An adopted build's tree may have moved on since, so only its binaries can say no.
    found = found_in_binaries((build.path / name for name in build.manifest.files), [architecture])
    return None if found is None else bool(found)


def found_in_binaries(binaries: Iterable[Path], names: Iterable[str]) -> tuple[str, ...] | None:
    """Those of the names that the binary with llama.cpp's table holds. None without one."""
    holders = [path for path in binaries if re.match(r"libllama\.so|llama-server$", path.name)]
    for path in sorted(holders, key=lambda path: path.name):
        if not head_of(path).startswith(elf.MAGIC):
            continue
        try:
            with path.open("rb") as file:
                constants = Elf(file).content(".rodata")
        except (Damaged, OSError):
            continue
        # Linkers share the tails of strings, so a name need not follow a NUL.
        if all(f"{name}\0".encode() in constants for name in _ALWAYS_KNOWN):
            return tuple(
                name for name in names if f"{name}\0".encode(errors="replace") in constants
            )
    return None
