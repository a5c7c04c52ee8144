"""Which libraries a program would load, worked out without running it."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llamakiln.cuda import elf
from llamakiln.cuda.binaries import Binary, head_of, read_binary
from llamakiln.cuda.elf import Damaged, Elf
from llamakiln.findings import BadInput, Finding

DRIVER_LIBRARY = "libcuda.so.1"

_ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
_GGML_FAMILY = re.compile(r"(lib)?(ggml|llama|mtmd)")
_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


@dataclass
class Loaded:
    binaries: list[Binary] = field(default_factory=list)
    """Those asked for, then their libraries, each under the name that it is loaded by."""
    missing: dict[str, Path] = field(default_factory=dict)
    """Each library that was not found, and the first binary to ask for it."""
    unreadable: list[Finding] = field(default_factory=list)


def is_ggml_family(name: str) -> bool:
    return bool(_GGML_FAMILY.match(name))


def split_path(search_path: str) -> list[Path]:
    return [Path(folder) for folder in search_path.split(":") if folder]


def own_search_path(binary: Binary) -> list[Path]:
    """Its RUNPATH or RPATH, with $ORIGIN filled in."""
    origin = str(binary.path.parent)
    return split_path(_ORIGIN.sub(lambda _: origin, binary.linkage.search_path))


def load(roots: Iterable[Binary], library_path: Sequence[Path] = ()) -> Loaded:
    """Follow the dynamic loader's rules. `library_path` stands for LD_LIBRARY_PATH."""
    loaded = Loaded(list(roots))
    settled = {binary.linkage.soname for binary in loaded.binaries}
    files = {binary.path.resolve() for binary in loaded.binaries}
    queue: deque[tuple[Binary, list[Path]]] = deque((binary, []) for binary in loaded.binaries)
    while queue:
        binary, inherited = queue.popleft()
        runpath = own_search_path(binary) if binary.linkage.is_runpath else []
        if not binary.linkage.is_runpath:
            inherited = [*own_search_path(binary), *inherited]
        folders = [*([] if runpath else inherited), *library_path, *runpath, *system_folders()]
        for name in binary.linkage.needed:
            if name in settled:
                continue
            try:
                library = _find(name, folders, binary.arch)
            except BadInput as failure:
                loaded.unreadable.append(failure.finding)
                settled.add(name)
                continue
            if not library:
                loaded.missing.setdefault(name, binary.path)
                continue
            settled.add(name)
            loaded.missing.pop(name, None)
            if library.path.resolve() not in files:
                files.add(library.path.resolve())
                loaded.binaries.append(library)
                queue.append((library, inherited))
    return loaded


def _find(name: str, folders: Sequence[Path], arch: str | None) -> Binary | None:
    for folder in folders:
        path = folder / name
        if head_of(path).startswith(elf.MAGIC) and (library := read_binary(path)).arch == arch:
            return library
    return None


def load_program(program: Path, library_path: Sequence[Path] = ()) -> Loaded:
    """A program with its libraries, and with the ggml backends that it would open."""
    root = read_binary(program.resolve())
    linked = load([root], library_path)
    files = {binary.path.resolve() for binary in linked.binaries}
    plug_ins, unreadable = [], []
    for path in _plug_ins(root, linked):
        if path.resolve() not in files:
            files.add(path.resolve())
            try:
                plug_ins.append(read_binary(path))
            except BadInput as failure:
                unreadable.append(failure.finding)
    # Where links became copies, as in a zip, libggml-cuda.so is the linked library over again.
    names = {binary.path.name for binary in linked.binaries}
    plug_ins = [plug_in for plug_in in plug_ins if plug_in.linkage.soname not in names]
    loaded = load([root, *plug_ins], library_path) if plug_ins else linked
    loaded.unreadable += unreadable
    return loaded


def _plug_ins(root: Binary, linked: Loaded) -> list[Path]:
    is_library = root.linkage.soname or re.search(r"\.(so|o|fatbin)(\.|$)", root.path.name)
    if is_library or not _uses_ggml(root, linked):
        return []
    found = sorted(root.path.parent.glob("libggml-*.so"))
    for library in linked.binaries:
        if library.path.name.startswith("libggml.so"):  # distributions keep backends below it
            found += sorted(library.path.parent.glob("ggml/**/libggml-*.so"))
    if named := os.environ.get("GGML_BACKEND_PATH"):
        found.append(Path(named))
    return [path for path in found if head_of(path).startswith(elf.MAGIC)]


def _uses_ggml(root: Binary, linked: Loaded) -> bool:
    if any(map(is_ggml_family, [*linked.missing, *(one.path.name for one in linked.binaries)])):
        return True
    try:
        with root.path.open("rb") as file:
            return Elf(file).mentions(b"ggml")
    except Damaged:
        return False


def system_folders() -> tuple[Path, ...]:
    """Where the loader looks last: what ldconfig was told, then its built-in folders."""
    folders = [*_configured(Path("/etc/ld.so.conf"), depth=4), *_DEFAULT_FOLDERS]
    return tuple(Path(folder) for folder in dict.fromkeys(folders))


def _configured(file: Path, depth: int) -> Iterator[str]:
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in (line.partition("#")[0].strip() for line in lines):
        if line.startswith("/"):
            yield line
        elif line.startswith("include") and depth:
            pattern = file.parent / line.removeprefix("include").strip()
            for included in sorted(glob.glob(str(pattern))):  # noqa: PTH207
                yield from _configured(Path(included), depth - 1)
