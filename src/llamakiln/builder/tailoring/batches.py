"""Which small files can be compiled as one, so that their headers are read once."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from llamakiln.builder.tailoring.source_text import LOCAL_INCLUDE, code_of, without_literals

# Larger batches would save little more, and keep the other cores waiting.
_BATCH_BYTES = {".cu": 120_000, ".cpp": 320_000}
_BATCH_FILES = 24

_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*(?:define|undef)[ \t]+(\w+)", re.MULTILINE)
_GUARD = re.compile(r"\s*#\s*(pragma once|ifndef)")
_LASTING = re.compile(
    r"\busing namespace [\w:]+|#\s*pragma (?!once|unroll|warning|\w+ diagnostic).*|<(?:cub|thrust)/"
)
_NAMESPACE = re.compile(r"\b(namespace[\s\w:]*|extern\s*)$")
_NO_PART_OF_A_NAME = re.compile(r"\btemplate\s*<[^<>]*(<[^<>]*>[^<>]*)*>|\b__\w+__\s*\(\)")
_DECLARES_NOTHING = re.compile(r"(using namespace|static_assert)\b.*|(struct|class) \w+;")
_DECLARED = re.compile(r"([\w:]+)\s*(\(\)|=|\[|;|\{|:(?!:)|final\b)")
_NOT_FOR_THE_LINKER = re.compile(r"\b(static|inline|constexpr|typedef|__global__|__device__)\b")
_FOR_WINDOWS = {"NOMINMAX", "WIN32_LEAN_AND_MEAN"}


@dataclass(frozen=True)
class _Text:
    """One source file or header."""

    includes: list[Path]
    names: set[str]
    """What it declares outside any function, and the linker would not keep apart."""
    macros: set[str]
    words: set[str]
    is_guarded: bool
    lasting: set[str]
    """Directives that go on to affect whatever is compiled after it."""


@dataclass(frozen=True)
class _File:
    path: Path
    names: set[str]
    words: set[str]
    lasting: set[str]
    header_names: set[str]
    header_words: set[str]

    def would_disturb(self, other: "_File") -> bool:
        """What the headers of both hold is read once, before either, so it cannot matter."""
        return bool(
            self.lasting - other.lasting
            or self.names & (other.words | (other.header_words - self.header_words))
            or (self.header_names - other.header_names) & other.words
        )


def batches_of(paths: Iterable[Path]) -> list[list[Path]]:
    """No file in a batch uses a name that another brings in, so each means what it did alone."""
    batches: list[list[_File]] = []
    read = functools.cache(_read)
    for path in sorted(paths):
        file = _with_headers(path, read)
        if home := next((batch for batch in batches if _can_join(file, batch)), None):
            home.append(file)
        else:
            batches.append([file])
    return [[file.path for file in batch] for batch in batches if len(batch) > 1]


def _can_join(file: _File, batch: list[_File]) -> bool:
    size = sum(one.path.stat().st_size for one in (*batch, file))
    if len(batch) == _BATCH_FILES or size > _BATCH_BYTES[file.path.suffix]:
        return False
    return not any(file.would_disturb(one) or one.would_disturb(file) for one in batch)


def _with_headers(path: Path, read: Callable[[Path], _Text]) -> _File:
    reached = [path]
    for one in reached:
        reached += [header for header in dict.fromkeys(read(one).includes) if header not in reached]
    text, *headers = map(read, reached)
    # A header without a guard is read again for each file, as if it were a part of it.
    own = [text, *(one for one in headers if not one.is_guarded)]
    return _File(
        path,
        names=text.macros.union(*(one.names for one in own)),
        words=set().union(*(one.words for one in own)),
        lasting=set().union(*(one.lasting for one in own)),
        header_names=set().union(*(one.names | one.macros for one in headers)),
        header_words=set().union(*(one.words for one in headers)),
    )


def _read(path: Path) -> _Text:
    written = code_of(path)
    code = without_literals(written)
    is_guarded = bool(_GUARD.match(code))
    return _Text(
        includes=list(_included(path, written)),
        names=set(_declared(_DIRECTIVE.sub("", code), in_namespaces_too=not is_guarded)),
        macros=set(_DEFINE.findall(code)) - _FOR_WINDOWS,
        words=set(re.findall(r"\w+", code)),
        is_guarded=is_guarded,
        lasting=set(_LASTING.findall(code)),
    )


def _included(path: Path, code: str) -> Iterator[Path]:
    """The headers beside it, or in the folder above."""
    for name in LOCAL_INCLUDE.findall(code):
        places = [folder / name for folder in path.parents[:2] if (folder / name).is_file()]
        yield from (place.resolve() for place in places[:1])


def _declared(code: str, *, in_namespaces_too: bool) -> Iterator[str]:
    for statement, namespaces in _outer_statements(code):
        statement = " ".join(_NO_PART_OF_A_NAME.sub(" ", statement).split())
        declared = _DECLARED.search(statement)
        if not declared or "::" in declared[1] or _DECLARES_NOTHING.fullmatch(statement):
            continue
        is_hidden = "namespace" in namespaces or _NOT_FOR_THE_LINKER.search(statement)
        is_named = any(one.startswith("namespace ") for one in namespaces)
        if (is_hidden or declared[2] != "()") and (in_namespaces_too or not is_named):
            yield declared[1]


def _outer_statements(code: str) -> Iterator[tuple[str, list[str]]]:
    """Each up to its body, without parameters, and with the namespaces around it."""
    statement, depth, namespaces = "", 0, list[str]()
    for token in re.findall(r"[(){};]|[^(){};]+", code):
        if depth:
            depth += (token in "({") - (token in ")}")
        elif token == "(":
            statement, depth = f"{statement}()", 1
        elif token == "{" and (opening := _NAMESPACE.search(statement)):
            statement, namespaces = "", [*namespaces, opening[0].strip()]
        elif token == "}":
            namespaces = namespaces[:-1]
        elif token in "{;":
            yield statement + token, namespaces
            statement, depth = "", int(token == "{")
        else:
            statement += token
