"""An experiment under way: what it is doing, its commits as a strip, and its build."""

from collections import Counter
from collections.abc import Sequence

from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from llamakiln.experiments.experiment import Commits, CommitState, Status
from llamakiln.toolbox.text import counted
from llamakiln.tui.text import MUTED, STYLES, lines, literal, progress_bar, shortened

_SIGNS: dict[CommitState, tuple[str, str]] = {
    "trying": ("●", "bold $text-accent"),
    "suspect": ("○", "$foreground"),
    "skip": ("?", STYLES["warning"]),
    "bad": ("×", STYLES["error"]),
    "good": ("━", STYLES["ok"]),
}
"""Where several commits share a cell, the first of these shows."""
_WORDS = {"trying": "being tried", "suspect": "untried", "skip": "skipped"}
_LABEL, _WIDEST_BAR = 9, 60


class Headway(Widget):
    def __init__(self) -> None:
        super().__init__()
        self._status: Status | None = None
        self._commits: Commits | None = None

    def show(self, status: Status | None, commits: Commits | None) -> None:
        before = len(self._lines(self.size.width))
        self._status, self._commits = status, commits
        self.refresh(layout=len(self._lines(self.size.width)) != before)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._lines(width))

    def render(self) -> Content:
        return lines(self._lines(self.size.width))

    def _lines(self, width: int) -> list[Content]:
        progress = _progress(self._status, width) if self._status else []
        return progress + (_strip(self._commits, width) if self._commits else [])


def _progress(status: Status, width: int) -> list[Content]:
    def with_bar(label: str, fraction: float, words: str) -> Content:
        bar = progress_bar(fraction, min(width // 2, _WIDEST_BAR))
        return Content.assemble(literal(f"{label:<{_LABEL}}", MUTED), bar, "  ", literal(words))

    compiling, fraction = status.compiling, status.fraction or 0
    doing = literal(status.doing, "bold") + literal(
        "" if compiling else f"  {status.detail}", MUTED
    )
    left = status.left or "time left is not known yet"
    shown = [doing, with_bar("In all", fraction, f"{fraction:.0%}  {left}" if fraction else left)]
    return [
        *shown,
        with_bar("Build", compiling.fraction, compiling.summary) if compiling else Content(),
    ]


def _strip(commits: Commits, width: int) -> list[Content]:
    first, last = (shortened(end, width // 5) for end in (commits.first, commits.last))
    cells = _cells(commits.states, max(width - _LABEL - len(first) - len(last) - 2, 1))
    strip = Content("").join(Content.styled(*_SIGNS[state]) for state in cells)
    counts = Counter(commits.states)
    legend = Content("  ").join(
        Content.assemble(_SIGNS[state], literal(f" {count} {_WORDS.get(state, state)}", MUTED))
        for state, count in counts.items()
    )
    total = literal(f"{counted(len(commits.states), 'commit')}:  ", MUTED)
    if "bad" not in counts:  # an upgrade, which takes them all at once
        legend = literal("the newest is being tried", MUTED)
    ends = literal(f"{'Commits':<{_LABEL}}", MUTED) + literal(f"{first} "), literal(f" {last}")
    return [ends[0] + strip + ends[1], Content(" " * _LABEL) + total + legend]


def _cells(states: Sequence[CommitState], room: int) -> list[CommitState]:
    count, width = len(states), min(len(states), room)
    shares = (states[n * count // width : (n + 1) * count // width] for n in range(width))
    return [next(state for state in _SIGNS if state in share) for share in shares]
