"""Forecasts of speed in the words that the app and the commands share."""

from collections.abc import Iterable, Sequence

from llamakiln.fitting.choosing import Fit
from llamakiln.fitting.speed import Forecast
from llamakiln.models.forecast import Speed, SpeedBasis
from llamakiln.toolbox.text import counted
from llamakiln.views.memory import tokens
from llamakiln.views.monitor import roughly

CHOICE_HEADERS = ("", "context", "generation", "prompt", "cards")

_SOURCES: dict[SpeedBasis, str] = {
    "formulas": "forecast",
    "corrected": "forecast, corrected by your runs",
    "measured": "measured in your runs",
}
_MARKS: dict[SpeedBasis, str] = {"formulas": "", "corrected": " corrected", "measured": " measured"}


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


def choice_figures(fit: Fit, *, at_depth: bool = False) -> tuple[str, str, str, str]:
    """Its context, its speeds, and the number of cards that it takes."""
    estimate, speed = fit.estimate, fit.forecast.speed(at_depth=at_depth)
    context, cards = tokens(estimate.context), sum(bool(use.total) for use in estimate.devices)
    if estimate.parallel > 1 and not estimate.unified:
        context = f"{estimate.parallel} × {tokens(estimate.slot_context)}"
    if not speed:
        return context, "?", "?", str(cards)
    generation, prompt = (
        f"{roughly(one)} tok/s" for one in (speed.generation_tps, speed.prompt_tps)
    )
    return context, generation, prompt, str(cards)


def choice_words(fit: Fit) -> str:
    context, generation, prompt, cards = choice_figures(fit)
    speeds = [generation, f"prompts at {prompt}"] if fit.forecast.speeds else []
    where = counted(int(cards), "card") if int(cards) else "no card"
    return " · ".join([f"{context} of context", *speeds, where])


def speed_line(forecast: Forecast, room: int) -> str:
    """In one line, with as many of the ranges as there is room for."""
    if not forecast.speeds:
        return f"not forecast. {forecast.why_not}"
    whose = "upstream's: " if forecast.is_for_upstream else ""
    lines = [whose + _line(forecast.speeds, ranges) for ranges in (4, 2, 1, 0)]
    return next((line for line in lines if len(line) <= room), lines[-1])


def _line(speeds: Sequence[Speed], ranges: int) -> str:
    generation = [
        _figure(
            one.generation_tps, one.generation_range, one.generation_basis, one.depth, at < ranges
        )
        for at, one in enumerate(speeds)
    ]
    prompt = [
        _figure(one.prompt_tps, one.prompt_range, one.prompt_basis, one.depth, at < ranges)
        for at, one in enumerate(speeds, len(speeds))
    ]
    return f"{', '.join(generation)} · prompts {', '.join(prompt)}"


def _figure(
    tps: float, rates: tuple[float, float], basis: SpeedBasis, depth: int, ranged: bool
) -> str:
    where = f" {depth_words(depth)}" if depth else ""
    if basis == "measured":
        return f"{roughly(tps)} measured{where}"
    return f"~{roughly(tps)}{f' ({span(rates)})' if ranged else ''}{where}"
