"""The line that says how long a build has run, and how far it has come."""

import time

from textual.content import Content
from textual.widget import Widget

from llamakiln.builder.progress import PHASES, PhaseName, Progress
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import duration
from llamakiln.tui.text import MUTED, STYLES, literal, progress_bar

_NARROWEST_BAR, _WIDEST_BAR = 16, 70
_GAP = Content("  ")


class PhaseLine(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.started = 0.0
        self._phase: PhaseName = PHASES[0]
        self._progress: Progress | None = None
        self._transfer: Transfer | None = None

    def begin(self, started: float) -> None:
        self.started, self.auto_refresh = started, 1
        self.show_phase(PHASES[0])

    def end(self) -> None:
        self.auto_refresh = None

    def show_phase(self, phase: PhaseName, progress: Progress | None = None) -> None:
        self._phase, self._progress, self._transfer = phase, progress, None
        self.refresh()

    def show_transfer(self, transfer: Transfer) -> None:
        self._transfer = transfer if transfer.fraction < 1 else None
        self.refresh()

    def render(self) -> Content:
        elapsed = literal(duration(max(time.time() - self.started, 0)), "bold $text-accent")
        return elapsed + _GAP + self._phases(self.size.width - elapsed.cell_length - len(_GAP))

    def _phases(self, room: int) -> Content:
        if transfer := self._transfer:
            return _with_bar("fetch", transfer.fraction, transfer.summary, room)
        place = PHASES.index(self._phase)
        done = [Content.assemble(name, (" ✓", STYLES["ok"])) for name in PHASES[:place]]
        coming = [literal(name, MUTED) for name in PHASES[place + 1 :]]
        if self._progress is None:
            return _GAP.join([*done, literal(f"{self._phase}…", "bold"), *coming])
        fraction, summary = self._progress.fraction, self._progress.summary
        spare = room - sum(len(part) + len(_GAP) for part in (*done, *coming))
        if spare - len(self._phase) - len(summary) < _NARROWEST_BAR:
            return _with_bar(self._phase, fraction, summary, room)
        return _GAP.join([*done, _with_bar(self._phase, fraction, summary, spare), *coming])


def _with_bar(name: str, fraction: float, summary: str, room: int) -> Content:
    width = min(room - len(name) - len(summary) - 2 * len(_GAP), _WIDEST_BAR)
    return _GAP.join([literal(name, "bold"), progress_bar(fraction, width), literal(summary)])
