"""One executable, library, object or fatbin, and the device code in it, from headers alone."""

import io
import itertools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from llamakiln.cuda import elf, releases
from llamakiln.cuda.architectures import Capability, Suffix, Target
from llamakiln.cuda.compatibility import Image
from llamakiln.cuda.elf import Damaged, Elf, Linkage, read_at
from llamakiln.findings import BadInput
from llamakiln.values import Version

MAGIC = struct.pack("<I", 0xBA55ED50)
MOST_ENTRIES = 1_000_000

_CONTAINER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<HxxIQxxxxIHHIIIQ16x")
_PAIR = struct.Struct("<II")
_PTX, _CUBIN, _LTO, _GROUP = 1, 2, 8, 0x100
_ZSTD, _ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x8000, 0x100000, 0x200000
_LZ4 = 0x2000
_LARGEST_GROUP_TABLE = 1 << 20
_BANNER = re.compile(rb"Cuda compilation tools, release (\d{1,2}\.\d)")
_BANNER_WITHIN = 16 * 1024

# auditwheel renames what it bundles, as in libcublas-1a2b3c4d.so.12.
_NVIDIA_LIBRARY = re.compile(
    r"lib(cublas|cudart|cudadevrt|cudnn|cufft|cufile|cuinj|cupti|curand|cusolver|cusparse|cutensor"
    r"|cudss|custatevec|nccl|npp|nvblas|nvcomp|nvcuvid|nvfatbin|nvinfer|nvjitlink|nvjpeg|nvoptix"
    r"|nvperf|nvrtc|nvshmem|nvtoolsext|nvvm|nvidia-|cuda(debugger)?[.-])|nvshmem_",
    re.IGNORECASE,
)
_RUNTIME = re.compile(r"libcudart(?:-\w+)?\.so\.(\d{1,2})\b")
_INSIDE_CUBLAS = (b"CUBLAS_LOGINFO_DBG", b"CUBLASLT_LOG_LEVEL")


@dataclass(frozen=True)
class Container:
    """What one source file compiled to. The driver picks one image from each container."""

    images: tuple[Image, ...]
    other: tuple[str, ...] = ()
    """Entries that no driver loads, such as lto_86."""


class _Entry(NamedTuple):
    kind: int
    header_size: int
    payload_size: int
    options_offset: int
    minor: int
    major: int
    number: int
    name_offset: int
    name_size: int
    flags: int


class _Kind(NamedTuple):
    """An entry without its sizes."""

    kind: int
    number: int
    flags: int
    major: int
    minor: int


def read_containers(file: IO[bytes], start: int, size: int) -> list[Container]:
    """The containers in these bytes of a file, in order."""
    containers: list[Container] = []
    position, end, entries = start, start + size, 0
    while (position := _after_padding(file, position, end)) < end:
        magic, _, header_size, length = _CONTAINER.unpack(read_at(file, position, _CONTAINER.size))
        if magic != MAGIC or header_size < _CONTAINER.size:
            raise Damaged(f"there is no CUDA container at byte {position}, where one is due")
        first, position = position + header_size, position + header_size + length
        if position > end:
            raise Damaged("a CUDA container runs past the end, so it is probably cut short")
        containers.append(_container(file, first, position))
        entries += 1 + len(containers[-1].images) + len(containers[-1].other)
        if entries > MOST_ENTRIES:
            raise Damaged(f"it holds over {MOST_ENTRIES:,} CUDA images")
    return containers


def _after_padding(file: IO[bytes], position: int, end: int) -> int:
    step = 64
    while position < end:
        chunk = read_at(file, position, min(step, end - position))
        rest = chunk.lstrip(b"\0")
        position += len(chunk) - len(rest)
        if rest:
            break
        step = 1 << 20
    return position


def _container(file: IO[bytes], position: int, end: int) -> Container:
    kinds: list[_Kind] = []
    toolkit: Version | None = None
    for entry, payload in _entries(file, position, end):
        kinds.append(_Kind(entry.kind, entry.number, entry.flags, entry.major, entry.minor))
        if not toolkit and entry.kind in (_PTX, _CUBIN):
            toolkit = _toolkit(file, entry, payload)
        if len(kinds) > MOST_ENTRIES:
            raise Damaged(f"it holds over {MOST_ENTRIES:,} CUDA images")
    return _container_of(tuple(kinds), toolkit)


@lru_cache(maxsize=64)  # a library's containers are nearly all alike
def _container_of(kinds: tuple[_Kind, ...], toolkit: Version | None) -> Container:
    others = (entry for entry in kinds if entry.kind not in (_PTX, _CUBIN))
    return Container(
        tuple(_image(entry, toolkit) for entry in kinds if entry.kind in (_PTX, _CUBIN)),
        tuple(f"lto_{one.number}" if one.kind == _LTO else f"unknown_{one.kind}" for one in others),
    )


def _entries(file: IO[bytes], position: int, end: int) -> Iterator[tuple[_Entry, int]]:
    """Each entry and where its payload starts. A group is replaced by its members."""
    while position < end:
        entry = _Entry(*_ENTRY.unpack(read_at(file, position, _ENTRY.size)))
        payload = position + entry.header_size
        if entry.header_size < _ENTRY.size or payload + entry.payload_size > end:
            raise Damaged(f"the CUDA image at byte {position} does not fit its container")
        if entry.kind == _GROUP:
            header = read_at(file, position, min(entry.header_size, _LARGEST_GROUP_TABLE))
            yield from ((member, payload) for member in _members(entry, header))
        else:
            yield entry, payload
        position = payload + entry.payload_size


