"""Past runs, and how each ended."""

from collections.abc import Sequence
from typing import Any

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import DataTable, Static

from llamakiln.machine.xids import describe_xids
from llamakiln.server.endings import describe_ending
from llamakiln.server.supervisor.records import Run
from llamakiln.tui.dialogs import Dialog
from llamakiln.tui.text import cell, literal
from llamakiln.views.monitor import RUN_HEADERS, run_row

_WIDEST_CELL = 28


class History(Dialog[None]):
    DEFAULT_CLASSES = "large"
    BINDINGS = [Binding("q,h", "close", show=False)]

    def __init__(self, runs: Sequence[Run]) -> None:
        super().__init__("Runs, the latest first")
        self._runs = runs

    def body(self) -> ComposeResult:
        if not self._runs:
            yield Static(
                "Nothing has run yet. Press Escape, then 4, to launch a profile.", classes="empty"
            )
            return
        table: DataTable[Any] = DataTable(
            cursor_type="row", cursor_foreground_priority="renderable"
        )
        table.add_columns(*RUN_HEADERS)
        for run in self._runs:
            cells = [cell(text) for text in run_row(run)]
            for each in cells[:-1]:
                each.truncate(_WIDEST_CELL, overflow="ellipsis")
            table.add_row(*cells)
        yield table
        yield Static(id="run-ending")

    def on_data_table_row_highlighted(self, highlighted: DataTable.RowHighlighted) -> None:
        run = self._runs[highlighted.cursor_row]
        xids = f" Xids: {describe_xids(run.xids)}." if run.ending else ""
        error = f"\n{run.error.message}" if run.error else ""
        text = f"{run.profile} on {run.build}: {describe_ending(run)}.{xids}{error}"
        self.query_one("#run-ending", Static).update(literal(text))
