"""From the name of a profile or a group to a server that answers, or to why it does not."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from llamakiln import diagnose
from llamakiln.advice.fixes import name_of
from llamakiln.advice.servers import advise_server, latest_failure
from llamakiln.diagnose.explain import CPU_FALLBACK
from llamakiln.findings import BadInput, Cancelled, Finding, Fix, KilnError, Refused, worst_first
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.holders import held_by, machine_for
from llamakiln.fitting.memory import as_launched, record_measured
from llamakiln.fitting.speed import expected_of, timing_orders
from llamakiln.fitting.together import estimate_together
from llamakiln.launch.checking import CheckedLaunch, check_launch
from llamakiln.machine.model import Machine
from llamakiln.models.hub_cache import bytes_arriving
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import keep_secrets
from llamakiln.server import servers
from llamakiln.server.history import running_server
from llamakiln.server.pausing import Pause
from llamakiln.server.router import is_edited
from llamakiln.server.supervisor.records import FAILED_RESTART_LOG, Server
from llamakiln.store.builds import claimed
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import decode
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import MIB, listed, size

_POLL_SECONDS = 0.5
_START_OF_LOG = 4 * MIB


@dataclass(frozen=True)
class Started:
    server: Server
    findings: tuple[Finding, ...]
    """Warnings and notes, from before the launch and from the server's own log."""
    measurement: Measurement | None = None
    replaced: tuple[str, ...] = ()
    """The other servers that were stopped for it."""


def launch(
    name: str,
    *,
    build: Build | None = None,
    force: bool = False,
    swap: bool = False,
    again: bool = False,
    restart: bool = False,
    on_finding: Callable[[Finding], object] = lambda _: None,
    on_progress: Callable[[str], object] = lambda _: None,
    cancel: threading.Event | None = None,
) -> Started:
    """Check, start, and wait until it answers.

    `force` turns the checks' errors into warnings. `again` stops its own server once the checks
    have passed, and `swap` also the others in its way. They come back if it does not become ready.
    `restart` starts it again after a crash, whatever its settings say.
    """
    checked = check_launch(name, build=build, swap=swap, again=again, ask_hub=True)
    own = running_server(name) if again or swap else None
    if not (checked.ok or force):
        raise advise_server(name, checked.machine, checked.refusal(), build=build)
    findings = [finding.as_warning() for finding in checked.findings]
    for finding in findings:
        on_finding(finding)
    raise_if_cancelled(cancel)
    for member, profile in checked.profiles.items():
        keep_secrets(member, profile.secrets)
    if restart or (own and own.launch["restart"] and not is_edited(own)):
        checked = replace(checked, launch=checked.launch.replace(restart=True))
    others = checked.in_the_way.servers if swap else ()
    leaving = [*others, own] if own else list(others)
    machine = checked.machine if swap or not checked.in_the_way.servers else machine_for(name)
    with _making_way(leaving, name, on_progress), _stopped_if_interrupted(name):
        with claimed(checked.build, "run"):
            servers.wait_for_port(checked.launch, on_progress, cancel)
            server = _start(checked, machine)
        try:
            server = _ready(server, checked, on_progress, cancel)
            fallback = _cpu_fallback(server, checked, force=force)
        except Cancelled:
            raise
        except KilnError as failure:
            servers.end(server)
            raise advise_server(name, machine, failure, build=build) from None
    if fallback and not any(finding.cause in CPU_FALLBACK for finding in findings):
        findings.append(fallback)
        on_finding(fallback)
    measurement = _measure(server, checked, machine)
    return Started(server, tuple(findings), measurement, tuple(one.profile for one in others))


@contextlib.contextmanager
def _making_way(
    leaving: list[Server], name: str, on_progress: Callable[[str], object]
) -> Iterator[None]:
    if not leaving:
        yield
        return
    pause = Pause("swap", lambda news: on_progress(news.message.removesuffix(".")))
    going_back = f"Bringing back {listed(server.profile for server in leaving)}"
    try:
        pause.make_way(leaving, name)
        yield
    except KilnError as failure:
        on_progress(going_back)
        with _log_kept(failure, leaving):
            outcome = pause.end()
        if isinstance(failure, Cancelled):
            said = " ".join(["Cancelled.", *(one.message for one in outcome)])
            raise Cancelled(message=said) from None
        failure.findings = worst_first([*failure.findings, *outcome])
        raise
    except (Exception, KeyboardInterrupt):
        on_progress(going_back)
        pause.end()
        raise
    pause.keep_stopped()


