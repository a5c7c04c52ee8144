"""Charts one above the other on one time line, each with its name, its value and its scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.sample import Timeline, card_series
from llamakiln.toolbox.text import GIB
from llamakiln.tui.widgets.panel import Row
from llamakiln.views import monitor
from llamakiln.views.charts import bar_rows

_LABEL, _VALUE, _SCALE = 12, 13, 11
_TICK_EVERY = {5: 24, 15: 20}
_ROOM_FOR_THE_AXIS = 7


@dataclass(frozen=True)
class Chart:
    series: str
    label: str
    value: str
    tone: str
    top: float | None = None
    """None scales it to the highest value in view."""
    unit: str = ""
    remarks: tuple[str, ...] = ()


def card_charts(cards: Sequence[GpuReading], room: int) -> list[Chart]:
    """Load, then memory, then power, for as many of the three as there is room."""
    kinds = min(room // len(cards), 3) if cards else 0
    charts = []
    for card in cards:
        name, series = f"GPU {card.index}", partial(card_series, card.index)
        load, watts = monitor.number(card.load_percent, "%"), monitor.number(card.watts, " W")
        memory = f"{monitor.gib(card.memory_used)} GiB"
        charts += [
            Chart(series("load"), f"{name} load", load, "load", 100, "%"),
            Chart(series("memory"), f"{name} memory", memory, "memory", card.memory_total, " GiB"),
            Chart(series("watts"), f"{name} power", watts, "warning", card.watts_limit, " W"),
        ][:kinds]
    return charts


def room_for_charts(height: int) -> int:
    return height - (height >= _ROOM_FOR_THE_AXIS)


def columns_in(width: int) -> int:
    return max(width - _LABEL - _VALUE - _SCALE, 1)


def stacked(
    charts: Sequence[tuple[Chart, int]], timeline: Timeline, step: int, width: int, height: int
) -> list[Row]:
    """Each chart comes with its number of rows. A column is `step` seconds."""
    columns, rows = columns_in(width), []
    for chart, own in charts:
        rows += _draw(chart, timeline.columns(chart.series, columns, step), own)
    return [*rows, _axis(columns, step)] if height >= _ROOM_FOR_THE_AXIS else rows


def _draw(chart: Chart, values: list[float | None], height: int) -> list[Row]:
    top = chart.top or _round_above(max(filter(None, values), default=0))
    # The top of the scale lies below the top of its row, so that no two charts touch.
    bars = bar_rows(values, top * height / (height - 0.25), height)
    sides: list[Row] = [
        [(f"{chart.label:<{_LABEL}}", chart.tone), (f"{chart.value:>{_VALUE - 1}} ", "strong")],
        *([(f"{remark:>{_LABEL + _VALUE - 1}} ", "muted")] for remark in chart.remarks),
    ]
    sides += [[(" " * (_LABEL + _VALUE), "")]] * height
    return [
        [*side, (row, chart.tone), (tick, "muted")]
        for side, row, tick in zip(sides, bars, _scale(top, chart.unit, height), strict=False)
    ]


def _scale(top: float, unit: str, height: int) -> list[str]:
    def figure(value: float) -> str:
        return monitor.rate(value / GIB if unit == " GiB" else value).removesuffix(".0") + unit

    if height == 1:
        return [f" 0–{figure(top)}" if top else ""]
    ticks = ["┐" + figure(top) * bool(top), *"│" * (height - 2), "┘0"]
    if height >= 5 and top:
        ticks[height // 2] = "┤" + figure(top / 2)
    return ticks


def _round_above(peak: float) -> float:
    """A round number, so that the scale holds still while the rate wavers."""
    if peak <= 0:
        return 0
    decade: float = 10 ** math.floor(math.log10(peak))
    return next(
        step * decade for step in (1.2, 1.5, 2, 3, 4, 5, 6, 8, 10, 12) if step * decade > peak
    )


def _axis(columns: int, step: int) -> Row:
    every, line = _TICK_EVERY.get(step, 30), "now"
    for back in range(every, columns - 7, every):
        line = f"╵{span(back * step)}".ljust(back - len(line)) + line
    return [(line.rjust(_LABEL + _VALUE + columns), "muted")]


def span(seconds: int) -> str:
    if seconds % 3600 == 0:
        return f"{seconds // 3600} h"
    return f"{seconds / 60:g} min" if seconds >= 60 else f"{seconds} s"
