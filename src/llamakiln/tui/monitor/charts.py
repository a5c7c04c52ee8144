"""The server's work and the cards' state, one above the other on one time line."""

import functools
import math
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from textual.renderables.digits import Digits

from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.sample import GENERATION, PROMPT, Sample, Timeline, card_series
from llamakiln.toolbox.text import GIB
from llamakiln.tui.monitor.panel import Row
from llamakiln.views import monitor
from llamakiln.views.charts import bar_rows

STEPS = (1, 5, 15, 60, 240)
"""The seconds in a column, at each zoom."""

_LABEL, _VALUE, _SCALE = 11, 13, 7
_TICK_EVERY = {1: 30, 5: 24, 15: 20, 60: 30, 240: 30}

_DIGIT_ROWS = 3
_CONSOLE = Console(width=200)


@dataclass(frozen=True)
class _Chart:
    series: str
    label: str
    value: str
    tone: str
    top: float | None = None
    """None scales it to the highest value in view."""
    unit: float = 1
    expected: str = ""


def chart_rows(sample: Sample, timeline: Timeline, step: int, width: int, height: int) -> list[Row]:
    columns = max(width - _LABEL - _VALUE - _SCALE, 1)
    axis = [_axis(columns, step)] if height > 6 else []
    room = height - len(axis)
    cards = _card_charts(sample.cards, room - max(room * 2 // 3, 3))
    each = 2 if room >= 4 * len(cards) + 4 and len(cards) > 2 else 1
    rest = max(room - each * len(cards), 2)
    prompt = max(rest // 3, 1)
    rates = [
        (GENERATION, sample.generation_tps, rest - prompt),
        (PROMPT, sample.prompt_tps, prompt),
    ]
    expected = monitor.expected_rates(sample)
    charts = [
        (
            _Chart(
                name, name, f"{monitor.rate(value)} tok/s", name, expected=expected.get(name, "")
            ),
            rows,
        )
        for name, value, rows in rates
    ]
    charts += [(chart, each) for chart in cards]
    drawn = (
        _draw(chart, timeline.columns(chart.series, columns, step), rows) for chart, rows in charts
    )
    return [row for rows in drawn for row in rows] + axis


def _card_charts(cards: tuple[GpuReading, ...], room: int) -> list[_Chart]:
    """Load, then memory, then power, for as many of the three as there is room."""
    kinds = min(room // len(cards), 3) if cards else 0
    charts = []
    for card in cards:
        load, memory = monitor.number(card.load_percent, "%"), monitor.gib(card.memory_used)
        name, series = f"GPU {card.index}", partial(card_series, card.index)
        charts += [
            _Chart(series("load"), f"{name} load", load, "card", 100),
            _Chart(
                series("memory"), f"{name} mem", f"{memory} GiB", "others", card.memory_total, GIB
            ),
            _Chart(
                series("watts"),
                f"{name} power",
                monitor.number(card.watts, " W"),
                "others",
                card.watts_limit,
            ),
        ][:kinds]
    return charts


def _draw(chart: _Chart, values: list[float | None], height: int) -> list[Row]:
    top = chart.top or _round_above(max(filter(None, values), default=0))
    scale = monitor.rate(top / chart.unit).removesuffix(".0") if top else ""
    rows: list[Row] = [
        [(" " * (_LABEL + _VALUE), ""), (bars, chart.tone)]
        for bars in bar_rows(values, top, height)
    ]
    has_expected = height > 1 and bool(chart.expected)
    if has_expected:
        rows[-1][0] = (f"{chart.expected:>{_LABEL + _VALUE - 1}} ", "muted")
    rows[-1 - has_expected][:1] = [
        (f"{chart.label:<{_LABEL}}", ""),
        (f"{chart.value:>{_VALUE - 1}} ", "strong"),
    ]
    rows[0].append((f" {scale}", "muted"))
    if height > 1 and top:
        rows[-1].append((" 0", "muted"))
    return rows


def _round_above(peak: float) -> float:
    """A round number, so that the scale holds still while the rate wavers."""
    if peak <= 0:
        return 0
    decade: float = 10 ** math.floor(math.log10(peak))
    return next(
        step * decade for step in (1.2, 1.5, 2, 3, 4, 5, 6, 8, 10, 12) if step * decade > peak
    )


def _axis(columns: int, step: int) -> Row:
    every, line = _TICK_EVERY[step], "now"
    for back in range(every, columns - 7, every):
        line = f"{_ago(back * step)}".ljust(back - len(line)) + line
    return [(line.rjust(_LABEL + _VALUE + columns), "muted")]


def _ago(seconds: int) -> str:
    if seconds % 3600 == 0:
        return f"╵{seconds // 3600} h"
    return f"╵{seconds / 60:g} min" if seconds >= 60 else f"╵{seconds} s"


def step_words(step: int) -> str:
    return f"a column is {_ago(step)[1:]} · + and - zoom"


@functools.lru_cache(maxsize=64)
def _large(text: str) -> list[str]:
    return "".join(segment.text for segment in _CONSOLE.render(Digits(text))).splitlines()


def figure_rows(sample: Sample, width: int, _height: int) -> list[Row]:
    figures = [
        ("generation, tok/s", monitor.rate(sample.generation_tps), "generation"),
        ("prompt, tok/s", monitor.rate(sample.prompt_tps), "prompt"),
        ("tokens generated", monitor.number(sample.generated_tokens), ""),
    ]
    if sample.cards:
        per_joule = (
            "-" if sample.generation_tps == 0 else monitor.per_joule(sample.tokens_per_joule)
        )
        figures.insert(2, ("tokens per joule", per_joule, "card"))
    each = width // len(figures)
    rows = [
        [(_large(value)[row].center(each), tone) for _, value, tone in figures]
        for row in range(_DIGIT_ROWS)
    ]
    return [*rows, [(label.center(each), "muted") for label, _, _ in figures]]
