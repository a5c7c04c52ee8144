"""One profile's settings, a row each."""

from llamakiln.tui.launch.rows import Row
from llamakiln.tui.widgets.lists import RowList


class ProfileForm(RowList):
    HELP = """
        Left and right step a value that sits between arrows. Enter types or picks any value,
        and Backspace leaves it to llama.cpp. Under the context, each usual size is marked
        ✓ where it fits with the other settings as they are, ! where it needs another split, and
        ✗ where it does not fit.
        """

    def __init__(self, id: str) -> None:
        super().__init__(id=id, compact=True)
        self.rows: list[Row] = []

    @property
    def row(self) -> Row | None:
        return None if self.highlighted is None else self.rows[self.highlighted]

    def show(self, rows: list[Row]) -> None:
        """Only rows that changed are redrawn, and the cursor stays on its setting."""
        before, at, self.rows = self.rows, self.row, rows
        names = [(row.key, row.device) for row in rows]
        if names != [(row.key, row.device) for row in before]:
            self.set_options(row.content() for row in rows)
            name = (at.key, at.device) if at else None
            self.highlighted = names.index(name) if name and name in names else 0 if rows else None
            return
        for index, (old, new) in enumerate(zip(before, rows, strict=True)):
            if old != new or (old.below and new.below and not old.below.is_same(new.below)):
                self.replace_option_prompt_at_index(index, new.content())
