"""Tokens a second: what the formulas expect, and what the user's own runs make of that."""

import bisect
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from llamakiln.values import Value

SpeedBasis = Literal["formulas", "corrected", "measured"]
"""corrected: by runs with other settings, or at another depth."""

_NEAREST = 5
_SAME_DEPTH = 0.05
"""Two depths are alike where their forecasts differ by less than this."""


class Spread(NamedTuple):
    """What most measurements come to, as multiples of their forecast."""

    low: float
    high: float

    def around(self, rate: float) -> tuple[float, float]:
        return rate * self.low, rate * self.high


ON_CARDS, WITH_THE_CPU, PROMPTS = Spread(0.8, 1.15), Spread(0.7, 1.25), Spread(0.6, 1.5)
_MEASURED, _CORRECTED = Spread(0.93, 1.07), Spread(0.85, 1.15)


class Speed(Value):
    """For one request at a time."""

    depth: int
    """The tokens that are already in its cache."""
    generation_tps: float
    prompt_tps: float
    generation_range: tuple[float, float]
    prompt_range: tuple[float, float]
    generation_basis: SpeedBasis = "formulas"
    prompt_basis: SpeedBasis = "formulas"


class Curve(Value):
    """One launch's speed from an empty slot to a full one."""

    speeds: tuple[Speed, ...]
    on_host: bool
    """The CPU has a part in each token."""

    def at(self, depth: int) -> Speed:
        """The time for a token grows in a straight line between two known depths."""
        after = bisect.bisect_right(self.speeds, depth, key=lambda speed: speed.depth)
        if after in (0, len(self.speeds)):
            return self.speeds[after - 1 if after else 0]
        below, above = self.speeds[after - 1 : after + 1]
        way = (depth - below.depth) / (above.depth - below.depth)
        generation = 1 / (1 - way + way * below.generation_tps / above.generation_tps)
        prompt = 1 / (1 - way + way * below.prompt_tps / above.prompt_tps)
        return Speed(
            depth=depth,
            generation_tps=below.generation_tps * generation,
            prompt_tps=below.prompt_tps * prompt,
            generation_range=Spread(*below.generation_range).around(generation),
            prompt_range=Spread(*below.prompt_range).around(prompt),
            generation_basis=below.generation_basis,
            prompt_basis=below.prompt_basis,
        )


class Timing(NamedTuple):
    """One real request."""

    tps: float
    expected: float
    """By the formulas, for its settings and its depth."""
    same_settings: bool


class Rate(NamedTuple):
    tps: float
    range: tuple[float, float]
    basis: SpeedBasis


def rate_from(expected: float, spread: Spread, timings: Sequence[Timing]) -> Rate:
    """By the timings that are most like it. Of those that are equally so, the first."""
    alike = [timing for timing in timings if timing.same_settings] or timings
    if not alike:
        return Rate(expected, spread.around(expected), "formulas")

    def distance(timing: Timing) -> float:
        return max(abs(timing.expected / expected - 1), _SAME_DEPTH)

    nearest = sorted(alike, key=distance)[:_NEAREST]
    measured = [one.tps for one in nearest if one.same_settings and distance(one) == _SAME_DEPTH]
    rates = measured or [expected * one.tps / one.expected for one in nearest]
    tps = statistics.median_high(rates)  # other work can only have slowed a request
    low, high = (_MEASURED if measured else _CORRECTED).around(tps)
    basis: SpeedBasis = "measured" if measured else "corrected"
    return Rate(tps, (min(low, statistics.median_low(rates)), high), basis)
