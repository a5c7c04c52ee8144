"""Fitting the forecast's constants, and judging a fit by sources that it has not seen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from devtools.speed.measurements import Measured
from llamakiln.models.speed import Constants, seconds_for

# Round guesses. A constant stays near its own where the measurements say nothing of it.
_GUESSES = Constants(
    card_read=0.9,
    byte_ticks=16,
    volta_byte_ticks=8,
    pascal_byte_ticks=16,
    narrow_ticks=5,
    attention_ticks=5,
    quantised_attention_ticks=10,
    layer_us=30,
    routing_us=30,
    recurrent_us=30,
    host_limit_gbs=500,
    nominal_share=0.75,
    nominal_limit_gbs=500,
    handover_us=50,
    multiply_ticks=0.4,
    expert_cost=2,
    attention_cost=1,
    activation_bytes=200,
    link_share=0.7,
    expert_spread=10,
)
_PULL = 0.2
_PROMPT_NOISE = 3
"""Prompt rates differ between builds this many times as much as generation does."""
_OUTLIER = 0.1
"""An error beyond this counts by its size, not by its square."""
_NUDGE, _LONGEST_STEP, _SETTLED, _MOST_STEPS = 1e-3, 0.5, 0.01, 30


@dataclass(frozen=True)
class Miss:
    row: Measured
    generation: float
    """Measured over forecast, like `prompt`. NaN where nothing was measured."""
    prompt: float


def misses(rows: Sequence[Measured], constants: Constants) -> list[Miss]:
    found = []
    for row in rows:
        load, hardware = row.workload.load, row.workload.hardware
        seconds = seconds_for(load.shape, load.setup, hardware, row.depth, constants)
        generation, prompt = row.generation_tps or np.nan, row.prompt_tps or np.nan
        found.append(Miss(row, generation * seconds.generation, prompt * seconds.prompt))
    return found


def _errors(rows: Sequence[Measured], logs: np.ndarray) -> np.ndarray:
    found = misses(rows, Constants(*np.exp(logs).tolist()))
    logs = np.log([(miss.generation, miss.prompt) for miss in found])
    return np.nan_to_num(logs / (1, _PROMPT_NOISE)).ravel()


def fitted(rows: Sequence[Measured], start: Constants = _GUESSES) -> Constants:
    """Gauss-Newton on logarithms. A source's weight grows only as the root of its size."""
    sizes = Counter(row.source for row in rows)
    weights = np.repeat([sizes[row.source] ** -0.5 for row in rows], 2)
    guesses, logs = np.log(astuple(_GUESSES)), np.log(astuple(start))
    each = np.eye(len(logs))
    for _ in range(_MOST_STEPS):
        errors = _errors(rows, logs)
        slopes = np.array([_errors(rows, logs + _NUDGE * one) - errors for one in each]) / _NUDGE
        robust = weights / np.maximum(np.abs(errors) / _OUTLIER, 1)
        curvature = slopes * robust @ slopes.T + _PULL**2 * each
        step = np.linalg.solve(curvature, slopes * robust @ errors + _PULL**2 * (logs - guesses))
        logs = logs - np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
        if np.abs(step).max() < _SETTLED:
            break
    return Constants(*np.exp(logs).tolist())


def unseen_misses(rows: Sequence[Measured]) -> list[Miss]:
    """Each source's misses, by constants that were fitted to all the others."""
    whole, found = fitted(rows), []
    for source in dict.fromkeys(row.source for row in rows):
        constants = fitted([row for row in rows if row.source != source], whole)
        found += misses([row for row in rows if row.source == source], constants)
    return found


def error_percentiles(ratios: Sequence[float]) -> tuple[float, float]:
    """The median and the 90th percentile of a forecast's error, as a share of the measurement."""
    median, high = np.nanpercentile(np.abs(1 / np.array(ratios) - 1), (50, 90))
    return float(median), float(high)
