"""Search against the clock, then a final between your settings, the defaults and the best."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from pydantic import Field, computed_field

from llamakiln.experiments import experiment, records, results
from llamakiln.experiments.experiment import Candidate, Experiment, Watcher
from llamakiln.experiments.records import Orders
from llamakiln.experiments.results import Difference, Reading, Summary
from llamakiln.experiments.subjects import model_of
from llamakiln.experiments.tune import search as space
from llamakiln.experiments.tune.search import Knob, Limits, Search, changes
from llamakiln.findings import BadInput, Fix, KilnError, Refused, errors_in
from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.memory import estimate_profile
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.models.division import turn_seconds
from llamakiln.models.speed import Seconds
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile, profile_path, profile_text
from llamakiln.server.kernel_checks import check_tailoring
from llamakiln.server.preparing import prepare_launch
from llamakiln.store.builds import get_build
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import short_hash
from llamakiln.values import Value
from llamakiln.verify.requests import Request

Goal = Literal["balanced", "generation", "prompt"]

_HOPELESS = 4
"""A trial that takes this many times the quickest is not waited for."""
_GRACE_SECONDS = 10

_MOST_OF_A_KIND = {"placement": 4, "experts": 1, "split": 5}
_PROMPT_ON_CARDS, _PROMPT_ON_CPU, _ANSWER = 2400, 320, 64
_LINE = "On day {} the kiln was lit at dawn, and the potter wrote down its heat."
_TOKENS_IN_A_LINE = 24


class TuneOrders(Orders):
    kind = "tune"

    profile: str
    edited: Profile | None = None
    """The profile with edits that are not saved."""
    build: str | None = None
    seconds: float = Field(default=600, gt=0)
    goal: Goal = "balanced"
    lossy: bool = False
    """Also try what costs quality: quantised caches."""
    repeats: int = Field(default=3, ge=2, le=100)


class Finalist(Value):
    name: Literal["yours", "defaults", "tuned"]
    changes: dict[str, tuple[str, str]]
    result: Summary
    against_yours: Difference | None = None
    against_defaults: Difference | None = None


class Tuning(Value):
    format: int = 1
    when: datetime
    profile: str
    build: str
    driver: str | None = None
    goal: Goal
    finalists: tuple[Finalist, ...]
    winner: Literal["yours", "defaults", "tuned"] | None
    """None where nothing worked."""
    settings: Profile | None = None
    """The winner, unless the profile is best as it is."""
    tried: int
    failed: tuple[str, ...] = ()
    """Settings that were dropped, each with why."""
    seconds: float
    finished: bool

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.winner is not None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def improved(self) -> bool:
        return self.settings is not None

    def save_as(self, name: str) -> None:
        if self.settings is None:
            message = f"No settings were clearly faster than {self.profile}'s, so none are saved."
            raise Refused("nothing-to-save", message)
        like = profile_text(self.profile) if profile_path(self.profile).exists() else ""
        create_profile(name, self.settings, like)


def score_of(reading: Reading, goal: Goal) -> float | None:
    if not reading.passed:
        return None
    if goal != "balanced":
        return reading.rate(goal)
    if not reading.prompt_tps or not reading.generation_tps:
        return None
    return 1 / turn_seconds(Seconds(1 / reading.generation_tps, 1 / reading.prompt_tps))


class Stopwatch:
    """Settings are known by a short text, which stands for a whole profile."""

    def __init__(
        self, running: Experiment, orders: TuneOrders, yours: Profile, build: Build
    ) -> None:
        self._running, self._orders, self._build, self._yours = running, orders, build, yours
        self.profiles: dict[str, Profile] = {}
        self.readings: defaultdict[str, list[Reading]] = defaultdict(list)
        self.finalists = [self.enter(yours)]

    def enter(self, profile: Profile) -> str:
        changed = changes(self._yours, profile).items()
        name = ", ".join(f"{key} {after}" for key, (_, after) in changed) or "your settings"
        self.profiles[name] = profile
        return name

    @property
    def spent(self) -> float:
        return sum(one.seconds for readings in self.readings.values() for one in readings)

    @property
    def left(self) -> float:
        return self._orders.seconds - self.spent

    def usual_seconds(self, settings: str) -> float:
        readings = self.readings.get(settings)
        return statistics.fmean(one.seconds for one in readings) if readings else self._quickest

    @property
    def _quickest(self) -> float:
        every = (one for readings in self.readings.values() for one in readings)
        return min((one.seconds for one in every if one.passed), default=0)

    def scores(self, readings: Sequence[Reading]) -> list[float]:
        """None at all for settings that have failed even once."""
        scores = [score_of(reading, self._orders.goal) for reading in readings]
        return list(filter(None, scores)) if all(scores) else []

    @property
    def contenders(self) -> list[str]:
        """The finalists worth more trials. Hopelessly slow ones would only use up the time."""
        scores = {name: self.scores(readings) for name, readings in self.readings.items()}
        rivals = [scores.get(name, []) for name in self.finalists]

        def is_out(name: str) -> bool:
            return not scores[name] or any(
                results.outclasses(rival, scores[name]) for rival in rivals
            )

        return [name for name in self.finalists if name not in scores or not is_out(name)]

    def has_time(self, *settings: str) -> bool:
        if all(one in self.finalists and one not in self.readings for one in settings):
            return True
        one_round = sum(map(self.usual_seconds, self.contenders)) + self._quickest
        # However slow the user's own settings are, the search gets its half.
        final = min(self._orders.repeats * one_round, self._orders.seconds / 2)
        return self.left - final > sum(map(self.usual_seconds, settings))

    def run(self, settings: str) -> Reading:
        limit = max(self.left, 0) + _GRACE_SECONDS
        if settings == self.finalists[0] or any(one.passed for one in self.readings[settings]):
            limit = float("inf")  # there is no answer without these
        elif self._quickest:
            limit = min(limit, _HOPELESS * self._quickest + _GRACE_SECONDS)
        self._running.pace.most_seconds = self.left
        subject = (self._orders.profile, self.profiles[settings], lambda: self._build)
        is_variant = settings != self.finalists[0] or self._orders.edited is not None
        candidate = Candidate(short_hash(settings), settings, *subject, is_variant)
        reading = self._running.trial(candidate, limit)
        self.readings[settings].append(reading)
        if len(self.readings[settings]) == 1:
            self._running.say(Summary.of([reading]).mark, f"{settings}: {_told(reading)}")
        return reading

    def score(self, settings: str) -> float | None:
        return score_of(self.run(settings), self._orders.goal)

    def dropped(self) -> list[str]:
        told = []
        for settings, readings in self.readings.items():
            failed = [one for one in readings if not one.passed]
            if failed and settings not in self.finalists:
                told.append(f"{settings}: {_told(failed[0])}")
        return told


def _told(reading: Reading) -> str:
    if reading.passed:
        return f"prompt {reading.prompt_tps or 0:.0f}, gen {reading.generation_tps or 0:.1f} tok/s"
    if reading.finding and reading.finding.cause == experiment.TOO_SLOW:
        return "far too slow"
    why = reading.finding.message if reading.finding else ""
    return f"{reading.verdict.replace('-', ' ')}. {why}"


def run_final(watch: Stopwatch, rounds: int, defaults: str) -> dict[str, Finalist]:
    """Fresh, interleaved trials: those that picked a winner would flatter it."""
    fresh: dict[str, list[Reading]] = {name: [] for name in watch.contenders}
    for number in range(rounds):
        if watch.left < sum(map(watch.usual_seconds, fresh)):
            break
        for name in results.in_turn(list(fresh), number):
            if all(one.passed for one in fresh[name]):
                fresh[name].append(watch.run(name))
    final = {name: watch.readings.get(name, []) for name in watch.finalists}
    final |= {name: readings for name, readings in fresh.items() if len(readings) > 1}
    scores = {name: watch.scores(readings) for name, readings in final.items()}
    yours = watch.finalists[0]

    def against(rival: str, name: str) -> Difference | None:
        return None if name == rival else results.difference(scores[rival], scores[name])

    roles = {defaults: "defaults", yours: "yours"}
    return {
        name: Finalist(
            name=roles.get(name, "tuned"),
            changes=changes(watch.profiles[yours], watch.profiles[name]),
            result=Summary.of(final[name]),
            against_yours=against(yours, name),
            against_defaults=against(defaults, name),
        )
        for name in final
    }


def winner_of(finalists: dict[str, Finalist], best: str) -> str | None:
    """In a tie the user's settings stay, and the defaults come before anything more elaborate."""
    yours, *others = finalists

    def gains(name: str) -> bool:
        one = finalists[name]
        if not finalists[yours].result.passed:
            return one.result.passed
        return bool(one.against_yours and one.against_yours.verdict == "faster")

    better = [name for name in others if gains(name)]
    if not better:
        return yours if finalists[yours].result.passed else None
    beats_defaults = finalists[best].against_defaults
    clear = beats_defaults and beats_defaults.verdict == "faster"
    return best if best in better and clear else better[0]


