"""From any path that a user might name to the binaries that it stands for."""

import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from llamakiln.cuda import loader
from llamakiln.cuda.binaries import (
    Binary,
    damaged,
    head_of,
    is_binary,
    is_nvidia_library,
    read_binary,
    read_stream,
)
from llamakiln.cuda.loader import Loaded
from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.toolbox.text import GIB, MIB, size

ZIP_MAGIC = b"PK"
AR_MAGIC = b"!<arch>\n"
LARGEST_UNPACKED = 32 * GIB
LARGEST_OBJECT = 1 * GIB

_IN_MEMORY = 16 * MIB
_AR_HEADER = 60
_ZIP_FAILURES = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,  # an unknown compression method
    RuntimeError,  # encryption
    ValueError,
)

Kind = Literal["binary", "folder", "wheel", "pytorch"]

MOST_FILES = 500_000

# CMakeFiles holds CMake's own test programs, built for nvcc's default architecture.
_SKIPPED_FOLDERS = {"CMakeFiles", ".git", "__pycache__", "stubs"}
_TORCH_FOLDERS = (
    "torch",
    "site-packages/torch",
    "lib/python3*/site-packages/torch",
    "lib/python3*/dist-packages/torch",
)
_KINDS = "Name an executable, a library, an object, a fatbin, a wheel or a folder."


def read_wheel(path: Path) -> list[Binary]:
    """Members are unpacked one at a time into a nameless file, never under their own names."""
    try:
        with zipfile.ZipFile(path) as wheel:
            members = [member for member in wheel.infolist() if not member.is_dir()]
            _check_members(path, members)
            binaries = [one for member in members if (one := _read_member(wheel, member))]
    except _ZIP_FAILURES as failure:
        raise damaged(path, str(failure).rstrip(".") or "it ends too soon") from None
    if not binaries and any(one.filename.endswith((".dll", ".pyd", ".exe")) for one in members):
        message = f"{path} is for Windows, and only Linux binaries can be read."
        raise BadInput("file-unsupported", message, "Inspect the manylinux wheel instead.")
    return binaries


def _check_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if sum(member.file_size for member in members) > LARGEST_UNPACKED:
        message = f"{path} unpacks to over {size(LARGEST_UNPACKED)}, too large for a wheel."
        raise BadInput("file-invalid", message, "Check that this is the file you meant.")
    if any(member.header_offset < 0 for member in members):
        raise damaged(path, "its table of contents is not valid")


