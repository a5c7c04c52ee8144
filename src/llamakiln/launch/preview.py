"""All that can be said of a profile or a group before it is launched."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llamakiln.findings import Finding, KilnError, note, worst_first
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.holders import machine_for, without
from llamakiln.fitting.memory import (
    Preset,
    as_launched,
    estimate_profile,
    last_measured,
    presets_for,
)
from llamakiln.fitting.speed import Forecast, forecast_of
from llamakiln.fitting.together import Together, estimate_together
from llamakiln.fitting.workload import with_workers
from llamakiln.launch.checking import check_launch
from llamakiln.launch.speed_checks import check_speed
from llamakiln.launch.swap import InTheWay
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.translation import command_for_no_build
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Estimate
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.groups import load_group
from llamakiln.profiles.profile import Profile
from llamakiln.server.router import edited_since
from llamakiln.server.servers import list_servers, server_for
from llamakiln.store.builds import readable_build
from llamakiln.store.manifest import Build
from llamakiln.transfer.groups import export_group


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
class GroupOutlook:
    together: Together | None = None
    forecasts: Mapping[str, Forecast] = field(default_factory=dict)
    problem: Finding | None = None
    """Why its members cannot be read."""


@dataclass(frozen=True)
class Preview:
    outlook: Outlook | GroupOutlook
    findings: tuple[Finding, ...]
    command: str
    """A group's is followed by its preset."""
    machine: Machine
    """With our servers stopped, for the quick estimates that follow each edit."""
    in_the_way: InTheWay = field(default_factory=InTheWay)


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


def outlook_of_group(name: str, machine: Machine, *, probe: bool) -> GroupOutlook:
    try:
        loaded = load_group(name)
    except KilnError as failure:
        return GroupOutlook(problem=failure.finding)
    build, forecasts = readable_build(loaded.build), {}
    for member, profile in loaded.profiles.items():
        with contextlib.suppress(KilnError):
            forecasts[member] = forecast_of(as_launched(profile, machine, build))
    return GroupOutlook(estimate_together(name, loaded, machine, build, probe=probe), forecasts)


def preview(name: str, profile: Profile, described: Machine | None) -> Preview:
    """Its memory, its checks and its command, or as much of them as can be had."""
    machine = machine_for(name, described)
    machine = with_workers(machine, profile.settings, readable_build(profile.build))
    alone = _without_the_others(name, machine)
    outlook = outlook_of(profile, alone, probe=True)
    memory = outlook.estimate.findings if outlook.estimate else filter(None, [outlook.problem])
    speed = check_speed(name, profile, machine, outlook.build) if machine.from_file else []
    unchecked = Preview(outlook, (*memory, *speed), command_for_no_build(profile.settings), alone)
    return _checked(unchecked, name, profile, machine)


def preview_group(name: str, described: Machine | None) -> Preview:
    machine = machine_for(name, described)
    alone = _without_the_others(name, machine)
    outlook = outlook_of_group(name, alone, probe=True)
    memory = outlook.together.findings(name) if outlook.together else []
    problem = [outlook.problem] if outlook.problem else []
    unchecked = Preview(outlook, (*problem, *memory), "", alone)
    with contextlib.suppress(KilnError):
        unchecked = replace(unchecked, command=export_group(name, "preset").text)
    return _checked(unchecked, name, None, machine)


def _without_the_others(name: str, machine: Machine) -> Machine:
    running = [] if machine.from_file else list_servers()
    return without((server for server in running if server.profile != name), machine)


def _checked(unchecked: Preview, name: str, profile: Profile | None, machine: Machine) -> Preview:
    if machine.from_file:
        message = f"{machine.name} is only a machine file, so only memory and speed are checked."
        findings = worst_first([*unchecked.findings, note("on-paper", message)])
        return replace(unchecked, findings=findings)
    try:
        checked = check_launch(name, profile, machine=machine)
    except KilnError as failure:
        return replace(unchecked, findings=worst_first([*failure.findings, *unchecked.findings]))
    server, planned = server_for(name), checked.launch
    return replace(
        unchecked,
        findings=worst_first([*checked.findings, *(edited_since(server) if server else ())]),
        command=f"{planned.command}\n\n{planned.preset}".strip(),
        in_the_way=checked.in_the_way,
    )
