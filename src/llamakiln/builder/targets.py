"""Whom a build is for: the cards, each with its driver, and the CPUs."""

from dataclasses import dataclass

from llamakiln.builder.choices import Choices
from llamakiln.cuda.architectures import Capability
from llamakiln.findings import BadInput, Finding, Fix, Refused, error
from llamakiln.machine.model import Gpu, Machine
from llamakiln.toolbox.text import listed
from llamakiln.values import Version

DRIVER_FAULTS = ("driver-mismatch", "gpu-lost", "gpu-hang", "no-gpu-visible")


@dataclass(frozen=True)
class TargetGpu:
    gpu: Gpu
    capability: Capability
    driver_cuda: Version | None
    machine: str | None
    """The other machine that it is in."""

    @property
    def label(self) -> str:
        return self.gpu.label + (f" in {self.machine}" if self.machine else "")


@dataclass(frozen=True)
class BuildTargets:
    cards: tuple[TargetGpu, ...]
    oldest_driver: Version | None
    cpu_flags: tuple[str, ...] | None
    """The instructions that all its CPUs have. None: this CPU alone."""
    faults: tuple[Finding, ...]
    """Why some cards may be missing from the list."""

    @property
    def capabilities(self) -> list[Capability]:
        return sorted({card.capability for card in self.cards})


def targets_of(machine: Machine, choices: Choices) -> BuildTargets:
    machines = choices.machines or (machine,)
    for other in choices.machines:
        if other.system.arch != machine.system.arch:
            raise Refused(
                "cpu-wrong-architecture",
                f"{other.name} is {other.system.arch}, and this machine is {machine.system.arch}.",
                f"Build on an {other.system.arch} machine: llamakiln does not cross-compile.",
            )
    chosen = [(one, gpu) for one in machines for gpu in _chosen_gpus(one, choices)]
    faults = [found for one in machines for found in one.problems if found.cause in DRIVER_FAULTS]
    faults += [_unknown_capability(gpu) for _, gpu in chosen if gpu.compute_capability is None]
    shared = set.intersection(*(set(one.system.cpu_flags) for one in machines))
    cards = []
    for owner, gpu in chosen:
        if gpu.compute_capability:
            where = owner.name if choices.machines else None
            cards.append(TargetGpu(gpu, gpu.compute_capability, owner.driver_cuda, where))
    return BuildTargets(
        cards=tuple(cards),
        oldest_driver=min(filter(None, (one.driver_cuda for one in machines)), default=None),
        cpu_flags=tuple(sorted(shared)) if choices.machines else choices.cpu_flags,
        faults=tuple(faults),
    )


def _chosen_gpus(machine: Machine, choices: Choices) -> tuple[Gpu, ...]:
    if not choices.gpus:
        # With every card hidden, a build for all of them is still likelier meant than none.
        return machine.visible_gpus or machine.gpus
    present = sorted({gpu.index for gpu in machine.gpus})
    for index in set(choices.gpus) - set(present):
        fix = f"Its cards are {listed(present)}." if present else "It has no cards."
        raise BadInput("gpu-unknown", f"{machine.name or 'The machine'} has no GPU {index}.", fix)
    return tuple(gpu for gpu in machine.gpus if gpu.index in choices.gpus)


def _unknown_capability(gpu: Gpu) -> Finding:
    message = f"GPU {gpu.index} ({gpu.short_name}) does not tell its compute capability."
    return error(
        "arch-native-without-gpu", message, Fix.by("retry", "Name its architecture.", arch="86")
    )
