"""An experiment's progress, and then its outcome. It goes on while its screen is closed."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from rich.cells import cell_len, set_cell_size
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import ScrollableContainer
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from llamakiln.experiments.experiment import ExperimentEvent, Said, Status, Watcher
from llamakiln.experiments.results import Summary
from llamakiln.findings import Cancelled, Finding, KilnError, Refused
from llamakiln.findings.finding import MARKS
from llamakiln.tui.background import Job
from llamakiln.tui.dialogs import Confirm, Dialog
from llamakiln.tui.messages import SetStatus
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import MUTED, STYLES, lines, literal
from llamakiln.tui.widgets.findings import FindingsView
from llamakiln.views.experiments import Line, Page, Table

T = TypeVar("T")

_BAR = 24


@dataclass(frozen=True)
class NextStep:
    """The next step that an outcome suggests."""

    label: str
    take: Callable[[], object]


@dataclass(frozen=True)
class Shown:
    page: Page
    next_step: NextStep | None = None
    failure: KilnError | None = None
    """Whose log can be read."""


@dataclass(eq=False)
class Run:
    title: str
    status: Status = field(default_factory=lambda: Status("Starting"))
    said: list[Line] = field(default_factory=list)
    job: Job | None = None
    """None once it has ended."""
    shown: Shown | None = None
    seen: bool = False
    """Whether its end has been on the screen."""
    redraw: Callable[[], object] | None = None
    """Set while its screen is open."""

    def hear(self, event: ExperimentEvent) -> bool:
        """Whether there is anything new to show."""
        if isinstance(event, Status):
            self.status = event
        elif isinstance(event, Said):
            self.said.append((event.mark, event.text))
        elif isinstance(event, Finding):
            self.said.append(event)
        else:
            return False
        return True


def first_failure(results: Iterable[Summary | None]) -> KilnError | None:
    logged = (one for one in results if one and one.is_bad and one.log)
    return next((Refused.of([one.finding], one.log) for one in logged if one.finding), None)


class _Holder(Widget):
    """The latest run, held by the app itself, so that any tab finds it."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.display = run, False


def pending(tab: KilnTab) -> Run | None:
    """One that is under way, or has ended out of sight."""
    runs = (holder.run for holder in tab.screen.query(_Holder))
    return next((run for run in runs if not run.seen), None)


def begin(
    tab: KilnTab, title: str, keys: str, work: Callable[[Watcher], T], show: Callable[[T], Shown]
) -> Run:
    """`keys` are what brings its screen back."""
    run = Run(title)
    tab.screen.query(_Holder).remove()
    tab.screen.mount(_Holder(run))

    def update() -> None:
        if run.job:
            tab.tell_app(
                SetStatus("experiment", " · ".join(filter(None, (title, run.status.left))))
            )
        if run.redraw:
            run.redraw()

    def hear(event: ExperimentEvent) -> None:
        if run.hear(event):
            tab.call_later(update)

    def ended(shown: Shown) -> None:
        run.job, run.shown = None, shown
        tab.tell_app(SetStatus("experiment", "" if run.redraw else f"{title} has ended: {keys}"))
        if not run.redraw:
            tab.tell(f"{title} has ended. Press {keys} to see it.")
        update()
        if tab.display:
            tab.shown()

    def failed(failure: KilnError) -> None:
        if isinstance(failure, Cancelled):
            ended(Shown([("note", f"Cancelled. To go on from here, press {keys}.")]))
        else:
            ended(Shown(list(failure.findings), failure=failure))

    def watched(cancel: threading.Event) -> T:
        return work(Watcher(hear, cancel))

    run.job = tab.long_work(title, watched, lambda result: ended(show(result)), failed)
    update()
    return run


