"""What is known about a build on each machine. It lives beside the build and travels with it."""

import contextlib
import math
import re
import signal
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from pydantic import Field, field_validator

from llamakiln.findings import Finding, Fix, KilnError, warning
from llamakiln.machine.model import Machine
from llamakiln.store.builds import Work, list_builds, store_lock
from llamakiln.store.manifest import Build, Moment
from llamakiln.toolbox.documents import read_document, write_document
from llamakiln.toolbox.text import describe_exit
from llamakiln.values import Value

RESULTS = "machines.json"

Status = Literal["tested", "planned", "excluded"]
Marked = Literal["planned", "excluded"]
Boundary = Literal["store", "host", "device", "model"]
Symptom = Literal["crash", "hang", "garbage", "failed"]

_OF_THE_BUILD = (
    *("no-kernel-image", "ptx-too-new", "gpu-kernel-fault", "gpu-hang", "server-hang"),
    *("cpu-illegal-instruction", "cpu-wrong-architecture", "library-missing"),
    *("build-does-not-start", "output-garbage"),
)
# These may as well come from a setting, a file or the machine. Any other cause does.
_OF_ANYTHING = (
    *("unknown", "assertion-failed", "server-failed", "server-timeout", "request-failed"),
    *("judge-failed", "driver-too-old"),
)
# SIGBUS is a model file that changed while it was mapped.
_FROM_OUTSIDE = [
    -signal.Signals[f"SIG{name}"] for name in ("KILL", "TERM", "INT", "HUP", "QUIT", "BUS")
]

_WORK_IN_WORDS = {
    "run": "a live run",
    "upgrade": "an upgrade",
    "compare": "a comparison",
    "tune": "a tuning run",
    "verify": "a verification",
}


def is_builds_fault(cause: str, status: int | None, *, ready: bool, works_elsewhere: bool) -> bool:
    """`status` is that of a server that died. `works_elsewhere`: the profile, on another build."""
    if cause in _OF_THE_BUILD:
        return True
    if cause not in _OF_ANYTHING or status in _FROM_OUTSIDE:
        return False
    # llama.cpp also refuses settings by aborting, but only while it loads.
    return works_elsewhere or status == -signal.SIGSEGV or (ready and bool(status))


def what_went_wrong(cause: str, message: str, status: int | None) -> str:
    """Where the log names no cause, how the server died says more."""
    return f"The server {describe_exit(status)}." if cause == "unknown" and status else message


def _occasion(work: str, profile: str | None) -> str:
    where = _WORK_IN_WORDS.get(work, f"a {work}")
    return f"in {where} with {profile}" if profile else f"in {where}"


class Failure(Value):
    """A real run that went wrong by the build's fault. It holds no text of a request or answer."""

    profile: str | None
    work: str
    symptom: Symptom
    cause: str
    message: str
    requests: int = 0
    """Those that it answered first."""
    when: Moment = Field(default_factory=lambda: datetime.now(UTC))

    @field_validator("message")
    @classmethod
    def _without_a_lead_in(cls, message: str) -> str:
        """Some end by announcing a line of the log, which is not kept."""
        return re.sub(r"(?<=\.) [^.]*:$", "", message)

    @property
    def word(self) -> str:
        return {"crash": "crashed", "hang": "hung"}.get(self.symptom, self.symptom)

    @property
    def told(self) -> str:
        """As the end of "The build…"."""
        verb = "answered with garbage" if self.symptom == "garbage" else self.word
        return f"{verb} {_occasion(self.work, self.profile)}"


class Pass(NamedTuple):
    """A real run that answered requests."""

    profile: str | None
    work: Work
    requests: float = math.inf
    watched_for: tuple[Symptom, ...] = get_args(Symptom)

    def clears(self, failure: Failure) -> bool:
        """Only by getting further: a build that dies on its second request answers the first."""
        same = failure.profile == self.profile or (not failure.profile and self.work == "verify")
        further = self.requests > failure.requests or failure.symptom in ("garbage", "failed")
        return same and further and failure.symptom in self.watched_for


class Step(Value):
    """One check of a verification."""

    name: str
    title: str
    boundary: Boundary
    status: Literal["passed", "failed", "not-tested"]
    detail: str = ""
    findings: tuple[Finding, ...] = ()

    @property
    def mark(self) -> str:
        """Which of the signs stands beside it."""
        return {"passed": "ok", "failed": "error"}.get(self.status, "note")

    @property
    def remark(self) -> str:
        """A failure's own words are in its findings."""
        said = {"passed": self.detail, "not-tested": f"not tested: {self.detail}"}
        return said.get(self.status, "failed")


