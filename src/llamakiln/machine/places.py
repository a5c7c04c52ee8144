"""Where toolkits and compilers get installed."""

import contextlib
import os
import site
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from llamakiln.toolbox.files import user_path

_TOOLKIT_ROOTS = (
    "usr/local/cuda*",
    "opt/cuda*",
    "opt/nvidia/cuda*",
    "opt/nvidia/hpc_sdk/Linux_*/*/cuda/[0-9]*",
    "usr/lib/nvidia-cuda-toolkit",
)
_COMPILER_FOLDERS = ("usr/bin", "usr/local/bin", "opt/rh/*toolset-*/root/usr/bin", "opt/gcc*/bin")
_CONDA_HOMES = ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda")
_WHEEL = "nvidia/cu[0-9]*/bin/nvcc"
_WHEEL_IN_PREFIX = f"lib/python3*/site-packages/{_WHEEL}"
_INSIDE_A_FOLDER = (
    "nvcc",
    "bin/nvcc",
    "*/bin/nvcc",
    _WHEEL,
    _WHEEL_IN_PREFIX,
    "cuda/[0-9]*/bin/nvcc",
    "Linux_*/*/cuda/[0-9]*/bin/nvcc",
)


def is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and not path.is_dir()


def matching(folder: Path, *patterns: str) -> Iterator[Path]:
    """What matches, in a steady order. A folder that cannot be read holds nothing."""
    for pattern in patterns:
        with contextlib.suppress(OSError):
            yield from sorted(folder.glob(pattern))


def distinct(paths: Iterable[Path]) -> list[Path]:
    """The first name of each file, however many links lead to it."""
    first: dict[tuple[int, int], Path] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            first.setdefault((status.st_dev, status.st_ino), path)
    return list(first.values())


def nvcc_candidates(
    environ: Mapping[str, str], added: Sequence[Path], root: Path = Path("/")
) -> list[Path]:
    named = _named(environ, "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT")
    python = [*_named(environ, "VIRTUAL_ENV"), *_conda_environments(environ)]
    found = [
        *(folder / "nvcc" for folder in _path_folders(environ)),
        *_named(environ, "CUDACXX"),
        *(folder / "bin/nvcc" for folder in (*named, *matching(root, *_TOOLKIT_ROOTS), *python)),
        *(nvcc for prefix in python for nvcc in matching(prefix, _WHEEL_IN_PREFIX)),
        *(nvcc for folder in _site_folders() for nvcc in matching(folder, _WHEEL)),
        *(nvcc for folder in added for nvcc in nvccs_in(folder)),
    ]
    return distinct(filter(is_program, found))


def nvccs_in(folder: Path) -> list[Path]:
    """The compilers in a folder that the user names: a toolkit, or something that holds some."""
    return [folder] if is_program(folder) else list(matching(folder, *_INSIDE_A_FOLDER))


def compiler_folders(
    environ: Mapping[str, str], added: Sequence[Path], root: Path = Path("/")
) -> list[Path]:
    found = [
        *matching(root, *_COMPILER_FOLDERS),
        *_path_folders(environ),
        *(path.parent for path in _named(environ, "CXX", "CUDAHOSTCXX", "NVCC_CCBIN")),
        *(prefix / "bin" for prefix in _conda_environments(environ)),
        *(one for folder in added for one in (folder, *matching(folder, "bin", "*/bin"))),
    ]
    return distinct(found)


def _path_folders(environ: Mapping[str, str]) -> list[Path]:
    # WSL puts Windows' folders on PATH. They are slow to list and hold no Linux compiler.
    folders = environ.get("PATH", os.defpath).split(":")
    return [Path(one) for one in folders if one.startswith("/") and not one.startswith("/mnt/c/")]


def _named(environ: Mapping[str, str], *variables: str) -> list[Path]:
    return [user_path(environ[name]) for name in variables if "/" in environ.get(name, "")]


def _site_folders() -> list[Path]:
    return [Path(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())]


def _conda_environments(environ: Mapping[str, str]) -> list[Path]:
    home = Path(environ.get("HOME", "/nonexistent"))
    bases = [*_named(environ, "MAMBA_ROOT_PREFIX"), *(home / name for name in _CONDA_HOMES)]
    found = [*_named(environ, "CONDA_PREFIX"), *bases]
    found += [prefix for base in bases for prefix in matching(base, "envs/*")]
    with contextlib.suppress(OSError, ValueError):
        listing = (home / ".conda/environments.txt").read_text().splitlines()
        found += [Path(line) for line in listing if line.startswith("/")]
    return distinct(found)
