"""An experiment in progress: builds and trials whose answers survive a kill."""

import contextlib
import json
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from llamakiln import paths
from llamakiln.advice.builds import build_and_advise
from llamakiln.builder.choices import Choices
from llamakiln.builder.progress import Event, Output, Phase, Progress
from llamakiln.builder.runner import run_build
from llamakiln.experiments import records
from llamakiln.experiments.evidence import Evidence
from llamakiln.experiments.records import Kind, Orders
from llamakiln.experiments.results import Reading
from llamakiln.findings import (
    BadInput,
    Cancelled,
    CauseId,
    Finding,
    Fix,
    KilnError,
    Refused,
    note,
    warning,
)
from llamakiln.machine.model import Machine
from llamakiln.monitor.local import LogFollower
from llamakiln.profiles.groups import Servable
from llamakiln.server.pausing import Pause, restore_abandoned
from llamakiln.server.servers import list_servers
from llamakiln.store import builds as store
from llamakiln.store.manifest import Build
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.files import remove_tree, short_hash
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import counted, duration, listed
from llamakiln.verify.trial import Trial, run_trial

TOO_SLOW: CauseId = "trial-too-slow"

_LOG_LINES = 40
_DOES_NOT_START = ("build-does-not-start", "library-missing")


@dataclass(frozen=True)
class Status:
    """What is going on now. The next one replaces it."""

    doing: str
    detail: str = ""
    fraction: float | None = None
    seconds_left: float | None = None
    at_least: bool = False
    """Further builds will follow, and how long those take is not known yet."""
    compiling: Progress | None = None

    @property
    def left(self) -> str:
        if self.seconds_left is None:
            return ""
        return f"{'at least' if self.at_least else 'about'} {duration(self.seconds_left)} left"


@dataclass(frozen=True)
class Said:
    """Something that has been settled. The mark is ok, error, warning or note."""

    mark: str
    text: str


CommitState = Literal["good", "bad", "skip", "suspect", "trying"]


@dataclass(frozen=True)
class Commits:
    """Where the commits between two ends stand, the oldest first. The next one replaces it."""

    first: str
    last: str
    states: tuple[CommitState, ...]


@dataclass(frozen=True)
class Tried:
    title: str
    reading: Reading


ExperimentEvent = Status | Said | Finding | Output | Commits | Tried
ExperimentListener = Callable[[ExperimentEvent], object]


@dataclass
class Pace:
    builds_left: int = 0
    trials_left: int = 0
    most_seconds: float | None = None
    """What remains of a time budget."""
    builds: list[float] = field(default_factory=list)
    trials: list[float] = field(default_factory=list)
    """The seconds that each has taken."""

    def seconds_left(self, of_this_build: float | None = None) -> float | None:
        """None until there is something to go by."""
        if self.most_seconds is not None:
            return max(self.most_seconds, 0)
        trials = self.trials_left * statistics.fmean(self.trials) if self.trials else None
        if not self.builds_left:
            return trials
        # Later builds find their objects in the compiler cache, so the quickest says most.
        usual = min(self.builds, default=None)
        first = usual if of_this_build is None else of_this_build
        if first is None:
            return None
        return first + (self.builds_left - 1) * (usual or 0) + (trials or 0)

    def status(self, doing: str, detail: str = "", of_this_build: float | None = None) -> Status:
        left, spent = self.seconds_left(of_this_build), sum(self.builds) + sum(self.trials)
        fraction = spent / (spent + left) if left is not None and spent else None
        return Status(doing, detail, fraction, left, self.builds_left > 1 and not self.builds)


@dataclass(frozen=True)
class Watcher:
    """Whoever started the work."""

    listener: ExperimentListener = lambda _: None
    cancel: threading.Event | None = None
    _told: set[str] = field(default_factory=set)

    def tell(self, event: ExperimentEvent) -> None:
        """A finding is told once, since every build of a bisect has the same warnings."""
        if isinstance(event, Finding) and not event.cause.startswith("server-"):
            if event.message in self._told:
                return
            self._told.add(event.message)
        self.listener(event)

    def hear_of_source(self, event: Transfer | Finding) -> None:
        self.tell(
            Status(f"Fetching {event.what}", event.detail, event.fraction)
            if isinstance(event, Transfer)
            else event
        )


