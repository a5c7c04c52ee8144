"""A log of any size as clean blocks of UTF-8, each knowing its line number."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

from llamakiln.diagnose.patterns import without_prompts
from llamakiln.findings import BadInput, Fix
from llamakiln.toolbox.files import encoding_of
from llamakiln.toolbox.text import GIB, MIB, plain, size

LARGEST_LOG = 8 * GIB
BLOCK = MIB
_OVERLAP = 32 * 1024
_LINE_HEAD = 1024
_SAMPLE = 4096

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh91AY": bz2.open,
}
_NOT_LOGS = {
    b"GGUF\x02\0": "a model",
    b"GGUF\x03\0": "a model",
    b"\x7fELF": "a program",
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF document",
    b"LPKSHHRH": "a binary journal (read it with journalctl --file)",
}
# What JSON, syslog, `cat -v`, old consoles and compilers in a UTF-8 locale make of the text.
_RESPELLINGS = {
    b"\0": b"",
    b"\r\n": b"\n",
    b"\\u001b": b"\x1b",
    b"\\x1b[": b"\x1b[",
    b"#033[": b"\x1b[",
    b"^[[": b"\x1b[",
    "←[".encode(): b"\x1b[",
    b'{"log":"': b"",
    b'\\"': b'"',
    b"\\u003c": b"<",
    b"\\u003e": b">",
    codecs.BOM_UTF8: b"",
    "\N{NO-BREAK SPACE}".encode(): b" ",
    "‘".encode(): b"'",
    "’".encode(): b"'",
    "“".encode(): b'"',
    "”".encode(): b'"',
}
_COLOUR = re.compile(rb"\x1b(?:\[[0-?]{0,40}[@-~]|\]8;[^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\))")
_JSON_LINE_END = re.compile(rb'\\n"(?:,"stream":"std\w+"[^\n]{0,200}|\})')


@dataclass(frozen=True)
class Block:
    text: bytes
    first_line: int
    repeated: int
    """How many of its first bytes ended the block before, so that no message is cut in two."""
    last: bool


@contextlib.contextmanager
def open_log(path: Path) -> Iterator[BufferedReader]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise BadInput("file-missing", f"There is no log at {path}.", "Check the path.") from None
    except OSError as failure:
        message = f"Cannot read the log {path}: {failure.strerror}."
        raise BadInput("file-unreadable", message, "Check the path and its permissions.") from None
    with file:
        if path.is_file():
            _check_size(path.stat().st_size)
        yield file


def blocks(stream: BufferedReader) -> Iterator[Block]:
    pieces = _pieces(_decoded(_unpacked(stream)))
    tail, first_line = b"", 1
    piece = next(pieces, None)
    while piece is not None:
        text = tail + _cleaned(piece)
        piece = next(pieces, None)
        yield Block(text, first_line, len(tail), last=piece is None)
        tail = _tail(text)
        first_line += text.count(b"\n") - tail.count(b"\n")


def _unpacked(stream: BufferedReader) -> Iterator[bytes]:
    start = stream.peek(16)
    for magic, kind in _NOT_LOGS.items():
        if start.startswith(magic):
            raise BadInput("file-invalid", f"This is {kind}, not a log.", "Name a text file.")
    unpack = next((way for magic, way in _UNPACKERS.items() if start.startswith(magic)), None)
    source, total = unpack(stream) if unpack else stream, 0
    try:
        while chunk := source.read(BLOCK):
            total += len(chunk)
            _check_size(total)
            yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as failure:
        message = "The log cannot be read to its end."
        raise BadInput("file-invalid", message, "Copy it again.", str(failure)) from None


def _check_size(count: int) -> None:
    if count > LARGEST_LOG:
        message = f"The log is over {size(LARGEST_LOG)}."
        raise BadInput("file-invalid", message, Fix.by("explain-end-of-log", "Explain its end."))


def _decoded(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """UTF-8 with LF endings. Other 8-bit encodings pass: every known message is ASCII."""
    first = next(chunks, b"")
    encoding = encoding_of(first[:_SAMPLE])
    decoder = None
    if encoding.startswith("utf_16"):
        decoder = codecs.getincrementaldecoder(encoding)("replace")
    # Elsewhere a bare CR redraws a progress line, and editors do not count it.
    bare_returns = b"\n" not in first[:-2]
    chunk = first
    while chunk:
        text = decoder.decode(chunk).encode() if decoder else chunk
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if bare_returns else text
        chunk = next(chunks, b"")


def _pieces(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Whole lines, except where one line is longer than a block."""
    rest = b""
    for chunk in chunks:
        cut = chunk.rfind(b"\n") + 1 or len(chunk)
        if cut == len(chunk) or len(chunk) < BLOCK // 4:
            yield rest + chunk
            rest = b""
        else:
            yield rest + chunk[:cut]
            rest = chunk[cut:]
    if rest:
        yield rest


def _cleaned(text: bytes) -> bytes:
    for spelling, meaning in _RESPELLINGS.items():
        if spelling[:1] in text:  # far quicker than the search that it saves
            text = text.replace(spelling, meaning)
    return _JSON_LINE_END.sub(b"", _COLOUR.sub(b"", text))


def _tail(text: bytes) -> bytes:
    """The end of a block. A long line keeps its head, which says whose words it holds."""
    cut = max(len(text) - _OVERLAP, 0)
    start = text.rfind(b"\n", 0, cut) + 1
    return text[start : min(start + _LINE_HEAD, cut)] + text[cut:]


def excerpt(
    path: Path,
    line: int | None,
    before: int,
    after: int,
    *,
    longest: int = 1000,
    prompts: bool = True,
) -> tuple[int, list[str]]:
    """The first line's number, and the lines around `line`. Without one, the log's last."""
    kept: deque[tuple[int, bytes]] = deque(maxlen=before + after + 1)
    with open_log(path) as file:
        for block in blocks(file):
            text = block.text if prompts else without_prompts(block.text)
            rows = text.removesuffix(b"\n").split(b"\n")
            if line:
                rows = rows[: max(line + after + 1 - block.first_line, 0)]
            if not rows:
                break
            known = kept[-1][0] + 1 - block.first_line if kept else 0
            start = max(known, len(rows) - before - after - 1)
            kept.extend(
                (number, row[:longest])
                for number, row in enumerate(rows[start:], block.first_line + start)
            )
    wanted = [(number, row) for number, row in kept if not line or number >= line - before]
    return (wanted[0][0] if wanted else 1), [_shown(row) for _, row in wanted]


def _shown(row: bytes) -> str:
    return plain(row.replace(b"\r", b" ").decode(errors="replace")).rstrip()
