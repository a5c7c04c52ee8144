"""What a build can do: the flags that it accepts and the model architectures that it knows."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from llamakiln import paths
from llamakiln.cuda import elf
from llamakiln.cuda.binaries import head_of
from llamakiln.cuda.elf import Damaged, Elf
from llamakiln.findings import Fix, Refused
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import Flags, parse_help
from llamakiln.models.model import Model, stamps
from llamakiln.models.setup import APRIL_2026, AUGUST_2025, NEWEST, Rules
from llamakiln.store.manifest import Build
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import decode, short_hash
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import describe_exit, last_lines

_HELP_SECONDS = 60

ARCHITECTURE_FILES = ("src/llama-arch.cpp", "src/llama.cpp")

_TABLE = re.compile(r"LLM_ARCH_NAMES\b[^;{]*\{(.*?)\}\s*;", re.DOTALL)
_ROW = re.compile(r'\{\s*LLM_ARCH_\w+\s*,\s*"([^"]+)"\s*\}')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PLACEHOLDERS = ("(unknown)", "clip")
# Names that every llama.cpp since 2023 has: a binary with these holds the table.
_ALWAYS_KNOWN = ("gptneox", "starcoder", "baichuan")


def flags_of(build: Build) -> Flags:
    """Asks the build once, and again whenever its server has been replaced."""
    cache = _cache_file(build)
    if cache.exists() and (known := _cached_flags(cache, stamps(cache))):
        return known
    outcome = run([build.server, options.HELP.flag], timeout=_HELP_SECONDS, env=build.environment())
    flags = parse_help(outcome.stdout)
    if not flags.of(options.MODEL):
        if not outcome.ok:
            raise _does_not_start(build, outcome)
        flags = Flags()
    try_write(cache, flags)
    return flags


def rules_of(build: Build | None) -> Rules:
    """The generation that a build's flags place it in."""
    flags = flags_of(build) if build else Flags()
    if not flags.flags or flags.of(options.LOAD_MODE):
        return NEWEST
    return APRIL_2026 if flags.of(options.OWN_FIT) else AUGUST_2025


@functools.lru_cache(maxsize=8)
def _cached_flags(cache: Path, _stamps: object) -> Flags | None:
    """The memory bars ask at every key, and a list of flags is slow to read."""
    return try_read(cache, Flags)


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
        f"Build {build.name} does not start: llama-server {options.HELP.flag} {ending}.",
        Fix.by("verify", "Find out why.", build.name),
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


def known_to(build: Build | None, models: Iterable[Model]) -> dict[str, bool | None]:
    """By the architecture of each model, whether the build can load it."""
    architectures = {model.architecture for model in models}
    return {name: knows_architecture(build, name) if build else None for name in architectures}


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
