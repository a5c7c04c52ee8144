"""Reading a manifest's facts from the binaries themselves, and checking them later."""

import platform
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from llamakiln.cuda import elf, kernels
from llamakiln.cuda.architectures import Architecture, as_llama_cpp_builds, cmake_list
from llamakiln.cuda.binaries import Binary, head_of, read_binary
from llamakiln.cuda.compatibility import Image, images_of, names_of
from llamakiln.cuda.elf import Elf
from llamakiln.findings import Refused
from llamakiln.machine.system import probe_system
from llamakiln.store.cmake_cache import effective_values, is_on, read_cache
from llamakiln.store.features import features_in
from llamakiln.store.manifest import Architectures, Build, ContainerGroup, Cpu, Manifest, Recipe
from llamakiln.store.model_support import architectures_of_tree
from llamakiln.toolbox.files import sha256
from llamakiln.toolbox.text import counted, listed
from llamakiln.values import Version

COMPILERS_OWN = ("libstdc++.so.6", "libgcc_s.so.1", "libgomp.so.1", "libatomic.so.1")

_PROBE = "ggml_cpu_has_"
# ggml's name for each, in its options and its functions, and the name in /proc/cpuinfo.
_X86 = {
    "sse42": "sse4_2",
    "avx": "avx",
    "avx2": "avx2",
    "fma": "fma",
    "f16c": "f16c",
    "bmi2": "bmi2",
    "avx_vnni": "avx_vnni",
    "avx512": "avx512f",
    "avx512_vbmi": "avx512vbmi",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx_int8": "amx_int8",
}
_ARM = ("asimddp", "i8mm", "sve", "sve2", "sme")
# An optional endbr64 and frame, then eax is set to a constant.
_PROLOGUE = rb"(?:\xf3\x0f\x1e\xfa)?(?:\x55\x48\x89\xe5)?"
_RETURNS_ONE = re.compile(_PROLOGUE + rb"\xb8\x01\0\0\0")
_RETURNS_ZERO = re.compile(_PROLOGUE + rb"(?:\x31\xc0|\xb8\0\0\0\0)")

_SWITCH_IN_SOURCE = re.compile(rb'getenv\s*\(\s*"(GGML_CUDA_\w+)"|"(GGML_CUDA_PDL)"')
_SWITCH_IN_BINARY = re.compile(rb"(GGML_CUDA_[A-Z0-9_]+)\0")
_COMPILER = re.compile(r"(GCC|clang)(?:: \([^\0]*\)| version) (\d{1,3}\.\d{1,3}\.\d{1,3})")


def cpu_of(binaries: Sequence[Binary], values: dict[str, str], recipe: Recipe | None) -> Cpu:
    """The binaries' own word where it can be read, else what CMake was told."""
    arch = next((binary.arch for binary in binaries if binary.arch), platform.machine())
    native = is_on(values["GGML_NATIVE"]) if "GGML_NATIVE" in values else None
    if any(binary.path.name.startswith("libggml-cpu-") for binary in binaries):
        return Cpu(arch=arch, native=native, flags=())  # it picks a variant when it starts
    flags = _compiled_in(binaries) if arch == "x86_64" else None
    if flags is None and native and arch == platform.machine():
        flags = _of_this_cpu()
    if flags is None and native is False and arch == "x86_64":
        flags = tuple(_X86[name] for name in _X86 if is_on(values.get(f"GGML_{name.upper()}")))
    if flags is None and recipe:
        flags = recipe.cpu_flags
    return Cpu(arch=arch, native=native, flags=flags)


def _compiled_in(binaries: Sequence[Binary]) -> tuple[str, ...] | None:
    """ggml has a function for each feature, which returns the constant 1 if it was compiled in."""
    for binary in binaries:
        if not re.match(r"libggml(-cpu|\.)|llama(-server|$)", binary.path.name):
            continue
        with binary.path.open("rb") as file:
            functions = Elf(file).functions(_PROBE, length=16)
        probes = {flag: _PROBE + name for name, flag in _X86.items()}
        code = {flag: functions[name] for flag, name in probes.items() if name in functions}
        present = tuple(flag for flag, start in code.items() if _RETURNS_ONE.match(start))
        if code and all(flag in present or _RETURNS_ZERO.match(code[flag]) for flag in code):
            return present
    return None


def _of_this_cpu() -> tuple[str, ...] | None:
    present = probe_system().cpu_flags
    return tuple(flag for flag in (*_X86.values(), *_ARM) if flag in present) if present else None


def with_evidence(outline: Manifest, folder: Path, source: Path | None = None) -> Manifest:
    """The outline, completed from `folder`/bin and, where there is one, the source tree.

    Refuses a build of ours whose device code is not what its recipe asked for.
    """
    files, links = contents_of(folder)
    manifest = described(
        outline, {name: folder / name for name in files}, read_cache(folder), source
    )
    if manifest.origin == "built":
        check_emitted(manifest)
    return manifest.replace(links=links)


