"""The line that says how far a build has come, or how it ended."""

from textual.content import Content
from textual.widget import Widget

from llamakiln.builder.progress import PHASES, PhaseName, Progress
from llamakiln.toolbox.downloading import Transfer
from llamakiln.tui.text import MUTED, STYLES, literal, marked

_NARROWEST_BAR, _WIDEST_BAR = 10, 60


class PhaseLine(Widget):
    def __init__(self) -> None:
        super().__init__()
        self._phase: PhaseName | None = None
        self._progress: Progress | None = None
        self._outcome: Content | None = None
        self._transfer: Transfer | None = None

    def show_phase(self, phase: PhaseName, progress: Progress | None = None) -> None:
        self._phase, self._progress, self._outcome = phase, progress, None
        self._transfer = None
        self.refresh()

    def show_transfer(self, transfer: Transfer) -> None:
        self._transfer = transfer if transfer.fraction < 1 else None
        self.refresh()

    def show_outcome(self, kind: str, message: str) -> None:
        self._outcome = marked(kind, message)
        self.refresh()

    def render(self) -> Content:
        if self._outcome or self._phase is None:
            return self._outcome or Content()
        if transfer := self._transfer:
            width = min(self.size.width - len(transfer.summary) - len("fetch") - 4, _WIDEST_BAR)
            bar = _bar(transfer.fraction, width)
            return Content("  ").join([literal("fetch", "bold"), bar, literal(transfer.summary)])
        place = PHASES.index(self._phase)
        done = [Content.assemble(name, (" ✓", STYLES["ok"])) for name in PHASES[:place]]
        coming = [literal(name, MUTED) for name in PHASES[place + 1 :]]
        if self._progress is None:
            return Content("  ").join([*done, literal(f"{self._phase}…", "bold"), *coming])
        summary = literal(self._progress.summary)
        others = sum(len(part) + 2 for part in (*done, *coming))
        room = self.size.width - len(self._phase) - len(summary) - 4
        if room - others < _NARROWEST_BAR:
            done, coming, others = done[-1:], [], len(done[-1]) + 2
        bar = _bar(
            self._progress.done / max(self._progress.total, 1), min(room - others, _WIDEST_BAR)
        )
        return Content("  ").join([*done, literal(self._phase, "bold"), bar, summary, *coming])


def _bar(fraction: float, width: int) -> Content:
    filled = int(width * fraction)
    return Content.assemble(("━" * filled, "$text-accent"), ("─" * (width - filled), MUTED))
