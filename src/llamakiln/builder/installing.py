"""The distribution's command for what is missing, as a second choice. We only ever print it.

Each function returns nothing where it does not know a command that would work.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llamakiln.cuda import releases
from llamakiln.findings import Fix
from llamakiln.machine.model import System, Toolkit
from llamakiln.values import Version

NVIDIA_REPOSITORY = "https://developer.nvidia.com/cuda-downloads"

_MANAGERS = {
    "debian": "sudo apt install",
    "ubuntu": "sudo apt install",
    "fedora": "sudo dnf install",
    "rhel": "sudo dnf install",
    "suse": "sudo zypper install",
    "arch": "sudo pacman -S",
}
# With apt, with dnf or zypper, and with pacman.
_NAMES = {
    "g++": ("g++", "gcc-c++", "gcc"),
    "openssl": ("libssl-dev", "openssl-devel", "openssl"),
    "curl": ("libcurl4-openssl-dev", "libcurl-devel", "curl"),
    "nccl": ("libnccl-dev", "libnccl-devel", "nccl"),
}
# Each part's package from NVIDIA's repository, from conda-forge, and as an extra of its wheels.
_PARTS = {
    "cublas": ("libcublas-{dev}", "libcublas-dev", "cublas"),
    "cudart": ("cuda-cudart-{dev}", "cuda-cudart-dev", "cudart"),
    "cccl": ("cuda-cccl", "cuda-cccl", "cccl"),
    "crt": ("cuda-crt", "cuda-crt", "crt"),
    "nvml": ("cuda-nvml-{dev}", "cuda-nvml-dev", "nvml"),
    "nvvm": ("{nvvm}", "cuda-nvvm", "nvvm"),
    "driver-stub": ("cuda-driver-{dev}", "cuda-driver-dev", ""),
}


class _Edition(NamedTuple):
    gccs: tuple[int, ...]
    """Those that it ships, its default first."""
    toolkits: tuple[str, str] | None
    """The first and the last that NVIDIA's repository has for it."""


# By glibc's minor version, which a derivative such as Mint shares with its parent.
_EDITIONS = {
    ("debian", 31): _Edition((10, 9), ("11.5", "12.6")),
    ("debian", 36): _Edition((12, 11), ("12.3", "13.1")),
    ("debian", 41): _Edition((14, 13, 12), ("13.1", "13.5")),
    ("ubuntu", 31): _Edition((9, 10), ("11.0", "12.9")),
    ("ubuntu", 35): _Edition((11, 12, 10, 9), ("11.7", "13.5")),
    ("ubuntu", 39): _Edition((13, 14, 12, 11, 10, 9), ("12.5", "13.5")),
    ("ubuntu", 41): _Edition((14, 13, 12, 11), None),
    ("ubuntu", 42): _Edition((15, 14, 13, 12, 11), None),
    ("ubuntu", 43): _Edition((15, 14, 13), ("13.3", "13.5")),
    ("fedora", 40): _Edition((14, 13), ("12.8", "12.9")),
    ("fedora", 41): _Edition((15, 14), ("13.0", "13.1")),
    ("fedora", 42): _Edition((15, 14), ("13.2", "13.3")),
    ("rhel", 28): _Edition((8, 13, 12, 11), ("11.0", "13.5")),
    ("rhel", 34): _Edition((11, 14, 13, 12), ("11.7", "13.5")),
    ("rhel", 39): _Edition((14,), ("13.0", "13.5")),
}
_OTHER_GCC = {"fedora": "gcc{}-c++", "rhel": "gcc-toolset-{}-gcc-c++"}


def _family(system: System) -> str:
    return next((name for name in system.distributions if name in _MANAGERS), "")


def _edition(system: System) -> _Edition:
    minor = system.glibc.minor if system.glibc else 0
    return _EDITIONS.get((_family(system), minor), _Edition((), None))


def _uses_apt(system: System) -> bool:
    return _family(system) in ("debian", "ubuntu")


def install(system: System, *packages: str) -> str:
    family = _family(system)
    column = 0 if _uses_apt(system) else 2 if family == "arch" else 1
    names = (_NAMES[one][column] if one in _NAMES else one for one in packages)
    return f"{_MANAGERS[family]} {' '.join(names)}" if family and all(packages) else ""


def with_command(sentence: str, command: str) -> Fix:
    return Fix(text=f"{sentence}.", command=command)


def from_nvidia(system: System, sentence: str, command: str) -> Fix:
    if _family(system) == "arch" and command:
        return with_command(sentence, command)
    return with_command(f"{sentence} from NVIDIA's repository ({NVIDIA_REPOSITORY})", command)


def install_parts(system: System, toolkit: Toolkit, parts: Sequence[str], sentence: str) -> Fix:
    release = toolkit.version.release
    known = [_PARTS.get(part, (f"cuda-{part}", f"cuda-{part}", part)) for part in parts]
    if toolkit.layout == "conda":
        names = " ".join(conda for _, conda, _ in known)
        command = f"conda install -p {toolkit.root} -c conda-forge {names} cuda-version={release}"
        return with_command(sentence, command)
    if toolkit.layout == "wheel" and (extras := [extra for *_, extra in known if extra]):
        return with_command(
            sentence, f"pip install 'cuda-toolkit[{','.join(extras)}]=={release}.*'"
        )
    if toolkit.layout == "debian":
        return with_command(sentence, install(system, "nvidia-cuda-dev"))
    words = {
        "dev": "dev" if _uses_apt(system) else "devel",
        "nvvm": "libnvvm" if release.major >= 13 else "cuda-nvvm",
    }
    packages = [f"{one.format(**words)}-{release.major}-{release.minor}" for one, _, _ in known]
    is_arch = _family(system) == "arch"
    return from_nvidia(system, sentence, install(system, *(["cuda"] if is_arch else packages)))


def toolkit_package(system: System, release: Version) -> str:
    if _family(system) == "arch":  # it has only the newest
        return "cuda" if release.major == releases.NEWEST.version.major else ""
    first, last = map(Version.parse, _edition(system).toolkits or ("0", "0"))
    # Unlike the package named cuda, this one leaves the driver alone.
    return f"cuda-toolkit-{release.major}-{release.minor}" if first <= release <= last else ""


def gcc_package(system: System, toolkit: Toolkit | None) -> str:
    """Of a GCC that the toolkit accepts."""
    ceiling = toolkit.ceiling("gcc") if toolkit else None
    if toolkit is None or ceiling is None:
        return "g++"
    gccs = _edition(system).gccs
    for major in gccs:
        if major <= ceiling and not releases.clashes_with_libstdcxx(toolkit.version, major):
            other = _OTHER_GCC.get(_family(system), "g++-{}")
            return "g++" if major == gccs[0] else other.format(major)
    return ""
