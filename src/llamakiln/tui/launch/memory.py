"""The memory bars of a profile or a group, and the speed under them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from llamakiln.fitting.speed import Forecast
from llamakiln.fitting.together import Together
from llamakiln.launch.preview import GroupOutlook, Outlook
from llamakiln.models.estimate import Estimate, Use
from llamakiln.toolbox.text import listed, size
from llamakiln.tui.launch.panes import Pane
from llamakiln.tui.text import MUTED, STYLES, lines, literal, marked, shortened
from llamakiln.views.memory import basis, taken
from llamakiln.views.speed import speed_line

_PARTS = (
    ("▆", "$primary", "weights"),
    ("▄", "$success", "context"),
    ("▂", "$warning", "compute and reserve"),
)
_FREE = ("·", "$foreground 35%", "free")

_MEMBER_STYLES = ("$primary", "$success", "$warning", "$secondary", "$accent")


class _Bar(NamedTuple):
    use: Use
    parts: Sequence[tuple[str, str, int]]
    """Each with its sign, its style and its bytes."""


def _legend(parts: Iterable[tuple[str, str, str]]) -> Content:
    return Content("  ").join(
        Content.assemble((sign, style), " ", literal(name)) for sign, style, name in (*parts, _FREE)
    )


_LEGEND = _legend(_PARTS)


def _member_parts(together: Together) -> list[tuple[str, str, str]]:
    """Signs too, so that neighbours differ without colour."""
    signs, styles = itertools.cycle("▆▃▅▂"), itertools.cycle(_MEMBER_STYLES)
    return list(zip(signs, styles, together.members, strict=False))


class MemoryPane(Pane):
    """`stopped` names the running servers whose memory counts as free."""

    def __init__(self) -> None:
        self._bars, self._speed = MemoryBars(), SpeedLine()
        super().__init__(self._bars, self._speed, id="memory-pane", title="Memory")

    def show(self, outlook: Outlook, stopped: Sequence[str]) -> None:
        estimate = outlook.estimate
        self._bars.show(estimate, outlook.problem.message if outlook.problem else "")
        self._speed.display = True
        self._speed.show(outlook.forecast, fits=bool(estimate and estimate.fits))
        if estimate:
            self.label(_title(f"Memory ({basis(estimate)})", stopped), _LEGEND)
        else:
            self.label("Memory")

    def show_group(self, outlook: GroupOutlook, stopped: Sequence[str]) -> None:
        together = outlook.together
        self._bars.show_shares(together, outlook.problem.message if outlook.problem else "")
        self._speed.display = False
        self.label(_title("Memory", stopped), _legend(_member_parts(together)) if together else "")


def _title(words: str, stopped: Sequence[str]) -> str:
    return f"{words}, with {listed(stopped)} stopped" if stopped else words


class MemoryBars(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.estimate: Estimate | None = None
        self._bars: list[_Bar] = []
        self._instead = ""

    def show(self, estimate: Estimate | None, instead: str = "") -> None:
        bars = []
        for use in (*estimate.devices, estimate.host) if estimate else ():
            counts = (use.weights, use.context, use.compute + use.overhead)
            parts = zip(_PARTS, counts, strict=True)
            bars.append(_Bar(use, [(sign, style, count) for (sign, style, _), count in parts]))
        self.estimate = estimate
        self._draw(bars, instead)

    def show_shares(self, together: Together | None, instead: str) -> None:
        self.estimate = None
        self._draw(_shared_bars(together) if together else [], instead)

    def _draw(self, bars: list[_Bar], instead: str) -> None:
        before, self._bars, self._instead = len(self._bars), bars, instead
        self.refresh(layout=len(bars) != before)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(len(self._bars), 1)

    def render(self) -> Content:
        if not (uses := [bar.use for bar in self._bars]):
            return literal(self._instead, MUTED)
        figures = [_figure(use) for use in uses]
        left = min(max(len(use.label) for use in uses), self.size.width * 3 // 10)
        right = max(len("✓ 10.0 of 10.0 GiB"), *(figure.cell_length for figure in figures))
        width = max(self.size.width - left - right - 2, 4)
        labels = [literal(shortened(use.label, left)).truncate(left, pad=True) for use in uses]
        scale = _scale(uses)
        bars = [_drawn(bar, scale, width) for bar in self._bars]
        return lines(Content(" ").join(row) for row in zip(labels, bars, figures, strict=True))


def _figure(use: Use) -> Content:
    if use.shortfall:
        return marked("error", f"{size(use.shortfall)} over")
    return marked("warning" if use.free is None else "ok", taken(use))


def _shared_bars(together: Together) -> list[_Bar]:
    """Of members that take turns, those that need the most of each place."""
    bars, looks = [], _member_parts(together)
    for place in together.places:
        largest = sorted(place.shares, key=place.shares.__getitem__)[::-1][: together.at_once]
        parts = [(sign, style, place.shares[one]) for sign, style, one in looks if one in largest]
        bars.append(_Bar(place.use, parts))
    return bars


def _scale(uses: Sequence[Use]) -> int:
    """The bytes in a whole line. RAM comes last, and its free part would dwarf the cards."""
    rooms = [use.free or 0 for use in uses[:-1] or uses]
    return max(*rooms, *(use.total for use in uses), 1)


def _drawn(shown: _Bar, scale: int, width: int) -> Content:
    use, parts = shown
    ends = itertools.accumulate(count for _, _, count in parts)
    room = round(width * max(use.free or 0, use.total) / scale)
    cuts = [0, *(round(width * end / scale) for end in ends), min(room, width)]
    bar = Content()
    for (sign, style, _), (start, stop) in zip(
        [*parts, _FREE], itertools.pairwise(cuts), strict=True
    ):
        bar += Content.styled(sign * (stop - start), style)
    if use.shortfall:
        fitting = max(min(width * (use.free or 0) // scale, len(bar) - 1), 0)
        bar = bar[:fitting] + Content.styled("×" * max(len(bar) - fitting, 1), STYLES["error"])
    elif room > width:
        bar = bar[:-1] + Content.styled("›", _FREE[1])
    return bar.truncate(width, pad=True)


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
