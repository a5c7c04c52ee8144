"""One CUDA toolkit: what its folders hold, and what its nvcc says."""

import contextlib
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from llamakiln.cuda.architectures import Target
from llamakiln.cuda.releases import version_from_number, with_suffixes
from llamakiln.findings import Finding, error
from llamakiln.machine.model import Layout, Toolkit
from llamakiln.machine.places import distinct, is_program, matching
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import first_line
from llamakiln.values import Version

_DEBIAN_HOME = "nvidia-cuda-toolkit"

# Each part, with the headers and the library that show it is there.
_PARTS = {
    "cudart": (("cuda_runtime.h",), "libcudart.so*"),
    "crt": (("crt/host_config.h",), None),
    "cccl": (("cub/cub.cuh", "cccl/cub/cub.cuh"), None),
    "cublas": (("cublas_v2.h",), "libcublas.so*"),
    "nvml": (("nvml.h",), None),
}

PROBE_SECONDS = 5.0


def describe(nvcc: Path, version: Version) -> Toolkit:
    """The toolkit around a real nvcc, as opposed to a wrapper."""
    root = nvcc.parents[1]
    layout = _layout(root)
    compiler_parts = root
    if layout == "debian":
        root = root.parents[1]
        nvcc = root / "bin/nvcc" if (root / "bin/nvcc").exists() else nvcc
    includes, libraries = _folders(root, layout)
    host_config = _header(includes, "crt/host_config.h")
    missing = [part for part in _PARTS if not _has(part, includes, libraries)]
    if not any(matching(compiler_parts, "nvvm/bin/cicc", "bin/cicc")):
        missing.append("nvvm")
    if not driver_library(libraries):
        missing.append("driver-stub")
    return Toolkit(
        version=version,
        nvcc=nvcc,
        layout=layout,
        root=root,
        include_dirs=tuple(includes),
        library_dirs=tuple(libraries),
        missing=tuple(missing),
        max_gcc=_last_number(r"#\s*if\s+__GNUC__\s*>\s*(\d+)", host_config),
        max_clang=_clang_ceiling(host_config),
        problem=_mixed_wheels(root, version) if layout == "wheel" else None,
    )


def version_on_disk(nvcc: Path) -> Version | None:
    """For an nvcc that does not answer: what its headers or its folder's name say."""
    root = nvcc.parents[1]
    includes, _ = _folders(root, "nvidia")
    if number := _last_number(r"#define\s+CUDA_VERSION\s+(\d+)", _header(includes, "cuda.h")):
        return version_from_number(number)
    named = re.search(r"\b[0-9]{2}\.[0-9]\b", root.name)
    return Version.parse(named[0]) if named else None


def driver_library(library_dirs: Sequence[Path]) -> Path | None:
    """Something to link against for the driver's API: the toolkit's stub, or the driver itself."""
    candidates = [folder / "stubs/libcuda.so" for folder in library_dirs]
    inherited = [Path(one) for one in os.environ.get("LD_LIBRARY_PATH", "").split(":") if one]
    candidates += [folder / "libcuda.so.1" for folder in (*system_library_dirs(), *inherited)]
    return next((path for path in candidates if os.access(path, os.R_OK)), None)


def system_library_dirs() -> list[Path]:
    names = (f"lib/{platform.machine()}-linux-gnu", "lib64", "lib", "lib/wsl/lib")
    return [Path("/usr", name) for name in names]


def _layout(root: Path) -> Layout:
    if root.name == _DEBIAN_HOME:
        return "debian"
    if root.parent.name == "nvidia" and re.fullmatch(r"cu[0-9]+", root.name):
        return "wheel"
    if (root / "conda-meta").is_dir():
        return "conda"
    return "hpc-sdk" if (root.parent.parent / "math_libs").is_dir() else "nvidia"


def _folders(root: Path, layout: Layout) -> tuple[list[Path], list[Path]]:
    arch = platform.machine()
    if layout == "debian":
        return [root / "include"], [root / f"lib/{arch}-linux-gnu"]
    roots = [root]
    if layout == "hpc-sdk":
        roots.append(root.parent.parent / "math_libs" / root.name)
    targets = (f"{arch}-linux", "sbsa-linux") if arch == "aarch64" else (f"{arch}-linux",)
    bases = [base for one in roots for base in (*(one / "targets" / t for t in targets), one)]
    includes = distinct(base / "include" for base in bases)
    libraries = distinct(base / name for base in bases for name in ("lib64", "lib"))
    # A conda environment's own lib holds everything else too, and must not lead a library path.
    if layout == "conda" and (root / "targets").is_dir():
        libraries = [folder for folder in libraries if folder.parent != root]
    return includes, libraries


