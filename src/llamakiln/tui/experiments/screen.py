"""An experiment's progress, and then its outcome. It goes on while its screen is closed."""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from llamakiln.builder.progress import Output
from llamakiln.experiments.experiment import Commits, ExperimentEvent, Said, Status, Tried, Watcher
from llamakiln.experiments.records import Kind
from llamakiln.experiments.results import Summary
from llamakiln.findings import Cancelled, Finding, Fix, KilnError, Refused
from llamakiln.tui.background import Job
from llamakiln.tui.dialogs import Confirm
from llamakiln.tui.experiments.progress import Headway
from llamakiln.tui.fixes import PLACES, keys_for
from llamakiln.tui.fixing import FIX_KEY, FixingDialog
from llamakiln.tui.log import LogView
from llamakiln.tui.messages import SetStatus
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import literal
from llamakiln.tui.widgets.columns import Columns
from llamakiln.tui.widgets.findings import FindingsView
from llamakiln.views.experiments import Line, Page, Table, tried_line

T = TypeVar("T")

_KEPT_LINES = 2_000
_ELASTIC = ("Build", "Profile", "Settings", "Source", "Patches")
_LEAST_NEEDED = ("Date", "Driver", "Source", "Peak GPU", "Peak RAM", "Toolkit", "Patches")
_READABLE = 22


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
    kind: Kind
    status: Status = field(default_factory=lambda: Status("Starting"))
    commits: Commits | None = None
    said: list[Line] = field(default_factory=list)
    log: deque[str] = field(default_factory=partial(deque, maxlen=_KEPT_LINES))
    job: Job | None = None
    """None once it has ended."""
    shown: Shown | None = None
    seen: bool = False
    """Whether its end has been on the screen."""
    screen: "RunScreen | None" = None
    """Set while it is open."""

    def hear(self, event: ExperimentEvent) -> None:
        match event:
            case Status():
                self.status = event
            case Commits():
                self.commits = event
            case Said(mark, text):
                self.said.append((mark, text))
            case Tried():
                self.said.append(tried_line(event))
            case Finding():
                self.said.append(event)
            case Output(lines):
                self.log.extend(lines)
                if self.screen:
                    self.screen.log_view.feed(lines)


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
    tab: KilnTab, kind: Kind, work: Callable[[Watcher], T], show: Callable[[T], Shown]
) -> Run:
    title, keys = kind.title(), keys_for(PLACES[kind])
    run = Run(title, kind)
    tab.screen.query(_Holder).remove()
    tab.screen.mount(_Holder(run))

    def update() -> None:
        if run.job:
            tab.tell_app(
                SetStatus("experiment", " · ".join(filter(None, (title, run.status.left))))
            )
        if run.screen:
            run.screen.redraw()

    def hear(event: ExperimentEvent) -> None:
        run.hear(event)
        if not isinstance(event, Output):
            tab.call_later(update)

    def ended(shown: Shown) -> None:
        run.job, run.shown = None, shown
        tab.tell_app(SetStatus("experiment", "" if run.screen else f"{title} has ended: {keys}"))
        if not run.screen:
            tab.tell(f"{title} has ended. Press {keys} to see it.")
        update()
        if tab.display:
            tab.shown()

    def failed(failure: KilnError) -> None:
        if isinstance(failure, Cancelled):
            ended(Shown([("note", f"Stopped. To go on from here, press {keys}.")]))
        else:
            ended(Shown(list(failure.findings), failure=failure))

    def watched(cancel: threading.Event) -> T:
        return work(Watcher(hear, cancel))

    run.job = tab.long_work(title, watched, lambda result: ended(show(result)), failed)
    update()
    return run


