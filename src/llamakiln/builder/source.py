"""Laying out our own copy of the source, from a repository, a folder or an archive."""

import gzip
import lzma
import os
import re
import shutil
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from llamakiln.builder.git import GitListener, Repository, checked_ref, nobody
from llamakiln.findings import BadInput, KilnError
from llamakiln.models.forks import FORKS
from llamakiln.store.manifest import UPSTREAM, Revision, Source
from llamakiln.toolbox.files import sha256, user_path
from llamakiln.toolbox.preferences import load_preferences
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import GIB, first_line, size

LARGEST_SOURCE = 4 * GIB
MOST_FILES = 200_000
NAMED_SOURCES = {"upstream": UPSTREAM} | {fork.name: fork.url for fork in FORKS.values()}

_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    NotImplementedError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
)

_KINDS = f"Give {', '.join(NAMED_SOURCES)}, a git URL, a checkout, or a .tar.gz or .zip of one."
_NEVER_COMPILED = (".gguf", ".safetensors")


class _Unpacker:
    """Writes plain files only, each inside one folder."""

    def __init__(self, archive: Path, folder: Path, cancel: threading.Event | None) -> None:
        self.archive, self.folder, self.cancel = archive, folder, cancel
        self.bytes = self.files = 0

    def place_of(self, name: str) -> Path:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise _refusal(self.archive, f"holds the path {name}, which leaves its folder")
        return self.folder / path

    def write(self, name: str, content: IO[bytes], length: int, mode: int) -> None:
        raise_if_cancelled(self.cancel)
        self.bytes, self.files = self.bytes + length, self.files + 1
        if self.bytes > LARGEST_SOURCE or self.files > MOST_FILES:
            raise _refusal(
                self.archive, f"holds over {size(LARGEST_SOURCE)} or {MOST_FILES:,} files"
            )
        path = self.place_of(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(0o755 if mode & 0o100 else 0o644)

    def from_tar(self) -> str:
        with tarfile.open(self.archive) as tar:
            for member in tar:
                self.place_of(member.name)
                if member.isfile() and (content := tar.extractfile(member)):
                    self.write(member.name, content, member.size, member.mode)
            return tar.pax_headers.get("comment", "")

    def from_zip(self) -> str:
        with zipfile.ZipFile(self.archive) as bundle:
            for member in bundle.infolist():
                if not member.is_dir():
                    with bundle.open(member) as content:
                        mode = member.external_attr >> 16
                        self.write(member.filename, content, member.file_size, mode)
            return bundle.comment.decode(errors="replace")


def unpack(archive: Path, into: Path, cancel: threading.Event | None = None) -> str | None:
    """Put the archive's llama.cpp at `into`. Returns its commit, where git wrote that down."""
    unpacker = _Unpacker(archive, into.with_suffix(".unpacked"), cancel)
    unpacker.folder.mkdir(parents=True)
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        comment = unpacker.from_zip() if is_zip else unpacker.from_tar()
    except _DAMAGE as failure:
        raise _refusal(archive, "is not a whole tar or zip archive", failure) from None
    root = next(_roots(unpacker.folder), None)
    if root is None:
        raise _refusal(archive, "holds no llama.cpp")
    root.rename(into)
    return comment if re.fullmatch(r"[0-9a-f]{40}", comment) else None


def _roots(folder: Path) -> Iterator[Path]:
    """Projects that vendor llama.cpp have a CMakeLists.txt of their own, above it."""
    projects = sorted(folder.rglob("CMakeLists.txt"), key=lambda path: len(path.parts))
    yield from (path.parent for path in projects if path.with_name("ggml").is_dir())
    yield from (path.parent for path in projects[:1])


def _refusal(archive: Path, what: str, failure: Exception | None = None) -> BadInput:
    evidence = first_line(str(failure or ""))
    return BadInput("source-invalid", f"{archive} {what}.", "Download it again.", evidence)


@dataclass(frozen=True)
class Checkout:
    root: Path
    revision: Revision
    repository: Repository | None


def source_from(typed: str | None = None, ref: str | None = None) -> Source:
    """A source as the user names it. With no name, their setting, or else upstream."""
    location = (typed or "").strip() or load_preferences().source or UPSTREAM
    if location in NAMED_SOURCES and not os.path.lexists(location):
        location = NAMED_SOURCES[location]
    source = Source(location=location, ref=checked_ref(ref.strip()) if ref else None)
    if source.is_remote and not os.path.lexists(location):
        return source
    return source.replace(location=str(user_path(location)))


def default_source() -> Source:
    """For a plan, which can do without a settings file that detection reports as broken."""
    try:
        return source_from()
    except KilnError:
        return Source()


def is_repository(source: Source) -> bool:
    """Whether it looks like one, which can be told without git."""
    folder = Path(source.location)
    return source.is_remote or (folder / ".git").exists() or (folder / "HEAD").is_file()


def open_repository(
    source: Source, cancel: threading.Event | None = None, listener: GitListener = nobody
) -> Repository | None:
    """The source's history. None for an archive or a plain folder."""
    if source.is_remote:
        if source.location.endswith((".tar.gz", ".tgz", ".tar.xz", ".zip")):
            message = f"{source.label} is an archive on the web."
            raise BadInput("source-invalid", message, "Download it, and name the file.")
        return Repository.mirror_of(source.location, cancel, listener)
    folder = Path(source.location)
    if not folder.exists():
        raise BadInput("source-missing", f"There is no source at {folder}.", _KINDS)
    return Repository.at(folder, cancel, listener) if is_repository(source) else None


def lay_out(
    source: Source,
    into: Path,
    cancel: threading.Event | None = None,
    listener: GitListener = nobody,
) -> Checkout:
    location = Path(source.location)
    try:
        repository = open_repository(source, cancel, listener)
    except BadInput as failure:
        if source.ref or failure.finding.cause != "permission-denied":
            raise
        repository, why = None, failure.finding.as_warning()
        listener(why.replace(message=f"{why.message} Its files are built with no version."))
    if repository and (source.ref or source.is_remote or not (location / ".git").exists()):
        commit = repository.resolve(source.ref)
        repository.export(commit, into)
        revision = repository.revision(commit)
    elif repository:
        revision = _copy_checkout(repository, into)
    elif source.ref:
        message = f"{location} is not a git repository, so it has no ref {source.ref}."
        raise BadInput("ref-unknown", message, "Leave out the ref, or name a checkout.")
    elif location.is_dir():
        _check_is_llama_cpp(location, source)
        _copy(location, _walk(location, into), into, cancel)
        revision = Revision()
    else:
        revision = Revision(commit=unpack(location, into, cancel), archive_sha256=sha256(location))
    _check_is_llama_cpp(into, source)
    return Checkout(into, revision, repository)


def _check_is_llama_cpp(root: Path, source: Source) -> None:
    if not (root / "CMakeLists.txt").is_file():
        message = f"{source.label} is not llama.cpp: it has no CMakeLists.txt."
        raise BadInput("source-invalid", message, _KINDS)


def _copy_checkout(repository: Repository, into: Path) -> Revision:
    """The checkout as it stands: edits and new files, but nothing ignored or built."""
    folder = repository.folder

    def listed(*arguments: str) -> list[str]:
        return [name for name in repository.output(*arguments).split("\0") if name]

    untracked = listed("ls-files", "-z", "--others", "--exclude-standard")
    built = tuple(n.removesuffix("CMakeCache.txt") for n in untracked if "/CMakeCache.txt" in n)
    added = [name for name in untracked if not name.startswith(built) and _may_be_source(name)]
    _copy(folder, iter([*listed("ls-files", "-z"), *added]), into, repository.cancel)
    status = listed("status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
    changes = sorted({*(entry[3:] for entry in status), *added})
    return repository.revision(repository.resolve("HEAD")).replace(local_changes=changes)


def _may_be_source(name: str) -> bool:
    return not name.endswith(_NEVER_COMPILED) and Path(name).name not in (".git", "CMakeCache.txt")


def _walk(root: Path, destination: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(root):
        here = Path(parent)
        links = [name for name in folders if (here / name).is_symlink()]
        folders[:] = [
            name
            for name in folders
            if name not in (".git", ".venv", "node_modules", *links)
            and not (here / name / "CMakeCache.txt").exists()
            and here / name != destination.parent
        ]
        yield from (str((here / name).relative_to(root)) for name in (*names, *links))


def _copy(root: Path, names: Iterator[str], into: Path, cancel: threading.Event | None) -> None:
    into.mkdir(parents=True, exist_ok=True)
    for name in filter(_may_be_source, names):
        raise_if_cancelled(cancel)
        original, copy = root / name, into / name
        if original.is_dir() and not original.is_symlink():  # a submodule
            _copy(original, _walk(original, into), copy, cancel)
        elif original.is_file() or original.is_symlink():
            copy.parent.mkdir(parents=True, exist_ok=True)
            _copy_entry(original, copy)


def _copy_entry(original: Path, copy: Path) -> None:
    # A linked file is copied by content, so that a patch can never write through the link.
    if original.is_file():
        shutil.copyfile(original, copy)
        copy.chmod(original.stat().st_mode | 0o600)
    elif not copy.is_symlink():
        copy.symlink_to(original.resolve())
