"""The search itself: one kind of setting at a time, and a change only for a clear gain."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from llamakiln.experiments.results import OBVIOUS, SMALLEST_DIFFERENCE, difference, in_turn

Settings = TypeVar("Settings", bound=Hashable)
Tried = TypeVar("Tried", bound=Hashable, contravariant=True)

_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_PASSES = 3, 5, 3


class Track(Protocol[Tried]):
    def score(self, settings: Tried) -> float | None:
        """One more trial. Higher is better, and None means that these settings do not work."""

    def has_time(self, *settings: Tried) -> bool:
        """For a trial of each, with enough left over for the final."""


class Search(Generic[Settings]):
    def __init__(self, track: Track[Settings], start: Settings) -> None:
        self._track, self.best = track, start
        self._scores: dict[Settings, list[float | None]] = {}
        self.finished = True
        """False where the time ran out with settings still to try."""

    def run(self, kinds: Sequence[Callable[[Settings], Iterable[Settings]]]) -> Settings:
        """Settings affect each other, so a pass that changed something is followed by another."""
        self._score(self.best)
        for _ in range(_MOST_PASSES):
            before = self.best
            for variants_of in kinds:
                self._improve(variants_of(self.best))
            if self.best == before:
                break
        return self.best

    def _score(self, settings: Settings) -> float | None:
        self._scores.setdefault(settings, []).append(self._track.score(settings))
        return self._scores[settings][-1]

    def _usual(self, settings: Settings) -> float:
        """Settings that have failed even once are worth nothing."""
        scores = self._scores[settings]
        return sum(filter(None, scores)) / len(scores) if all(scores) else 0

    def _improve(self, variants: Iterable[Settings]) -> None:
        """Each gets one trial. Only the most promising is worth the repeats that prove a gain."""
        tried = []
        for settings in variants:
            if settings in self._scores:
                continue
            if not self._track.has_time(settings):
                self.finished = False
                break
            self._score(settings)
            tried.append(settings)
        challenger = max(tried, key=self._usual, default=self.best)
        new, old = self._usual(challenger), self._usual(self.best)
        if new > old * OBVIOUS or (
            new > old * (1 + SMALLEST_DIFFERENCE) and self._beats(challenger)
        ):
            self.best = challenger

    def _beats(self, challenger: Settings) -> bool:
        # Afresh, for the trial that made it the most promising may just have been its luckiest.
        scores: dict[Settings, list[float]] = {self.best: [], challenger: []}
        for number in range(_MOST_ROUNDS):
            if not self._usual(self.best) or not self._usual(challenger):
                return bool(self._usual(challenger))
            if not self._track.has_time(*scores):
                # The final will say whether it is really faster.
                self.finished = False
                return self._usual(challenger) > self._usual(self.best)
            for settings in in_turn(list(scores), number):
                scores[settings] += filter(None, [self._score(settings)])
            found = difference(scores[self.best], scores[challenger])
            if found and found.verdict != "tie" and self._usual(challenger):
                return found.verdict == "faster"
            if found and number + 1 >= _FEWEST_ROUNDS and found.change < SMALLEST_DIFFERENCE:
                break
        return False
