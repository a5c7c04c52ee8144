"""Taking the programs and their libraries out of a build folder that is about to go."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamakiln.cuda import elf
from llamakiln.cuda.binaries import head_of
from llamakiln.cuda.elf import Elf
from llamakiln.findings import Refused
from llamakiln.store.evidence import COMPILERS_OWN
from llamakiln.store.manifest import SERVER, Recipe

_LIBRARY = re.compile(r"lib.+\.so(\.[0-9]+)*")


def harvest(build_dir: Path, recipe: Recipe, into: Path) -> None:
    """llama.cpp puts everything in bin, but a fork or a CMake option may not."""
    found = {path.name: path for path in _strays(build_dir, recipe.programs)}
    if (build_dir / "bin").is_dir():
        found |= {path.name: path for path in (build_dir / "bin").iterdir()}
    if SERVER not in found or not found[SERVER].is_file():
        fix = "Check that the source is llama.cpp, and that no option turns the server off."
        raise Refused("server-not-built", f"The build made no {SERVER}.", fix)
    into.mkdir()
    # The workspace is about to go, so a link into it has to become what it points to.
    outward = {name for name, path in found.items() if _leads_elsewhere(path, found)}
    for name in outward:
        shutil.copy(found[name], into / name)
    for name in found.keys() - outward:
        shutil.move(found[name], into / name)
    if recipe.host_compiler and recipe.host_compiler.runtime_dir:
        _add_runtime(recipe.host_compiler.runtime_dir, into)


def _add_runtime(runtime_dir: Path, into: Path) -> None:
    """A compiler newer than the system needs its own C++ library, wherever the build goes."""
    needed: set[str] = set()
    for path in into.iterdir():
        if head_of(path).startswith(elf.MAGIC):
            with path.open("rb") as file:
                needed.update(Elf(file).linkage.needed)
    for name in needed.intersection(COMPILERS_OWN):
        if (runtime_dir / name).exists() and not (into / name).exists():
            shutil.copy(runtime_dir / name, into / name)


def _strays(build_dir: Path, programs: Sequence[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(build_dir):
        folders[:] = sorted(set(folders) - {"CMakeFiles", "node_modules"})
        if Path(parent) == build_dir / "bin":
            folders.clear()
        yield from (Path(parent, n) for n in names if n in programs or _LIBRARY.fullmatch(n))


def _leads_elsewhere(path: Path, found: dict[str, Path]) -> bool:
    return path.is_symlink() and path.is_file() and str(path.readlink()) not in found
