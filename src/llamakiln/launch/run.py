"""From a profile's name to a server that answers, or to why it does not."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from llamakiln import diagnose
from llamakiln.advice.fixes import name_of
from llamakiln.advice.servers import advise_server, latest_failure
from llamakiln.diagnose.explain import CPU_FALLBACK, LACK_OF_MEMORY
from llamakiln.findings import (
    BadInput,
    Cancelled,
    Finding,
    Fix,
    KilnError,
    Refused,
    errors_in,
    worst_first,
)
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.memory import as_launched, record_measured
from llamakiln.fitting.speed import expected_of, timing_orders
from llamakiln.fitting.workload import held_by, machine_for, with_workers
from llamakiln.launch.ahead import try_reading_ahead, why_offline
from llamakiln.launch.checks import preflight
from llamakiln.launch.speed_checks import check_speed
from llamakiln.llamacpp import options
from llamakiln.machine.model import Machine
from llamakiln.models.hub_cache import bytes_arriving
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import guard_secrets, keep_secrets, load_profile
from llamakiln.server import servers
from llamakiln.server.history import running_server
from llamakiln.server.launch import Launch
from llamakiln.server.preparing import prepare_launch
from llamakiln.server.supervisor.records import Server
from llamakiln.store.builds import claimed, get_build
from llamakiln.store.manifest import Build
from llamakiln.store.results import failures_here
from llamakiln.toolbox.files import decode
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import MIB, size

_BAD_FILES = (
    "model-file-missing",
    "model-file-bad",
    "file-missing",
    "file-unreadable",
    "file-invalid",
    "profile-invalid",
)
_DOWNLOAD_POLL_SECONDS = 0.5
_START_OF_LOG = 4 * MIB


def is_doubtful(findings: Iterable[Finding]) -> bool:
    """Whether a warning, which bars no launch, is a reason to expect that it will fail."""
    doubts = ("build-failed-here", *LACK_OF_MEMORY)
    return any(one.severity == "warning" and one.cause in doubts for one in findings)


@dataclass(frozen=True)
class CheckedLaunch:
    """A launch, with what the checks before it have found."""

    launch: Launch
    profile: Profile
    build: Build
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return not errors_in(self.findings)

    def refusal(self) -> KilnError:
        """The errors as one failure, which is bad input if a file is at fault."""
        errors = errors_in(self.findings)
        return (BadInput if errors[0].cause in _BAD_FILES else Refused).of(errors)


@dataclass(frozen=True)
class Started:
    server: Server
    findings: tuple[Finding, ...]
    """Warnings and notes, from before the launch and from the server's own log."""
    measurement: Measurement | None = None


def check_launch(
    name: str,
    profile: Profile | None = None,
    *,
    build: Build | None = None,
    machine: Machine | None = None,
    ask_hub: bool = False,
) -> CheckedLaunch:
    """The exact launch and what stands in its way. `profile` may hold edits not yet saved.

    With `ask_hub`, a model that has yet to be downloaded is checked by its header.
    """
    guard_secrets(name)
    profile = profile or load_profile(name)
    build = build or get_build(profile.build)
    if not profile.settings.cwd:  # else even the checks could not follow its relative paths
        servers.working_folder(profile.settings)
    planned = prepare_launch(name, profile, build)
    machine = machine or machine_for(name)
    unread = try_reading_ahead(profile) if ask_hub else []
    findings = (
        *unread,
        *preflight(planned, profile, build, machine),
        *failures_here(build, machine, name),
    )
    if not errors_in(findings):
        findings = (*findings, *check_speed(name, profile, machine, build))
    return CheckedLaunch(planned, profile, build, worst_first(findings))


