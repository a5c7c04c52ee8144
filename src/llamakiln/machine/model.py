"""A machine as a value, and the machine file, however people and other programs write it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from llamakiln.cuda import releases
from llamakiln.cuda.architectures import Capability, Target
from llamakiln.findings import Finding, Fix
from llamakiln.toolbox.documents import read_object, validated
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.text import listed, plain
from llamakiln.values import Value, Version

Layout = Literal["nvidia", "debian", "conda", "wheel", "hpc-sdk"]
LibraryName = Literal["openssl", "curl", "nccl"]

# Left out of a file where they are not known.
_Count = Annotated[int | None, Field(ge=1, le=1 << 24, exclude_if=lambda count: count is None)]
_Rate = Annotated[float | None, Field(ge=0.01, le=1e6, exclude_if=lambda rate: rate is None)]

_ARCHES = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}
_FAMILIES = {"g++": "gcc", "gnu": "gcc", "clang++": "clang", "llvm": "clang"}

# What every machine file may hold. The other keys that `detect` writes are ours alone.
_PUBLISHED = {
    "system": {"arch", "glibc", "cores", "memory_mib", "free_mib", "cpu_flags"},
    "driver": {"version", "cuda"},
    "gpus": {"index", "uuid", "name", "compute_capability", "memory_mib", "free_mib"},
    "toolkits": {"version", "nvcc", "on_path", "missing"},
    "compilers": {"family", "version", "cc", "cxx", "default"},
    "problems": {"cause", "severity", "message", "fix"},
}


PART_NAMES = {
    "cublas": "cuBLAS",
    "cudart": "the CUDA runtime",
    "cccl": "the CCCL headers",
    "crt": "the crt headers",
    "nvml": "nvml.h",
    "nvvm": "NVVM",
    "driver-stub": "the libcuda stub",
}


class System(Value):
    arch: str
    glibc: Version | None = None
    cores: int = Field(ge=1)
    """Those this process may use, container limits included. Likewise the memory."""
    memory_mib: int = Field(ge=0)
    free_mib: int | None = None
    cpu_flags: tuple[str, ...] = ()
    cpu: str = ""
    os: str = ""
    distributions: tuple[str, ...] = ()
    """The os-release id and those it is like, as in ("ubuntu", "debian")."""
    wsl: bool = False
    physical_cores: _Count = None
    """Of `cores`, those worth a thread: no second thread of a core, and no efficiency core."""
    memory_bandwidth_gbs: _Rate = None
    """The nominal peak: transfers a second × 8 bytes × channels."""
    memory_read_gbs: _Rate = None
    """A measured rate, which is preferred."""


class Driver(Value):
    version: str
    cuda: Version | None = None
    """The newest CUDA release that it supports."""


class Gpu(Value):
    index: int
    """NVML's index, which nvidia-smi shows. CUDA may number the cards differently."""
    uuid: str
    name: str
    compute_capability: Capability | None = None
    memory_mib: int | None = Field(default=None, ge=0)
    """None on a card that shares the system's memory."""
    free_mib: int | None = Field(default=None, ge=0)
    pci_bus_id: str | None = None
    cuda_index: int | None = Field(default=None, exclude_if=lambda index: index is None)
    """Where CUDA puts it among unlike cards, when CUDA could be asked."""
    bandwidth_gbs: float | None = Field(default=None, ge=0, le=1e6)
    """Peak memory bandwidth, which decides how fast a card generates."""
    cores: _Count = None
    boost_mhz: _Rate = None
    """The published boost clock. NVML knows only the maximum, which is higher."""
    pcie_gbs: _Rate = None
    """The link's nominal rate in one direction."""
    visible: bool = True
    """False when CUDA_VISIBLE_DEVICES hides it."""
    mig: bool = False
    """A MIG instance of the card at `index`."""

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("NVIDIA ").removeprefix("GeForce ")

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.short_name}, capability {self.compute_capability or '?'})"


class Toolkit(Value):
    version: Version
    nvcc: Path
    on_path: bool = False
    """Whether typing `nvcc` runs this one."""
    missing: tuple[str, ...] = ()
    layout: Layout | None = None
    root: Path | None = None
    include_dirs: tuple[Path, ...] = ()
    library_dirs: tuple[Path, ...] = ()
    targets: tuple[Target, ...] | None = None
    """What its own nvcc accepts. None where it was not asked; likewise the ceilings."""
    max_gcc: int | None = None
    max_clang: int | None = None
    problem: Finding | None = None
    """Why it cannot be used at all, such as an nvcc that hangs."""

    @property
    def label(self) -> str:
        return f"CUDA {self.version.release}"

    @property
    def known_targets(self) -> tuple[Target, ...] | None:
        """Its own word, else the tables', else None for a release too new to know."""
        release = releases.release_of(self.version)
        return self.targets or (release.targets if release else None)

    def ceiling(self, family: str) -> int | None:
        """The newest major version of a compiler family that it accepts."""
        release = releases.release_of(self.version)
        if family == "gcc":
            return self.max_gcc or (release.max_gcc if release else None)
        return self.max_clang or (release.max_clang if release else None)


def parts_in_words(parts: tuple[str, ...] | list[str]) -> str:
    return listed(PART_NAMES.get(part, part) for part in parts)


