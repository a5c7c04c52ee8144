"""The app: five tabs in the order of the road.

The first frame needs Textual alone. The core, each tab and its styles are read when first used.
"""

from __future__ import annotations

import asyncio
import gc
import signal
import sys
from typing import TYPE_CHECKING, Any

from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.widgets import Static
from textual.worker import WorkerFailed

from llamakiln import paths
from llamakiln.tui import themes
from llamakiln.tui.background import Jobs, in_thread
from llamakiln.tui.keys import KeyBar
from llamakiln.tui.tab_bar import TABS, TabBar, tab_class

if TYPE_CHECKING:
    from textual.command import Provider
    from textual.notifications import SeverityLevel

    from llamakiln.builder.choices import Choices
    from llamakiln.findings import KilnError
    from llamakiln.machine.model import Machine
    from llamakiln.store.manifest import Build
    from llamakiln.tui.server_status import ServerStatus
    from llamakiln.tui.tab import KilnTab

_STYLES = paths.bundled("styles")
_SHARED_STYLES = ("widgets", "dialogs", "failure", "trials")
_TURN_SECONDS = 0.0005
"""A key waits for a busy thread's turn to end at every step from reading it to drawing."""


def _actions() -> type[Provider]:
    from llamakiln.tui.palette import Actions

    return Actions


