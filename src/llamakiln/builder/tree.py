"""What a source tree offers and needs, read from the tree itself."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llamakiln.store.cmake_cache import is_on

CUDA_SOURCES = "ggml/src/ggml-cuda"
INSTANCES = f"{CUDA_SOURCES}/template-instances"
NO_VMM = "GGML_CUDA_NO_VMM"
"""The option that spares a build from linking against the driver."""

_TOOLKIT_HEADER = re.compile(r"cu(?!char)|nv|nccl|cooperative_groups|mma\.h|thrust/")
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if|endif|include)\w*(.*)", re.MULTILINE)
_OTHER_VENDORS = re.compile(r"\bGGML_USE_(HIP|MUSA)\b|defined|[\s!&|()\\]|//.*")
_DEPRECATION = re.compile(r"llama_option_depr\(\s*\w+\s+(\w+)\s*(\w*)\s*\)")
_USUAL_STANDARD_HEADERS = ("array", "atomic", "cmath", "functional", "memory", "mutex", "vector")
_STANDARD_HEADER = re.compile(r"[a-z_]+")
_HOST_SOURCES = (
    "src/** common/** */server */mtmd/** vendor/* ggml/src ggml/src/ggml-cpu ggml/src/iqk/**"
)
_CUDA_CMAKE = (CUDA_SOURCES, "ggml/src")
"""Where CUDA is set up. Forks from before November 2024 do it in the second."""
_PROGRAM = re.compile(r"(?:set\s*\(\s*TARGET|add_executable\s*\()\s*([\w-]+)")
_NOT_WALKED = {".git", "models", "node_modules", "docs", "gguf-py"}


@dataclass(frozen=True)
class Tree:
    """The defaults describe upstream today, and stand in until a tree has been fetched."""

    words: frozenset[str] | None = None
    """Every word of its CMake files: variables and targets."""
    examples: frozenset[str] = frozenset()
    """The programs that only LLAMA_BUILD_EXAMPLES gives. In some forks, the server is one."""
    renamed_options: dict[str, str] = field(default_factory=dict)
    headers: tuple[str, ...] = ("cuda_runtime.h", "cuda.h", "cublas_v2.h", "cuda_fp16.h", "nvml.h")
    optional_headers: tuple[str, ...] = ("cuda_bf16.h", "cub/cub.cuh")
    """Those it includes only with some toolkits."""
    libraries: tuple[str, ...] = ("cudart", "cublas", "cuda_driver")
    rewrites_blackwell: bool = True
    requires_curl: bool = False
    standard_headers: tuple[str, ...] = _USUAL_STANDARD_HEADERS
    """Those of C++ that nvcc has to read."""
    kernel_files: tuple[str, ...] = ()
    has_instances: bool = True
    """Whether its kernels are laid out as tailoring expects."""
    host_bytes: int | None = None
    """The size of the C++ that a server is made of."""

    def mentions(self, word: str) -> bool:
        return self.words is None or word in self.words

    def libraries_with(self, options: dict[str, str]) -> tuple[str, ...]:
        without_driver = is_on(options.get(NO_VMM, ""))
        return tuple(one for one in self.libraries if one != "cuda_driver" or not without_driver)

    def can_do_without(self, part: str, options: dict[str, str]) -> bool:
        """Whether it builds with a toolkit that lacks this part."""
        libraries = self.libraries_with(options)
        return {
            "cublas": "cublas" not in libraries,
            "nvml": "nvml.h" not in self.headers,
            "driver-stub": "cuda_driver" not in libraries,
        }.get(part, False)


UNDEMANDING = Tree(headers=(), libraries=(), rewrites_blackwell=False)
"""What cannot build this tree cannot build any, so there is no need to fetch one."""


def read_tree(root: Path) -> Tree:
    cmake = "\n".join(_cmake_files(root))
    cuda_cmake = next(
        filter(None, (_text(root / one / "CMakeLists.txt") for one in _CUDA_CMAKE)), ""
    )
    certain: dict[str, bool] = {}
    standard = set(_USUAL_STANDARD_HEADERS)
    for path in sorted((root / CUDA_SOURCES).rglob("*")):
        if path.suffix in (".cu", ".cuh", ".h") and path.stem not in ("hip", "musa"):
            for header, always in _includes(_text(path)):
                if _TOOLKIT_HEADER.match(header):
                    certain[header] = certain.get(header, False) or always
                elif always and _STANDARD_HEADER.fullmatch(header):
                    standard.add(header)
    host = (path for folder in _HOST_SOURCES.split() for path in root.glob(f"{folder}/*.cpp"))
    linked = re.findall(r"CUDA::(\w+)", cuda_cmake)
    if not any(header.startswith("cublas") for header in certain):
        linked = [name for name in linked if not name.startswith("cublas")]
    return Tree(
        words=frozenset(re.findall(r"[A-Za-z_][\w-]*", cmake)),
        examples=frozenset(_PROGRAM.findall("\n".join(_cmake_files(root / "examples")))),
        renamed_options=dict(_DEPRECATION.findall(cmake)),
        headers=tuple(header for header, always in certain.items() if always),
        optional_headers=tuple(header for header, always in certain.items() if not always),
        libraries=tuple(dict.fromkeys(name for name in linked if not name.endswith("_static"))),
        rewrites_blackwell="12[0-9]" in cuda_cmake,
        requires_curl=bool(re.search(r"option\(\s*LLAMA_CURL\b.*\bON\s*\)", cmake)),
        standard_headers=tuple(sorted(standard)),
        kernel_files=tuple(sorted(path.name for path in (root / CUDA_SOURCES).rglob("*.cu"))),
        has_instances=has_instances(root),
        host_bytes=sum(path.lstat().st_size for path in host),
    )


def has_instances(root: Path) -> bool:
    return (root / INSTANCES).is_dir() and (root / CUDA_SOURCES / "CMakeLists.txt").is_file()


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _cmake_files(root: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(root):
        folders[:] = set(folders) - _NOT_WALKED
        for name in names:
            if name == "CMakeLists.txt" or name.endswith(".cmake"):
                yield _text(Path(parent, name))


def _includes(source: str) -> Iterator[tuple[str, bool]]:
    """Each header in angle brackets, and whether every build for NVIDIA's cards includes it."""
    conditional: list[bool] = []
    for directive, rest in _DIRECTIVE.findall(source):
        if directive == "if":
            conditional.append(bool(_OTHER_VENDORS.sub("", rest)))
        elif directive == "endif":
            del conditional[-1:]
        elif name := re.match(r"\s*<([\w./-]+)>", rest):
            yield name[1], not any(conditional)