@dataclass(frozen=True)
class Candidate:
    """A profile on a build."""

    key: str
    """Its place in the journal."""
    title: str
    name: str
    profile: Servable
    build: Callable[[], Build]
    """Not called while the journal has the answers."""
    is_variant: bool = False
    """Its settings are not those of the saved profile."""


class _Deadline(threading.Event):
    """Reads as set once the time is up, or the user has cancelled."""

    def __init__(self, cancel: threading.Event | None, seconds: float) -> None:
        super().__init__()
        self._cancel, self._moment = cancel, time.monotonic() + seconds

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._moment

    def is_set(self) -> bool:
        return self.expired or bool(self._cancel and self._cancel.is_set())


class Experiment:
    def __init__(
        self, orders: Orders, journal: records.Journal, machine: Machine, watcher: Watcher
    ) -> None:
        self.orders, self.journal, self.machine = orders, journal, machine
        self.tell, self.cancel = watcher.tell, watcher.cancel
        self.pace, self.pause = Pace(), Pause("trial", watcher.tell)
        self.scratch = scratch_root() / journal.key
        """For temporary builds. Being outside the store, they can never become current."""
        self.unsettled = False
        """Keeps the journal, for an outcome that another try could improve."""
        self._evidence = Evidence(orders.kind, machine)
        self.claims = contextlib.ExitStack()
        self._replayed: Counter[str] = Counter()

    def claim(self, build: Build) -> Build:
        """So that it stays in the store until this experiment ends."""
        self.claims.enter_context(store.claimed(build, self.orders.kind))
        return build

    def say(self, mark: str, text: str) -> None:
        self.tell(Said(mark, text))

    def expect(self, *, builds: int = 0, trials: int = 0) -> None:
        self.pace.builds_left, self.pace.trials_left = builds, trials

    def note_down(self, **changes: object) -> None:
        self.journal = self.journal.replace(**changes)
        records.write_journal(self.orders.kind, self.journal)

    def free_cards(self) -> None:
        if self.orders.stop_running:
            self.pause.begin()

    def trial(self, candidate: Candidate, limit: float = float("inf")) -> Reading:
        """The next answer in the journal, or else a new one. Past `limit` seconds it has hung."""
        raise_if_cancelled(self.cancel)
        known = self.journal.readings.get(candidate.key, ())
        if self._replayed[candidate.key] < len(known):
            reading = known[self._replayed[candidate.key]]
        else:
            reading = self._try(candidate, limit)
            if reading.verdict == "not-tested":  # there may be room next time
                return reading
            self.note_down(readings={**self.journal.readings, candidate.key: (*known, reading)})
        self._replayed[candidate.key] += 1
        self.tell(Tried(candidate.title, reading))
        self.pace.trials.append(reading.seconds)
        self.pace.trials_left = max(self.pace.trials_left - 1, 0)
        return reading

    def _try(self, candidate: Candidate, limit: float) -> Reading:
        build = candidate.build()
        self.free_cards()
        began, deadline = time.monotonic(), _Deadline(self.cancel, limit)

        def on_progress(detail: str) -> None:
            self.tell(self.pace.status(f"Trying {candidate.title}", detail))

        subject, plan = (candidate.name, candidate.profile, build), self.orders.plan
        try:
            trial = run_trial(
                *subject, None, plan, on_progress=on_progress, cancel=deadline, keep=False
            )
        except Cancelled:
            raise_if_cancelled(self.cancel)
            cut = warning(TOO_SLOW, f"It was cut short after {duration(limit)}.")
            return Reading(verdict="hang", finding=cut, seconds=round(time.monotonic() - began, 2))
        except Refused as failure:
            if failure.finding.cause not in _DOES_NOT_START:
                raise
            why = (failure.finding,)
            trial = Trial(profile=candidate.name, build=build.name, verdict="crash", findings=why)
        self.tell(
            Output((f"llamakiln: the end of the log of {candidate.title}", *_end_of(trial.log)))
        )
        reading = Reading.of(trial).replace(seconds=round(time.monotonic() - began, 2))
        earlier = self.journal.readings.get(candidate.key, ())  # those before a resume too
        if candidate.is_variant:
            self._evidence.add_variant(build, trial)
        elif not (trial.passed and any(one.is_bad for one in earlier)):
            self._evidence.add(build, trial, plan)
        return reading

    def build(
        self, title: str, choices: Choices, jobs: int | None, into: Path | None = None
    ) -> Build:
        """In the store, unless `into` is given. Stopped servers run again meanwhile."""
        self.pause.end()
        self.pace.builds_left = max(self.pace.builds_left, 1)
        doing, began = f"Building {title}", time.monotonic()

        def relay(event: Event) -> None:
            if isinstance(event, Phase):
                self.tell(self.pace.status(doing, event.name))
            elif isinstance(event, Progress):
                steps = f"compile {event.done}/{event.total}"
                status = self.pace.status(doing, steps, event.seconds_left)
                fraction = status.fraction or event.fraction
                self.tell(replace(status, fraction=fraction, compiling=event))
            elif isinstance(event, Transfer):
                self.tell(self.pace.status(doing, f"fetch {event.summary}"))
            elif isinstance(event, Output | Finding):
                self.tell(event)

        run = partial(run_build, into=into) if into else build_and_advise
        build = run(self.machine, choices, jobs=jobs, listener=relay, cancel=self.cancel)
        self.pace.builds.append(time.monotonic() - began)
        self.pace.builds_left -= 1
        return build


