"""A table that fits its width: it gives up what is needed least, and never scrolls sideways."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from llamakiln.findings.finding import MARKS
from llamakiln.toolbox.text import plain
from llamakiln.tui.text import MUTED, STYLES, lines, literal, shortened, with_tilde

_GAP = 2
_NARROWEST, _NARROWEST_LAST = 10, 12
_STYLES = {f"{sign} ": STYLES[kind] for kind, sign in MARKS.items()} | {
    "● ": "bold $text-accent",
    "▆": "$accent",
}


class Columns(Widget):
    """Columns go by their headers. The last one wraps.

    Short of room, the `elastic` ones are cut in the middle. Before that makes them less than
    `readable`, the `least_needed` are left out, in that order.
    """

    def __init__(
        self,
        headers: Sequence[str],
        *,
        id: str | None = None,
        least_needed: Sequence[str] = (),
        elastic: Collection[str] = (),
        readable: int = 28,
    ) -> None:
        super().__init__(id=id)
        self._headers, self._readable = headers, readable
        self._least_needed = [headers.index(one) for one in least_needed if one in headers]
        self._elastic = [headers.index(one) for one in elastic if one in headers]
        self._rows: Sequence[Sequence[str]] = ()
        self._empty = ""

    def show(self, rows: Sequence[Sequence[str]], empty: str = "") -> None:
        self._rows, self._empty = [[plain(with_tilde(cell)) for cell in row] for row in rows], empty
        self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self.lines_within(width))

    def render(self) -> Content:
        return lines(self.lines_within(self.size.width))

    def lines_within(self, room: int) -> list[Content]:
        if not self._rows:
            return literal(self._empty, MUTED).wrap(max(room, 1))
        widths = self._widths(room)
        header = (line.stylize(MUTED) for line in _fitted(self._headers, widths, room))
        return [*header, *(line for row in self._rows for line in _fitted(row, widths, room))]

    def _widths(self, room: int) -> dict[int, int]:
        columns = zip(self._headers, *self._rows, strict=True)
        widths = {n: max(map(cell_len, cells)) for n, cells in enumerate(columns) if any(cells[1:])}

        def excess() -> int:
            return sum(widths.values()) + _GAP * (len(widths) - 1) - room

        def give(down_to: int) -> dict[int, int]:
            spare = {n: widths.get(n, 0) - down_to for n in self._elastic}
            return {n: cells for n, cells in spare.items() if cells > 0}

        for column in self._least_needed:
            if excess() > sum(give(self._readable).values()):
                widths.pop(column, None)
        by_wrapping = max(widths[max(widths)] - _NARROWEST_LAST, 0)
        for down_to, allowed in ((self._readable, 0), (_NARROWEST, by_wrapping)):
            while excess() > allowed and (spare := give(down_to)):
                widths[max(spare, key=spare.__getitem__)] -= 1
        return widths


def _fitted(cells: Sequence[str], widths: dict[int, int], room: int) -> list[Content]:
    """The last column goes on below, where the others leave it too little."""
    *columns, last = widths
    start = Content("").join(
        _styled(shortened(cells[n], widths[n])).truncate(widths[n] + _GAP, pad=True)
        for n in columns
    )
    first, *rest = _styled(cells[last]).wrap(max(room - start.cell_length, _NARROWEST_LAST))
    rows = [start + first, *(Content(" " * start.cell_length) + row for row in rest)]
    return [row.rstrip().truncate(room, ellipsis=True) for row in rows]


def _styled(cell: str) -> Content:
    return literal(
        cell, next((style for sign, style in _STYLES.items() if cell.startswith(sign)), "")
    )