def launch(
    name: str,
    profile: Profile | None = None,
    *,
    build: Build | None = None,
    force: bool = False,
    replace_running: bool = False,
    on_finding: Callable[[Finding], object] | None = None,
    on_progress: Callable[[str], object] | None = None,
    cancel: threading.Event | None = None,
) -> Started:
    """Check, start, and wait until it answers.

    `force` turns the checks' errors into warnings. `replace_running` stops its running
    server, once the checks have passed.
    """
    guard_secrets(name)
    launched = profile or load_profile(name)
    machine = with_workers(machine_for(name), launched.settings, build or get_build(launched.build))
    prepared = check_launch(name, profile, build=build, machine=machine, ask_hub=True)
    if replace_running:
        others = (one for one in prepared.findings if one.cause != "already-running")
        prepared = replace(prepared, findings=tuple(others))
    if not (prepared.ok or force):
        raise advise_server(name, machine, prepared.refusal(), profile=profile, build=build)
    prepared = _offline_if_need_be(prepared)
    findings = [finding.as_warning() for finding in prepared.findings]
    tell = on_finding or (lambda _: None)
    for finding in findings:
        tell(finding)
    raise_if_cancelled(cancel)
    keep_secrets(name, launched.secrets)
    with claimed(prepared.build, "run"):
        if replace_running:
            servers.stop_named(name)
        server = _start(prepared, machine)
    try:
        server = _ready(server, prepared, on_progress or (lambda _: None), cancel)
        fallback = _cpu_fallback(server, prepared, force=force)
    except Cancelled:
        raise
    except KilnError as failure:
        servers.end(server)
        raise advise_server(name, machine, failure, profile=profile, build=build) from None
    except KeyboardInterrupt:
        servers.stop(server)
        raise
    if fallback and not any(finding.cause in CPU_FALLBACK for finding in findings):
        findings.append(fallback)
        tell(fallback)
    return Started(server, tuple(findings), _measure(server, prepared, machine))


def _offline_if_need_be(prepared: CheckedLaunch) -> CheckedLaunch:
    if not (reason := why_offline(prepared.profile.settings, prepared.build)):
        return prepared
    offline = prepared.launch.replace(argv=(*prepared.launch.argv, options.OFFLINE.flag))
    return replace(prepared, launch=offline, findings=(*prepared.findings, reason))


def _start(prepared: CheckedLaunch, machine: Machine) -> Server:
    planned, timings = prepared.launch, None
    with contextlib.suppress(KilnError):  # a model that has yet to be downloaded
        workload = as_launched(prepared.profile, machine, prepared.build)
        planned, timings = planned.replace(expected=expected_of(workload)), timing_orders(workload)
    return servers.start(planned, machine, timings=timings)


def _ready(
    server: Server,
    prepared: CheckedLaunch,
    on_progress: Callable[[str], object],
    cancel: threading.Event | None,
) -> Server:
    loading = told = f"Loading {server.profile} on build {server.build}"
    on_progress(loading)
    repository, environment = prepared.profile.value("hf"), os.environ | prepared.launch.env
    while repository and server.state == "loading" and not (cancel and cancel.is_set()):
        arrived = bytes_arriving(repository.partition(":")[0], environment, server.run.started)
        news = loading if arrived is None else f"Downloading {repository}: {size(arrived)} so far"
        if news != told:
            on_progress(told := news)
        server = servers.wait_ended(server, _DOWNLOAD_POLL_SECONDS)
    return servers.wait_ready(server, cancel=cancel)


def _cpu_fallback(server: Server, prepared: CheckedLaunch, *, force: bool) -> Finding | None:
    """llama.cpp serves happily without its cards. A profile that asked for them is stopped."""
    logged = diagnose.explain_file(server.log) if prepared.launch.expects_gpu else ()
    found = next((finding for finding in logged if finding.cause in CPU_FALLBACK), None)
    if found and prepared.profile.settings.asks_for_gpu and not force:
        message = f"{server.profile} fell back to the CPU, and has been stopped. {found.message}"
        raise Refused.of([found.replace(severity="error", message=message)], server.log)
    return found.as_warning() if found else None


def _measure(server: Server, prepared: CheckedLaunch, machine: Machine) -> Measurement | None:
    held = held_by(server, machine)
    with contextlib.suppress(KilnError, OSError):
        with server.log.open("rb") as file, servers.client_for(server) as client:
            log, reported = decode(file.read(_START_OF_LOG)), client.reported_memory()
        return record_measured(prepared.profile, machine, prepared.build, log, held, reported)
    return None


def trouble_with(name: str) -> KilnError | None:
    return next(_troubles(name), None)


def fix_named(name: str, wanted: str) -> Fix:
    for trouble in _troubles(name):
        for fix in trouble.fixes:
            if name_of(fix.text) == wanted:
                return fix
    others = Fix.by("explain-profile", "See which are on offer now.", name)
    raise BadInput("fix-missing", f"There is no fix {wanted} for {name}.", others)


def _troubles(name: str) -> Iterator[KilnError]:
    machine = machine_for(name)
    if not running_server(name) and not (prepared := check_launch(name, machine=machine)).ok:
        yield advise_server(name, machine, prepared.refusal())
    if last_run := latest_failure(name, machine):
        yield last_run