def _members(group: _Entry, header: bytes) -> Iterator[_Entry]:
    """What nvcc --concat compressed together. Their size fields point into the shared payload."""
    try:
        count, _ = _PAIR.unpack_from(header, group.options_offset)
        position = group.options_offset + _PAIR.size
        for _ in range(count):
            member = _Entry(*_ENTRY.unpack_from(header, position))
            yield member._replace(flags=member.flags | group.flags & (_ZSTD | _LZ4), payload_size=0)
            ends = [_ENTRY.size]
            if member.name_offset:
                ends.append(member.name_offset + member.name_size + 1)
            if member.options_offset:
                ends.append(sum(_PAIR.unpack_from(header, position + member.options_offset)) + 1)
            position += (max(ends) + 7) // 8 * 8
    except struct.error:
        raise Damaged("a group of CUDA images is cut short") from None


def _image(entry: _Kind, toolkit: Version | None) -> Image:
    if not 10 <= entry.number <= 999:
        raise Damaged(f"it names the impossible architecture {entry.number}")
    suffix: Suffix = (
        "a" if entry.flags & _ARCH_SPECIFIC else "f" if entry.flags & _FAMILY_SPECIFIC else ""
    )
    is_ptx = entry.kind == _PTX
    return Image(
        kind="ptx" if is_ptx else "sass",
        target=Target(Capability.from_number(entry.number), suffix),
        isa=Version.of(entry.major, entry.minor) if is_ptx else None,
        toolkit=toolkit,
        needs_decompression=bool(entry.flags & _ZSTD),
    )


def _toolkit(file: IO[bytes], entry: _Entry, payload: int) -> Version | None:
    """The major version of the toolkit that made an entry, where the entry shows it."""
    if entry.kind == _PTX:
        isa = Version.of(entry.major, entry.minor)
        release = releases.release_with_isa(isa)
        return Version.of(release.version.major) if release and release.ptx_isa == isa else None
    if (entry.major, entry.minor) != (1, 8):
        return None
    # Cubin format 1.8 came with Blackwell in CUDA 12.8, and to older chips only with CUDA 13.
    if entry.number < 100:
        return Version.of(13)
    if not entry.flags & (_ZSTD | _LZ4):
        banner = _BANNER.search(read_at(file, payload, min(entry.payload_size, _BANNER_WITHIN)))
        return Version.of(Version.parse(banner[1].decode()).major) if banner else None
    return None


@dataclass(frozen=True)
class Binary:
    path: Path
    """For a member of a wheel or an archive, its name there."""
    containers: tuple[Container, ...] = ()
    """Its own, which are the ones to judge."""
    nvidia: tuple[Container, ...] = ()
    """Those of NVIDIA's libraries, which are uneven by design."""
    arch: str | None = None
    linkage: Linkage = field(default_factory=Linkage)


def is_nvidia_library(name: str) -> bool:
    return bool(_NVIDIA_LIBRARY.match(name))


def is_binary(head: bytes) -> bool:
    return head.startswith((elf.MAGIC, MAGIC))


def head_of(path: Path) -> bytes:
    """Enough of a file to tell its kind. Nothing for a folder, a pipe or an unreadable file."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(8)
    except OSError:
        pass
    return b""


def damaged(path: Path, failure: object) -> BadInput:
    fix = "Download, copy or build it again."
    return BadInput("file-invalid", f"{path} is damaged: {failure}.", fix)


def read_binary(path: Path) -> Binary:
    with path.open("rb") as file:
        return read_stream(file, path)


def read_stream(file: IO[bytes], path: Path) -> Binary:
    try:
        if elf.read_at(file, 0, 4) == MAGIC:
            containers = read_containers(file, 0, file.seek(0, io.SEEK_END))
            return Binary(path, tuple(containers))
        return _read_elf(file, path)
    except Damaged as failure:
        raise damaged(path, failure) from None


def _read_elf(file: IO[bytes], path: Path) -> Binary:
    program = Elf(file)
    if not program.sections:
        raise Damaged("it has no section table, so its device code cannot be found")
    linkage = program.linkage
    # Beside .nv_fatbin, the relocatable section holds only leftovers from before the link.
    section = program.section(".nv_fatbin") or program.section("__nv_relfatbin")
    found = read_containers(file, section.offset, section.size) if section else []
    containers = tuple(_with_runtime(found, linkage))
    is_nvidias = is_nvidia_library(path.name) or is_nvidia_library(linkage.soname or "")
    own = 0 if is_nvidias else _own_count(containers, program)
    return Binary(path, containers[:own], containers[own:], program.arch, linkage)


def _with_runtime(containers: list[Container], linkage: Linkage) -> list[Container]:
    """The runtime that a binary links says which major version of the driver it needs."""
    major = next(filter(None, map(_RUNTIME.match, linkage.needed)), None)
    if not major:
        return containers
    toolkit = Version.parse(major[1])
    stamped = {
        one: replace(one, images=tuple(replace(image, toolkit=toolkit) for image in one.images))
        for one in set(containers)
    }
    return [stamped[container] for container in containers]


def _own_count(containers: tuple[Container, ...], program: Elf) -> int:
    """How many come before a statically linked cuBLAS, which the linker puts after its callers."""
    names = ({image.name for image in container.images} for container in containers)
    alike = next((len(list(run)) for _, run in itertools.groupby(names)), 0)
    if alike == len(containers) or any("libcublas" in name for name in program.linkage.needed):
        return len(containers)
    return alike if any(map(program.mentions, _INSIDE_CUBLAS)) else len(containers)
