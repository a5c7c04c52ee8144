"""Trying each profile on each build, and keeping every result with its driver."""

import contextlib
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import Field

from llamakiln import paths
from llamakiln.experiments.experiment import Candidate, Experiment, Watcher, open_experiment
from llamakiln.experiments.records import Orders
from llamakiln.experiments.results import Difference, Rate, Reading, Summary, in_turn
from llamakiln.experiments.subjects import chosen_profiles
from llamakiln.findings import BadInput, Fix, KilnError
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import Servable, profiles_in
from llamakiln.store import builds
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import revision_label
from llamakiln.toolbox.documents import read_document, write_document
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.text import listed
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan

_USUAL_BUILDS = 4


class Cell(Value):
    """One profile on one build. It describes the build, and so outlives it."""

    format: int = 1
    when: datetime
    profile: str
    settings: str
    """Stands for the profile's settings and the requests: rates compare only where it agrees."""
    build: str
    source: str = ""
    toolkit: str = ""
    patches: tuple[str, ...] = ()
    driver: str | None = None
    cards: tuple[str, ...] = ()
    result: Summary
    against_first: dict[Rate, Difference] = {}
    """How it differs from the first build of the same run."""

    @classmethod
    def of(
        cls,
        name: str,
        profile: Servable,
        build: Build,
        machine: Machine,
        plan: TrialPlan,
        result: Summary,
    ) -> Self:
        toolkit, applied = build.manifest.toolkit, build.manifest.patches
        backend = "CUDA" if build.has_cuda else "CPU"
        members = [one.replace(port=1).settings for one in profiles_in(name, profile).values()]
        launches = [part for one in members for part in (one.argv, one.env)]
        return cls(
            when=datetime.now(UTC),
            profile=name,
            settings=short_hash(*launches, plan.requests, plan.judge),
            build=build.name,
            source=revision_label(build),
            toolkit=toolkit.label if toolkit else backend,
            patches=tuple(Path(one.id).name for one in applied if one.state == "applied"),
            driver=machine.driver_version,
            cards=tuple(card.short_name for card in machine.visible_gpus),
            result=result,
        )


def _folder() -> Path:
    return paths.data_dir() / "comparisons"


def keep(cell: Cell) -> None:
    """It replaces an earlier result for the very same things. What was not tested is no result."""
    if cell.result.trials:
        build = (cell.build, cell.source, cell.toolkit, cell.patches)
        name = short_hash(cell.format, cell.profile, cell.settings, build, cell.driver, cell.cards)
        write_document(_folder() / f"{name}.json", cell.replace(against_first={}))


def stored_cells(profiles: Collection[str] = ()) -> list[Cell]:
    """By profile, and then oldest first. Those that cannot be read are left out, and alone."""
    cells = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(KilnError):
            cells.append(read_document(path, Cell, "comparison result"))
    wanted = (cell for cell in cells if not profiles or cell.profile in profiles)
    return sorted(wanted, key=lambda cell: (cell.profile, cell.when.timestamp()))


class CompareOrders(Orders):
    kind = "compare"

    builds: tuple[str, ...] = ()
    """The first is what the others are measured against. One may be named twice."""
    profiles: tuple[str, ...] = ()
    repeats: int = Field(default=3, ge=1, le=100)


class Comparison(Value):
    cells: tuple[Cell, ...]

    @property
    def ok(self) -> bool:
        """Whether there is anything to compare."""
        return any(cell.result.trials for cell in self.cells)


class Rivals:
    """One profile on several builds."""

    def __init__(self, running: Experiment, name: str, profile: Servable, among: Sequence[Build]):
        self._running, self._name, self._profile, self._builds = running, name, profile, among
        self._readings: list[list[Reading]] = [[] for _ in among]
        self._rounds = 0

    def run(self, rounds: int) -> None:
        """A build that has not passed is not tried again."""
        for _ in range(rounds):
            for place in in_turn(range(len(self._builds)), self._rounds):
                if all(reading.passed for reading in self._readings[place]):
                    self._readings[place].append(self._running.trial(self._candidate(place)))
            self._rounds += 1

    def _candidate(self, place: int) -> Candidate:
        name, build = self._name, self._builds[place]
        key = f"{name} {place} {build.name} {build.manifest.created:%F-%T}"
        return Candidate(key, f"{name} on {build.name}", name, self._profile, lambda: build)

    @property
    def results(self) -> list[Summary]:
        return [Summary.of(readings) for readings in self._readings]

    def cells(self) -> list[Cell]:
        """The results, which are added to the matrix."""
        running, results, cells = self._running, self.results, list[Cell]()
        for build, result in zip(self._builds, results, strict=True):
            subject = (self._name, self._profile, build, running.machine, running.orders.plan)
            cell = Cell.of(*subject, result)
            keep(cell)
            told = result.verdict_in_words
            if result.passed and result.generation_tps:
                told += f", generating {result.generation_tps} tok/s"
            running.say(result.mark, f"{self._name} on {build.name}: {told}")
            cells.append(cell.replace(against_first=result.against(results[0]) if cells else {}))
        return cells


def usual_builds() -> list[str]:
    """The current build, and the newest few others."""
    names = [builds.current_name(), *(build.name for build in builds.list_builds()[0])]
    return list(dict.fromkeys(filter(None, names)))[:_USUAL_BUILDS]


def compare(orders: CompareOrders, machine: Machine, watcher: Watcher) -> Comparison:
    among = [builds.get_build(name) for name in orders.builds or usual_builds() or ["current"]]
    profiles = chosen_profiles(orders.profiles, watcher.tell, None)
    if not profiles:
        fix = Fix.by("new-profile", "Make one.")
        raise BadInput("profile-missing", "There is no profile to compare builds on.", fix)
    orders = orders.replace(builds=[build.name for build in among], profiles=list(profiles))
    title = f"Compare {listed(orders.builds)}"
    depends_on = (orders.builds, profiles)
    with open_experiment(orders, title, depends_on, machine, watcher, among) as running:
        cells: list[Cell] = []
        for done, name in enumerate(profiles):
            running.expect(trials=(len(profiles) - done) * len(among) * orders.repeats)
            rivals = Rivals(running, name, profiles[name], among)
            rivals.run(orders.repeats)
            cells += rivals.cells()
        return Comparison(cells=tuple(cells))