def contents_of(folder: Path) -> tuple[list[str], dict[str, str]]:
    """The files under a build's bin, and the links with their targets, by their paths in it."""
    files, links = [], {}
    for path in sorted((folder / "bin").rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            links[name] = str(path.readlink())
        elif not path.is_dir():
            files.append(name)
    return files, links


def described(
    outline: Manifest, files: dict[str, Path], cache: dict[str, str], source: Path | None = None
) -> Manifest:
    """The outline with all that these files, CMake's cache and the tree can tell."""
    binaries = [read_binary(path) for path in files.values() if head_of(path).startswith(elf.MAGIC)]
    recipe = outline.recipe
    values = effective_values(cache, tuple(recipe.options) if recipe else ())
    asked = outline.architectures.asked or (recipe.architectures if recipe else ())
    known = architectures_of_tree(source) if source else None
    return outline.replace(
        files={name: sha256(path) for name, path in files.items()},
        cmake_values=values or outline.cmake_values,
        compilers=_compilers([one for one in binaries if one.path.name not in COMPILERS_OWN]),
        **features_in(files.values()),
        cpu=cpu_of(binaries, values, recipe),
        architectures=_emitted(binaries, asked),
        **_kernels_in(binaries),
        model_architectures=known or outline.model_architectures,
        runtime_switches=_switches_in_tree(source) if source else _switches_in(binaries),
    )


def _emitted(binaries: Sequence[Binary], asked: Sequence[Architecture]) -> Architectures:
    # Each statically linked program repeats the server's code, which is the one that matters.
    groups: Counter[tuple[Image, ...]] = Counter()
    for binary in binaries:
        groups |= Counter(container.images for container in binary.containers if container.images)
    images = [image for group in groups for image in group]
    return Architectures(
        asked=tuple(asked),
        sass=names_of(images, "sass"),
        ptx=names_of(images, "ptx"),
        containers=tuple(ContainerGroup(images=group, count=n) for group, n in groups.items()),
    )


def check_emitted(manifest: Manifest) -> None:
    """Every container of ours must hold exactly what was asked for, whatever the compiler said."""
    asked, groups = manifest.architectures.asked, manifest.architectures.containers
    wants_cuda = bool(asked) or (manifest.recipe is not None and manifest.recipe.backend == "cuda")
    if not wants_cuda:
        return
    fix = "Look in the tree's CMake files, the patches and the options for what changes the list."
    wanted = f"The recipe asks for {cmake_list(asked) or 'CUDA'}"
    if not groups:
        raise Refused("emitted-code-mismatch", f"{wanted}, but the build holds no CUDA code.", fix)
    accepted = [_names(images_of(way, None)) for way in (asked, as_llama_cpp_builds(asked))]
    wrong = [group for group in groups if _names(group.images) not in accepted]
    if not asked or not wrong:
        return
    total = sum(group.count for group in groups)
    evidence = [f"Asked for: {listed(accepted[0])}."] + [
        f"In {group.count} of {counted(total, 'container')}: {listed(_names(group.images))}."
        for group in wrong
    ]
    message = f"{wanted}, but the compiler emitted {listed(_names(wrong[0].images))}."
    raise Refused("emitted-code-mismatch", message, fix, "\n".join(evidence))


def _names(images: Sequence[Image]) -> tuple[str, ...]:
    return names_of(images, "sass") + names_of(images, "ptx")


def _sections(binaries: Iterable[Binary], name: str) -> Iterable[bytes]:
    for binary in binaries:
        with binary.path.open("rb") as file:
            yield Elf(file).content(name)


def _compilers(binaries: Sequence[Binary]) -> tuple[str, ...]:
    """The newest of each family: the C library's start files bring an older signature along."""
    newest: dict[str, Version] = {}
    for comment in _sections(binaries, ".comment"):
        for family, number in _COMPILER.findall(comment.decode(errors="replace")):
            version = Version.parse(number)
            newest[family] = max(version, newest.get(family, version))
    return tuple(f"{family} {version}" for family, version in sorted(newest.items()))


def _kernels_in(binaries: Sequence[Binary]) -> dict[str, tuple[str, ...] | None]:
    held, left_out = set[str](), set[str]()
    for constants in _sections(_with_our_code(binaries), ".rodata"):
        held |= kernels.named_in(constants, kernels.BUILT)
        left_out |= kernels.named_in(constants, kernels.NOT_BUILT)
    return {
        "kernels": kernels.in_order(held - left_out) if held or left_out else None,
        "kernels_left_out": kernels.in_order(left_out),
    }


def _with_our_code(binaries: Sequence[Binary]) -> list[Binary]:
    return [binary for binary in binaries if binary.containers and not binary.nvidia]


def _switches_in_tree(source: Path) -> tuple[str, ...] | None:
    files = list((source / "ggml/src/ggml-cuda").glob("*.cu*"))
    found = (match for path in files for match in _SWITCH_IN_SOURCE.findall(path.read_bytes()))
    return tuple(sorted({b"".join(match).decode() for match in found})) if files else None


def _switches_in(binaries: Sequence[Binary]) -> tuple[str, ...] | None:
    with_code = _with_our_code(binaries)
    found = (_SWITCH_IN_BINARY.findall(text) for text in _sections(with_code, ".rodata"))
    return (
        tuple(sorted({name.decode() for names in found for name in names})) if with_code else None
    )


def alterations(build: Build) -> list[str]:
    """One line for each file that is missing, changed or was never part of the build."""
    manifest, found = build.manifest, []
    files, links = contents_of(build.path)
    for name, digest in manifest.files.items():
        path = build.path / name
        if not path.is_file():
            found.append(f"{name} is missing")
        elif sha256(path) != digest:
            found.append(f"{name} has changed")
    found += (
        f"{name} no longer points to {target}"
        for name, target in manifest.links.items()
        if links.get(name) != target
    )
    # A stray library matters: ggml loads any backend that it finds beside the program.
    known = {*manifest.files, *manifest.links}
    return found + [f"{name} was added" for name in (*files, *links) if name not in known]
