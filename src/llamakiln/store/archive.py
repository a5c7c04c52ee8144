"""A build as one file, to carry to another machine."""

import contextlib
import gzip
import os
import tarfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from llamakiln.cuda.loader import system_folders
from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.machine.model import Machine
from llamakiln.store import builds
from llamakiln.store.evidence import alterations, contents_of
from llamakiln.store.manifest import Build, Manifest
from llamakiln.store.results import results_of
from llamakiln.toolbox.documents import read_document
from llamakiln.toolbox.files import folder_size, replacing
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.staging import check_room, staging
from llamakiln.toolbox.text import GIB, MIB, size

SUFFIX = ".tar.gz"
LARGEST_UNPACKED = 32 * GIB
MOST_MEMBERS = 10_000

_GZIP_MAGIC = b"\x1f\x8b"
_COMPRESSION = 3  # device code is compressed already, so higher levels only cost time


class _Unsound(Exception):
    """Why an archive is refused, as the end of a sentence."""


def export_build(
    build: Build, place: Path, *, replace: bool = False, cancel: threading.Event | None = None
) -> Path:
    """Write the archive whole or not at all. A folder gets it under the build's name."""
    archive = place / f"{build.name}{SUFFIX}" if place.is_dir() else place
    with builds.claimed(build, "export"):
        _check_exportable(build, archive, replace=replace)
        with (
            replacing(archive) as file,
            tarfile.open("", "w:gz", file, compresslevel=_COMPRESSION) as tar,
        ):
            for path in sorted(build.path.rglob("*")):
                raise_if_cancelled(cancel)
                if not path.match(".*.tmp"):  # its results, being saved
                    _add(tar, path, f"{build.name}/{path.relative_to(build.path)}")
    return archive


def _check_exportable(build: Build, archive: Path, *, replace: bool) -> None:
    if build.manifest.referenced_server:
        message = f"{build.name} only refers to {build.server}, which belongs to a package."
        raise Refused("build-referenced", message, "Install that package on the other machine.")
    if not archive.parent.is_dir():
        raise BadInput("file-missing", f"There is no folder {archive.parent}.", "Create it first.")
    if archive.exists() and not (replace and archive.is_file()):
        raise Refused("name-taken", f"{archive} already exists.", "Choose another name.")
    if altered := alterations(build):
        message = f"{build.name} is no longer what its manifest says, so it was not exported."
        raise Refused("build-altered", message, "Build it again.", "\n".join(altered))
    check_room(archive.parent, folder_size(build.path), "Exporting it")


def _add(tar: tarfile.TarFile, path: Path, name: str) -> None:
    """Without its owner, and never as a hard link."""
    status, member = path.lstat(), tarfile.TarInfo(name)
    member.mode, member.mtime = status.st_mode & 0o755, int(status.st_mtime)
    if path.is_symlink():
        member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
        tar.addfile(member)
    elif path.is_file():
        with path.open("rb") as file:
            member.size = os.fstat(file.fileno()).st_size  # a run may have replaced its results
            tar.addfile(member, file)


def import_build(
    archive: Path,
    name: str | None = None,
    machine: Machine | None = None,
    cancel: threading.Event | None = None,
) -> Build:
    """Nothing in the archive becomes visible, or is run, unless all of it is sound."""
    _check_kind(archive)
    if name is not None:
        builds.check_new_name(name)
    with staging(builds.builds_dir()) as folder:
        try:
            _unpack(archive, folder, cancel)
            manifest = _checked_manifest(folder)
        except _Unsound as reason:
            message = f"{archive} was refused, and nothing was imported: {reason}."
            raise BadInput("archive-invalid", message, "Export and copy it again.") from None
        manifest = manifest.replace(
            name=name or manifest.name, library_dirs=_library_dirs(manifest, machine)
        )
        return builds.publish(folder, manifest)


def _check_kind(archive: Path) -> None:
    fix = Fix.by("export-build", "Name a file that was made by exporting a build.")
    if not archive.is_file():
        raise BadInput("file-missing", f"There is no archive at {archive}.", fix)
    with archive.open("rb") as file:
        if file.read(2) != _GZIP_MAGIC:
            raise BadInput("archive-invalid", f"{archive} is not an exported build.", fix)


