"""What several trials come to, and telling a difference in speed from noise."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self, TypeVar

from llamakiln.diagnose.explain import LACK_OF_MEMORY
from llamakiln.findings import Finding, Fix, error
from llamakiln.values import Value
from llamakiln.verify.trial import Judged, Trial

T = TypeVar("T")

SMALLEST_DIFFERENCE = 0.03
"""However steady the samples, clocks and temperatures move a rate by about this much."""
OBVIOUS = 2
"""So many times faster, in every sample, needs no statistics."""

# Student's t, two-sided at 99%, by degrees of freedom.
_T = {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 6: 3.71, 8: 3.36, 12: 3.05, 20: 2.85, 60: 2.66}

Rate = Literal["prompt", "generation"]
RATES: tuple[Rate, ...] = ("generation", "prompt")


_MAKE_ROOM = Fix.by(
    "retry", "Free the memory, or have running servers stopped for the trial.", stop_running=""
)


class Spread(Value):
    mean: float
    deviation: float | None
    """The standard deviation. One sample has none."""
    samples: tuple[float, ...]

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self | None:
        if not samples:
            return None
        deviation = statistics.stdev(samples) if len(samples) > 1 else None
        return cls(mean=statistics.fmean(samples), deviation=deviation, samples=tuple(samples))

    def __str__(self) -> str:
        digits = 0 if self.mean >= 100 else 1
        spread = "" if self.deviation is None else f" ±{self.deviation:.{digits}f}"
        return f"{self.mean:.{digits}f}{spread}"


class Difference(Value):
    verdict: Literal["faster", "slower", "tie"]
    change: float
    """-0.25 for a quarter slower."""
    noise: float | None
    """The change that chance could explain. None with too few samples to tell."""

    def __str__(self) -> str:
        return "tie" if self.verdict == "tie" else f"{self.change:+.0%}"


def outclasses(one: Sequence[float], other: Sequence[float]) -> bool:
    return bool(one and other) and min(one) > OBVIOUS * max(other)


def difference(
    before: Sequence[float], after: Sequence[float], smallest: float = SMALLEST_DIFFERENCE
) -> Difference | None:
    """A t-test on the logarithms, because noise grows with the rate. None without samples."""
    if not before or not after:
        return None
    sides = [[math.log(sample) for sample in side] for side in (before, after)]
    means = [statistics.fmean(side) for side in sides]
    gap, freedom = means[1] - means[0], len(before) + len(after) - 2
    change = math.expm1(gap)
    obvious = outclasses(after, before) or outclasses(before, after)
    way: Literal["faster", "slower"] = "faster" if gap > 0 else "slower"
    if not freedom:
        clear = obvious and abs(change) > smallest
        return Difference(verdict=way if clear else "tie", change=change, noise=None)
    squares = sum((x - mean) ** 2 for side, mean in zip(sides, means, strict=True) for x in side)
    error = math.sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
    margin = _T[max(known for known in _T if known <= freedom)] * error
    clear = (obvious or abs(gap) > margin) and abs(change) > smallest
    noise = math.expm1(min(margin, 10))
    return Difference(verdict=way if clear else "tie", change=change, noise=noise)


def in_turn(rivals: Sequence[T], round_number: int) -> Sequence[T]:
    """A B, B A, A B…, so that a machine that warms up or gets busy favours nobody."""
    return rivals[::-1] if round_number % 2 else rivals


class Reading(Judged):
    seconds: float = 0
    prompt_tps: float | None = None
    generation_tps: float | None = None
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    finding: Finding | None = None
    """Why it did not pass."""
    log: Path | None = None

    @classmethod
    def of(cls, trial: Trial) -> Self:
        why = next(iter(trial.findings), None)
        for ending in (one for one in trial.findings[1:] if one.cause == "server-ended"):
            why = why and why.replace(message=f"{why.message} {ending.message}")  # with its Xids
        return cls(
            verdict=trial.verdict,
            prompt_tps=trial.prompt_tps,
            generation_tps=trial.generation_tps,
            peak_gpu_bytes=sum(trial.peak_gpu_bytes.values()) or None,
            peak_host_bytes=trial.peak_host_bytes,
            finding=why,
            log=trial.log,
        )

    def rate(self, which: Rate) -> float | None:
        return self.prompt_tps if which == "prompt" else self.generation_tps


def rates(readings: Sequence[Reading], which: Rate) -> list[float]:
    return [rate for one in readings if one.passed and (rate := one.rate(which))]


class Summary(Judged):
    """Several trials. One bad one makes it bad."""

    trials: int = 0
    failures: int = 0
    prompt_tps: Spread | None = None
    generation_tps: Spread | None = None
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    finding: Finding | None = None
    log: Path | None = None

    @classmethod
    def of(cls, readings: Sequence[Reading]) -> Self:
        bad = [one for one in readings if one.is_bad]
        passed = [one for one in readings if one.passed]
        telling = next(iter(bad or passed or readings), Reading(verdict="not-tested"))
        return cls(
            verdict=telling.verdict,
            trials=len(bad) + len(passed),
            failures=len(bad),
            prompt_tps=Spread.of(rates(readings, "prompt")),
            generation_tps=Spread.of(rates(readings, "generation")),
            peak_gpu_bytes=max((one.peak_gpu_bytes or 0 for one in readings), default=0) or None,
            peak_host_bytes=max((one.peak_host_bytes or 0 for one in readings), default=0) or None,
            finding=telling.finding,
            log=telling.log,
        )

    @property
    def mark(self) -> str:
        if self.passed:
            return "ok"
        return "error" if self.is_bad else "warning"

    @property
    def verdict_in_words(self) -> str:
        sometimes = 0 < self.failures < self.trials
        count = f" {self.failures} of {self.trials}" if sometimes else ""
        return self.verdict.replace("-", " ") + count

    def reason(self, title: str) -> Finding:
        """Why it did not pass."""
        why = self.finding or error("unknown", "No reason was given.")
        fix = why.fix
        if why.cause in LACK_OF_MEMORY:
            fix = _MAKE_ROOM
        elif self.log and self.is_bad:
            fix = Fix(text=f"The server's log is {self.log}")
        subject = title if self.is_bad else f"{title} was not tested"
        severity = "error" if self.is_bad else "warning"
        return why.replace(
            severity=severity, message=f"{subject}: {why.message}", fix=fix, line=None
        )

    def samples(self, which: Rate) -> tuple[float, ...]:
        spread = self.prompt_tps if which == "prompt" else self.generation_tps
        return spread.samples if spread else ()

    def against(
        self, other: "Summary", smallest: float = SMALLEST_DIFFERENCE
    ) -> dict[Rate, Difference]:
        """For each rate that both have. A server that fails has no speed worth comparing."""
        pairs = {rate: (other.samples(rate), self.samples(rate)) for rate in RATES}
        found = {rate: difference(*pair, smallest) for rate, pair in pairs.items()}
        both = self.passed and other.passed
        return {rate: one for rate, one in found.items() if one and both}