@contextlib.contextmanager
def _stopped_if_interrupted(name: str) -> Iterator[None]:
    """By its name, since it is there a moment before whoever starts it holds its record."""
    began = time.time()
    try:
        yield
    except KeyboardInterrupt:
        if (server := running_server(name)) and server.run.started >= began:
            servers.stop(server)
        raise


@contextlib.contextmanager
def _log_kept(failure: KilnError, returning: Iterable[Server]) -> Iterator[None]:
    """A server that returns in its own place begins the log anew."""
    own = next((one for one in returning if failure.log == one.log), None)
    if not own:
        yield
        return
    draft = own.folder / f".{FAILED_RESTART_LOG}"
    with contextlib.suppress(OSError):
        shutil.copy(own.log, draft)
    yield
    with contextlib.suppress(OSError):
        failure.log = draft.replace(own.folder / FAILED_RESTART_LOG)


def _start(checked: CheckedLaunch, machine: Machine) -> Server:
    planned, timings, expected = checked.launch, None, {}
    for name, profile in checked.profiles.items():
        with contextlib.suppress(KilnError):  # a model that has yet to be downloaded
            workload = as_launched(profile, machine, checked.build)
            expected[name] = expected_of(workload)
            # A group's members slow each other down, so their timings correct no forecast.
            timings = None if planned.members else timing_orders(workload)
    together = estimate_together(planned.profile, checked.servable, machine, checked.build)
    uses = [] if planned.on_demand else [place.use for place in together.devices]
    planned = planned.replace(
        expected=expected.get(planned.profile),
        members=[one.replace(expected=expected.get(one.name)) for one in planned.members],
        predicted_bytes={use.uuid: use.total for use in uses if use.uuid},
    )
    return servers.start(planned, machine, timings=timings)


def _ready(
    server: Server,
    checked: CheckedLaunch,
    on_progress: Callable[[str], object],
    cancel: threading.Event | None,
) -> Server:
    loading = told = f"Loading {server.profile} on build {server.build}"
    on_progress(loading)
    repositories = list(filter(None, (one.value("hf") for one in checked.profiles.values())))
    environment = os.environ | checked.launch.env
    while repositories and server.state == "loading" and not (cancel and cancel.is_set()):
        news = loading
        for repository in repositories:
            arrived = bytes_arriving(repository.partition(":")[0], environment, server.run.started)
            if arrived is not None:
                news = f"Downloading {repository}: {size(arrived)} so far"
        if news != told:
            on_progress(told := news)
        server = servers.wait_ended(server, _POLL_SECONDS)
    return servers.wait_ready(server, cancel=cancel)


def _cpu_fallback(server: Server, checked: CheckedLaunch, *, force: bool) -> Finding | None:
    """llama.cpp serves happily without its cards. A profile that asked for them is stopped."""
    logged = diagnose.explain_file(server.log) if checked.launch.expects_gpu else ()
    found = next((finding for finding in logged if finding.cause in CPU_FALLBACK), None)
    asked = any(profile.settings.asks_for_gpu for profile in checked.profiles.values())
    if found and asked and not force:
        message = f"{server.profile} fell back to the CPU, and has been stopped. {found.message}"
        raise Refused.of([found.replace(severity="error", message=message)], server.log)
    return found.as_warning() if found else None


def _measure(server: Server, checked: CheckedLaunch, machine: Machine) -> Measurement | None:
    if not isinstance(profile := checked.servable, Profile):
        return None
    held = {uuid: count for uuid, count in held_by(server, machine).items() if count}
    with contextlib.suppress(KilnError, OSError):
        with server.log.open("rb") as file, servers.client_for(server) as client:
            log, reported = decode(file.read(_START_OF_LOG)), client.reported_memory()
        return record_measured(profile, machine, checked.build, log, held, reported)
    return None


def name_to_restart(name: str) -> str:
    """A member's settings reach it only through its group's preset."""
    server = servers.server_for(name)
    return server.profile if server and server.alive else name


def trouble_with(name: str) -> KilnError | None:
    return next(_troubles(name), None)


def fix_named(name: str, wanted: str) -> Fix:
    for trouble in _troubles(name, of_a_restart=True):
        for fix in trouble.fixes:
            if name_of(fix.text) == wanted:
                return fix
    others = Fix.by("explain-profile", "See which are on offer now.", name)
    raise BadInput("fix-missing", f"There is no fix {wanted} for {name}.", others)


def _troubles(name: str, *, of_a_restart: bool = False) -> Iterator[KilnError]:
    is_running = bool(running_server(name))
    if of_a_restart or not is_running:
        checked = check_launch(name, again=True)
        if not checked.ok:
            yield advise_server(name, checked.machine, checked.refusal())
    if last_run := latest_failure(name):
        yield last_run
