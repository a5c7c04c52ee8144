"""The server's work and the cards' state on one time line, and the leading figures in large."""

import functools

from rich.console import Console
from textual.renderables.digits import Digits

from llamakiln.monitor.sample import GENERATION, PROMPT, Sample, Timeline
from llamakiln.tui.widgets.charts import Chart, card_charts, room_for_charts, span, stacked
from llamakiln.tui.widgets.panel import Row
from llamakiln.views import monitor

STEPS = (1, 5, 15, 60, 240)
"""The seconds in a column, at each zoom."""

_DIGIT_ROWS = 3
_CONSOLE = Console(width=200)


def chart_rows(sample: Sample, timeline: Timeline, step: int, width: int, height: int) -> list[Row]:
    room = room_for_charts(height)
    cards = card_charts(sample.cards, room - max(room * 2 // 3, 3))
    each = 2 if room >= 4 * len(cards) + 4 and len(cards) > 2 else 1
    rest = max(room - each * len(cards), 2)
    prompt = max(rest // 3, 1)
    rates = [
        (_rate_chart(sample, GENERATION), rest - prompt),
        (_rate_chart(sample, PROMPT), prompt),
    ]
    return stacked([*rates, *((chart, each) for chart in cards)], timeline, step, width, height)


def _rate_chart(sample: Sample, series: str) -> Chart:
    remarks = (
        "in the last request" if monitor.last_request(sample) else "",
        monitor.expected_rates(sample).get(series, ""),
    )
    value = f"{monitor.leading_rates(sample)[series]} tok/s"
    return Chart(series, series, value, series, remarks=tuple(filter(None, remarks)))


def step_words(step: int) -> str:
    return f"a column is {span(step)} · + and - zoom"


@functools.lru_cache(maxsize=64)
def _large(text: str) -> list[str]:
    return "".join(segment.text for segment in _CONSOLE.render(Digits(text))).splitlines()


def figure_rows(sample: Sample, width: int, _height: int) -> list[Row]:
    rates, unit = monitor.leading_rates(sample), "tok/s"
    if monitor.last_request(sample):
        unit += " in the last request"
    figures = [
        (f"generation, {unit}", rates[GENERATION], "generation"),
        (f"prompt, {unit}", rates[PROMPT], "prompt"),
        ("tokens generated", monitor.number(sample.generated_tokens), ""),
    ]
    if sample.cards:
        per_joule = monitor.per_joule(sample.tokens_per_joule) if sample.generation_tps else "-"
        figures.insert(2, ("tokens per joule", per_joule, "load"))
    each = width // len(figures)
    rows = [
        [(_large(value)[row].center(each), tone) for _, value, tone in figures]
        for row in range(_DIGIT_ROWS)
    ]
    return [*rows, [(label.center(each), "muted") for label, _, _ in figures]]
