"""How a profile's memory and speed are printed."""

from collections.abc import Sequence
from typing import Any

from llamakiln.cli import output
from llamakiln.fitting.choosing import Fit
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.speed import Forecast
from llamakiln.launch.fit import PREFERENCES, FitChoice, merged
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import shell_line
from llamakiln.models.estimate import Use
from llamakiln.toolbox.text import MIB
from llamakiln.views.memory import COMPARISON_HEADERS, comparison_rows, summary, trust
from llamakiln.views.speed import CHOICE_HEADERS, choice_figures, speed_row, speed_sources


def fit_document(result: Fit, target: str, *, at_depth: bool) -> dict[str, Any]:
    estimate = result.estimate
    settings = result.profile.settings
    same = estimate.cache_type_k == estimate.cache_type_v
    return {
        "fits": estimate.fits,
        **estimate.model_dump(exclude={"remarks"}),
        "cache_type": estimate.cache_type_k if same else None,
        "gave_up": result.gave_up,
        "findings": [finding.about(target) for finding in estimate.findings],
        "argv": result.argv,
        "env": result.profile.settings.env,
        "measured": result.measurement,
        "ubatch": settings.or_default(options.UBATCH),
        "threads": settings[options.THREADS],
        "speed": result.forecast.speed(at_depth=at_depth),
        "speeds": result.forecast.speeds,
        "no_speed": result.forecast.why_not or None,
        "prefer": result.prefer,
        "choices": [_choice_document(one, at_depth=at_depth) for one in result.choices],
    }


def _choice_document(choice: Fit, *, at_depth: bool) -> dict[str, Any]:
    return {
        "prefer": choice.prefer,
        "context": choice.estimate.context,
        "speed": choice.forecast.speed(at_depth=at_depth),
        "gave_up": choice.gave_up,
    }


def show_fit(result: Fit, target: str, *, at_depth: bool) -> None:
    estimate = result.estimate
    verdict = ("ok", "It fits") if estimate.fits else ("error", "It does not fit")
    output.show(output.marked(verdict[0], f"{verdict[1]}: {summary(estimate)}."))
    for concession in result.gave_up:
        output.show(output.marked("warning", concession))
    output.show()
    output.show_table(
        ("MiB", "layers", "weights", "context", "compute", "reserve", "  total", "   free"),
        map(_use_row, (*estimate.devices, estimate.host)),
        indent=2,
    )
    output.show(f"  {trust(estimate)}", "dim")
    if result.measurement:
        output.show()
        show_comparison(result.measurement)
    output.show()
    _show_forecast(result.forecast)
    output.show()
    _show_choices(result.choices, at_depth=at_depth)
    output.show_findings([finding.about(target) for finding in estimate.findings])
    if estimate.fits:
        output.show(shell_line("llama-server", result.argv, result.profile.settings.env))


def _show_forecast(forecast: Forecast) -> None:
    if not forecast.speeds:
        output.show(f"  Its speed is not forecast. {forecast.why_not}", "dim")
        return
    output.show_table(("tok/s", "generation", "prompt"), map(speed_row, forecast.speeds), indent=2)
    output.show(f"  For one request at a time: {speed_sources(forecast.speeds)}.", "dim")
    if forecast.is_for_upstream:
        output.show("  That is upstream's speed. This fork's is known once it has served.", "dim")


def _show_choices(fits: Sequence[Fit], *, at_depth: bool) -> None:
    choices = merged([FitChoice(PREFERENCES[one.prefer], one) for one in fits if one.prefer])
    if len(choices) < 2:
        return
    rows = [
        (title, *choice_figures(fit, at_depth=at_depth), ", ".join(fit.gave_up_briefly))
        for title, fit in choices
    ]
    output.show_table((*CHOICE_HEADERS, "gives up"), rows, indent=2)
    where = "At that depth, or with a full slot" if at_depth else "With an empty cache"
    output.show(f"  {where}. --prefer speed, balanced or context takes one.", "dim")
    output.show()


def _use_row(use: Use) -> tuple[object, ...]:
    counts = (use.weights, use.context, use.compute, use.overhead, use.total, use.free)
    figures = ("?" if count is None else f"{count // MIB:,}" for count in counts)
    name = output.marked("error" if use.shortfall else "ok", use.label)
    return name, f"{use.layers:>6}", *(figure.rjust(7) for figure in figures)


def show_comparison(measurement: Measurement) -> None:
    output.show(f"  The launch of {measurement.when.astimezone():%Y-%m-%d %H:%M}:")
    rows = comparison_rows(measurement.predicted, measurement.actual)
    output.show_table(COMPARISON_HEADERS, rows, indent=2)