def tune(orders: TuneOrders, machine: Machine, watcher: Watcher) -> Tuning:
    saved = orders.edited or load_profile(orders.profile)
    model, build = model_of(saved), get_build(orders.build or saved.build)
    if orders.plan.judge and not orders.plan.requests:
        message = "A judge alone gives no rates to tune for."
        raise BadInput(
            "option-invalid", message, Fix.by("retry", "Give a request as well.", request="FILE")
        )
    if lacking := errors_in(check_tailoring(orders.profile, saved, build, machine)):
        raise Refused.of(lacking)
    layers = (model and model.layers) or 0
    yours = space.in_keys(saved, layers)
    depends_on = (yours, build.name, build.manifest.created, orders.goal)
    with experiment.open_experiment(
        orders, f"Tune {orders.profile}", depends_on, machine, watcher, [build]
    ) as running:
        running.free_cards()
        candidates = _Candidates(orders, yours, build, detect_gpus())
        limits = candidates.limits(layers, has_experts=bool(model and model.experts))
        if not orders.plan.requests:
            running.orders = orders.replace(
                plan=orders.plan.replace(requests=[candidates.request()])
            )
        watch = Stopwatch(running, orders, yours, build)
        defaults = watch.enter(space.with_defaults(yours))
        watch.finalists = list(dict.fromkeys([*watch.finalists, defaults]))
        search = Search(watch, watch.finalists[0])
        kinds: list[Callable[[str], Iterator[str]]] = [lambda _: iter([defaults])]
        kinds += [partial(candidates.variants, watch, limits, knob) for knob in space.knobs(limits)]
        best = search.run(kinds)
        watch.finalists = list(dict.fromkeys([*watch.finalists, best]))
        finalists = run_final(watch, orders.repeats, defaults)
        winner = winner_of(finalists, best)
        outcome = Tuning(
            when=datetime.now(UTC),
            profile=orders.profile,
            build=build.name,
            driver=machine.driver_version,
            goal=orders.goal,
            finalists=tuple(finalists.values()),
            winner=finalists[winner].name if winner else None,
            settings=watch.profiles[winner] if winner and winner != watch.finalists[0] else None,
            tried=len(watch.readings),
            failed=tuple(watch.dropped()),
            seconds=round(watch.spent, 1),
            finished=search.finished,
        )
        records.keep_outcome(orders.kind, outcome)
        return outcome


