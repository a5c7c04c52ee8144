"""The speed forecast's errors, and what Fit for me gains by it.

Each source in tests/data/speed is forecast with constants that were fitted to all the others. An
error is a share of the measured rate. The lab's small model is then forecast from an empty home,
and served by the real server on this processor: the median of five requests, with a prompt of 512
tokens and an answer of 128. Last, for 24 drawn pairs of a large model and one to three cards, the
placement of llama-fit-params and ours are both priced by the forecast, at the same context.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from devtools import lab
from devtools.figures import Figure
from devtools.lab.components import MODEL_FILE
from devtools.speed.constants import error_percentiles, unseen_misses
from devtools.speed.measurements import machine_with, measurements, sparse_models
from devtools.speed.rival import drawn_pairs
from devtools.speed.serving import timings_of
from devtools.workers import started_workers
from llamakiln.launch.fit import fit_choices, fit_now
from llamakiln.models.forecast import ON_CARDS, PROMPTS, WITH_THE_CPU
from llamakiln.profiles.profile import Profile
from llamakiln.store.adopt import adopt
from llamakiln.store.manifest import Build

_KINDS = (
    ("Generation on the cards", "generation", {False}, ON_CARDS, 0.10, 0.30),
    ("Generation with the CPU", "generation", {True}, WITH_THE_CPU, 0.25, None),
    ("Prompts", "prompt", {False, True}, PROMPTS, 0.25, None),
)


def _errors(folder: Path) -> Iterator[Figure]:
    misses = unseen_misses(measurements(folder))
    for title, kind, on_host, spread, goal, high_goal in _KINDS:
        every = (getattr(miss, kind) for miss in misses if miss.row.on_host in on_host)
        ratios = [ratio for ratio in every if not np.isnan(ratio)]
        median, high = error_percentiles(ratios)
        yield Figure(
            f"{title}, {len(ratios)} measurements",
            f"median error {median:.1%}, 90th percentile {high:.1%}",
            f"{goal:.0%}" + (f" and {high_goal:.0%}" if high_goal else ""),
            median <= goal and high <= (high_goal or high),
        )
        held = statistics.fmean(spread.low <= ratio <= spread.high for ratio in ratios)
        yield Figure("  within the range", f"{held:.0%}", "70% to 95%", 0.70 <= held <= 0.95)


def _small_model(build: Build) -> Iterator[Figure]:
    profile = Profile(model=str(lab.fetch("model") / MODEL_FILE), context=2048)
    fit = fit_now(None, profile, ("context",), depth=512)
    empty, deep = fit.forecast.speeds
    timings = timings_of(fit.profile, build, [512] * 5, answer=128)
    for title, expected, key in (
        ("generation", deep.generation_tps, "predicted_per_second"),
        ("prompt", empty.prompt_tps, "prompt_per_second"),
    ):
        measured = statistics.median(one[key] for one in timings)
        yield Figure(f"The small model's {title}", f"{expected:.0f} forecast, {measured:.0f} tok/s")


def _against_llama_cpp(folder: Path, build: Build) -> Iterator[Figure]:
    with started_workers(lab.fetch("server-dec")) as workers:
        pairs = list(drawn_pairs(folder, build, workers, 24))
    for title, gains, goal in (
        ("A turn against llama-fit-params'", [pair.gain for pair in pairs], "never slower"),
        ("  with its micro-batch and its order of cards", [pair.gain_alike for pair in pairs], ""),
    ):
        figure = f"median {statistics.median(gains):.2f}×, {min(gains):.2f}× to {max(gains):.1f}×"
        yield Figure(title, figure, goal, min(gains) >= 1 if goal else None)


def _choosing(folder: Path) -> Iterator[Figure]:
    model = next(path for name, path in sparse_models(folder).items() if "glm-4.6" in name)
    for names in (
        ["RTX 3090"],
        ["RTX 3090"] * 2 + ["RTX 5090", "Tesla P40"],
    ):
        began = time.perf_counter()
        fit_choices("large", Profile(model=str(model)), machine_with(names))
        seconds = time.perf_counter() - began
        yield Figure(f"The three choices for 93 layers, cards: {len(names)}", f"{seconds:.1f} s")


def run() -> Iterator[Figure]:
    build = adopt(lab.fetch("server-dec") / "bin" / "llama-server")
    with tempfile.TemporaryDirectory() as name:
        yield from _errors(Path(name))
        yield from _small_model(build)
        yield from _against_llama_cpp(Path(name), build)
        yield from _choosing(Path(name))
