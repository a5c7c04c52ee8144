"""Will this code run on these cards? For any path, and for a build from its manifest alone."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from llamakiln.cuda import releases
from llamakiln.cuda.binaries import Binary, Container, is_nvidia_library
from llamakiln.cuda.compatibility import Image, names_of, native_target
from llamakiln.cuda.loader import is_ggml_family, split_path
from llamakiln.cuda.survey import Kind, Survey, survey
from llamakiln.findings import Finding, Fix, errors_in, note, warning, worst_first
from llamakiln.machine.model import Machine
from llamakiln.store.verdicts import GpuVerdict, judge_gpus
from llamakiln.toolbox.files import is_name, user_path
from llamakiln.toolbox.text import listed
from llamakiln.values import Value, Version

if TYPE_CHECKING:  # inspecting a path needs no manifest, and should start quickly
    from llamakiln.store.manifest import Build

_TOOLKIT_TAG = re.compile(r"(?<![a-z])cu(1\d)(\d)(?!\d)")


class Listing(Value):
    """The device code of one file."""

    path: Path
    nvidia: bool
    """One of NVIDIA's own libraries: listed, never judged."""
    containers: int
    sass: tuple[str, ...]
    ptx: tuple[str, ...]
    other: tuple[str, ...]
    unserved: tuple[int, ...] = ()
    """The cards that some of its containers cannot run on."""

    @property
    def remark(self) -> str:
        if self.nvidia:
            return "NVIDIA's, not judged"
        return f"not for GPU {', '.join(map(str, self.unserved))}" if self.unserved else ""


class Inspection(Value):
    HEADERS: ClassVar = ("File", "Containers", "SASS", "PTX", "")

    path: Path
    kind: Kind
    ok: bool
    sass: tuple[str, ...]
    ptx: tuple[str, ...]
    ptx_isa: Version | None
    containers: int
    gpus: tuple[GpuVerdict, ...]
    binaries: tuple[Listing, ...]
    findings: tuple[Finding, ...]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for one in self.binaries:
            sass, ptx = " ".join(one.sass) or "none", " ".join(one.ptx) or "none"
            rows.append((self._name_of(one), str(one.containers), sass, ptx, one.remark))
        return rows

    def _name_of(self, listing: Listing) -> str:
        inside = self.kind != "binary" and listing.path.is_relative_to(self.path)
        if inside:
            return str(listing.path.relative_to(self.path))
        return str(listing.path) if self.kind == "wheel" else listing.path.name


def inspect_path(path: Path, machine: Machine, library_path: str | None = None) -> Inspection:
    if library_path is None:
        library_path = os.environ.get("LD_LIBRARY_PATH", "")
    return judge_survey(survey(path, split_path(library_path)), machine)


def inspect_build(build: "Build", machine: Machine) -> Inspection:
    return inspect_path(build.binary, machine, build.library_path())


def inspect_named(typed: Path, machine: Machine) -> Inspection:
    """A path as typed or, where there is no such file, the name of a build."""
    if is_name(str(typed)) and not typed.exists():
        from llamakiln.store import builds  # its locks are slow to load, and a path needs none

        if str(typed) in (builds.CURRENT, *builds.build_names()):
            return inspect_build(builds.get_build(str(typed)), machine)
    return inspect_path(user_path(typed), machine)


def judge_survey(found: Survey, machine: Machine) -> Inspection:
    binaries = found.loaded.binaries
    own = [one for binary in binaries for one in binary.containers if one.images]
    nvidias = [one for binary in binaries for one in binary.nvidia if one.images]
    images = _images(own or nvidias)
    gpus = () if nvidias and not own else judge_gpus([one.images for one in own], machine)
    if found.kind in ("wheel", "pytorch"):
        gpus = tuple(map(_with_fix_for_a_package, gpus))
    findings = worst_first([*found.loaded.unreadable, *_remarks(found, machine, own, nvidias)])
    listings = [listing for binary in binaries for listing in _listings(binary, machine)]
    return Inspection(
        path=found.path,
        kind=found.kind,
        ok=all(gpu.runs for gpu in gpus) and all(one.severity != "error" for one in findings),
        sass=names_of(images, "sass"),
        ptx=names_of(images, "ptx"),
        ptx_isa=max((image.isa for image in images if image.isa), default=None),
        containers=len(own or nvidias),
        gpus=gpus,
        binaries=tuple(sorted(listings, key=lambda listing: listing.nvidia)),
        findings=findings,
    )


