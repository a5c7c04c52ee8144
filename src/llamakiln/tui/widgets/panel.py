"""Rows of figures that change every second, drawn for as little as Textual allows."""

import itertools
from collections.abc import Callable

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from llamakiln.toolbox.text import plain

TONES = ("strong", "muted", "generation", "prompt", "load", "memory", "ok", "warning", "error")

Row = list[tuple[str, str]]
"""Pieces of text, each with one of the tones or with none."""
Drawing = Callable[[int, int], list[Row]]
"""The rows for a width and a height."""


def fitted(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return set_cell_size(text, width - 1) + "…"


def bar(width: int, total: float | None, *parts: tuple[float | None, str, str]) -> Row:
    """Parts of a total, each with its own sign and tone. An unknown total is blank."""
    if not total or all(amount is None for amount, _, _ in parts):
        return [(" " * width, "")]
    row, used = [], 0
    for amount, sign, tone in parts:
        cells = min(max(round((amount or 0) / total * width), bool(amount)), width - used)
        row.append((sign * cells, tone))
        used += cells
    return [*row, ("·" * (width - used), "muted")]


class Panel(Widget):
    """Repaints only the rows that differ, and never asks for a layout."""

    ALLOW_SELECT = False
    COMPONENT_CLASSES = {f"panel--{tone}" for tone in TONES}

    def __init__(self, title: str = "", *, id: str) -> None:
        self._tones: dict[str, Style] = {}
        super().__init__(id=id, classes="pane" if title else "")
        self.border_title = title
        self._drawing: Drawing = lambda _width, _height: []
        self._rows: list[Row] = []

    def draw(self, drawing: Drawing) -> None:
        self._drawing = drawing
        width, height = self.size
        before, self._rows = self._rows, drawing(width, height) if width and height else []
        for y, (old, new) in enumerate(itertools.zip_longest(before, self._rows)):
            if old != new:
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.draw(self._drawing)

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._tones = {}

    def _tone(self, name: str) -> Style:
        if name not in self._tones:
            style = self.get_component_rich_style(f"panel--{name}") if name else self.rich_style
            self._tones[name] = style
        return self._tones[name]

    def render_line(self, y: int) -> Strip:
        row = self._rows[y] if y < len(self._rows) else ()
        segments = [Segment(plain(text), self._tone(tone)) for text, tone in row]
        return Strip(segments).adjust_cell_length(self.size.width, self._tone(""))
