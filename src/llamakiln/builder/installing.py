"""The distribution's command for what is missing. We only ever print it."""

from collections.abc import Sequence

from llamakiln.machine.model import System, Toolkit
from llamakiln.values import Version

_MANAGERS = {
    "debian": "sudo apt install",
    "ubuntu": "sudo apt install",
    "fedora": "sudo dnf install",
    "rhel": "sudo dnf install",
    "suse": "sudo zypper install",
    "arch": "sudo pacman -S",
}
# Each part's package from NVIDIA's repository, from conda-forge, and as an extra of its wheels.
_PACKAGES = {
    "cublas": ("libcublas-{dev}", "libcublas-dev", "cublas"),
    "cudart": ("cuda-cudart-{dev}", "cuda-cudart-dev", "cudart"),
    "cccl": ("cuda-cccl", "cuda-cccl", "cccl"),
    "crt": ("cuda-crt", "cuda-crt", "crt"),
    "nvml": ("cuda-nvml-{dev}", "cuda-nvml-dev", "nvml"),
    "nvvm": ("cuda-nvvm", "cuda-nvvm", "nvvm"),
    "driver-stub": ("cuda-driver-{dev}", "cuda-driver-dev", ""),
}


def _family(system: System) -> str:
    """Debian's commands serve for a machine file that does not name its distribution."""
    return next((name for name in system.distributions if name in _MANAGERS), "debian")


def _uses_apt(system: System) -> bool:
    return "apt" in _MANAGERS[_family(system)]


def install(system: System, *packages: str) -> str:
    return f"{_MANAGERS[_family(system)]} {' '.join(packages)}"


def install_parts(system: System, toolkit: Toolkit, parts: Sequence[str]) -> str:
    release = toolkit.version.release
    known = [_PACKAGES.get(part, (f"cuda-{part}", f"cuda-{part}", part)) for part in parts]
    if toolkit.layout == "conda":
        names = " ".join(conda for _, conda, _ in known)
        return f"conda install -p {toolkit.root} -c conda-forge {names} cuda-version={release}"
    if toolkit.layout == "wheel" and (extras := [extra for *_, extra in known if extra]):
        return f"pip install 'cuda-toolkit[{','.join(extras)}]=={release}.*'"
    if toolkit.layout == "debian":
        return install(system, "nvidia-cuda-dev")
    if _family(system) == "arch":
        return install(system, "cuda")
    dev = "dev" if _uses_apt(system) else "devel"
    suffix = f"-{release.major}-{release.minor}"
    return install(system, *(nvidia.format(dev=dev) + suffix for nvidia, _, _ in known))


def install_toolkit(system: System, release: Version) -> str:
    if _family(system) == "arch":
        parts = "cuda-nvcc cuda-cudart-dev cuda-driver-dev cuda-nvml-dev libcublas-dev"
        return f"conda create -n cuda-{release} -c conda-forge cuda-version={release} {parts}"
    # Unlike the package named cuda, this one leaves the driver alone.
    package = f"cuda-toolkit-{release.major}-{release.minor}"
    return f"{install(system, package)} (from NVIDIA's repository)"


def install_gcc(system: System, major: int | None = None) -> str:
    family = _family(system)
    if _uses_apt(system):
        return install(system, f"g++-{major}" if major else "g++")
    if family == "arch":
        conda = f"conda create -n gcc-{major} -c conda-forge gxx_linux-64={major}"
        return conda if major else install(system, "gcc")
    if family == "rhel" and major:
        return install(system, f"gcc-toolset-{major}-gcc-c++")
    return install(system, f"gcc{major or ''}-c++")
