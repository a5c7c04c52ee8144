"""The exact launch of a profile or a group, with all that stands in its way."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from llamakiln.diagnose.explain import LACK_OF_MEMORY
from llamakiln.findings import BadInput, Finding, KilnError, Refused, errors_in, worst_first
from llamakiln.fitting.holders import machine_for, other_programs, without
from llamakiln.fitting.together import estimate_together, said_of_members
from llamakiln.fitting.workload import with_workers
from llamakiln.launch.ahead import try_reading_ahead, why_offline
from llamakiln.launch.checks import check_member, check_router, preflight
from llamakiln.launch.speed_checks import check_speed
from llamakiln.launch.swap import InTheWay, in_the_way
from llamakiln.llamacpp import options
from llamakiln.machine.model import Machine
from llamakiln.machine.order import whatever_the_order
from llamakiln.profiles.groups import LoadedGroup, Servable, load_servable, profiles_in
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import guard_secrets
from llamakiln.server import servers
from llamakiln.server.kernel_checks import check_tailoring
from llamakiln.server.launch import Launch
from llamakiln.server.preparing import prepare_launch
from llamakiln.server.router import prepare
from llamakiln.store.builds import get_build
from llamakiln.store.manifest import Build
from llamakiln.store.results import failures_here

_BAD_FILES = (
    *("model-file-missing", "model-file-bad", "file-missing", "file-unreadable", "file-invalid"),
    "profile-invalid",
)
_LATE_AT_BOOT = (
    *("no-gpu-visible", "driver-mismatch", "model-file-missing", "file-missing", "build-missing"),
    *("address-invalid", "rpc-worker-failed"),
)
_BOOT_SECONDS, _LOOK_AGAIN_SECONDS = 120, 3


def is_doubtful(findings: Iterable[Finding]) -> bool:
    """Whether a warning, which bars no launch, is a reason to expect that it will fail."""
    doubts = ("build-failed-here", "kernel-not-built", *LACK_OF_MEMORY)
    return any(one.severity == "warning" and one.cause in doubts for one in findings)


@dataclass(frozen=True)
class CheckedLaunch:
    launch: Launch
    servable: Servable
    build: Build
    findings: tuple[Finding, ...]
    machine: Machine
    """With the servers in its way stopped."""
    in_the_way: InTheWay

    @property
    def profiles(self) -> Mapping[str, Profile]:
        return profiles_in(self.launch.profile, self.servable)

    @property
    def ok(self) -> bool:
        return not errors_in(self.findings)

    def refusal(self) -> KilnError:
        """The errors as one failure, which is bad input if a file is at fault."""
        errors = errors_in(self.findings)
        holders = [one for one in self.findings if one.cause == "memory-held"]
        return (BadInput if errors[0].cause in _BAD_FILES else Refused).of([*errors, *holders])


def check_launch(
    name: str,
    servable: Servable | None = None,
    *,
    build: Build | None = None,
    machine: Machine | None = None,
    swap: bool = False,
    again: bool = False,
    ask_hub: bool = False,
) -> CheckedLaunch:
    """`servable` may hold edits not yet saved.

    With `again` its own server is no obstacle, and with `swap` none of ours is. With `ask_hub`, a
    model that has yet to be downloaded is checked by its header.
    """
    guard_secrets(name)
    servable = servable or load_servable(name)
    build = build or get_build(servable.build)
    machine, findings = machine or machine_for(name), list[Finding]()
    for member, profile in profiles_in(name, servable).items():
        guard_secrets(member)
        if not profile.settings.cwd:  # else even the checks could not follow its relative paths
            servers.working_folder(profile.settings)
        machine = with_workers(machine, profile.settings, build)
        findings += try_reading_ahead(profile) if ask_hub else []
    planned = prepare(name, servable, build)
    obstacles = in_the_way(planned, servable, build, machine)
    machine = without(obstacles.servers, machine)
    leaving = [*obstacles.names, name] if swap or again else obstacles.names
    if isinstance(servable, LoadedGroup):
        planned, own = _check_group(name, servable, build, machine, leaving)
        findings += own
    else:
        findings += preflight(planned, servable, build, machine, leaving)
    findings += check_tailoring(name, servable, build, machine)
    findings += failures_here(build, machine, name)
    if isinstance(servable, Profile) and not errors_in(findings):
        findings += check_speed(name, servable, machine, build)
    if any(finding.cause == "gpu-out-of-memory" for finding in findings):
        places = estimate_together(name, servable, machine, build).devices
        findings += other_programs(machine, [one.use.uuid for one in places if one.use.shortfall])
    if ask_hub and not errors_in(findings) and (reason := _why_offline(name, servable, build)):
        planned = planned.replace(argv=(*planned.argv, options.OFFLINE.flag))
        findings.append(reason)
    findings += () if swap else obstacles.findings
    return CheckedLaunch(planned, servable, build, worst_first(findings), machine, obstacles)


def _why_offline(name: str, servable: Servable, build: Build) -> Finding | None:
    reasons = (why_offline(one.settings, build) for one in profiles_in(name, servable).values())
    return next(filter(None, reasons), None)


def _check_group(
    name: str, loaded: LoadedGroup, build: Build, machine: Machine, leaving: list[str]
) -> tuple[Launch, list[Finding]]:
    def memory_on(ordered: Machine) -> list[Finding]:
        return estimate_together(name, loaded, ordered, build).findings(name)

    at_once = estimate_together(name, loaded, machine, build).at_once
    planned = prepare(name, loaded, build, at_once)
    findings = check_router(planned, loaded, machine, leaving)
    by_member = {
        member: check_member(prepare_launch(member, profile, build), profile, build, machine)
        for member, profile in loaded.profiles.items()
    }
    return planned, findings + said_of_members(by_member) + whatever_the_order(machine, memory_on)


def wait_for_the_boot(name: str, on_progress: Callable[[str], object]) -> None:
    """A service may start before the driver, a disk or the network is there."""
    deadline, told = time.monotonic() + _BOOT_SECONDS, ""
    while time.monotonic() < deadline:
        try:
            findings = check_launch(name).findings
        except KilnError as failure:
            findings = failure.findings
        late = [one for one in findings if one.cause in _LATE_AT_BOOT and one.severity != "note"]
        if not late:
            return
        if late[0].message != told:
            on_progress(f"Waiting, in case this passes: {(told := late[0].message)}")
        time.sleep(_LOOK_AGAIN_SECONDS)