def _read_member(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> Binary | None:
    with wheel.open(member) as packed:
        head = packed.read(8)
        if not is_binary(head):
            return None
        if member.file_size > _IN_MEMORY:
            _check_room(member)
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as unpacked:
            unpacked.write(head)
            shutil.copyfileobj(packed, unpacked, MIB)
            return read_stream(unpacked, Path(member.filename))


def _check_room(member: zipfile.ZipInfo) -> None:
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < member.file_size:
        message = f"Reading {member.filename} needs {size(member.file_size)} free in {folder}."
        raise Refused("disk-full", message, "Set TMPDIR to a folder on a larger disk.")


def read_static_library(path: Path) -> Binary:
    """All of its objects, as one binary."""
    objects = [read_stream(io.BytesIO(data), path) for data in _objects(path)]
    own = tuple(container for one in objects for container in one.containers)
    nvidias = tuple(container for one in objects for container in one.nvidia)
    whole = Binary(path, own, nvidias)
    if is_nvidia_library(path.name):
        return replace(whole, containers=(), nvidia=whole.containers + whole.nvidia)
    return whole


def _objects(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(len(AR_MAGIC))
        while header := file.read(_AR_HEADER):
            length = header[48:58].strip()
            if not (header[58:] == b"`\n" and length.isdigit() and int(length) <= LARGEST_OBJECT):
                raise damaged(path, "a member's header is not valid")
            data = file.read(int(length))
            if len(data) < int(length):
                raise damaged(path, "it ends too soon")
            file.seek(len(data) % 2, io.SEEK_CUR)
            if is_binary(data):
                yield data


@dataclass(frozen=True)
class Survey:
    path: Path
    kind: Kind
    loaded: Loaded


def survey(path: Path, library_path: Sequence[Path] = ()) -> Survey:
    """Read everything at a path. Nothing there is ever run."""
    if not path.exists():
        raise BadInput("file-missing", f"There is nothing at {path}.", "Check the path.")
    if torch := _pytorch_of(path):
        return Survey(torch, "pytorch", _with_own_libraries(_read_folder(torch), library_path))
    if path.is_dir():
        found = _read_folder(path)
        if not found.binaries and not found.unreadable:
            raise BadInput("file-unsupported", f"{path} holds no binaries.", _KINDS)
        return Survey(path, "folder", _with_own_libraries(found, library_path))
    head = head_of(path)
    if head.startswith(ZIP_MAGIC):
        return Survey(path, "wheel", Loaded(read_wheel(path)))
    if head == AR_MAGIC:
        return Survey(path, "binary", Loaded([read_static_library(path)]))
    if not is_binary(head):
        raise _wrong_kind(path, head)
    loaded = loader.load_program(path, library_path)
    if loaded.binaries[0].arch == "cuda":
        message = f"{path} is a bare cubin, which does not say for certain where it runs."
        raise BadInput("file-unsupported", message, _KINDS)
    if any((path.resolve().parent / name).exists() for name in loaded.missing):
        # Moved away from its RUNPATH. What lies beside it is what the user means.
        beside = loader.load_program(path, [*library_path, path.resolve().parent])
        loaded = Loaded(beside.binaries, loaded.missing | beside.missing, beside.unreadable)
    return Survey(path, "binary", loaded)


def _wrong_kind(path: Path, head: bytes) -> BadInput:
    if not os.access(path, os.R_OK):
        return BadInput("file-unreadable", f"Cannot read {path}.", "Check its permissions.")
    if head.startswith(b"#!"):
        return BadInput("file-unsupported", f"{path} is a script.", "Name the program it starts.")
    if head.startswith(b"GGUF"):
        fix = Fix.by("fit", "See whether it fits.", str(path))
        return BadInput("file-unsupported", f"{path} is a model, which holds no code.", fix)
    what = "a Windows program" if head.startswith(b"MZ") else "not a Linux binary"
    return BadInput("file-unsupported", f"{path} is {what}.", _KINDS)


def _pytorch_of(path: Path) -> Path | None:
    """The torch package of an environment, named by its folder or by its interpreter."""
    if re.fullmatch(r"python[0-9.]*", path.name) and path.is_file():
        path = path.parent.parent
    elif not path.is_dir():
        return None
    candidates = [path] if path.name == "torch" else []
    candidates += (found for pattern in _TORCH_FOLDERS for found in sorted(path.glob(pattern)))
    return next((folder for folder in candidates if any(folder.glob("lib/lib*.so*"))), None)


def _read_folder(folder: Path) -> Loaded:
    found, seen = Loaded(), set()
    for path in _files(folder):
        head = head_of(path)
        if not (is_binary(head) or head == AR_MAGIC) or (real := path.resolve()) in seen:
            continue
        seen.add(real)
        read = read_binary if is_binary(head) else read_static_library
        try:
            found.binaries.append(read(real if path.is_symlink() else path))
        except BadInput as failure:
            found.unreadable.append(failure.finding)
    return found


def _files(folder: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - _SKIPPED_FOLDERS)
        count += len(names) + 1
        if count > MOST_FILES:
            message = f"{folder} holds over {MOST_FILES:,} files."
            raise BadInput("file-invalid", message, "Name the folder that holds the binaries.")
        yield from (Path(parent, name) for name in sorted(names))


def _with_own_libraries(found: Loaded, library_path: Sequence[Path]) -> Loaded:
    """A bin folder's programs often keep their device code in ../lib."""
    linked: list[Binary] = [binary for binary in found.binaries if binary.linkage.needed]
    folders = [*dict.fromkeys(binary.path.parent for binary in linked), *library_path]
    followed = loader.load(linked, folders)
    return Loaded(
        found.binaries + followed.binaries[len(linked) :],
        followed.missing,
        list(dict.fromkeys(found.unreadable + followed.unreadable)),
    )
