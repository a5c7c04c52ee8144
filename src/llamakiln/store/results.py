"""What is known about a build on each machine. It lives beside the build and travels with it."""

from datetime import UTC, datetime
from typing import Literal

from llamakiln.findings import Finding
from llamakiln.machine.model import Machine
from llamakiln.store.builds import store_lock
from llamakiln.store.manifest import Build, Moment
from llamakiln.toolbox.documents import read_document, write_document
from llamakiln.values import Value

RESULTS = "machines.json"

Status = Literal["tested", "planned", "excluded"]
Marked = Literal["planned", "excluded"]
Boundary = Literal["store", "host", "device", "model"]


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


def save_result(build: Build, result: MachineResult) -> MachineResult:
    with store_lock():
        if build.path.is_dir():  # writing would bring a removed build's folder back
            others = [known for known in results_of(build) if known.key != result.key]
            write_document(build.path / RESULTS, Results(machines=(*others, result)))
    return result


def mark(build: Build, machine: Machine, status: Marked, note: str = "") -> MachineResult:
    """Record that the build is, or is not, meant for a machine. Only verifying makes it tested."""
    return save_result(build, new_result(machine, status, note))