class KilnApp(App[None]):
    TITLE = "llamakiln"
    CSS_PATH = _STYLES / "app.tcss"
    COMMANDS = {_actions}
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (32, "-tall")]
    BINDINGS = [
        *(
            Binding(str(number), f"tab('{name}')", show=False)
            for number, name in enumerate(TABS, 1)
        ),
        Binding(
            "ctrl+p",
            "command_palette",
            "Palette",
            tooltip="Find any action by name",
            show=False,
            priority=True,
        ),
        Binding("f2", "explain", "Explain a log file", show=False),
        Binding("f3", "report", "Write a report", show=False),
        Binding("f4", "change_theme", "Change the theme", show=False),
        Binding("question_mark,f1", "help", "Help"),
        Binding("q,ctrl+c", "quit", "Quit"),
        Binding("ctrl+q", "quit", show=False, priority=True),
    ]

    machine: Machine
    servers: ServerStatus
    """Both are set before any tab exists."""

    def __init__(self, paper: Machine | None = None, tab: int = 1) -> None:
        super().__init__()
        self.jobs = Jobs()
        self.active = TABS[tab - 1]
        self.tabs: dict[str, KilnTab] = {}
        self.just_built: str | None = None
        """A build that the Builds tab has yet to put its cursor on."""
        self._paper = paper
        self._detected = asyncio.Event()
        self._mounting = asyncio.Lock()
        self._quitting = False
        self.animation_level = "none"
        themes.restore(self)

    def compose(self) -> ComposeResult:
        yield TabBar(self.active)
        with Container(id="tabs"):
            yield Static("Looking at this machine…", id="detecting", classes="empty")
        yield KeyBar()

    def on_ready(self) -> None:
        themes.remember_changes(self)
        self.call_after_refresh(self._after_first_frame)

    def _after_first_frame(self) -> None:
        self.run_worker(self._start())
        self._read_styles(*_SHARED_STYLES)

    def _read_styles(self, *names: str) -> None:
        self.stylesheet.read_all([_STYLES / f"{name}.tcss" for name in names])
        self.stylesheet.parse()

    async def _start(self) -> None:
        self.machine = self._paper or await in_thread(_detect)
        from llamakiln.tui.server_status import ServerStatus

        self.servers = ServerStatus(self)
        await self.screen_stack[0].query_one("#detecting").remove()
        self._detected.set()
        await self.show_tab(self.active)
        await self._greet()

    async def _greet(self) -> None:
        from llamakiln.tui.news import since_last_time

        for news in await in_thread(lambda: since_last_time(self.machine)):
            self.tell(news.message, "warning" if news.severity != "note" else "information")

    async def tab(self, name: str) -> KilnTab:
        """The tab, made if need be, without showing it."""
        await self._detected.wait()
        async with self._mounting:
            if name not in self.tabs:
                tab = (await in_thread(lambda: tab_class(name)))(id=f"{name}-tab")
                self._read_styles(name)
                tab.display = False
                await self.screen_stack[0].query_one("#tabs").mount(tab)
                self.tabs[name] = tab
                gc.freeze()  # walking all that a tab imports would stall a key now and then
        return self.tabs[name]

    @property
    def bug(self) -> BaseException | None:
        """What ended the app, if it did not end by itself."""
        failure = self._exception
        return failure.error if isinstance(failure, WorkerFailed) else failure

    def _print_error_renderables(self) -> None:
        """Textual would print every variable, keys among them. The command line reports `bug`."""

    def on_unmount(self) -> None:
        gc.unfreeze()

    async def show_tab(self, name: str) -> KilnTab:
        self.active = name
        self.screen_stack[0].query_one(TabBar).active = name
        tab = await self.tab(name)
        if self.active == name and not tab.display:
            for other in self.tabs.values():
                if other.display:
                    other.leave()
            tab.enter()
            self.servers.look()
        return tab

    async def action_tab(self, name: str) -> None:
        if self._detected.is_set():
            self.clear_notifications()  # they speak of the tab that is being left
            await self.show_tab(name)
        else:
            self.active = self.screen_stack[0].query_one(TabBar).active = name

    def set_status(self, key: str, text: str) -> None:
        """A few words at the right of the tab bar, seen from every tab. Empty text removes them."""
        self.screen_stack[0].query_one(TabBar).set_status(key, text)

    def reload_tab(self) -> None:
        """Have the tab in view read again what something else has changed."""
        if tab := self.tabs.get(self.active):
            tab.reload()

    def set_machine(self, machine: Machine) -> None:
        self.machine = machine
        for tab in self.tabs.values():
            tab.machine_changed()

    def tell(self, message: str, severity: SeverityLevel = "information") -> None:
        """A passing message, shown as text."""
        from llamakiln.toolbox.text import plain

        self.notify(plain(message), severity=severity, markup=False)

    def copy(self, text: str, what: str = "Copied") -> None:
        self.copy_to_clipboard(text)
        self.tell(f"{what} to the clipboard, if this terminal allows it.")

    def show_failure(self, failure: KilnError) -> None:
        from llamakiln.tui.failure import FailureScreen

        self.push_screen(FailureScreen(failure))

    def rebuild_like(self, build: Build) -> None:
        """Open the Build tab on a build's recipe."""

        async def open_recipe() -> None:
            tab: Any = await self.show_tab("build")
            tab.start_from(build)

        self.run_worker(open_recipe())

    def start_build(self, choices: Choices, jobs: int | None = None) -> None:
        """Open the Build tab on these choices, and build."""

        async def open_and_build() -> None:
            tab: Any = await self.show_tab("build")
            tab.build_with(choices, jobs)

        self.run_worker(open_and_build())

    async def action_explain(self) -> None:
        from llamakiln.tui.failure import explain_a_log

        self.run_worker(explain_a_log(self))

    async def action_report(self) -> None:
        from llamakiln.tui.failure import choose_and_report

        await self._detected.wait()
        self.run_worker(choose_and_report(self))

    def action_help(self) -> None:
        from llamakiln.tui.help import HelpScreen

        if not isinstance(self.screen, HelpScreen):
            self.push_screen(HelpScreen(self.screen))

    async def action_quit(self) -> None:
        if not self._quitting:
            self._quitting = True
            self.run_worker(self._quit_if_agreed())

    async def _quit_if_agreed(self) -> None:
        from llamakiln.tui.quitting import may_quit

        try:
            if not self._detected.is_set() or await may_quit(self):
                self.exit()
        finally:
            self._quitting = False


def _detect() -> Machine:
    from llamakiln.machine.detect import detect

    return detect()


def run_app(paper: Machine | None, tab: int) -> None:
    sys.setswitchinterval(_TURN_SECONDS)
    app = KilnApp(paper, tab)

    async def run_until_signalled() -> None:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, app.exit)
        await app.run_async()

    try:
        asyncio.run(run_until_signalled())
    finally:
        app.jobs.cancel_and_wait()
    if app.bug:
        raise app.bug
    if app.return_code:
        raise SystemExit(app.return_code)
