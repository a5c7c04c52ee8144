"""Components from conda-forge, fetched as the product fetches toolchains."""

import platform
import tempfile
from pathlib import Path

from devtools.lab.cache import Unavailable, lab_folder
from llamakiln.builder.conda import Channel
from llamakiln.findings import Refused
from llamakiln.values import Version


def _create(folder: Path, *specs: str, cuda: str | None = None, only: str | None = None) -> None:
    channel = Channel(
        Version.parse(platform.libc_ver()[1]),
        index=lab_folder() / "conda-index",
        driver_cuda=Version.parse(cuda) if cuda else None,
    )
    try:
        packages = [one for one in channel.solve(specs) if only in (None, one.name)]
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            channel.install(packages, Path(scratch), folder).rename(folder)
    except Refused as failure:
        raise Unavailable(f"{failure.finding.message}\n{failure.finding.evidence}") from None


def environment(folder: Path, *packages: str) -> None:
    _create(folder, *packages)


def cuda_build(folder: Path, package: str, cuda: str) -> None:
    """One package without its gigabytes of CUDA libraries: it is read, never run."""
    _create(folder, package, cuda=cuda, only=package.split()[0])


def gcc(folder: Path, major: str) -> None:
    _create(folder, f"gcc={major}", f"gxx={major}")
