"""What every tab shares: background work, questions, and its place in the app."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from textual.binding import Binding
from textual.containers import Vertical
from textual.widget import Widget

from llamakiln.findings import Cancelled, KilnError
from llamakiln.machine.model import Machine
from llamakiln.tui.background import Job, in_background
from llamakiln.tui.dialogs import Ask, Choose, Confirm, Find
from llamakiln.tui.help import ActionList
from llamakiln.tui.keys import Key

if TYPE_CHECKING:
    from llamakiln.tui.app import KilnApp

T = TypeVar("T")

LOADING = "loading"
"""The `latest` name of the work that reads what a tab shows."""


class KilnTab(Vertical, can_focus=True):
    HELP = ""
    FOCUS: ClassVar[str] = ""
    """A selector for the widget that has the focus at first, and again after Escape."""
    BINDINGS = [
        Binding("escape", "home_focus", show=False),
        Binding("space", "menu", "Actions", tooltip="List what can be done here"),
    ]

    _last_focused: Widget | None = None

    @property
    def kiln(self) -> "KilnApp":
        return cast("KilnApp", self.app)

    @property
    def machine(self) -> Machine:
        return self.kiln.machine

    def shown(self) -> None:
        """The tab has come into view: read again what may have changed, and start timers."""

    def reload(self) -> None:
        """Builds or profiles have changed while the tab is in view."""

    def hidden(self) -> None:
        """Another tab has taken its place: stop timers."""

    def machine_changed(self) -> None:
        """The machine was detected again."""

    async def before_quit(self) -> bool:
        """False keeps the app open. It may ask, with `await self.app.push_screen_wait(…)`."""
        return True

    @classmethod
    def palette_entries(cls) -> Iterable[tuple[str, str]]:
        """Titles and actions for the command palette, beyond the tab's own keys."""
        return ()

    def allow_focus(self) -> bool:
        # The tab holds the focus only while nothing in it can, so that its keys always work.
        return self._home() is self

    def enter(self) -> None:
        self.display = True
        last = self._last_focused
        self.screen.set_focus(
            last if last and last.is_attached and last.focusable else self._home()
        )
        self.shown()

    def leave(self) -> None:
        self._last_focused = self.screen.focused if self.has_focus_within else None
        self.display = False
        self.hidden()

    async def loaded(self) -> None:
        """Wait until the tab has read what it shows."""
        while any(one.node is self and one.group == LOADING for one in self.app.workers):
            await asyncio.sleep(0.02)

    def action_menu(self) -> None:
        def press(key: Key | None) -> None:
            if key:
                self.call_later(self.app.run_action, key.binding.action, key.node)

        self.app.push_screen(ActionList(self.screen), press)

    def action_home_focus(self) -> None:
        self._home().focus()

    def _home(self) -> Widget:
        for widget in self.query(self.FOCUS) if self.FOCUS else ():
            if widget.focusable and all(one.display for one in widget.ancestors_with_self):
                return widget
        return self

    def work(
        self,
        job: Callable[[], T],
        done: Callable[[T], object] | None = None,
        failed: Callable[[KilnError], object] | None = None,
        *,
        latest: str = "",
    ) -> None:
        """As `in_background`. By default a failure is shown."""
        in_background(self, job, done, failed or self.report, latest)

    def long_work(
        self,
        title: str,
        job: Callable[[threading.Event], T],
        done: Callable[[T], object] | None = None,
        failed: Callable[[KilnError], object] | None = None,
        *,
        asks_before_quit: bool = True,
    ) -> Job:
        """Like `work`, for a job that watches a cancel event. Quitting asks, cancels and waits."""
        handle = self.kiln.jobs.add(title, asks_before_quit=asks_before_quit)

        def run() -> T:
            try:
                return job(handle.cancel)
            finally:
                handle.ended.set()

        self.work(run, done, failed)
        return handle

    def report(self, failure: KilnError) -> None:
        if isinstance(failure, Cancelled):
            self.kiln.tell(failure.finding.message)
        else:
            self.kiln.show_failure(failure)

    def confirm(self, question: str, yes: str, then: Callable[[], object]) -> None:
        self.app.push_screen(Confirm(question, yes), lambda agreed: _call(then) if agreed else None)

    def ask(self, title: str, then: Callable[[str], object], **options: Any) -> None:
        """Ask for a line of text. The options are `Ask`'s."""
        self.app.push_screen(Ask(title, **options), _unless_cancelled(then))

    def find(self, what: str, names: Sequence[str], then: Callable[[str], object]) -> None:
        """Pick one of many names, by typing a part of it."""
        self.app.push_screen(Find(f"Find a {what}", names), _unless_cancelled(then))

    def choose(
        self, title: str, choices: Sequence[tuple[str, T]], then: Callable[[T], object]
    ) -> None:
        self.app.push_screen(Choose(title, choices), _unless_cancelled(then))


def _call(then: Callable[..., object], *arguments: object) -> None:
    then(*arguments)


def _unless_cancelled(then: Callable[[T], object]) -> Callable[[T | None], None]:
    return lambda answer: None if answer is None else _call(then, answer)
