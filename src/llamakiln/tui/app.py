"""The app: five tabs, from the machine to its tokens, and what they tell each other.

The first frame needs Textual alone. The core, each tab and its styles are read when first used.
"""

from __future__ import annotations

import asyncio
import gc
import signal
import sys
from typing import TYPE_CHECKING, cast

from textual import events
from textual.app import ComposeResult, ScreenStackError
from textual.binding import Binding
from textual.containers import Container
from textual.css.query import NoMatches
from textual.widget import Widget
from textual.widgets import Static
from textual.worker import WorkerFailed

from llamakiln import paths
from llamakiln.tui import themes
from llamakiln.tui.background import Working, WorkingApp, failures_to, in_thread
from llamakiln.tui.keys import KeyBar
from llamakiln.tui.messages import (
    AddKernels,
    Detected,
    GoTo,
    RebuildLike,
    SetStatus,
    ShowFailure,
    StoreChanged,
    TakeFix,
)
from llamakiln.tui.tab_bar import TABS, TabBar

if TYPE_CHECKING:
    from collections.abc import Mapping

    from textual.actions import ActionParseResult
    from textual.dom import DOMNode
    from textual.notifications import SeverityLevel

    from llamakiln.findings import Finding, Fix
    from llamakiln.machine.model import Machine
    from llamakiln.tui.compile.tab import CompileTab
    from llamakiln.tui.server_status import ServerStatus
    from llamakiln.tui.tab import KilnTab

_STYLES = paths.bundled("styles")
_SHARED_STYLES = ("widgets", "dialogs", "failure", "experiments")
_MOVES = {"j": "down", "k": "up"}
_TURN_SECONDS = 0.0005
"""A key waits for a busy thread's turn to end at every step from reading it to drawing."""


