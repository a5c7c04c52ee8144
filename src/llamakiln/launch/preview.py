"""All that can be said of a profile before it is launched."""

from dataclasses import dataclass, replace

from llamakiln.findings import Finding, KilnError, note, worst_first
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.files import files_of
from llamakiln.fitting.holders import machine_for
from llamakiln.fitting.memory import (
    Preset,
    as_launched,
    estimate_profile,
    last_measured,
    presets_for,
)
from llamakiln.fitting.speed import Forecast, forecast_of
from llamakiln.fitting.workload import with_workers
from llamakiln.launch.checking import check_launch
from llamakiln.launch.speed_checks import check_speed
from llamakiln.llamacpp.translation import command_for_no_build
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Estimate
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.store.builds import readable_build
from llamakiln.store.manifest import Build


@dataclass(frozen=True)
class Outlook:
    build: Build | None = None
    model: Model | None = None
    estimate: Estimate | None = None
    forecast: Forecast | None = None
    presets: tuple[Preset, ...] = ()
    measurement: Measurement | None = None
    problem: Finding | None = None
    """Why there is no estimate."""


@dataclass(frozen=True)
class Preview:
    outlook: Outlook
    findings: tuple[Finding, ...]
    command: str
    machine: Machine
    """As it was found, for the quick estimates that follow each edit."""


def outlook_of(profile: Profile, machine: Machine, *, probe: bool) -> Outlook:
    """As much as can be known. With no usable build, the newest llama.cpp's rules apply."""
    build = readable_build(profile.build)
    outlook = Outlook(build)
    try:
        outlook = replace(outlook, model=read_model(files_of(profile.settings).model))
        return replace(
            outlook,
            estimate=estimate_profile(profile, machine, build, probe=probe),
            forecast=forecast_of(as_launched(profile, machine, build)),
            presets=tuple(presets_for(profile, machine, build)),
            measurement=last_measured(profile, machine, build),
        )
    except KilnError as failure:
        return replace(outlook, problem=failure.finding)


def preview(name: str, profile: Profile, described: Machine | None) -> Preview:
    """Its memory, its checks and its command, or as much of them as can be had."""
    machine = machine_for(name, described)
    machine = with_workers(machine, profile.settings, readable_build(profile.build))
    outlook = outlook_of(profile, machine, probe=True)
    memory = outlook.estimate.findings if outlook.estimate else filter(None, [outlook.problem])
    command = command_for_no_build(profile.settings)
    if machine.from_file:
        message = f"{machine.name} is only a machine file, so only memory and speed are checked."
        findings = [
            *memory,
            *check_speed(name, profile, machine, outlook.build),
            note("on-paper", message),
        ]
    else:
        try:
            checked = check_launch(name, profile, machine=machine)
            findings, command = list(checked.findings), checked.launch.command
        except KilnError as failure:
            findings = [*failure.findings, *memory]
    return Preview(outlook, worst_first(findings), command, machine)
