"""The toolchains that llamakiln has fetched. Each folder says for itself what it holds."""

import shutil
from pathlib import Path

from llamakiln import paths
from llamakiln.toolbox.files import is_name
from llamakiln.values import Value, Version

HELPERS = ("git", "ccache", "openssl")
OPENSSL_ALONE = "openssl"
"""A prefix inside a toolchain. Its own lib would give another compiler the wrong C++ library."""


class Toolchain(Value):
    path: Path
    toolkit: Version | None
    """Its release, as in 12.9."""
    gcc: int | None
    runtime: Version | None
    """The release of the CUDA libraries that it holds, with a toolkit or without."""
    helpers: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.path.name

    def holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.path.resolve())


def toolchain_folders() -> list[Path]:
    home = paths.toolchains_dir()
    return sorted(one for one in home.glob("*/") if is_name(one.name))


def toolchains() -> list[Toolchain]:
    return [read_toolchain(folder) for folder in toolchain_folders()]


def read_toolchain(folder: Path) -> Toolchain:
    records = (path.stem.rsplit("-", 2) for path in folder.glob("conda-meta/*-*-*.json"))
    versions = {name.partition("_impl_")[0]: version for name, version, _ in records}

    def release(package: str) -> Version | None:
        return Version.parse(versions[package]).release if package in versions else None

    gcc = release("gxx")
    return Toolchain(
        path=folder,
        toolkit=release("cuda-nvcc-impl"),
        gcc=gcc.major if gcc else None,
        runtime=release("cuda-cudart"),
        helpers=[name for name in HELPERS if name in versions],
    )


def is_fetched(path: Path) -> bool:
    home = paths.toolchains_dir()
    return path.is_relative_to(home) or path.is_relative_to(home.resolve())


def find_program(name: str) -> Path | None:
    """The machine's own, or else one that was fetched."""
    fetched = ":".join(str(folder / "bin") for folder in toolchain_folders())
    found = shutil.which(name) or shutil.which(name, path=fetched)
    return Path(found) if found else None