class KilnApp(WorkingApp, Working):
    TITLE = "llamakiln"
    CSS_PATH = _STYLES / "app.tcss"
    ENABLE_COMMAND_PALETTE = False  # Textual's own falls over keys that arrive together
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (32, "-tall")]
    BINDINGS = [
        *(Binding(str(key), f"tab('{name}')", show=False) for key, name in enumerate(TABS, 1)),
        Binding(
            "ctrl+p",
            "palette",
            "Palette",
            tooltip="Find any action by name",
            show=False,
            priority=True,
        ),
        Binding("f2", "explain", "Explain a log file", show=False),
        Binding("f3", "report", "Report a failure", show=False),
        Binding("f4", "change_theme", "Change the theme", show=False),
        Binding("question_mark,f1", "help", "Help"),
        Binding("q,ctrl+c", "quit", "Quit"),
        Binding("ctrl+q", "quit", show=False, priority=True),
    ]

    machine: Machine
    servers: ServerStatus
    """Both are set before any tab exists."""

    def __init__(self, described: Machine | None = None, tab: int | None = None) -> None:
        super().__init__()
        self.active = TABS[tab - 1] if tab else ""
        self.tabs: dict[str, KilnTab] = {}
        self._just_built: str | None = None
        """A build that the Builds tab has yet to put its cursor on."""
        self._described = described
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

    async def on_event(self, event: events.Event) -> None:
        """Not as bindings, which would act after the keys that were typed next."""
        if isinstance(event, events.Key) and event.key in _MOVES and not event.is_forwarded:
            is_a_letter = self.focused and self.focused.check_consume_key(event.key, event.key)
            event = event if is_a_letter else events.Key(_MOVES[event.key], None)
        await super().on_event(event)

    async def run_action(
        self,
        action: str | ActionParseResult,
        default_namespace: DOMNode | None = None,
        namespaces: Mapping[str, DOMNode] | None = None,
    ) -> bool:
        """A key that was typed before a dialog opened must not act on it while it is half made."""
        if isinstance(default_namespace, Widget) and not default_namespace.is_mounted:
            return False
        return await super().run_action(action, default_namespace, namespaces)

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
        self.machine = self._described or await in_thread(_detect)
        from llamakiln.tui.opening import first_tab, tabs_with_work
        from llamakiln.tui.server_status import ServerStatus

        first, working = "machine", []
        with failures_to(lambda _: None):  # the tab that cannot read its files will say so
            working = await in_thread(lambda: tabs_with_work(self.machine))
            first = self.active or await in_thread(lambda: first_tab(self.machine))
        self.servers = ServerStatus(self.machine)
        await self.screen_stack[0].mount(self.servers)
        await self.screen_stack[0].query_one("#detecting").remove()
        self._detected.set()
        await self.show_tab(self.active or first)
        for name in working:
            await self.tab(name)
        await self._greet()

    async def _greet(self) -> None:
        from llamakiln.tui.fixes import with_keys

        for news in await in_thread(lambda: _since_last_time(self.machine)):
            if news.cause == "server-running" and self.active == "monitor":
                continue
            severity: SeverityLevel = "information" if news.severity == "note" else "warning"
            self.tell(f"{news.message} {with_keys(news.fix)}", severity)

    async def tab(self, name: str) -> KilnTab:
        """The tab, made if need be, without showing it."""
        await self._detected.wait()
        async with self._mounting:
            if name not in self.tabs:
                tab = (await in_thread(lambda: _tab_class(name)))(self.machine, id=f"{name}-tab")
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

    def _handle_exception(self, error: Exception) -> None:
        """Quitting takes the widgets away from whatever was still being drawn or typed."""
        cause = error.error if isinstance(error, WorkerFailed) else error
        is_closing = self._exit or not self.is_running
        if not (is_closing and isinstance(cause, NoMatches | ScreenStackError)):
            super()._handle_exception(error)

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
            self.servers.watched = name == "monitor"
            self.servers.look()
            if name == "builds" and self._just_built:
                tab.select(self._just_built)
                self._just_built = None
        return tab

    async def action_tab(self, name: str) -> None:
        if self._detected.is_set():
            self.clear_notifications()  # they speak of the tab that is being left
            await self.show_tab(name)
        else:
            self.active = self.screen_stack[0].query_one(TabBar).active = name

    def on_set_status(self, message: SetStatus) -> None:
        for bar in self.screen_stack[0].query(TabBar):
            bar.set_status(message.about, message.text)

    def on_go_to(self, message: GoTo) -> None:
        async def go() -> None:
            tab = await self.show_tab(message.tab)
            if message.then_press:
                await tab.loaded()
                self.simulate_key(message.then_press)

        self.run_worker(go())

    def on_servers_changed(self) -> None:
        self.servers.look()

    def on_store_changed(self, message: StoreChanged) -> None:
        self._just_built = message.built or self._just_built
        if tab := self.tabs.get(self.active):
            tab.reload()

    def on_detected(self, message: Detected) -> None:
        self.machine = message.machine
        for tab in self.tabs.values():
            tab.machine = message.machine
            tab.machine_changed()

    def on_show_failure(self, message: ShowFailure) -> None:
        from llamakiln.findings import Cancelled
        from llamakiln.tui.failure import FailureScreen

        if isinstance(message.failure, Cancelled):
            self.tell(message.failure.finding.message)
        else:
            self.push_screen(FailureScreen(message.failure, self.machine))

    def on_rebuild_like(self, message: RebuildLike) -> None:
        async def open_recipe() -> None:
            cast("CompileTab", await self.show_tab("compile")).start_from(message.build)

        self.run_worker(open_recipe())

    def on_add_kernels(self, message: AddKernels) -> None:
        async def start() -> None:
            tab = cast("CompileTab", await self.show_tab("compile"))
            tab.replace_build(message.old, message.choices)

        self.run_worker(start())

    def on_take_fix(self, message: TakeFix) -> None:
        self.run_worker(self._take(message.fix))

    async def _take(self, fix: Fix) -> None:
        """Go where the fix is made, and press its key."""
        from llamakiln.advice.fixes import Rebuild
        from llamakiln.tui.fixes import place_of

        if isinstance(fix, Rebuild):
            cast("CompileTab", await self.show_tab("compile")).build_with(fix)
        elif place := place_of(fix):
            if place.tab:
                tab = await self.show_tab(place.tab)
                await tab.loaded()
                is_listed = fix.subject and fix.action != "get-model"
                if is_listed and not tab.select(fix.subject):
                    return  # the key would act on another
                await tab.loaded()
                tab.take(fix)
            if place.key:
                self.simulate_key(place.key)

    async def action_explain(self) -> None:
        from llamakiln.tui.failure import explain_a_log

        if self.active in self.tabs:
            explain_a_log(self.tabs[self.active], self.machine)

    async def action_report(self) -> None:
        from llamakiln.tui.failure import choose_and_report

        if self.active in self.tabs:
            choose_and_report(self.tabs[self.active], self.machine)

    def action_palette(self) -> None:
        from llamakiln.tui.palette import Palette, Run

        def chosen(run: Run | None) -> None:
            if run:
                self.run_worker(run())

        if self._detected.is_set() and not isinstance(self.screen, Palette):
            self.push_screen(Palette(self.screen), chosen)

    def action_change_theme(self) -> None:
        from llamakiln.tui.dialogs import Find

        def change(name: str | None) -> None:
            self.theme = name or self.theme

        ours_first = sorted(self.available_themes, key=lambda name: ("kiln" not in name, name))
        self.push_screen(Find.by_name("Change the theme", ours_first), change)

    def action_help(self) -> None:
        from llamakiln.tui.help import HelpScreen

        if not isinstance(self.screen, HelpScreen):
            self.push_screen(HelpScreen(self.screen))

    async def action_quit(self) -> None:
        if not self._quitting:
            self._quitting = True
            self.run_worker(self._quit_if_agreed())

    async def _quit_if_agreed(self) -> None:
        try:
            if not self._detected.is_set() or await self._may_quit():
                self.exit()
        finally:
            self._quitting = False

    async def _may_quit(self) -> bool:
        from llamakiln.server.servers import list_servers
        from llamakiln.toolbox.text import listed
        from llamakiln.tui.dialogs import Confirm, StopOnQuit

        to_stop = [job for job in self.jobs if job.leave]
        if to_stop:
            stop = await self.push_screen_wait(StopOnQuit([job.title for job in to_stop]))
            if stop is None:
                return False
            to_stop = to_stop if stop else []
        if running := [job.title for job in self.jobs if job.asks_before_quit and not job.leave]:
            question = f"Still under way: {listed(running)}. Quitting cancels it."
            if not await self.push_screen_wait(Confirm(question, "Cancel it and quit")):
                return False
        if await in_thread(list_servers):
            await self.tab("monitor")  # which asks whether to leave them running
        for name in TABS:
            if name in self.tabs and not await self.tabs[name].before_quit():
                return False
        for job in to_stop:
            job.cancel.set()
        return True


def _detect() -> Machine:
    from llamakiln.machine.detect import detect

    return detect()


def _tab_class(name: str) -> type[KilnTab]:
    from llamakiln.tui.tab import tab_class

    return tab_class(name)


def _since_last_time(machine: Machine) -> list[Finding]:
    from llamakiln.housekeeping.changes import since_last_time

    return since_last_time(machine)


def run_app(described: Machine | None, tab: int | None) -> None:
    sys.setswitchinterval(_TURN_SECONDS)
    app = KilnApp(described, tab)

    async def run_until_signalled() -> None:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, app.exit)
        await app.run_async()

    try:
        asyncio.run(run_until_signalled())
    finally:
        app.cancel_jobs_and_wait()
    if app.bug:
        raise app.bug
    if app.return_code:
        raise SystemExit(app.return_code)
