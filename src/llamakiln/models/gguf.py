"""The header of one GGUF file. Weights are never read, and a vocabulary is only stepped over."""

import bisect
import contextlib
import math
import os
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from llamakiln.findings import BadInput, Fix
from llamakiln.models.tensor_types import IK_TENSOR_TYPES, TENSOR_TYPES
from llamakiln.toolbox.text import MIB, size

MAX_HEADER_BYTES = 256 * MIB
MAX_KEYS = 16_384
MAX_TENSORS = 131_072
MAX_STRINGS = 4_000_000
_MAX_NAME_BYTES = 4096
_KEPT_ITEMS = 1024  # a value for each layer is kept; a value for each token is not
_SMALLEST_READ, _LARGEST_READ = 128 * 1024, 16 * MIB
_USUAL_STRING = 18  # bytes for a token or a merge, with its length
_SAMPLE = 256

_STRING, _ARRAY = 8, 9
_NUMBER_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_DOWNLOAD_AGAIN = "Download it again."


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str
    size: int


@dataclass(frozen=True)
class Skipped:
    """An array that was too long to keep."""

    count: int


@dataclass(frozen=True, eq=False)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    file_bytes: int


ReadAt = Callable[[int, int], bytes]
"""From an offset and a count to those bytes of a file."""
Vocabularies = dict[tuple[int, bytes], tuple[int, bytes]]
"""Long lists of strings met before: from their count and start to their length and ending."""


class _Damaged(Exception):
    """Its text completes the sentence "The file is damaged: …"."""


class _CutShort(Exception):
    """The file ends before the header does, or before the byte given."""


class _Cursor:
    """Reads a file through a window, so that what is stepped over need not be fetched."""

    def __init__(self, read_at: ReadAt, file_size: int, vocabularies: Vocabularies) -> None:
        self._read_at, self._vocabularies, self.file_size = read_at, vocabularies, file_size
        self._window, self._window_start = b"", 0
        self._strings = self.at = 0

    def _check_end(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise _Damaged(f"its header claims to be over {size(MAX_HEADER_BYTES)} long")
        if end > self.file_size:
            raise _CutShort

    def _reach(self, count: int, likely: int = 0) -> int:
        """The cursor's place in a window that holds `count` more bytes."""
        place = self.at - self._window_start
        if place >= 0 and place + count <= len(self._window):
            return place
        self._check_end(self.at + count)
        held = self._window[place:] if place >= 0 else b""
        wanted = max(count, _SMALLEST_READ, min(likely, _LARGEST_READ))
        start, end = self.at + len(held), min(self.at + wanted, self.file_size)
        self._window, self._window_start = held + self._read_at(start, end - start), self.at
        if len(self._window) < count:
            raise _CutShort
        return 0

    def skip(self, count: int) -> None:
        self.at += count
        self._check_end(self.at)

    def peek(self, most: int) -> bytes:
        place = self._reach(min(most, self.file_size - self.at))
        return self._window[place : place + most]

    def take(self, count: int) -> bytes:
        place = self._reach(count)
        self.at += count
        return self._window[place : place + count]

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        (length,) = self.numbers("Q")
        _check_count(length, limit, "bytes in one string")
        return self.take(length).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        """A model's quants share their vocabulary, so its end is looked for where it was before."""
        self._strings += count
        _check_count(self._strings, MAX_STRINGS, "strings")
        if count <= _KEPT_ITEMS:
            return self._walk_strings(count)
        start, which = self.at, (count, self.peek(_SAMPLE))
        length, ending = self._vocabularies.get(which, (0, b""))
        if ending and start + length <= self.file_size and self._end_at(start + length) == ending:
            return None
        self.at = start
        self._walk_strings(count)
        self._vocabularies[which] = self.at - start, self._end_at(self.at)
        return None

    def _end_at(self, end: int) -> bytes:
        self.at = end - _SAMPLE
        return self.take(_SAMPLE)

    def _walk_strings(self, left: int) -> None:
        """The one hot loop: a large vocabulary and its merges are most of a million strings."""
        length_at = _LENGTH.unpack_from
        while left:
            place = first = self._reach(8, likely=left * _USUAL_STRING)
            window = self._window
            with contextlib.suppress(struct.error, OverflowError):  # the window's end
                while left:
                    place += 8 + length_at(window, place)[0]
                    left -= 1
            self.skip(place - first)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_number_code(kind))[0]
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            self.skip_strings(count)
            return Skipped(count)
        code = _number_code(kind)
        if count <= _KEPT_ITEMS:
            return self.numbers(f"{count}{code}")
        self.skip(count * struct.calcsize(code))
        return Skipped(count)