class _Candidates:
    """The settings that this build accepts and this machine has room for."""

    def __init__(self, orders: TuneOrders, yours: Profile, build: Build, machine: Machine) -> None:
        self._orders, self._build, self._machine = orders, build, machine
        self._estimate = None
        with contextlib.suppress(KilnError):  # a model that we cannot size is still worth tuning
            self._estimate = estimate_profile(yours, machine, build)

    def limits(self, layers: int, *, has_experts: bool) -> Limits:
        cores = self._machine.system.cores
        devices = self._estimate.devices if self._estimate and layers else ()
        return Limits(
            cores=cores,
            physical_cores=self._machine.system.physical_cores or cores,
            layers=layers,
            has_experts=has_experts,
            room=tuple(device.free or 0 for device in devices),
            lossy=self._orders.lossy,
        )

    def request(self) -> Request:
        """On a card, the prompt must be longer than any micro-batch for their sizes to differ."""
        estimate = self._estimate
        wanted = _PROMPT_ON_CARDS if estimate and estimate.devices else _PROMPT_ON_CPU
        tokens = min(wanted, (estimate.slot_context if estimate else 512) // 2)
        diary = " ".join(map(_LINE.format, range(1, max(tokens // _TOKENS_IN_A_LINE, 1) + 1)))
        message = {"role": "user", "content": f"{diary}\nWrite a long story about this potter."}
        sampling = {"temperature": 0, "seed": 1, "cache_prompt": False, "max_tokens": _ANSWER}
        return {"messages": [message], **sampling}

    def variants(self, watch: Stopwatch, limits: Limits, knob: Knob, best: str) -> Iterator[str]:
        base = watch.profiles[best]
        changed = (base.changed(**one) for one in space.variants(knob, base, limits))
        fitted = self._fitted(base) if knob == "placement" else ()
        usable = filter(self._usable, itertools.chain(fitted, changed))
        return map(watch.enter, itertools.islice(usable, _MOST_OF_A_KIND.get(knob)))

    def _fitted(self, base: Profile) -> Iterator[Profile]:
        """The placements that are forecast to be fastest, for the same context and cache."""
        if not self._estimate:
            return
        caches = {key: base.value(key) for key in space.LOSSY_KEYS}
        alike = base.changed(
            context=self._estimate.context, **{k: caches[k] or "f16" for k in caches}
        )
        in_use = tuple(use.uuid for use in self._estimate.devices if use.uuid)
        with contextlib.suppress(KilnError):
            for found in Fitting(alike, self._machine, self._build).runners_up():
                same_cards = {"gpus": base.gpus, "pin_gpus": base.pin_gpus}
                yield found.changed(**caches, **same_cards if found.gpus == in_use else {})

    def _usable(self, profile: Profile) -> bool:
        with contextlib.suppress(KilnError):
            estimate = estimate_profile(profile, self._machine, self._build, probe=False)
            if any(device.shortfall for device in estimate.devices) or errors_in(estimate.findings):
                return False
            # With the context unset, llama.cpp makes room by shrinking it, and that is no gain.
            if self._estimate and estimate.context < self._estimate.context:
                return False
        return not errors_in(prepare_launch(self._orders.profile, profile, self._build).findings)