class RunScreen(Dialog[None]):
    HELP = """
        Escape hides this screen, and the work goes on. Cancelling brings back any server that was
        stopped, and what has been measured is kept for when you start it again.

        A rate is the mean of separate launches, ± their standard deviation. A difference that
        this spread could explain is a tie. The arrow keys scroll a wide table.
        """
    DEFAULT_CLASSES = "large"
    AUTO_FOCUS = "#story"
    BINDINGS = [
        Binding("enter", "take_next_step", "Go ahead", tooltip="Take the step that is offered"),
        Binding("x", "cancel", "Cancel", tooltip="Cancel it"),
        Binding("l", "failure", "Log", tooltip="Read the log of what failed"),
        Binding("c", "copy", "Copy", tooltip="Copy the outcome as text"),
        Binding("escape", "hide", "Hide", tooltip="Hide it, and let it go on"),
        Binding("escape", "close", "Close"),
    ]

    def __init__(self, tab: KilnTab, run: Run) -> None:
        super().__init__(run.title)
        self._tab, self._run = tab, run

    def body(self) -> ComposeResult:
        self._said, self._status = FindingsView(), Static(id="status")
        self._story = ScrollableContainer(self._said, id="story")
        yield self._story
        yield self._status

    def on_mount(self) -> None:
        self._run.redraw = self._redraw
        self._redraw()

    def on_unmount(self) -> None:
        if self._run.redraw == self._redraw:
            self._run.redraw = None

    def _redraw(self) -> None:
        run = self._run
        if run.shown is None:
            following = self._story.scroll_y >= self._story.max_scroll_y
            self._said.show(run.said)
            self._status.update(_progress(run.status, bool(run.job and run.job.cancel.is_set())))
            if following:
                self._story.scroll_end(animate=False)
        elif not run.seen:
            run.seen = True
            self._tab.tell_app(SetStatus("experiment"))
            self._story.mount(*_widgets(run.shown.page), before=0)
            self._said.show(_worth_keeping(run))
            self._story.scroll_home(animate=False)
            next_step = run.shown.next_step
            self._status.display = next_step is not None
            self._status.update(
                Content.assemble(("Enter  ", "bold"), next_step.label) if next_step else ""
            )
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self._run
        return {
            "take_next_step": bool(run.shown and run.shown.next_step),
            "cancel": run.job is not None,
            "hide": run.job is not None,
            "failure": bool(run.shown and run.shown.failure and run.shown.failure.log),
            "copy": run.shown is not None,
        }.get(action, True)

    def action_hide(self) -> None:
        self.dismiss()

    def action_cancel(self) -> None:
        def cancel(agreed: bool | None) -> None:
            if agreed and self._run.job:
                self._run.job.cancel.set()
                self._redraw()

        question = "Cancel it? Finished trials are kept for next time; a build under way is lost."
        self.app.push_screen(Confirm(question, "Cancel it"), cancel)

    def action_take_next_step(self) -> None:
        if self._run.shown and (next_step := self._run.shown.next_step):
            self.dismiss()
            self._tab.call_later(next_step.take)

    def action_failure(self) -> None:
        if self._run.shown and (failure := self._run.shown.failure):
            self.report(failure)

    def action_copy(self) -> None:
        if self._run.shown:
            self.copy("\n".join(map(_as_text, self._run.shown.page)))


def _worth_keeping(run: Run) -> list[Finding]:
    """Under the outcome: what became of the user's servers, and any warnings."""
    findings = {one.message: one for one in run.said if isinstance(one, Finding)}.values()
    return [one for one in findings if one.severity != "note" or one.cause == "server-restored"]


def _progress(status: Status, cancelling: bool) -> Content:
    if cancelling:
        return literal("Cancelling, and putting everything back…", "bold")
    doing = Content.assemble(literal(status.doing, "bold"), "  ", literal(status.detail, MUTED))
    if status.fraction is None:
        return lines([doing, literal(status.left or "Time left is not known yet.", MUTED)])
    done = round(status.fraction * _BAR)
    bar = Content.assemble(("━" * done, "$accent"), ("─" * (_BAR - done), MUTED))
    return lines([doing, bar + f"  {status.fraction:.0%}  {status.left}"])


def _widgets(page: Page) -> Iterator[Widget]:
    for _, group in itertools.groupby(page, key=lambda part: isinstance(part, Table)):
        parts = list(group)
        yield from (
            Static(_aligned(one), classes="table") for one in parts if isinstance(one, Table)
        )
        if said := [one for one in parts if not isinstance(one, Table)]:
            yield FindingsView(said)


def _aligned(table: Table) -> Content:
    widths = [max(map(cell_len, cells)) for cells in zip(table.headers, *table.rows, strict=True)]
    styles = {f"{sign} ": STYLES[kind] for kind, sign in MARKS.items()}

    def row(cells: tuple[str, ...]) -> Content:
        padded = map(set_cell_size, cells, widths)
        return Content("  ").join(literal(one, styles.get(one[:2], "")) for one in padded).rstrip()

    return lines([row(table.headers).stylize(MUTED), *map(row, table.rows)])


def _as_text(part: Table | Finding | tuple[str, str]) -> str:
    if isinstance(part, Table):
        return _aligned(part).plain
    return part.message if isinstance(part, Finding) else part[1]