class RunScreen(FixingDialog):
    HELP = """
        Escape hides this screen, and the work goes on. Stopping it brings back any server that
        was stopped, and what has been measured is kept for when you start it again.

        A rate is the mean of separate launches, ± their standard deviation. A difference that
        this spread could explain is a tie. A narrow window leaves out some columns, which c copies.
        """
    DEFAULT_CLASSES = "large"
    AUTO_FOCUS = "#story"
    BINDINGS = [
        Binding("enter", "take_next_step", "Go ahead", tooltip="Take the step that is offered"),
        FIX_KEY,
        Binding("x", "cancel", "Stop", tooltip="Stop it"),
        Binding("o", "failure", "Open log", tooltip="Read the log of what failed"),
        Binding("c", "copy", "Copy", tooltip="Copy the outcome as text"),
        Binding("escape", "hide", "Hide", tooltip="Hide it, and let it go on"),
        Binding("escape", "close", "Close"),
    ]

    def __init__(self, tab: KilnTab, run: Run) -> None:
        super().__init__(run.title)
        self._tab, self._run = tab, run
        self._headway, self._said, self._next = Headway(), FindingsView(), Static(id="next-step")
        self._story = VerticalScroll(self._said, id="story")
        self.log_view = LogView("Nothing has been logged yet.").add_class("pane")

    def body(self) -> ComposeResult:
        self.log_view.border_title = "Log"
        yield from (self._headway, self._story, self.log_view, self._next)

    def on_mount(self) -> None:
        self.log_view.feed(self._run.log.copy())
        self._run.screen = self
        self.redraw()

    def on_unmount(self) -> None:
        if self._run.screen is self:
            self._run.screen = None

    def redraw(self) -> None:
        run = self._run
        if run.shown is None:
            following = self._story.scroll_y >= self._story.max_scroll_y
            self._said.show(self._with_retries(run.said))
            is_stopping = bool(run.job and run.job.cancel.is_set())
            stopping = Status("Stopping, and putting everything back…")
            self._headway.show(stopping if is_stopping else run.status, run.commits)
            if following:
                self._story.scroll_end(animate=False)
        elif not run.seen:
            run.seen = True
            self._tab.tell_app(SetStatus("experiment"))
            self._show_outcome(run.shown)

    def _show_outcome(self, shown: Shown) -> None:
        run = self._run
        self.add_class("-ended").set_class(bool(run.log), "-logged")
        self._headway.show(None, run.commits if run.kind == "bisect" else None)
        self._story.mount(*self._widgets(shown.page), before=0)
        self._said.show(self._with_retries(_worth_keeping(run, shown.page)))
        self._story.scroll_home(animate=False)
        if shown.next_step:
            key = ("Enter  ", "bold $text-accent")
            self._next.update(Content.assemble(key, literal(shown.next_step.label)))
            self._next.display = True
        self.call_after_refresh(self.refresh_bindings)

    def _widgets(self, page: Page) -> Iterator[Widget]:
        for _, group in itertools.groupby(page, key=lambda part: isinstance(part, Table)):
            parts = list(group)
            yield from (_fitting(one) for one in parts if isinstance(one, Table))
            if said := [one for one in parts if not isinstance(one, Table)]:
                yield FindingsView(self._with_retries(said))

    def _with_retries(self, said: Iterable[Line]) -> list[Line]:
        """To try again with another answer is to start it again, which asks each question."""

        def again(fix: Fix) -> Fix:
            fix = fix.replace(otherwise=fix.otherwise and again(fix.otherwise))
            return fix.replace(action=self._run.kind, details=()) if fix.action == "retry" else fix

        return [
            one.replace(fix=again(one.fix)) if isinstance(one, Finding) else one for one in said
        ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self._run
        return {
            "take_next_step": bool(run.shown and run.shown.next_step),
            "fix": bool(self.fixes),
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
                self.redraw()

        question = "Stop it? Finished trials are kept for next time; a build under way is lost."
        self.app.push_screen(Confirm(question, "Stop it"), cancel)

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


def _worth_keeping(run: Run, page: Page) -> list[Finding]:
    """Under the outcome: what became of the user's servers, and warnings that it does not have."""
    findings = {one.message: one for one in run.said if isinstance(one, Finding)}.values()
    new = (one for one in findings if not any(one.message in _as_text(part) for part in page))
    return [one for one in new if one.severity != "note" or one.cause == "server-restored"]


def _fitting(table: Table) -> Columns:
    columns = Columns(
        table.headers, least_needed=_LEAST_NEEDED, elastic=_ELASTIC, readable=_READABLE
    )
    columns.show(table.rows)
    return columns


def _as_text(part: Table | Finding | tuple[str, str]) -> str:
    if isinstance(part, Table):
        return "\n".join(line.plain for line in _fitting(part).lines_within(sys.maxsize))
    return part.message if isinstance(part, Finding) else part[1]
