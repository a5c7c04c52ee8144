"""What CMake recorded in a build folder."""

import re
from pathlib import Path

from llamakiln.toolbox.files import read_text
from llamakiln.toolbox.text import is_secret_name, without_credentials

CACHE = "CMakeCache.txt"

_ENTRY = re.compile(r'^"?([\w.+-]+)"?:([A-Z]+)=(.*)$', re.MULTILINE)
_TELLING = re.compile(
    r"(GGML|LLAMA|MTMD)_\w+|BUILD_SHARED_LIBS|CUDAToolkit_(ROOT|BIN_DIR)"
    r"|CMAKE_(BUILD_TYPE|GENERATOR|CUDA_(ARCHITECTURES|HOST_COMPILER)|(EXE|SHARED)_LINKER_FLAGS"
    r"|(C|CXX|CUDA)_(COMPILER|COMPILER_LAUNCHER|FLAGS|FLAGS_RELEASE))"
)
_FALSE = {"", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND"}


def read_cache(folder: Path) -> dict[str, str]:
    """The entries of a folder's CMakeCache.txt, without secrets. Empty where there is none."""
    if not (folder / CACHE).is_file():
        return {}
    entries = _ENTRY.findall(read_text(folder / CACHE, "CMake cache"))
    return {
        name: without_credentials(value)
        for name, _, value in entries
        if not is_secret_name(name) and not name.endswith(("-ADVANCED", "-STRINGS"))
    }


def effective_values(cache: dict[str, str], also: tuple[str, ...] = ()) -> dict[str, str]:
    """The entries that shape a build, out of the hundreds that CMake keeps."""
    telling = {name for name, value in cache.items() if value and _TELLING.fullmatch(name)}
    return {name: value for name, value in cache.items() if name in also or name in telling}


def is_on(value: str | None) -> bool:
    """As CMake reads a switch."""
    word = (value or "").upper()
    return word not in _FALSE and not word.endswith("-NOTFOUND")


def compiler_facts(folder: Path, language: str) -> dict[str, str]:
    """What CMake found out about a compiler, as in {"COMPILER_ID": "GNU"}."""
    files = folder.glob(f"CMakeFiles/*/CMake{language}Compiler.cmake")
    newest = max(files, key=lambda path: path.stat().st_mtime, default=None)
    text = read_text(newest, "CMake record") if newest else ""
    return dict(re.findall(rf'^set\(CMAKE_{language}_(\w+) "([^"]*)"\)', text, re.MULTILINE))