def _end_of(log: Path | None) -> list[str]:
    """As the Monitor would show it, since a verbose server logs the user's requests."""
    lines: list[str] = []
    if log:
        with contextlib.closing(LogFollower(log, lines.extend)) as follower:
            follower.events()
    return lines[-_LOG_LINES:]


def scratch_root() -> Path:
    return paths.data_dir() / "temporary-builds"


@contextlib.contextmanager
def open_experiment(
    orders: Orders,
    title: str,
    depends_on: object,
    machine: Machine,
    watcher: Watcher,
    uses: Iterable[Build],
) -> Iterator[Experiment]:
    """One at a time, since two would spoil each other's timings.

    An unfinished one is taken up again if the trial, the driver and `depends_on` are the same.
    """
    if machine.from_file:
        message = (
            f"{machine.name} is known only from its machine file, so nothing can be tried on it."
        )
        raise BadInput("machine-on-paper", message, "Run llamakiln on that machine itself.")
    with _only_one():
        for finding in () if orders.stop_running else (*restore_abandoned(), *_left_running()):
            watcher.tell(finding)
        facts = json.dumps(depends_on, default=repr, sort_keys=True)
        key = short_hash(orders.plan.model_dump_json(), machine.identity, machine.driver, facts)
        running = Experiment(orders, _journal(orders, key, title, watcher), machine, watcher)
        running.note_down(title=title, orders=orders.recorded())
        try:
            for build in uses:
                running.claim(build)
            yield running
        except (Cancelled, KeyboardInterrupt):
            fix = Fix.by(orders.kind, "Go on from here.", resume="")
            watcher.tell(note("unfinished", f"{title} is unfinished.", fix))
            raise
        except KilnError:
            if not running.journal.readings and not running.unsettled:
                records.forget_journal(orders.kind)
            raise
        else:
            if not running.unsettled:
                records.forget_journal(orders.kind)
        finally:
            with running.claims:
                running.pause.end()
                for finding in restore_abandoned():
                    watcher.tell(finding)
                remove_tree(scratch_root())


def _left_running() -> list[Finding]:
    names = listed(server.profile for server in list_servers())
    message = f"Left running: {names}. That takes memory from the trials, and can slow them."
    return [note("server-running", message)] if names else []


def discard(kind: Kind) -> None:
    """Forget an unfinished one, with whatever a kill has left of its builds."""
    with _only_one():
        records.forget_journal(kind)
        remove_tree(scratch_root())


def _journal(orders: Orders, key: str, title: str, watcher: Watcher) -> records.Journal:
    earlier = records.read_journal(orders.kind)
    if earlier is None or earlier.key != key:
        return records.Journal(key=key, title=title, orders={})
    if done := sum(map(len, earlier.readings.values())):
        watcher.tell(Said("note", f"Resuming, with {counted(done, 'trial')} already done."))
    return earlier


@contextlib.contextmanager
def _only_one() -> Iterator[None]:
    records.folder().mkdir(parents=True, exist_ok=True)
    lock = FileLock(records.folder() / "running.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        message = "Another upgrade, bisect, comparison or tuning is running."
        fix = "Wait for it or cancel it: two at once would spoil each other's timings."
        raise Refused("trials-busy", message, fix) from None
    try:
        yield
    finally:
        lock.release()
