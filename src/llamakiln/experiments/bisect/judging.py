"""From trials to a verdict on a commit, allowing for faults that come and go, and for noise."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Literal, Self

from pydantic import Field, computed_field

from llamakiln.builder.choices import Choices
from llamakiln.builder.history import Commit
from llamakiln.experiments.bisect.commits import CommitBuilds, Ends, Unbuildable
from llamakiln.experiments.bisect.search import Verdict
from llamakiln.experiments.experiment import Candidate, Experiment
from llamakiln.experiments.records import BuildingOrders
from llamakiln.experiments.results import Rate, Reading, Summary, in_turn
from llamakiln.findings import Finding, Fix, Refused, error, warning
from llamakiln.profiles.groups import Servable
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan

Symptom = Literal["crash", "hang", "garbage", "failed", "slow"]

MOST_TRIES = 24
_CHANCE_OF_MISSING = 0.01
_FEWEST_TRIES, _FEWEST_PAIRS, _MOST_PAIRS = 2, 2, 5


_ROUNDS_AT_THE_ENDS, _MOST_ROUNDS_AT_THE_ENDS = 4, 10


class Fault(Value):
    symptom: Symptom
    also: tuple[Symptom, ...] = ()
    """Other ways in which the same fault shows."""
    causes: tuple[str, ...] = ()
    rate: Rate | None = None
    ratio: float | None = None
    """For a slowdown: which rate, and the bad end's over the good end's."""

    @classmethod
    def shown_by(cls, bad_end: Sequence[Reading]) -> Self | None:
        seen = [reading.verdict for reading in bad_end if reading.is_bad]
        if not seen:
            return None
        # A faulty kernel may take the server down at one launch, and freeze it at the next.
        kindred = {"crash", "hang"} if {"crash", "hang"} & set(seen) else set()
        causes = {one.finding.cause for one in bad_end if one.is_bad and one.finding}
        also = sorted({*seen, *kindred} - {seen[0]})
        return cls.model_validate({"symptom": seen[0], "also": also, "causes": sorted(causes)})

    @classmethod
    def slowdown(cls, good_end: Summary, bad_end: Summary) -> Self | None:
        found = bad_end.against(good_end).items()
        slower = {rate: one.change for rate, one in found if one.verdict == "slower"}
        if not slower:
            return None
        rate = min(slower, key=slower.__getitem__)
        return cls(symptom="slow", rate=rate, ratio=1 + slower[rate])

    def shows_in(self, reading: Reading) -> bool:
        # A judge's no and a flag that a commit lacks both read as failed, and are not one fault.
        failed = reading.finding if reading.verdict == "failed" else None
        unrelated = failed is not None and failed.cause not in self.causes
        return reading.verdict in (self.symptom, *self.also) and not unrelated

    @property
    def told(self) -> str:
        """As the end of "The bad end…"."""
        if self.ratio is not None:
            work = "generates" if self.rate == "generation" else "reads prompts"
            return f"{work} {1 - self.ratio:.0%} slower"
        words = {"crash": "crashes", "hang": "hangs", "garbage": "answers with garbage"}
        return words.get(self.symptom, "fails the trial")


def tries_to_clear(of_bad_commits: Iterable[Reading]) -> int:
    """How many clean trials make a commit good, given how often the fault shows where it is."""
    shown = [reading.is_bad for reading in of_bad_commits if reading.verdict != "not-tested"]
    chance = max(sum(shown), 1) / (len(shown) + 1)  # as if the next trial had missed it
    if chance >= 1:
        return MOST_TRIES
    needed = math.ceil(math.log(_CHANCE_OF_MISSING) / math.log(1 - chance))
    return min(max(needed, _FEWEST_TRIES), MOST_TRIES)


def verdict_on_fault(fault: Fault, readings: Sequence[Reading], tries: int) -> Verdict | None:
    """None asks for another trial. Some other failure hides the answer, so it is skipped."""
    if any(map(fault.shows_in, readings)):
        return "bad"
    if not all(reading.passed for reading in readings):
        return "skip"
    return "good" if len(readings) >= tries else None


def verdict_on_speed(fault: Fault, ratios: Sequence[float], pairs: int | None) -> Verdict | None:
    """Each ratio is the commit's rate over the good end's, measured one after the other."""
    halfway = math.sqrt(fault.ratio or 1)
    agree = len({ratio < halfway for ratio in ratios}) == 1
    if len(ratios) < (pairs or (_FEWEST_PAIRS if agree else _MOST_PAIRS)):
        return None
    return "bad" if statistics.median(ratios) < halfway else "good"


class BisectOrders(BuildingOrders):
    kind = "bisect"

    good: str
    bad: str
    """A build's name, or else a ref."""
    profile: str
    repeats: int | None = Field(default=None, ge=1, le=100)
    """Trials of each commit. None: as many as the fault's habits call for."""


class Step(Value):
    commit: str
    tag: str | None = None
    subject: str = ""
    verdict: Verdict
    end: bool = False
    built: bool = False
    """False where the store had a build of it, or it does not build."""
    build_seconds: float | None = None
    trial_seconds: float = 0
    result: Summary | None = None
    reason: Finding | None = None
    """Why it was skipped."""

    @property
    def label(self) -> str:
        return self.tag or self.commit[:9]

    @property
    def told(self) -> str:
        if self.result is None:
            return "does not build"
        if self.result.passed:
            return f"passed {self.result.trials} of {self.result.trials}"
        return self.result.verdict_in_words


