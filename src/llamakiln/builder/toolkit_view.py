"""A toolkit as a build sees it. What has to differ is made in our cache, never in the toolkit."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from llamakiln import paths
from llamakiln.machine.model import Toolkit
from llamakiln.machine.toolkits import driver_library, system_library_dirs
from llamakiln.toolbox.files import link_atomically, remove_tree, short_hash

MATH_HEADER = "crt/math_functions.h"

_CLASHING = r"(?:double|float)\s+(?:rsqrt|sinpi|cospi)f?\((?:double|float) \w\)"
_DECLARATION = re.compile(rf"^(extern .*{_CLASHING})(\s*;)|^(__func__\({_CLASHING})(\);)", re.M)


def with_noexcept(header: str) -> str:
    """The toolkit's math header, declaring the functions that glibc also has as glibc does."""
    return _DECLARATION.sub(r"\1\3 noexcept(true)\2\4", header)


@dataclass(frozen=True)
class ToolkitView:
    toolkit: Toolkit

    @property
    def _folder(self) -> Path:
        toolkit = self.toolkit
        name = f"{toolkit.version}-{short_hash(toolkit.nvcc, *toolkit.missing)}"
        return paths.cache_dir().resolve() / "toolkits" / name

    @property
    def root(self) -> Path:
        """CMake cannot use NVIDIA's wheels as pip lays them out."""
        if self.toolkit.layout == "wheel":
            return self._folder / "root"
        if self.toolkit.layout == "conda" and self.toolkit.include_dirs:
            return self.toolkit.include_dirs[0].parent
        return _root_of(self.toolkit)

    @property
    def nvcc(self) -> Path:
        return self.root / "bin/nvcc" if self.toolkit.layout == "wheel" else self.toolkit.nvcc

    @property
    def runtime_dirs(self) -> tuple[Path, ...]:
        """Where its libraries are, unless the loader looks there anyway."""
        return tuple(one for one in self.toolkit.library_dirs if one not in system_library_dirs())

    @property
    def stands_in_for_driver(self) -> bool:
        return bool(self.toolkit.library_dirs) and "driver-stub" not in self.toolkit.missing

    @property
    def driver_link_dir(self) -> Path:
        """For the linker alone. On a server's library path, a stub would hide every card."""
        return self._folder / "link-only"

    @property
    def header_mirror(self) -> Path:
        return self._folder / "include"

    @property
    def math_header(self) -> Path | None:
        candidates = (folder / MATH_HEADER for folder in self.toolkit.include_dirs)
        return next((path for path in candidates if path.is_file()), None)

    def make(self, *, mirror_headers: bool) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):
            if self.toolkit.layout == "wheel":
                _make_once(self.root, self._lay_out_wheels)
            if driver := driver_library(self.toolkit.library_dirs):
                for name in ("libcuda.so", "libcuda.so.1"):
                    link_atomically(self.driver_link_dir / name, driver)
            if mirror_headers:
                _make_once(self.header_mirror, self._mirror_headers)

    def _lay_out_wheels(self, view: Path) -> None:
        root = _root_of(self.toolkit)
        _link_all(root, view, but=("bin", "lib"))
        _link_all(root / "bin", view / "bin", but=("nvcc",))
        shutil.copy2(self.toolkit.nvcc, view / "bin")  # it finds its parts beside its real self
        _link_all(root / "lib", view / "lib")
        for library in (root / "lib").glob("*.so.*"):
            link_atomically(view / "lib" / f"{library.name.partition('.so.')[0]}.so", library)
        link_atomically(view / "lib64", Path("lib"))

    def _mirror_headers(self, mirror: Path) -> None:
        header = self.math_header
        if header is None:
            return
        # Copies of all that leads to it. GCC may follow a link, and then finds the original.
        shutil.copytree(header.parent, mirror / "crt", copy_function=shutil.copyfile)
        (mirror / "crt").chmod(0o755)
        shutil.copyfile(header.parents[1] / "cuda_runtime.h", mirror / "cuda_runtime.h")
        (mirror / MATH_HEADER).write_text(with_noexcept(header.read_text(errors="replace")))


def _root_of(toolkit: Toolkit) -> Path:
    return toolkit.root or toolkit.nvcc.parent.parent


def _make_once(folder: Path, fill: Callable[[Path], None]) -> None:
    if not folder.exists():
        unfinished = folder.with_suffix(".draft")
        remove_tree(unfinished)
        unfinished.mkdir()
        fill(unfinished)
        unfinished.rename(folder)


def _link_all(folder: Path, into: Path, but: tuple[str, ...] = ()) -> None:
    into.mkdir(exist_ok=True)
    for entry in folder.iterdir():
        if entry.name not in but:
            (into / entry.name).symlink_to(entry)