class _Bounded(gzip.GzipFile):
    """tarfile reads a long name or an extended header in one piece, whatever size it claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MIB:
            raise _Unsound("a header in it is too long")
        return super().read(size)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as failure:
        raise _Unsound(f"it is damaged ({failure})") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError, RecursionError):
        raise _Unsound("it names one path twice") from None


def _unpack(archive: Path, folder: Path, cancel: threading.Event | None) -> None:
    """Links are made last and only beside their targets, so no write can pass through one."""
    links: dict[Path, str] = {}
    roots, total = set(), 0
    with _reading(), _Bounded(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for count, member in enumerate(tar, 1):
            total += member.size
            if count > MOST_MEMBERS or total > LARGEST_UNPACKED:
                raise _Unsound(f"it holds over {MOST_MEMBERS:,} files or {size(LARGEST_UNPACKED)}")
            parts = _checked_parts(member)
            if member.isdir():
                continue
            roots.add(parts[0])
            if len(roots) > 1 or len(parts) < 2:
                raise _Unsound("it does not hold exactly one build's folder")
            path = folder.joinpath(*parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                links[path] = member.linkname
            elif content := tar.extractfile(member):
                check_room(folder, member.size, "Importing it")
                _write(content, path, executable=parts[1] == "bin", cancel=cancel)
        # gzip checks its CRC only at the very end, which tarfile does not read.
        if len(stream.read(MIB)) == MIB:
            raise _Unsound("there is more after its last file")
        for path, target in links.items():
            path.symlink_to(target)


def _checked_parts(member: tarfile.TarInfo) -> tuple[str, ...]:
    path = PurePosixPath(member.name)
    if path.is_absolute() or ".." in path.parts:
        raise _Unsound(f"the path {member.name!r} leaves its folder")
    if len(os.fsencode(member.name)) > 400 or any(len(os.fsencode(p)) > 200 for p in path.parts):
        raise _Unsound("a path in it is too long")
    if member.issym():
        beside = "/" not in member.linkname and member.linkname not in ("", ".", "..")
        if not beside or path.parts[1:2] != ("bin",) or len(path.parts) < 3:
            raise _Unsound(f"the link {member.name!r} may lead out of its folder")
    elif not (member.isdir() or (member.isfile() and not member.issparse() and path.parts)):
        raise _Unsound(f"{member.name!r} is not an ordinary file")
    return path.parts


def _write(
    content: IO[bytes], path: Path, executable: bool, cancel: threading.Event | None
) -> None:
    with path.open("xb") as file:
        while chunk := content.read(MIB):
            raise_if_cancelled(cancel)
            file.write(chunk)
    path.chmod(0o755 if executable else 0o644)


def _checked_manifest(folder: Path) -> Manifest:
    if not (folder / builds.MANIFEST).is_file():
        raise _Unsound("it has no manifest")
    try:
        manifest = read_document(folder / builds.MANIFEST, Manifest, "manifest")
        build = Build(path=folder, manifest=manifest)
        results_of(build)
    except BadInput as failure:
        if failure.finding.cause == "format-too-new":
            message = "This build was exported by a newer llamakiln. Nothing was imported."
            raise BadInput("format-too-new", message, "Upgrade llamakiln.") from None
        raise _Unsound(f"its records are not valid ({failure.finding.evidence})") from None
    if manifest.referenced_server or not manifest.files.keys() <= set(contents_of(folder)[0]):
        raise _Unsound("its manifest names files that it does not hold")
    if altered := alterations(build):
        raise _Unsound(f"it does not match its checksums ({altered[0]})")
    if not build.server.is_file():
        raise _Unsound("it holds no llama-server")
    return manifest


def _library_dirs(manifest: Manifest, machine: Machine | None) -> tuple[Path, ...]:
    """The toolkit is seldom in the same place here. Any of the same major version will serve."""
    images = (image for group in manifest.architectures.containers for image in group.images)
    majors = {image.toolkit.major for image in images if image.toolkit}
    toolkits = sorted(machine.toolkits if machine else (), key=lambda one: one.version)
    here = [one for one in toolkits if one.version.major in majors and "cublas" not in one.missing]
    folders = (*manifest.library_dirs, *(here[-1].library_dirs if here else ()))
    return tuple(
        dict.fromkeys(one for one in folders if one.is_absolute() and one not in system_folders())
    )
