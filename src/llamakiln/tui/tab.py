"""What every tab shares: its focus, its list of actions, and what the app tells it."""

import asyncio
import importlib
from collections.abc import Iterable
from typing import ClassVar

from textual.binding import Binding
from textual.containers import Vertical
from textual.widget import Widget

from llamakiln.findings import Fix
from llamakiln.machine.model import Machine
from llamakiln.tui.fixing import FIX_KEY, Fixing
from llamakiln.tui.help import ActionList
from llamakiln.tui.keys import Key

LOADING = "loading"
"""The `latest` name of the work that reads what a tab shows."""


class KilnTab(Vertical, Fixing, can_focus=True):
    HELP = ""
    FOCUS: ClassVar[str] = ""
    """A selector for the widget that has the focus at first, and again after Escape."""
    BINDINGS = [
        FIX_KEY,
        Binding("escape", "home_focus", show=False),
        Binding("space", "menu", "Actions", tooltip="List what can be done here"),
    ]

    def __init__(self, machine: Machine, id: str) -> None:
        super().__init__(id=id)
        self.machine = machine
        self._last_focused: Widget | None = None

    def shown(self) -> None:
        """The tab has come into view: read again what may have changed, and start timers."""

    def reload(self) -> None:
        """Builds or profiles have changed while the tab is in view."""

    def select(self, name: str) -> bool:
        """Put the cursor on a build or a profile. False if there is none of that name."""
        return True

    def take(self, fix: Fix) -> None:
        """Put into the tab's form what a fix would change."""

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

    def is_possible(self, action: str) -> bool:
        """Whether one of the tab's own keys works just now."""
        return True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self.fixes) if action == "fix" else self.is_possible(action)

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
        def press(key: Key) -> None:
            self.call_later(self.app.run_action, key.binding.action, key.node)

        self.open(ActionList(self.screen), press)

    def action_home_focus(self) -> None:
        self._home().focus()

    def _home(self) -> Widget:
        for widget in self.query(self.FOCUS) if self.FOCUS else ():
            if widget.focusable and all(one.display for one in widget.ancestors_with_self):
                return widget
        return self


def tab_class(name: str) -> type[KilnTab]:
    module = importlib.import_module(f"llamakiln.tui.{name}.tab")
    found: type[KilnTab] = getattr(module, f"{name.title()}Tab")
    return found
