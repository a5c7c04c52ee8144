"""Which small files can be compiled as one, so that their headers are read once."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from llamakiln.builder.tailoring.source_text import LOCAL_INCLUDE, code_of, without_literals

# Larger batches would save little more, and keep the other cores waiting.
_SMALL_BYTES, _BATCH_BYTES, _BATCH_FILES = 32_000, 100_000, 16

_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*(?:define|undef)[ \t]+(\w+)", re.MULTILINE)
_GUARD = re.compile(r"\s*#\s*(pragma once|ifndef)")
_CHANGES_WHAT_FOLLOWS = re.compile(
    r"\busing\s+namespace\b|#\s*pragma\s+(?!once|unroll)|#\s*include\s*<(cub|thrust)/"
)
_NAMESPACE = re.compile(r"\b(namespace[\s\w:]*|extern\s*)$")
_TEMPLATE_HEAD = re.compile(r"\btemplate\s*<[^<>]*(<[^<>]*>[^<>]*)*>|\b__\w+__\s*\(\)")
_FILE_ONLY = re.compile(r"\b(static|inline|constexpr|typedef|using|__global__|__device__)\b")
_DECLARED = re.compile(
    r"\b(?:struct|class|union|enum(?: class)?)\s+(\w+)\s*(?::|final|$)|(\w+)\s*(?:\(\)|=|\[|$)"
)
_KEYWORDS = {
    "const",
    "noexcept",
    "operator",
    "static_assert",
    "decltype",
    "void",
    "struct",
    "float",
    "int",
}


@dataclass(frozen=True)
class _Text:
    """One source file or header."""

    includes: list[Path]
    names: set[str]
    """What it declares outside any function, and the linker would not keep apart."""
    macros: set[str]
    """Those of them that may be defined twice."""
    words: set[str]
    is_guarded: bool
    changes_what_follows: bool


@dataclass(frozen=True)
class _File:
    path: Path
    own_names: set[str]
    header_names: set[str]
    words: set[str]
    """Its own, and its headers'."""

    def would_disturb(self, other: "_File") -> bool:
        return not other.words.isdisjoint(self.own_names | self.header_names - other.header_names)


def batches_of(paths: Iterable[Path]) -> list[list[Path]]:
    """No file in a batch uses a name that another declares, so each means what it did alone."""
    batches: list[list[_File]] = []
    read = functools.cache(_read)
    for path in sorted(paths):
        if path.stat().st_size > _SMALL_BYTES or not (file := _with_headers(path, read)):
            continue
        home = next((batch for batch in batches if _has_room(batch, file)), None)
        if home is None:
            batches.append([file])
        else:
            home.append(file)
    return [[file.path for file in batch] for batch in batches if len(batch) > 1]


def _has_room(batch: list[_File], file: _File) -> bool:
    size = sum(one.path.stat().st_size for one in (*batch, file))
    if len(batch) == _BATCH_FILES or size > _BATCH_BYTES:
        return False
    return not any(file.would_disturb(one) or one.would_disturb(file) for one in batch)


def _with_headers(path: Path, read: Callable[[Path], _Text]) -> _File | None:
    reached = [path]
    for one in reached:
        reached += [header for header in dict.fromkeys(read(one).includes) if header not in reached]
    text, *headers = map(read, reached)
    # A header without a guard is read again for each file, as if it were a part of it.
    own = [text, *(one for one in headers if not one.is_guarded)]
    if any(one.changes_what_follows for one in own):
        return None
    return _File(
        path,
        text.names.union(*(one.names - one.macros for one in own)),
        set().union(*(one.names for one in headers)),
        text.words.union(*(one.words for one in headers)),
    )


def _read(path: Path) -> _Text:
    """Headers are looked for beside it, and in the folder above."""
    written = code_of(path)
    places = (
        [folder / name for folder in path.parents[:2]] for name in LOCAL_INCLUDE.findall(written)
    )
    found = (next(filter(Path.is_file, choices), None) for choices in places)
    code = without_literals(written)
    macros = set(_DEFINE.findall(code))
    return _Text(
        includes=[header.resolve() for header in found if header],
        names=macros | _declared(_DIRECTIVE.sub("", code)),
        macros=macros,
        words=set(re.findall(r"\w+", code)),
        is_guarded=bool(_GUARD.match(code)),
        changes_what_follows=bool(_CHANGES_WHAT_FOLLOWS.search(code)),
    )


def _declared(code: str) -> set[str]:
    """All but the functions that other files may call, which the linker keeps apart already."""
    names: set[str] = set()
    for statement, is_hidden in _outer_statements(code):
        statement = _TEMPLATE_HEAD.sub(" ", statement).strip()
        declared = _DECLARED.search(statement)
        is_function = declared and declared[0].endswith("()")
        if declared and (is_hidden or not is_function or _FILE_ONLY.search(statement)):
            is_member = statement[: declared.start()].endswith("::")
            names |= set() if is_member else {declared[1] or declared[2]}
    return names - _KEYWORDS


def _outer_statements(code: str) -> Iterable[tuple[str, bool]]:
    """With bodies and parameters left out, and whether each is in a namespace with no name."""
    statement, depth, namespaces = "", 0, list[bool]()
    for token in re.findall(r"[(){};]|[^(){};]+", code):
        if depth:
            depth += (token in "({") - (token in ")}")
        elif token == "(":
            statement, depth = f"{statement}()", 1
        elif token == "{" and (opening := _NAMESPACE.search(statement)):
            namespaces.append(opening[0].strip() == "namespace")
            statement = ""
        elif token == "}":
            del namespaces[-1:]
        elif token in "{;":
            yield statement, any(namespaces)
            statement, depth = "", int(token == "{")
        else:
            statement += token
