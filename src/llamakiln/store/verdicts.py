"""A verdict for each card, and what a build's manifest alone says about a machine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamakiln.cuda.architectures import Capability
from llamakiln.cuda.compatibility import Image, Verdict, judge_all
from llamakiln.cuda.loader import DRIVER_LIBRARY, load_program, split_path
from llamakiln.findings import Finding, KilnError, error, warning
from llamakiln.machine.model import Machine

if TYPE_CHECKING:  # inspecting a path needs no manifest, and should start quickly
    from llamakiln.store.manifest import Build


class GpuVerdict(Verdict):
    index: int
    uuid: str
    name: str
    compute_capability: Capability

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.name}, capability {self.compute_capability})"

    @property
    def headline(self) -> str:
        """The verdict in a few words."""
        return {
            "native": f"native {self.image}",
            "jit": f"JIT from {self.image}",
            "partial": f"partial, {self.served} of {self.containers} containers",
            "fails": "fails",
        }[self.verdict]

    @property
    def finding(self) -> Finding | None:
        if self.verdict == "native":
            return None
        if self.runs:
            message = f"This build runs on {self.label} only by JIT."
            return warning("runs-by-jit", message, self.fix, self.reason)
        message = f"This build cannot run on {self.label}."
        return error(self.cause or "no-kernel-image", message, self.fix, self.reason)


def judge_gpus(containers: Sequence[Sequence[Image]], machine: Machine) -> tuple[GpuVerdict, ...]:
    """One verdict for each card whose capability is known, hidden cards included."""
    capabilities = {gpu.compute_capability for gpu in machine.gpus if gpu.compute_capability}
    verdicts = {card: judge_all(containers, card, machine.driver_cuda) for card in capabilities}
    return tuple(
        GpuVerdict(
            **dict(verdicts[gpu.compute_capability]),
            index=gpu.index,
            uuid=gpu.uuid,
            name=gpu.short_name,
            compute_capability=gpu.compute_capability,
        )
        for gpu in machine.gpus
        if gpu.compute_capability
    )


def judge_build(build: "Build", machine: Machine) -> tuple[GpuVerdict, ...]:
    """No file is read. A build without CUDA code gets no verdicts: it runs on the CPU."""
    groups = build.manifest.architectures.containers
    containers = [group.images for group in groups for _ in range(group.count)]
    return judge_gpus(containers, machine) if containers else ()


def unserved_gpus(build: "Build", machine: Machine) -> tuple[GpuVerdict, ...]:
    """The visible cards that the build would crash on, as after a change of card or driver."""
    visible = {gpu.uuid for gpu in machine.visible_gpus}
    return tuple(one for one in judge_build(build, machine) if not one.runs and one.uuid in visible)


def lost_libraries(build: "Build") -> tuple[str, ...]:
    """What it can no longer load. Its binaries are read only once its toolkit has gone."""
    toolkit = build.manifest.toolkit
    places = (*build.manifest.library_dirs, *([toolkit.nvcc] if toolkit else ()))
    if all(path.exists() for path in places):
        return ()
    folders = split_path(build.environment()["LD_LIBRARY_PATH"])
    try:
        missing = load_program(build.binary, folders).missing
    except (KilnError, OSError):
        return ()
    return tuple(name for name in missing if name != DRIVER_LIBRARY)


def missing_instructions(build: "Build", machine: Machine) -> tuple[str, ...] | None:
    """What the build needs and the CPU lacks. None where either is not known."""
    cpu, present = build.manifest.cpu, set(machine.system.cpu_flags)
    if cpu is None or cpu.flags is None or (cpu.flags and not present):
        return None
    if "sve2" in present:
        present.add("sve")
    return tuple(flag for flag in cpu.flags if flag not in present)
