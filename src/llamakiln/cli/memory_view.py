"""How a profile's memory is printed."""

from typing import Any

from llamakiln.cli import output
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.fit import Fit
from llamakiln.llamacpp.settings import shell_line
from llamakiln.models.estimate import Use
from llamakiln.toolbox.text import MIB
from llamakiln.views.memory import COMPARISON_HEADERS, comparison_rows, summary, trust


def fit_document(result: Fit) -> dict[str, Any]:
    estimate = result.estimate
    same = estimate.cache_type_k == estimate.cache_type_v
    return {
        "fits": estimate.fits,
        **estimate.model_dump(exclude={"remarks"}),
        "cache_type": estimate.cache_type_k if same else None,
        "gave_up": result.gave_up,
        "findings": estimate.findings,
        "argv": result.argv,
        "env": result.profile.settings.env,
        "measured": result.measurement,
    }


def show_fit(result: Fit) -> None:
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
    output.show_findings(estimate.findings)
    if estimate.fits:
        output.show(shell_line("llama-server", result.argv, result.profile.settings.env))


def _use_row(use: Use) -> tuple[object, ...]:
    counts = (use.weights, use.context, use.compute, use.overhead, use.total, use.free)
    figures = ("?" if count is None else f"{count // MIB:,}" for count in counts)
    name = output.marked("error" if use.shortfall else "ok", use.label)
    return name, f"{use.layers:>6}", *(figure.rjust(7) for figure in figures)


def show_comparison(measurement: Measurement) -> None:
    output.show(f"  The launch of {measurement.when.astimezone():%Y-%m-%d %H:%M}:")
    rows = comparison_rows(measurement.predicted, measurement.actual)
    output.show_table(COMPARISON_HEADERS, rows, indent=2)
