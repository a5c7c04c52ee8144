"""Finding GCC and Clang, with C and C++ paired, and asking each what it is."""

import contextlib
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from llamakiln.findings import Finding, note
from llamakiln.machine.model import Compiler
from llamakiln.machine.places import distinct, is_program
from llamakiln.machine.toolkits import PROBE_SECONDS, system_library_dirs
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import first_line
from llamakiln.values import Version

_CXX_NAME = re.compile(r"(?P<triple>\w+-[\w-]*linux-gnu-)?(?:g|clang)\+\+(?P<version>-?[0-9.]+)?")
_C_OF_CXX = {"clang++": "clang", "g++": "gcc", "c++": "cc"}
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_SYSTEM_OWN = (Path("/usr/bin/c++"), Path("/usr/bin/g++"))


def compiler_candidates(folders: Iterable[Path]) -> list[Path]:
    """Each C++ compiler once, by the name that will still mean it after a system upgrade."""
    found: list[Path] = []
    for folder in folders:
        with contextlib.suppress(OSError):
            names = (name for name in os.listdir(folder) if "++" in name)  # noqa: PTH208
            matches = sorted(filter(None, map(_CXX_NAME.fullmatch, names)), key=_by_preference)
            found += [folder / match[0] for match in matches if _is_native(match["triple"])]
    with_c = (cxx for cxx in found if is_program(cxx) and is_program(_c_of(cxx)))
    return distinct(cxx for cxx in with_c if cxx.resolve().name not in _LAUNCHERS)


def cxx_of(compiler: Path) -> Path:
    """The C++ compiler, whichever of the pair was named."""
    if "++" in compiler.name:
        return compiler
    for cxx, cc in _C_OF_CXX.items():
        if cc in compiler.name:
            return compiler.with_name(cxx.join(compiler.name.rsplit(cc, 1)))
    return compiler


def probe_compiler(cxx: Path) -> Compiler | Finding:
    """The preprocessor shows its version, its C library and its C++ library."""
    argv = [str(cxx), "-x", "c++", "-E", "-dM", "-include", "cstddef", "/dev/null"]
    answer = run(argv, timeout=PROBE_SECONDS)
    macros = dict(re.findall(r"^#define (\w+) ([0-9]{1,6})$", answer.stdout, re.MULTILINE))

    def version(*names: str) -> Version | None:
        known = all(name in macros for name in names)
        return Version.of(*(int(macros[name]) for name in names)) if known else None

    clang = version("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
    own = clang or version("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
    if not answer.ok or own is None:
        message = f"{cxx} cannot read a standard C++ header, so it is left out."
        evidence = first_line(answer.stderr)
        return note("host-compiler-incompatible", message, evidence=evidence)
    return Compiler(
        family="clang" if clang else "gcc",
        version=own,
        cc=_c_of(cxx),
        cxx=cxx,
        default=cxx.resolve() == next((one.resolve() for one in _SYSTEM_OWN if one.exists()), None),
        glibc=version("__GLIBC__", "__GLIBC_MINOR__"),
        libstdcxx=int(macros.get("_GLIBCXX_RELEASE", 0)) or None if clang else None,
        runtime_dir=_runtime_dir(cxx),
        has_sysroot=not clang and bool(_printed(cxx, "sysroot").name),
    )


def _printed(cxx: Path, what: str) -> Path:
    return Path(run([cxx, f"-print-{what}"], timeout=PROBE_SECONDS).stdout.strip())


def _runtime_dir(cxx: Path) -> Path | None:
    systems = [one.resolve() for one in system_library_dirs()]
    # OpenMP's first: conda's GCC has a second C++ library, in a folder without the others.
    for name in ("libgomp.so.1", "libstdc++.so.6"):
        file = _printed(cxx, f"file-name={name}")
        if file.is_absolute() and file.resolve().parent not in systems:
            return file.resolve().parent
    return None


def _by_preference(name: re.Match[str]) -> tuple[bool, bool, str]:
    return bool(name["triple"]), not name["version"], name[0]


def _is_native(triple: str | None) -> bool:
    return not triple or triple.startswith(platform.machine())


def _c_of(cxx: Path) -> Path:
    for name, cc in _C_OF_CXX.items():
        if name in cxx.name:
            return cxx.with_name(cxx.name.replace(name, cc))
    return cxx
