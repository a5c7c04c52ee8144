"""The list that shows a profile's or a group's rows."""

from textual.widgets.option_list import Option

from llamakiln.tui.launch.rows import HEADING, Row, about
from llamakiln.tui.widgets.lists import RowList


class SettingList(RowList):
    def __init__(self, id: str) -> None:
        super().__init__(id=id, compact=True)
        self.rows: list[Row] = []
        self._width = 0

    def show_rows(self, rows: list[Row]) -> None:
        """Only rows that changed are redrawn, and the cursor stays on its setting."""
        before, self.rows = self.rows, rows
        names, earlier = (
            [(row.key, row.label, row.device) for row in one] for one in (rows, before)
        )
        if names != earlier:
            place = self.highlighted or 0
            if earlier and earlier[place] in names:
                place = names.index(earlier[place])
            self.set_options(
                Option(row.content(self._width), disabled=row.key == HEADING) for row in rows
            )
            self.highlighted = max(
                n for n, row in enumerate(rows[: place + 1]) if row.key != HEADING
            )
            return
        for place, (old, new) in enumerate(zip(before, rows, strict=True)):
            if bool(old.below) != bool(new.below):
                self.replace_option_prompt_at_index(place, new.content(self._width))
            elif old != new or (old.below and new.below and not old.below.is_same(new.below)):
                self._redraw_row(place)

    def _redraw_row(self, place: int) -> None:
        """At the height that it had. Textual would draw every row again, while the bars wait."""
        option, drawn = self.get_option_at_index(place), self._option_render_cache
        option._set_prompt(self.rows[place].content(self._width))
        for key in [key for key in drawn.keys() if key[0] is option]:  # noqa: SIM118
            drawn.discard(key)
        self.refresh_lines(self._index_to_line.get(place, 0), 2)

    def on_resize(self) -> None:
        if self._width != (width := self.size.width - 1):  # less the scroll bar
            self._width = width
            for place, row in enumerate(self.rows):
                self.replace_option_prompt_at_index(place, row.content(width))

    def explain_row(self, place: int) -> tuple[str, str]:
        return about(self.rows[place])