def _images(containers: Iterable[Container]) -> set[Image]:
    return {image for container in set(containers) for image in container.images}


def _listings(binary: Binary, machine: Machine) -> Iterable[Listing]:
    for containers, nvidia in ((binary.containers, False), (binary.nvidia, True)):
        if not any(one.images or one.other for one in containers):
            continue
        images = _images(containers)
        judged = [] if nvidia else [one.images for one in containers if one.images]
        verdicts = judge_gpus(judged, machine) if judged else ()
        yield Listing(
            path=binary.path,
            nvidia=nvidia,
            containers=len(containers),
            sass=names_of(images, "sass"),
            ptx=names_of(images, "ptx"),
            other=tuple(sorted({name for one in containers for name in one.other})),
            unserved=tuple(gpu.index for gpu in verdicts if not gpu.runs),
        )


def _with_fix_for_a_package(gpu: GpuVerdict) -> GpuVerdict:
    """People install wheels rather than build them."""
    card = gpu.compute_capability
    able = releases.releases_for(native_target(card))
    if gpu.cause != "no-kernel-image" or not able:
        return gpu
    toolkit, way = (able[0], "newer") if able[-1] is releases.NEWEST else (able[-1], "older")
    return gpu.replace(
        fix=f"Install a wheel that holds sm_{card.number} (made with CUDA {toolkit.version} or "
        f"{way}), or build from source for {card}. Another driver or toolkit will not help."
    )


def _remarks(
    found: Survey, machine: Machine, own: Sequence[Container], nvidias: Sequence[Container]
) -> Iterable[Finding]:
    binaries = found.loaded.binaries
    theirs = (name for name in found.loaded.missing if not is_nvidia_library(name))
    lost = [name for name in theirs if is_ggml_family(name) or "cuda" in name]
    for name in lost:
        message = f"{found.loaded.missing[name].name} needs {name}, which the loader cannot find."
        yield warning("library-missing", message, "Put its folder on LD_LIBRARY_PATH.")
    others = sorted({name for one in binaries for unit in one.containers for name in unit.other})
    if others:
        message = f"It also holds {listed(others)}, which" if own else "It holds only code that"
        yield note("device-code-other", f"{message} a driver cannot load until it is linked.")
    elif not (own or nvidias or lost):
        yield note("no-cuda-code", "It holds no CUDA code, so it cannot use an NVIDIA card.")
    if nvidias and not own:
        message = "Its only CUDA code is NVIDIA's own, which is uneven by design and not judged."
        yield note("nvidia-library", message)
    arches = {binary.arch for binary in binaries if binary.arch and binary.arch != "cuda"}
    if arches and machine.system.arch not in arches:
        message = f"Its host code is for {listed(sorted(arches))}, not {machine.system.arch}."
        yield warning("cpu-wrong-architecture", message, "It cannot start on that machine.")
    if found.kind == "wheel" and (tag := _TOOLKIT_TAG.search(found.path.name)):
        message = f"{tag[0]} in its name is the toolkit that built it, CUDA {tag[1]}.{tag[2]}."
        yield note("toolkit-tag", f"{message} It says nothing about which cards it serves.")
    yield from _about_cards(machine)


def _about_cards(machine: Machine) -> Iterable[Finding]:
    for gpu in machine.gpus:
        if not gpu.compute_capability:
            yield warning("gpu-unknown", f"{gpu.label} is not judged: its capability is unknown.")
    if not machine.gpus:
        fix = Fix.by("retry", "It can still be judged from a machine file.", machine="FILE")
        yield note("no-gpu-visible", "There is no NVIDIA card here to judge it for.", fix)
        yield from (one.as_warning() for one in errors_in(machine.problems))
