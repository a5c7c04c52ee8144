"""Forecasts of speed in the words that the app and the commands share."""

from collections.abc import Iterable

from llamakiln.fitting.choosing import Fit
from llamakiln.models.forecast import Speed, SpeedBasis
from llamakiln.views.memory import tokens

CHOICE_HEADERS = ("", "context", "generation", "prompt", "cards")

_SOURCES: dict[SpeedBasis, str] = {
    "formulas": "forecast",
    "corrected": "forecast, corrected by your runs",
    "measured": "measured in your runs",
}
_MARKS: dict[SpeedBasis, str] = {"formulas": "", "corrected": " corrected", "measured": " measured"}


def roughly(tps: float) -> str:
    """A forecast is good for two figures, and no more."""
    return f"{float(f'{tps:.2g}'):,.0f}" if tps >= 9.95 else f"{tps:.2g}"


def span(rates: tuple[float, float]) -> str:
    return "–".join(map(roughly, rates))


def depth_words(depth: int) -> str:
    return f"at {tokens(depth)}" if depth else "empty"


def speed_row(speed: Speed) -> tuple[str, str, str]:
    generation = f"{roughly(speed.generation_tps)} ({span(speed.generation_range)})"
    prompt = f"{roughly(speed.prompt_tps)} ({span(speed.prompt_range)})"
    return (
        depth_words(speed.depth),
        generation + _MARKS[speed.generation_basis],
        prompt + _MARKS[speed.prompt_basis],
    )


def speed_sources(speeds: Iterable[Speed]) -> str:
    bases = {basis for one in speeds for basis in (one.generation_basis, one.prompt_basis)}
    return _SOURCES[bases.pop()] if len(bases) == 1 else "forecast, but where it says otherwise"


def choice_figures(fit: Fit) -> tuple[str, str, str, str]:
    """Its context, its speeds with an empty cache, and the number of cards that it takes."""
    cards = str(sum(bool(use.total) for use in fit.estimate.devices))
    if not fit.forecast.speeds:
        return tokens(fit.estimate.context), "?", "?", cards
    speed = fit.forecast.speeds[0]
    rates = (f"{roughly(rate)} tok/s" for rate in (speed.generation_tps, speed.prompt_tps))
    return (tokens(fit.estimate.context), next(rates), next(rates), cards)
