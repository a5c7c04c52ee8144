"""The models that a build can load: the architectures and the types of tensor that it knows."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from llamakiln.cuda import elf
from llamakiln.cuda.binaries import head_of
from llamakiln.cuda.elf import Damaged, Elf
from llamakiln.models.forks import FORKS, Fork
from llamakiln.models.model import Model, stamps
from llamakiln.models.tensor_types import TYPE_NAMES
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import decode

ARCHITECTURE_FILES = ("src/llama-arch.cpp", "src/llama.cpp")

_TABLE = re.compile(r"LLM_ARCH_NAMES\b[^;{]*\{(.*?)\}\s*;", re.DOTALL)
_ROW = re.compile(r'\{\s*LLM_ARCH_\w+\s*,\s*"([^"]+)"\s*\}')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PLACEHOLDERS = ("(unknown)", "clip")
# Names that every llama.cpp since 2023 has: a binary with these holds the table.
_ALWAYS_KNOWN = ("gptneox", "starcoder", "baichuan")
_ALWAYS_KNOWN_TYPES = {"IQ2_XXS", "IQ4_NL"}
_HOLDS_ARCHITECTURES = re.compile(r"libllama\.so|llama(-server)?$")
_HOLDS_TYPES = re.compile(r"libggml(-base)?\.so|llama(-server)?$")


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
    found = found_in_binaries(_files(build), [architecture])
    return None if found is None else bool(found)


def known_to(build: Build | None, models: Iterable[Model]) -> dict[str, bool | None]:
    """By the architecture of each model, whether the build can load it."""
    architectures = {model.architecture for model in models}
    return {name: knows_architecture(build, name) if build else None for name in architectures}


def found_in_binaries(binaries: Iterable[Path], names: Iterable[str]) -> tuple[str, ...] | None:
    """Those of the names that the binary with llama.cpp's table holds. None without one."""
    for path in _named(_HOLDS_ARCHITECTURES, binaries):
        constants = _constants(path)
        if all(_holds(constants, name) for name in _ALWAYS_KNOWN):
            return tuple(name for name in names if _holds(constants, name))
    return None


def lacking_types(build: Build, names: Iterable[str]) -> list[str]:
    """Those of these types of tensor that the build is known to lack."""
    known = _types_in(_files(build))
    return [name for name in names if known and name.upper() in TYPE_NAMES - known]


def can_load(build: Build, model: Model) -> bool:
    """Whether nothing is known against it."""
    is_unknown = knows_architecture(build, model.architecture) is False
    return not is_unknown and not lacking_types(build, model.tensor_types)


def fork_of(build: Build) -> Fork | None:
    """None for upstream, and for a fork that is not known by name."""
    known = _types_in(_files(build))
    return next((fork for fork in FORKS.values() if fork.own_type in known), None)


def revision_label(build: Build) -> str:
    fork, label = fork_of(build), build.manifest.revision.label
    return f"{fork.name} {label}" if fork else label


def mentions(build: Build, text: str) -> bool | None:
    """Whether its server holds this constant. None for a script."""
    constants = _constants(build.binary)
    return _holds(constants, text) if constants else None


def _types_in(binaries: Iterable[Path]) -> frozenset[str]:
    """Empty where none holds ggml's table."""
    each = (_types_named_in(path, stamps(path)) for path in _named(_HOLDS_TYPES, binaries))
    return next((names for names in each if names >= _ALWAYS_KNOWN_TYPES), frozenset())


@functools.lru_cache(maxsize=256)
def _types_named_in(path: Path, _stamps: object) -> frozenset[str]:
    constants = _constants(path).upper().replace(b"_G128\0", b"\0")  # ik_llama.cpp's Q1_0
    return frozenset(name for name in TYPE_NAMES if _holds(constants, name))


def _files(build: Build) -> list[Path]:
    return [build.path / name for name in build.manifest.files]


def _named(pattern: re.Pattern[str], paths: Iterable[Path]) -> list[Path]:
    """Libraries first."""
    return sorted((path for path in paths if pattern.match(path.name)), key=lambda path: path.name)


def _constants(path: Path) -> bytes:
    if not head_of(path).startswith(elf.MAGIC):
        return b""
    try:
        with path.open("rb") as file:
            return Elf(file).content(".rodata")
    except (Damaged, OSError):
        return b""


def _holds(constants: bytes, name: str) -> bool:
    """Linkers share the tails of strings, so a name need not follow a NUL."""
    return f"{name}\0".encode(errors="replace") in constants