def _number_code(kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise _Damaged(f"it holds a value of the unknown type {kind}")
    return _NUMBER_CODES[kind]


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise _Damaged(f"it claims {count:,} {what}, where the limit is {limit:,}")


def bad_model(message: str, fix: str = _DOWNLOAD_AGAIN, evidence: str = "") -> BadInput:
    return BadInput("model-file-bad", message, fix, evidence)


def file_status(path: Path) -> os.stat_result:
    """The status of a regular file. Opening anything else, such as a pipe, could wait for ever."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        fix = Fix.by("list-models", "Check the path, or see the models on this machine.")
        raise BadInput("model-file-missing", f"There is no model file at {path}.", fix) from None
    except OSError as failure:
        raise _unreadable(path, failure) from None
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise bad_model(f"{path} is {what}.", "Name a .gguf file.")
    return status


def _unreadable(path: Path, failure: OSError) -> BadInput:
    message = f"Cannot read the model {path}: {failure.strerror}."
    return BadInput("file-unreadable", message, "Check the path and its permissions.")


def read_header(path: Path) -> Header:
    """A whole, sound file's header. Anything else is refused with what is wrong."""
    file_size = file_status(path).st_size
    try:
        with path.open("rb") as file:
            descriptor = file.fileno()
            return parse_header(path, file_size, lambda at, n: os.pread(descriptor, n, at), {})
    except OSError as failure:
        raise _unreadable(path, failure) from None


def parse_header(
    path: PurePath, file_size: int, read_at: ReadAt, vocabularies: Vocabularies
) -> Header:
    """Of a file that may be anywhere. `path` only names it, and `vocabularies` is added to."""
    cursor = _Cursor(read_at, file_size, vocabularies)
    try:
        _check_kind(path, cursor.peek(64))
        return _parse(cursor)
    except _Damaged as damage:
        raise bad_model(f"{path} is damaged: {damage}.") from None
    except _CutShort as cut:
        evidence = f"It has {file_size:,} bytes and " + (
            f"its tensors need {cut.args[0]:,}." if cut.args else "ends inside its header."
        )
        fix = "Let the download finish, or download it again."
        raise bad_model(f"{path} is truncated.", fix, evidence) from None


def _check_kind(path: PurePath, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        what, fix = _instead_of_gguf(start)
        raise bad_model(f"{path} is {what}, not a GGUF model.", fix)
    if len(start) < 8:
        raise _CutShort
    version = int.from_bytes(start[4:8], "little")
    if int.from_bytes(start[4:8], "big") in (2, 3):
        raise bad_model(f"{path} is a big-endian GGUF file.", "Download the little-endian one.")
    if version not in (2, 3):
        message = f"{path} is in GGUF version {version}; versions 2 and 3 can be read."
        raise bad_model(message, "Download a current conversion of the model.")


def _instead_of_gguf(start: bytes) -> tuple[str, str]:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer", "Fetch the real file with: git lfs pull"
    if not start:
        return "an empty file", _DOWNLOAD_AGAIN
    if text.lower().startswith((b"<!doctype", b"<html")):
        return "a web page", "Download from the /resolve/ address, not the /blob/ one."
    if start[8:10] == b'{"':
        return "a safetensors file", "Convert it with llama.cpp's convert_hf_to_gguf.py."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "in the old GGML format", "Download a GGUF conversion of the model."
    return "some other kind of file", "Check that this is the file you meant."


def _parse(cursor: _Cursor) -> Header:
    _, _, tensor_count, key_count = cursor.numbers("IIQQ")
    _check_count(tensor_count, MAX_TENSORS, "tensors")
    _check_count(key_count, MAX_KEYS, "metadata keys")
    metadata = {}
    for _ in range(key_count):
        key = cursor.string(_MAX_NAME_BYTES)
        if not key or key in metadata:
            raise _Damaged("a metadata key is empty or repeated")
        metadata[key] = cursor.value(*cursor.numbers("I"))
    entries = [_tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
        raise _Damaged("its alignment is not a power of two")
    data_start = cursor.at + -cursor.at % alignment
    tensors = _sized(entries, data_start, cursor.file_size, alignment)
    return Header(metadata, tensors, cursor.file_size)


_Entry = tuple[str, tuple[int, ...], int, int]


def _tensor_entry(cursor: _Cursor) -> _Entry:
    name = cursor.string(_MAX_NAME_BYTES)
    (dimensions,) = cursor.numbers("I")
    _check_count(dimensions, 4, "dimensions for one tensor")
    if not name:
        raise _Damaged("a tensor has no name")
    *shape, kind, offset = cursor.numbers(f"{dimensions}QIQ")
    _check_count(math.prod(shape), 1 << 48, "values in one tensor")
    return name, tuple(shape), kind, offset


def _sized(entries: list[_Entry], data_start: int, file_size: int, step: int) -> tuple[Tensor, ...]:
    """A tensor of an unknown type reaches as far as the next. `step` is their alignment."""
    offsets = sorted(offset for *_, offset in entries)
    tensors, end = [], 0
    for name, shape, kind, offset in entries:
        after = bisect.bisect_right(offsets, offset)
        room = (offsets[after] if after < len(offsets) else file_size - data_start) - offset
        known = TENSOR_TYPES.get(kind) or IK_TENSOR_TYPES.get(kind)
        size = known.size(math.prod(shape), math.prod(shape[1:])) if known else 0
        # Another fork may have given one of ik_llama.cpp's numbers to a type of its own.
        differs = kind in IK_TENSOR_TYPES and after < len(offsets) and not 0 <= room - size < step
        if known and not differs:
            tensor = Tensor(name, shape, known.name, size)
        else:
            tensor = Tensor(name, shape, f"type {kind}", max(room, 1))
        tensors.append(tensor)
        end = max(end, data_start + offset + tensor.size)
    if end > file_size:
        raise _CutShort(end)
    return tuple(tensors)