class MachineResult(Value):
    key: str
    name: str
    cards: tuple[str, ...] = ()
    driver: str | None = None
    status: Status
    note: str = ""
    when: Moment
    profile: str | None = None
    steps: tuple[Step, ...] = ()
    failures: tuple[Failure, ...] = ()
    """The latest of each profile that no pass has cleared, oldest first."""

    @property
    def has_failed_check(self) -> bool:
        return any(step.status == "failed" for step in self.steps)

    @property
    def is_ruled_out(self) -> bool:
        """By the user, or by a check that a run does not repeat. No run changes that."""
        of_no_model = any(one.status == "failed" and one.boundary != "model" for one in self.steps)
        return self.status == "excluded" and (of_no_model or not self.failures)

    def with_failures(self, *failures: Failure) -> "MachineResult":
        if self.is_ruled_out or not failures:
            return self.replace(failures=failures)
        note = f"It {failures[-1].told}. {failures[-1].message}"
        return self.replace(failures=failures, status="excluded", note=note)

    def failures_after(self, run: Failure | Pass) -> list[Failure]:
        if isinstance(run, Pass):
            return [failure for failure in self.failures if not run.clears(failure)]
        return [*(failure for failure in self.failures if failure.profile != run.profile), run]

    @property
    def mark(self) -> str:
        return {"tested": "ok", "excluded": "error"}.get(self.status, "note")

    @property
    def summary(self) -> str:
        driver = f", driver {self.driver}" if self.driver else ""
        when = f"{self.when.astimezone():%Y-%m-%d}"
        return f"{self.label}: {self.status} ({when}{driver}). {self.note}".strip()

    @property
    def label(self) -> str:
        return f"{self.name} ({', '.join(self.cards) or 'no GPU'})"


class Results(Value):
    format: int = 1
    machines: tuple[MachineResult, ...] = ()


def results_of(build: Build) -> tuple[MachineResult, ...]:
    path = build.path / RESULTS
    if not path.exists():
        return ()
    fix = "Delete that file, then verify the build again."
    return read_document(path, Results, "record of machines", fix).machines


def result_for(build: Build, machine: Machine) -> MachineResult | None:
    return next((result for result in results_of(build) if result.key == machine.identity), None)


def new_result(machine: Machine, status: Status, note: str = "") -> MachineResult:
    return MachineResult(
        key=machine.identity,
        name=machine.name or "unnamed",
        cards=tuple(gpu.short_name for gpu in machine.gpus),
        driver=machine.driver_version,
        status=status,
        note=note,
        when=datetime.now(UTC),
    )


def update_result(
    build: Build, new: MachineResult, merge: Callable[[MachineResult], MachineResult]
) -> MachineResult:
    """`merge` is given what is known of the machine, or else `new`, and returns what to keep."""
    with store_lock():
        known = {result.key: result for result in results_of(build)}
        earlier = known.pop(new.key, None)
        result = merge(earlier or new)
        # Writing would bring a removed build's folder back.
        if result != earlier and build.path.is_dir():
            write_document(build.path / RESULTS, Results(machines=(*known.values(), result)))
    return result


def record_run(build: Build, machine: MachineResult, run: Failure | Pass) -> None:
    """`machine` is a new result, which says where. Failing to keep this fails nothing else."""

    def merge(earlier: MachineResult) -> MachineResult:
        if earlier.is_ruled_out:
            return earlier
        failures = earlier.failures_after(run)
        if isinstance(run, Pass) and failures:
            return earlier.with_failures(*failures)
        note = f"It answered requests {_occasion(run.work, run.profile)}."
        result = machine.replace(status="tested", note=note, when=datetime.now(UTC))
        disproved = earlier.profile == run.profile or earlier.status == "excluded"
        outdated = disproved and earlier.has_failed_check
        if earlier.driver == machine.driver and not outdated:
            result = result.replace(profile=earlier.profile, steps=earlier.steps)
        return result.with_failures(*failures)

    with contextlib.suppress(KilnError, OSError):
        update_result(build, machine, merge)


def mark(build: Build, machine: Machine, status: Marked, note: str = "") -> MachineResult:
    """Record that the build is, or is not, meant for a machine. It forgets what ran there."""
    marked = new_result(machine, status, note)
    return update_result(build, marked, lambda _: marked)


def rename_profile_in_results(profile: str, new_name: str) -> None:
    """Otherwise no pass could ever clear a failure under the old name."""

    def renamed(result: MachineResult) -> MachineResult:
        failures = [
            one.replace(profile=new_name) if one.profile == profile else one
            for one in result.failures
        ]
        own = new_name if result.profile == profile else result.profile
        return result.replace(failures=failures, profile=own)

    for build in list_builds()[0]:
        with contextlib.suppress(KilnError):
            for result in results_of(build):
                update_result(build, result, renamed)


def has_failed(build: Build, profile: str) -> bool:
    """On any machine, and not cleared since."""
    with contextlib.suppress(KilnError):
        return any(one.profile == profile for there in results_of(build) for one in there.failures)
    return False


def failures_here(build: Build, machine: Machine, profile: str | None = None) -> list[Finding]:
    """What speaks against the build. For a launch, another profile's failure is only a note."""
    try:
        result = result_for(build, machine)
    except KilnError as damage:
        return [damage.finding.as_warning()]
    if result and result.is_ruled_out:
        message = f"Build {build.name} is excluded for this machine. {result.note}".strip()
        return [warning("build-failed-here", message, Fix.by("verify", "Check it.", build.name))]
    found = []
    for failure in reversed(result.failures) if result else ():
        when = f"{failure.when.astimezone():%Y-%m-%d}"
        message = f"Build {build.name} {failure.told}, on {when}. {failure.message}"
        again = {"profile": failure.profile} if failure.profile else {"model": "PATH"}
        fix = Fix.by("verify", "If that has been mended, a pass clears it.", build.name, **again)
        finding = warning("build-failed-here", message, fix)
        is_anothers = profile and failure.profile not in (profile, None)
        found.append(finding.replace(severity="note") if is_anothers else finding)
    return found
