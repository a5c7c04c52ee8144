"""The profile list, the memory bars, the speed, and the texts about a launch."""

import itertools
from collections.abc import Collection

from textual.binding import Binding
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget
from textual.widgets import OptionList

from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.speed import Forecast
from llamakiln.models.estimate import Estimate, Use
from llamakiln.toolbox.text import size
from llamakiln.tui.launch.unsaved import UnsavedEdits
from llamakiln.tui.text import MUTED, STYLES, lines, literal, marked
from llamakiln.views.memory import COMPARISON_HEADERS, comparison_rows, taken
from llamakiln.views.speed import speed_line

_AROUND_A_NAME, _NARROWEST, _WIDEST = 5, 16, 44

_PARTS = (
    ("█", "$text-primary", "weights"),
    ("▓", "$text-success", "context"),
    ("▒", "$text-warning", "compute and reserve"),
    ("·", "$foreground 35%", "free"),
)

LEGEND = Content("  ").join(
    Content.assemble((sign, style), f" {name}") for sign, style, name in _PARTS
)


class ProfileList(OptionList):
    HELP = "● marks a running profile, * one with unsaved edits and ✗ one that cannot be read."
    BINDINGS = [
        Binding("enter", "select", "Edit", tooltip="Go to the profile's settings"),
        Binding("right", "select", show=False),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id, compact=True)
        self.names: list[str] = []
        self._entries: list[tuple[str, str, str]] = []

    def width_within(self, room: int) -> int:
        """Of its pane: enough for the longest name, but no more than a share of the room."""
        wanted = max(map(len, self.names), default=0) + _AROUND_A_NAME
        return max(min(wanted, room * 28 // 100, _WIDEST), _NARROWEST)

    def show(self, profiles: UnsavedEdits, running: Collection[str], chosen: str) -> None:
        self.names, unsaved = profiles.names, profiles.unsaved
        signs = dict.fromkeys(running, "●") | dict.fromkeys(profiles.broken, "✗")
        entries = [
            (signs.get(name, " "), "*" if name in unsaved else " ", name) for name in self.names
        ]
        with self.prevent(OptionList.OptionHighlighted):
            if entries != self._entries:
                self._entries = entries
                colors = {"✗": STYLES["error"], "●": STYLES["ok"], " ": ""}
                self.set_options(
                    Content.assemble((sign, colors[sign]), star, literal(name))
                    for sign, star, name in entries
                )
            self.highlighted = self.names.index(chosen) if chosen in self.names else None


def comparison(measurement: Measurement) -> Content:
    rows = [COMPARISON_HEADERS, *comparison_rows(measurement.predicted, measurement.actual)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in rows
    )
    return lines([literal(header, MUTED), *map(literal, body)])


class MemoryBars(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.estimate: Estimate | None = None
        self._instead = ""

    def show(self, estimate: Estimate | None, instead: str = "") -> None:
        before = len(self._uses())
        self.estimate, self._instead = estimate, instead
        self.refresh(layout=len(self._uses()) != before)

    def _uses(self) -> tuple[Use, ...]:
        return (*self.estimate.devices, self.estimate.host) if self.estimate else ()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(len(self._uses()), 1)

    def render(self) -> Content:
        if not (uses := self._uses()):
            return literal(self._instead, MUTED)
        labels = [literal(use.label) for use in uses]
        figures = [_figure(use) for use in uses]
        left = min(max(label.cell_length for label in labels), self.size.width * 3 // 10)
        right = max(len("✓ 10.0 of 10.0 GiB"), *(figure.cell_length for figure in figures))
        width = max(self.size.width - left - right - 2, 4)
        labels = [label.truncate(left, ellipsis=True, pad=True) for label in labels]
        bars = [_bar(use, width) for use in uses]
        return lines(Content(" ").join(row) for row in zip(labels, bars, figures, strict=True))


def _figure(use: Use) -> Content:
    if use.shortfall:
        return marked("error", f"{size(use.shortfall)} over")
    return marked("warning" if use.free is None else "ok", taken(use))


def _bar(use: Use, width: int) -> Content:
    scale = max(use.free or 0, use.total, 1)
    ends = itertools.accumulate((use.weights, use.context, use.compute + use.overhead))
    cuts = [0, *(round(width * end / scale) for end in ends), width]
    bar = Content()
    for (sign, style, _), (start, stop) in zip(_PARTS, itertools.pairwise(cuts), strict=True):
        bar += Content.styled(sign * (stop - start), style)
    if not use.shortfall:
        return bar
    fitting = min(width * (use.free or 0) // scale, width - 1)
    return bar[:fitting] + Content.styled("╳" * (width - fitting), STYLES["error"])


class SpeedLine(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.forecast: Forecast | None = None
        self._fits = True

    def show(self, forecast: Forecast | None, *, fits: bool) -> None:
        self.forecast, self._fits = forecast, fits
        self.refresh()

    def render(self) -> Content:
        if not self.forecast:
            return Content()
        label = "Tokens/s  " if self._fits else "Tokens/s if it fitted  "
        line = speed_line(self.forecast, self.size.width - len(label))
        return Content.assemble(
            label, literal(line, "bold" if self._fits and self.forecast.speeds else MUTED)
        )
