"""Everything that can be said about a profile's memory before it is launched."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from llamakiln.findings import Finding, KilnError
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.fit import Preset, estimate_profile, last_measured, presets_for
from llamakiln.fitting.loads import model_path
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Estimate
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.profile import Profile, effective
from llamakiln.store.builds import build_if_any
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import MIB


@dataclass(frozen=True)
class Outlook:
    build: Build | None = None
    model: Model | None = None
    estimate: Estimate | None = None
    presets: tuple[Preset, ...] = ()
    measurement: Measurement | None = None
    problem: Finding | None = None
    """Why there is no estimate."""


def build_for(profile: Profile) -> Build | None:
    return build_if_any(profile.build)


def outlook_of(profile: Profile, machine: Machine, *, probe: bool) -> Outlook:
    """As much as can be known. With no usable build, the newest llama.cpp's rules apply."""
    outlook = Outlook()
    with contextlib.suppress(KilnError):
        outlook = Outlook(build=build_for(profile))
    try:
        outlook = replace(outlook, model=read_model(model_path(effective(profile))))
        return replace(
            outlook,
            estimate=estimate_profile(profile, machine, outlook.build, probe=probe),
            presets=tuple(presets_for(profile, machine, outlook.build)),
            measurement=last_measured(profile, machine, outlook.build),
        )
    except KilnError as failure:
        return replace(outlook, problem=failure.finding)


def released(machine: Machine, held: Mapping[str, int], held_on_host: int = 0) -> Machine:
    """The machine once a running server has given its memory back, as it will for a relaunch."""

    def more(free_mib: int | None, count: int, memory_mib: int | None) -> int | None:
        return None if free_mib is None else min(free_mib + count // MIB, memory_mib or free_mib)

    system = machine.system
    return machine.replace(
        system=system.replace(free_mib=more(system.free_mib, held_on_host, system.memory_mib)),
        gpus=[
            gpu.replace(free_mib=more(gpu.free_mib, held.get(gpu.uuid, 0), gpu.memory_mib))
            for gpu in machine.gpus
        ],
    )