class Bisection(Value):
    format: int = 1
    when: datetime
    profile: str
    good: str
    bad: str
    commits: int
    """In the range."""
    fault: Fault
    suspects: tuple[Commit, ...]
    """The culprit alone, unless there is doubt."""
    first_bad: str | None
    doubt: str = ""
    steps: tuple[Step, ...]
    """In order, starting with the two ends."""
    driver: str | None = None
    choices: Choices
    plan: TrialPlan = TrialPlan()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.first_bad is not None

    @property
    def evidence(self) -> Step:
        """The earliest commit that is known to be bad."""
        return next(step for step in self.steps if step.commit == self.suspects[-1].hash)


class Judge:
    fault: Fault
    """Known once the ends are confirmed."""

    def __init__(
        self,
        running: Experiment,
        orders: BisectOrders,
        profile: Servable,
        ends: Ends,
        commit_builds: CommitBuilds,
        label: Callable[[str], str],
    ) -> None:
        self._running, self._orders, self._profile, self._ends = running, orders, profile, ends
        self._commit_builds, self._label = commit_builds, label
        self.readings: defaultdict[str, list[Reading]] = defaultdict(list)
        self.verdicts: dict[str, Verdict] = {}
        self.reasons: dict[str, Finding] = {}
        self._ratios: defaultdict[str, list[float]] = defaultdict(list)

    def _try(self, commit: str) -> Reading:
        title = self._label(commit)
        subject = (self._orders.profile, self._profile)
        candidate = Candidate(
            commit, title, *subject, lambda: self._commit_builds.build(commit, title)
        )
        self.readings[commit].append(self._running.trial(candidate))
        return self.readings[commit][-1]

    def _try_end(self, commit: str) -> None:
        reading = self._try(commit)
        if reading.verdict == "not-tested":
            self._running.unsettled = True
            why = Summary.of([reading]).reason(self._label(commit))
            raise Refused.of([why.replace(severity="error")], reading.log)
        if reading.is_bad and commit == self._ends.good:
            message = f"The good end, {self._orders.good}, is not good: {reading.verdict}."
            fix = "Choose an earlier one. If none works, suspect the profile or the machine."
            causes = [error("bisect-ends", message, fix), *filter(None, [reading.finding])]
            raise Refused.of(causes, reading.log)

    def confirm_ends(self) -> None:
        """The bad end is tried several times even once it has failed, to see how often it does."""
        good, bad, fixed = self._ends.good, self._ends.bad, self._orders.repeats
        fault = None
        for number in range(max(fixed or 0, _MOST_ROUNDS_AT_THE_ENDS)):
            for end in in_turn((good, bad), number):
                if end == bad or not fault:
                    self._try_end(end)
            fault = Fault.shown_by(self.readings[bad])
            enough = number + 1 >= _ROUNDS_AT_THE_ENDS
            if enough and not fault:
                fault = Fault.slowdown(*(Summary.of(self.readings[end]) for end in (good, bad)))
            if fault and (enough or fixed):
                break
        if fault is None:
            tries = len(self.readings[bad])
            message = f"The bad end, {self._orders.bad}, passed {tries} trials and is not slower."
            fix = Fix.by(
                "retry", "Or give a command that judges the server.", judge="COMMAND"
            ).after(Fix.by("retry", "Give the request that shows the fault.", request="FILE"))
            raise Refused("bisect-ends", message, fix)
        self.fault, self.verdicts = fault, {good: "good", bad: "bad"}
        while not fault.rate and len(self.readings[good]) < self.tries:
            self._try_end(good)

    @property
    def tries(self) -> int:
        """For a commit to count as good. It grows if the fault proves rarer than it seemed."""
        bad = (commit for commit, verdict in self.verdicts.items() if verdict == "bad")
        seen = (reading for commit in bad for reading in self.readings[commit])
        return self._orders.repeats or (4 if self.fault.rate else tries_to_clear(seen))

    def judge(self, commit: str) -> Verdict:
        """Asked again, it runs only the trials that have become due since."""
        try:
            while (verdict := self._verdict(commit)) is None:
                self._gather(commit)
        except Unbuildable as failure:
            verdict, self.reasons[commit] = "skip", failure.finding
        if verdict == "skip" and commit not in self.reasons:
            self.reasons[commit] = self._why_skipped(self.readings[commit][-1])
        self.verdicts[commit] = verdict
        return verdict

    def _verdict(self, commit: str) -> Verdict | None:
        readings, rate = self.readings[commit], self.fault.rate
        if not rate:
            return verdict_on_fault(self.fault, readings, self.tries)
        if not all(reading.passed and reading.rate(rate) for reading in readings):
            return "skip"
        return verdict_on_speed(self.fault, self._ratios[commit], self._orders.repeats)

    def _gather(self, commit: str) -> None:
        good, rate = self._ends.good, self.fault.rate
        if commit == good:
            self._try_end(good)
            return
        reading = self._try(commit)
        if reading.verdict == "not-tested":
            self._try_end(good)  # if the memory has been taken, more builds would be wasted
        elif rate and (own := reading.rate(rate)):
            self._try_end(good)  # the machine's speed drifts over the hours that this takes
            self._ratios[commit].append(own / (self.readings[good][-1].rate(rate) or own))

    @staticmethod
    def _why_skipped(reading: Reading) -> Finding:
        why = reading.finding or warning("unknown", "Its server reported no rates.")
        lead = "It fails in another way." if reading.is_bad else "It could not be tested."
        return why.replace(severity="warning", message=f"{lead} {why.message}")
