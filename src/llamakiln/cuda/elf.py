"""What an ELF file says about itself: its sections, and the libraries that it asks for."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO

from llamakiln.toolbox.text import MIB

MAGIC = b"\x7fELF"
MOST_SECTIONS = 1_000_000
LARGEST_TABLE = 256 * MIB

_LONGEST_STRING = 64 * 1024
_CHUNK = 4 * MIB
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_NO_BITS = 8
_HEADER_BYTES = 64
_IN_FIRST_SECTION = 0xFFFF
_ARCHES = {3: "i386", 21: "ppc64le", 40: "arm", 62: "x86_64", 183: "aarch64", 190: "cuda"}


class Damaged(ValueError):
    """A binary that contradicts itself. The message is the end of a sentence."""


@dataclass(frozen=True)
class Section:
    name: str
    address: int
    offset: int
    size: int


@dataclass(frozen=True)
class Linkage:
    needed: tuple[str, ...] = ()
    soname: str | None = None
    search_path: str = ""
    search_path_offset: int | None = None
    """Where in the file that string is."""
    is_runpath: bool = True
    """False for the older RPATH, which outranks LD_LIBRARY_PATH and is inherited."""


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    data = file.read(size)
    if len(data) < size:
        raise Damaged("it ends too soon")
    return data


class Elf:
    """Reads only what is asked for, so a 1 GB library costs as little as a small one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        header = read_at(file, 0, min(self._size, _HEADER_BYTES))
        if len(header) < _HEADER_BYTES or not re.match(MAGIC + rb"[\1\2]{2}", header):
            raise Damaged("its ELF header is not valid, or the file is cut short")
        self._wide, self._order = header[4] == 2, "<" if header[5] == 1 else ">"
        machine, _, _, table, count, names_index = next(self._unpack(header, "18xH4xNNN12xHH"))
        self.arch = _ARCHES.get(machine, f"ELF machine {machine}")
        self.sections = self._read_sections(table, count, names_index) if table else []

    def _section_rows(self, offset: int, count: int) -> list[tuple[int, ...]]:
        table = self._read(offset, count * (64 if self._wide else 40))
        return list(self._unpack(table, "IINNNNIINN"))

    def _unpack(self, data: bytes, layout: str) -> Iterator[tuple[int, ...]]:
        """The rows of a table. In a layout, N is a word of the file's own width."""
        row = struct.Struct(self._order + layout.replace("N", "Q" if self._wide else "I"))
        return row.iter_unpack(data[: len(data) - len(data) % row.size])

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size or size > LARGEST_TABLE:
            raise Damaged("a table lies beyond its end, so it is probably cut short")
        return read_at(self._file, offset, size)

    def _read_sections(self, offset: int, count: int, names_index: int) -> list[Section]:
        # Numbers too large for the header stand in the first row.
        large_count, large_index = self._section_rows(offset, 1)[0][5:7]
        count = count or large_count
        if names_index == _IN_FIRST_SECTION:
            names_index = large_index
        if count > MOST_SECTIONS or names_index >= count:
            raise Damaged("its section table is not valid")
        rows = self._section_rows(offset, count)
        names = self._read(*rows[names_index][4:6])
        sections = []
        for name, kind, _flags, address, start, size, *_ in rows[1:]:
            if kind == _NO_BITS:
                continue
            if start + size > self._size:
                raise Damaged("a section lies beyond its end, so it is probably cut short")
            sections.append(Section(_string(names, name, 256), address, start, size))
        return sections

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def content(self, name: str) -> bytes:
        section = self.section(name)
        return self._read(section.offset, section.size) if section else b""

    def mentions(self, text: bytes) -> bool:
        """Whether its constants hold these bytes."""
        section = self.section(".rodata")
        if not section:
            return False
        end = section.offset + section.size
        return any(
            text in self._read(start, min(_CHUNK + len(text), end - start))
            for start in range(section.offset, end, _CHUNK)
        )

    @cached_property
    def linkage(self) -> Linkage:
        strings = self.section(".dynstr")
        if not strings:
            return Linkage()
        entries: dict[int, list[int]] = {}
        for tag, value in self._unpack(self.content(".dynamic")[:MIB], "NN"):
            if not tag:
                break
            entries.setdefault(tag, []).append(value)

        def texts(tag: int) -> list[str]:
            return [self._string_in(strings, start) for start in entries.get(tag, ())]

        path_tag = _RUNPATH if _RUNPATH in entries else _RPATH
        has_path = path_tag in entries
        return Linkage(
            needed=tuple(texts(_NEEDED)),
            soname=next(iter(texts(_SONAME)), None),
            search_path=texts(path_tag)[0] if has_path else "",
            search_path_offset=strings.offset + entries[path_tag][0] if has_path else None,
            is_runpath=path_tag == _RUNPATH or not has_path,
        )

    def _string_in(self, table: Section, start: int) -> str:
        if start >= table.size:
            raise Damaged("its list of libraries is not valid")
        return _string(self._read(table.offset + start, min(_LONGEST_STRING, table.size - start)))

    def functions(self, prefix: str, length: int) -> dict[str, bytes]:
        """The first bytes of each function that it defines under this prefix."""
        text, found = self.section(".text"), {}
        if not text or not self._wide:
            return {}
        for symbols, strings in ((".dynsym", ".dynstr"), (".symtab", ".strtab")):
            names, wanted = self.content(strings), prefix.encode()
            for name, _, _, _, address, size in self._unpack(self.content(symbols), "IBBHNN"):
                if names.startswith(wanted, name) and 0 <= address - text.address < text.size:
                    start = text.offset + address - text.address
                    found[_string(names, name)] = self._read(start, min(size, length))
        return found


def _string(table: bytes, start: int = 0, longest: int = _LONGEST_STRING) -> str:
    return table[start : start + longest].partition(b"\0")[0].decode(errors="surrogateescape")
