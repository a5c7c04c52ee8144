"""What a report is about."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from llamakiln import diagnose
from llamakiln.advice.servers import latest_failure
from llamakiln.builder.logs import failed_logs
from llamakiln.experiments import records
from llamakiln.experiments.bisect.judging import Bisection
from llamakiln.experiments.results import Summary
from llamakiln.experiments.upgrade import Upgrade
from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import load_servable
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.launch import Launch
from llamakiln.server.preparing import prepare_launch
from llamakiln.server.router import prepare
from llamakiln.server.supervisor.records import Server
from llamakiln.store.builds import CURRENT, readable_build
from llamakiln.store.manifest import Build
from llamakiln.verify.requests import TrialPlan, own_requests
from llamakiln.verify.trial import Trial, run_trial

_STILL_THE_SUBJECT = timedelta(days=2)

STAND_INS = tuple({**body, "max_tokens": 48} for body in own_requests(slot_context=512))
"""Requests that can be published, unlike the user's own."""


@dataclass(frozen=True)
class Subject:
    """Any part but the machine may be missing: a report says what it can."""

    machine: Machine
    name: str | None = None
    """The profile's."""
    profile: Profile | None = None
    build: Build | None = None
    launch: Launch | None = None
    server: Server | None = None
    log: Path | None = None
    findings: tuple[Finding, ...] = ()
    trial: Trial | None = None

    def reproduced(
        self,
        on_progress: Callable[[str], object] = lambda _: None,
        cancel: threading.Event | None = None,
    ) -> "Subject":
        """After launching it again on a spare port, and sending it our own requests."""
        if not (self.name and self.profile and self.build):
            message = "Only a profile whose build still exists can be tried again."
            raise BadInput("profile-missing", message, Fix.by("report", "Name one.", "PROFILE"))
        plan = TrialPlan(requests=STAND_INS)
        trial = run_trial(
            self.name, self.profile, self.build, None, plan, on_progress=on_progress, cancel=cancel
        )
        if trial.verdict == "not-tested":
            raise Refused.of(trial.findings, trial.log)
        if trial.is_bad:
            return replace(self, trial=trial, log=trial.log, findings=trial.findings)
        return replace(self, trial=trial)


def gather(machine: Machine, name: str | None = None, log: Path | None = None) -> Subject:
    """A profile's last run, or a log. With neither, whatever failed last."""
    if not (name or log):
        name, log = _whatever_failed_last()
    subject = _of_profile(machine, name) if name else Subject(machine)
    if log:
        return replace(subject, log=log, findings=diagnose.explain_file(log))
    return subject if name else replace(subject, build=readable_build(CURRENT))


def _whatever_failed_last() -> tuple[str | None, Path | None]:
    names = [*profile_names(), *group_names()]
    crashed = [
        one for one in servers.list_servers(ended=True) if one.crashes and one.profile in names
    ]
    server = max(crashed, key=lambda one: one.crashes[-1].started, default=None)
    log = next(iter(failed_logs()), None)
    if log and not (server and server.crashes[-1].started > log.stat().st_mtime):
        return None, log
    if server:
        return server.profile, None
    return (names[0] if len(names) == 1 else None), None


def _of_profile(machine: Machine, name: str) -> Subject:
    servable, server = load_servable(name), get_server(name)
    build = readable_build(server.build if server else servable.build)
    profile = servable if isinstance(servable, Profile) else None
    launch = servers.launch_of(server) if server else None
    if build and not launch:
        with contextlib.suppress(KilnError):
            launch = prepare(name, servable, build)
    subject = Subject(machine, name, profile, build, launch, server)
    if failure := latest_failure(name, machine):
        return replace(subject, log=failure.log, findings=failure.findings)
    if profile and (recent := recent_failure(name)):
        return _of_failed_trial(subject, name, profile, *recent)
    return replace(subject, log=server.log if server and server.log.exists() else None)


def _of_failed_trial(
    subject: Subject, name: str, profile: Profile, build_name: str | None, result: Summary
) -> Subject:
    build, launch = readable_build(build_name) if build_name else None, None
    with contextlib.suppress(KilnError):
        launch = prepare_launch(name, profile, build) if build else None
    findings = tuple(filter(None, [result.finding]))
    return Subject(subject.machine, name, profile, build, launch, None, result.log, findings)


def refused_upgrade(profile: str | None) -> Upgrade | None:
    with contextlib.suppress(KilnError):
        last = records.last_outcome("upgrade", Upgrade)
        was_tried = profile is None or any(one.profile == profile for one in last.results)
        return last if was_tried and last.verdict in ("failed", "slower") else None
    return None


def last_bisection(profile: str | None) -> Bisection | None:
    with contextlib.suppress(KilnError):
        last = records.last_outcome("bisect", Bisection)
        return last if profile in (None, last.profile) else None
    return None


def recent_failure(profile: str) -> tuple[str | None, Summary] | None:
    """A trial's failure, with its build's name if that was kept, for want of a real crash."""
    since = datetime.now(UTC) - _STILL_THE_SUBJECT
    if (upgrade := refused_upgrade(profile)) and upgrade.when > since:
        for tried in upgrade.results:
            if tried.profile == profile and tried.new.is_bad:
                return upgrade.new, tried.new
    if (found := last_bisection(profile)) and found.when > since:
        result = found.steps[1].result
        return (None, result) if result and result.is_bad else None
    return None