def _has(part: str, includes: Sequence[Path], libraries: Sequence[Path]) -> bool:
    headers, library = _PARTS[part]
    if not any(os.access(folder / name, os.R_OK) for folder in includes for name in headers):
        return False
    return library is None or any(any(matching(folder, library)) for folder in libraries)


def _header(includes: Sequence[Path], name: str) -> str:
    for folder in includes:
        with contextlib.suppress(OSError), (folder / name).open(errors="replace") as file:
            return file.read(1 << 16)
    return ""


def _last_number(pattern: str, text: str) -> int | None:
    found = re.findall(pattern, text)
    return int(found[-1]) if found else None


def _clang_ceiling(host_config: str) -> int | None:
    """Earlier tests in the header are for other platforms; the last is the general one."""
    refused = _last_number(r"__clang_major__\s*>=\s*(\d+)", host_config)
    return refused - 1 if refused else None


def _mixed_wheels(root: Path, version: Version) -> Finding | None:
    """pip pairs a pinned nvcc with the newest NVVM, whose PTX that nvcc cannot assemble."""
    for record in matching(root.parents[1], "nvidia_nvvm-*.dist-info"):
        found = re.search(r"-([0-9]+\.[0-9]+)", record.name)
        if found and Version.parse(found[1]) > version.release:
            return error(
                "toolkit-mixed",
                f"The wheels in {root} pair nvcc {version.release} with NVVM {found[1]}.",
                f"Run: pip install 'cuda-toolkit[nvcc,nvvm,crt]=={version.release}.*'",
            )
    return None


def probe_toolkit(nvcc: Path, *, on_path: bool = False) -> Toolkit | Finding:
    """The toolkit behind this name, or a finding when not even its version can be told."""
    answer = run([nvcc, "--version"], timeout=PROBE_SECONDS)
    said = re.search(r"release ([0-9]+\.[0-9]+)(?:, V([0-9]+\.[0-9]+\.[0-9]+))?", answer.stdout)
    if not said:
        return _unusable(nvcc.resolve(), answer, on_path)
    toolkit = describe(_behind_wrappers(nvcc), Version.parse(said[2] or said[1]))
    return toolkit.replace(on_path=on_path, targets=_accepted_targets(toolkit))


def each_once(toolkits: Iterable[Toolkit]) -> tuple[Toolkit, ...]:
    """Newest first. A wrapper and the nvcc behind it are one toolkit."""
    by_nvcc: dict[Path, Toolkit] = {}
    for toolkit in sorted(toolkits, key=lambda one: not one.on_path):
        by_nvcc.setdefault(toolkit.nvcc, toolkit)
    return tuple(sorted(by_nvcc.values(), key=lambda one: one.version, reverse=True))


def _behind_wrappers(nvcc: Path) -> Path:
    real = nvcc.resolve()
    if real.with_name("nvcc.profile").exists():
        return real
    steps = run([nvcc, "--dryrun", "-E", "-x", "cu", "/dev/null"], timeout=PROBE_SECONDS)
    here = re.search(r"^#\$ _HERE_=(.+)$", steps.output, re.MULTILINE)
    behind = Path(here[1], "nvcc") if here else real
    return behind.resolve() if is_program(behind) else real


def _accepted_targets(toolkit: Toolkit) -> tuple[Target, ...] | None:
    """Only the help names the suffixes; --list-gpu-code leaves them out."""
    text = run([toolkit.nvcc, "--help"], timeout=PROBE_SECONDS).stdout
    allowed = " ".join(re.findall(r"Allowed values for this option:([^.]*)\.", text))
    names = re.findall(r"'sm_([1-9][0-9]{1,2}[af]?)'", allowed)
    return tuple(sorted(set(map(Target.parse, names)))) or _listed_targets(toolkit)


def _listed_targets(toolkit: Toolkit) -> tuple[Target, ...] | None:
    """For an nvcc whose help is worded in a way that we do not know."""
    text = run([toolkit.nvcc, "--list-gpu-code"], timeout=PROBE_SECONDS).stdout
    numbers = sorted(set(map(int, re.findall(r"\bsm_([1-9][0-9]{1,2})\b", text))))
    return with_suffixes(numbers, toolkit.version) or None


def _unusable(nvcc: Path, answer: Outcome, on_path: bool) -> Toolkit | Finding:
    what = "does not answer" if answer.timed_out else "does not run"
    problem = error(
        "toolkit-incomplete",
        f"{nvcc} {what}.",
        f"See why with: {nvcc} --version",
        first_line(answer.output),
    )
    version = version_on_disk(nvcc)
    if version is None:
        return problem.as_warning()
    return Toolkit(version=version, nvcc=nvcc, on_path=on_path, problem=problem)