class Compiler(Value):
    family: Literal["gcc", "clang"]
    version: Version
    cc: Path
    cxx: Path
    default: bool = False
    """The system's own."""
    glibc: Version | None = None
    """The version of the headers it compiles against. conda's compilers bring their own."""
    libstdcxx: int | None = None
    """For Clang, the GCC major whose standard library it borrows."""
    runtime_dir: Path | None = None
    """Where its C++ and OpenMP libraries are, unless they are the system's."""
    has_sysroot: bool = False
    """Whether it takes system headers from a folder of its own. Only GCC says."""

    @property
    def label(self) -> str:
        return f"{'GCC' if self.family == 'gcc' else 'Clang'} {self.version.release}"


class Library(Value):
    """One that can be built against: its headers are there too."""

    name: LibraryName
    include_dirs: tuple[Path, ...]
    library_dir: Path
    prefix: Path | None = None
    """None for the system's own."""


class Machine(Value):
    format: int = 1
    name: str = ""
    system: System
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    toolkits: tuple[Toolkit, ...] = ()
    compilers: tuple[Compiler, ...] = ()
    ccache: Path | None = None
    has_git: bool = True
    libraries: tuple[Library, ...] | None = None
    """None where nobody has looked."""
    problems: tuple[Finding, ...] = ()
    from_file: bool = Field(default=False, exclude=True)
    """Read from a file: none of its paths or cards may be touched."""
    file: Path | None = Field(default=None, exclude=True)
    workers: dict[str, tuple[tuple[int, int], ...]] = Field(default={}, exclude=True)
    """By address, the memory and free memory of each device of the RPC workers asked so far."""

    @property
    def visible_gpus(self) -> tuple[Gpu, ...]:
        """The cards that a program started now would see."""
        return tuple(gpu for gpu in self.gpus if gpu.visible)

    @property
    def driver_version(self) -> str | None:
        return self.driver.version if self.driver else None

    @property
    def driver_cuda(self) -> Version | None:
        """What the driver says that it supports, or else what its branch is known to."""
        driver = self.driver
        return (driver.cuda or releases.cuda_of_driver(driver.version)) if driver else None

    @property
    def identity(self) -> str:
        """The same for a machine and its machine file, across driver and toolkit changes."""
        return short_hash(self.system.arch, *(sorted(gpu.uuid for gpu in self.gpus) or [self.name]))


def read_machine(path: Path) -> Machine:
    fix = Fix.by("write-machine-file", "Make one on that machine.")
    data = read_object(path, "machine file", fix, parse_float=str)
    machine = validated(tidied(data, Machine), path, Machine, "machine file", fix)
    return machine.replace(name=machine.name or plain(path.stem), from_file=True, file=path)


def _version(text: str) -> str:
    """13.3.0 from a package's 13.3.0-6ubuntu2, and 13.0 from a number that lost its zero."""
    text = re.sub(r"(?<=[0-9])[-+~ ].*", "", text)
    return f"{text}.0" if text.isdecimal() else text


def _cuda(text: str) -> str:
    as_nvml_says = re.fullmatch(r"([0-9]{1,2})0([0-9])0", text)
    return ".".join(as_nvml_says.groups()) if as_nvml_says else _version(text)


def _capability(text: str) -> str:
    """8.6 from 86 or sm_86. There never was a 1.2 with CUDA's C++17, so 12 is 12.0."""
    as_nvcc_says = re.fullmatch(r"(?:sm_?)?([2-9]|[1-9][0-9])([0-9])[af]?", text)
    return ".".join(as_nvcc_says.groups()) if as_nvcc_says else _version(text)


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


_SPELLINGS: dict[str, Callable[[str], object]] = {
    "system.arch": lambda text: _ARCHES.get(text.lower(), text.lower()),
    "system.glibc": _version,
    "system.cpu_flags": _words,
    "driver.version": str,
    "driver.cuda": _cuda,
    "gpus.uuid": str,
    "gpus.name": str,
    "gpus.compute_capability": _capability,
    "toolkits.version": _version,
    "toolkits.missing": _words,
    "compilers.family": lambda text: _FAMILIES.get(text.lower(), text.lower()),
    "compilers.version": _version,
    "problems.severity": str.lower,
}


def tidied(data: dict[str, Any], model: type[Value]) -> dict[str, Any]:
    """`data` holds its decimal numbers as text, since glibc 2.40 is not 2.4."""
    data = {key: _section(key, value) for key, value in data.items() if value is not None}
    try:
        model.model_validate(data)
    except ValidationError as failure:
        for problem in failure.errors():
            _forget_if_foreign(data, problem["loc"])
    return data


def _section(section: str, content: Any) -> Any:
    if isinstance(content, list):
        return [_entry(section, entry) for entry in content]
    return _entry(section, content)


def _entry(section: str, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    given = ((key, value) for key, value in entry.items() if value is not None)
    return {key: _spelled(f"{section}.{key}", value) for key, value in given}


def _spelled(where: str, value: Any) -> Any:
    spelling = _SPELLINGS.get(where)
    if spelling is _words and isinstance(value, list):
        value = " ".join(map(str, value))
    return spelling(str(value).strip()) if spelling and type(value) in (str, int) else value


def _forget_if_foreign(data: dict[str, Any], where: tuple[int | str, ...]) -> None:
    """Another program's key is unknown, even where it shares its name with one of ours."""
    section, *inside = where
    if section not in _PUBLISHED:
        if section != "format":
            data.pop(str(section), None)
        return
    entry: Any = data.get(str(section))
    if inside and isinstance(inside[0], int):
        entry = entry[inside.pop(0)]
    if inside and inside[0] not in _PUBLISHED[str(section)]:
        entry.pop(inside[0], None)
