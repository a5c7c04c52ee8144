"""The Monitor: one server's work and the cards' state, and the keys that act on them."""

import asyncio
import threading
import time
from dataclasses import replace
from functools import partial

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.timer import Timer

from llamakiln.findings import Cancelled, Finding, KilnError
from llamakiln.machine.model import Machine
from llamakiln.monitor.endpoints import (
    Endpoint,
    endpoint_at,
    identified,
    other_endpoints,
    own_endpoint,
)
from llamakiln.monitor.sample import Sample, Timeline
from llamakiln.monitor.watch import TEST_PROMPT, send_prompt
from llamakiln.server import history, servers
from llamakiln.server.history import get_server
from llamakiln.toolbox.text import counted, without_credentials
from llamakiln.tui.background import in_thread
from llamakiln.tui.dialogs import StopOnQuit
from llamakiln.tui.keys import spare_key
from llamakiln.tui.messages import ServersChanged
from llamakiln.tui.monitor.charts import STEPS
from llamakiln.tui.monitor.dashboard import Dashboard
from llamakiln.tui.monitor.history import History
from llamakiln.tui.monitor.session import Known, Session, every_choice, identity, our_servers
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.widgets.cards import Cards
from llamakiln.tui.widgets.findings import EmptyState, Entry

_LOOK_AGAIN_SECONDS = 3
_WATCHED_UNSEEN_SECONDS = 300
"""So that a look at another tab leaves no gap in the charts."""
_RUNS_SHOWN = 200
_FIRST_STEPS = (
    ("4", "Launch a profile"),
    ("a", "Watch a server at an address"),
    ("h", "Show past runs"),
)


class MonitorTab(KilnTab):
    HELP = (
        "Rates are tokens over the time spent making them, for all clients together. Charts start "
        "at zero: a line is zero, a gap is unknown, and so is a question mark. In a card's bar, ▆ "
        "is this server's memory and ▄ is others'. Watching pauses after 5 minutes on other tabs."
    )
    BINDINGS = [
        Binding("e", "explain", "Explain", tooltip="Explain the failure, with its fixes"),
        Binding("R", "go_back", "Roll back", tooltip="Launch it on the last build that worked"),
        Binding("l", "start", "Launch", tooltip="Launch it again"),
        Binding("t", "test", "Test", tooltip="Send a test prompt"),
        Binding("x", "stop", "Stop", tooltip="Stop the server"),
        Binding(
            "c", "connect", "Copy address", tooltip="Show how to use it, with each part to copy"
        ),
        Binding("o", "enlarge('log')", "Open log", tooltip="Enlarge the log, or put it back"),
        Binding("S", "switch", "Switch", tooltip="Watch another server or model"),
        spare_key("p", "prompt", "Prompt", "Send a prompt of your own"),
        spare_key("h", "history", "History", "Show past runs"),
        spare_key("z", "enlarge('requests')", "Enlarge requests", "Enlarge the recent requests"),
        spare_key("slash", "search", "Search", "Search the log"),
        spare_key("a", "attach", "Add a server", "Watch a server at an address"),
        spare_key("plus,equals_sign", "zoom(-1)", "Zoom in", "Zoom in on the last minutes"),
        spare_key("minus", "zoom(1)", "Zoom out", "Zoom out to hours"),
        spare_key("K", "key", "Key", "Give the server's API key"),
        spare_key("Z", "let_sleep", "Sleep", "Let a remote server sleep"),
        Binding("escape", "enlarge('')", show=False),
    ]

    def __init__(self, machine: Machine, id: str) -> None:
        super().__init__(machine, id)
        self.session: Session | None = None
        self._endpoint: Endpoint | None = None
        self._attached: list[Endpoint] = []
        self._timelines: dict[object, Timeline] = {}
        self._newest_seen = 0.0
        self._good_build: str | None = None
        self._shown_state: object = None
        self._timer: Timer | None = None
        self._dashboard = Dashboard()
        self._empty = EmptyState("No server of llamakiln's is running.", _FIRST_STEPS)
        self._cards = Cards(machine)
        self._no_server = Vertical(self._empty, self._cards, id="no-server")

    def compose(self) -> ComposeResult:
        self._dashboard.display = False
        yield self._no_server
        yield self._dashboard

    def on_mount(self) -> None:
        self.machine_changed()

    def machine_changed(self) -> None:
        self._cards.show_machine(self.machine)

    def _show_dashboard(self, is_watching: bool) -> None:
        self._dashboard.display, self._no_server.display = is_watching, not is_watching
        if is_watching or not self.display:
            self._cards.stop()
        else:
            self._cards.start()

    def shown(self) -> None:
        self._replace_timer(self.set_interval(_LOOK_AGAIN_SECONDS, self._look_if_down))
        if self._endpoint is None:
            self._show_dashboard(False)
            self._say_nothing_runs([])
        elif not self.session or self.session.stopped:
            self.watch_endpoint(self._endpoint)
        elif self.session.latest:
            self._show(self.session, self.session.latest)
        self._look()

    def hidden(self) -> None:
        self._dashboard.enlarge("")
        self._cards.stop()
        session = self.session
        self._replace_timer(
            self.set_timer(_WATCHED_UNSEEN_SECONDS, session.stop) if session else None
        )

    def select(self, name: str) -> bool:
        server = get_server(name)
        if server and not (self._endpoint and self._endpoint.profile == name):
            self.watch_endpoint(own_endpoint(server))
        self._newest_seen = time.time()
        return server is not None

    async def loaded(self) -> None:
        while self.session and not (self._shown_state or self.session.stopped):
            await asyncio.sleep(0.02)

    def _replace_timer(self, timer: Timer | None) -> None:
        if self._timer:
            self._timer.stop()
        self._timer = timer

    def on_unmount(self) -> None:
        self._dashboard.answer.cancel.set()
        if self.session:
            self.session.stop()

    def _look_if_down(self) -> None:
        latest = self.session and self.session.latest
        if self._endpoint is None or (latest and latest.state == "down"):
            self.work(our_servers, self._turn_to_newest, latest="look")

    def _look(self) -> None:
        if not self.machine.from_file:
            self.work(our_servers, self._turn_to_newest, latest="look")
            if self._endpoint is None:
                self.work(other_endpoints, self._say_nothing_runs)

    def _turn_to_newest(self, ours: list[Known]) -> None:
        """A server that has started since the last look is the one that people want to see."""
        if ours and ours[0].started > self._newest_seen and not self.machine.from_file:
            self._newest_seen = max(known.started for known in ours)
            if not self._endpoint or self._endpoint.profile != ours[0].endpoint.profile:
                self.watch_endpoint(ours[0].endpoint)

    def _say_nothing_runs(self, others: list[Endpoint]) -> None:
        watch = ("S", f"Watch {counted(len(others), 'other llama-server')} found on this machine")
        self._empty.show((watch, *_FIRST_STEPS) if others else _FIRST_STEPS)

    def watch_endpoint(self, endpoint: Endpoint) -> None:
        if self.session:
            self.session.stop()
        self._endpoint, self._shown_state = endpoint, None
        if not self.display:
            return
        dashboard = self._dashboard
        self._show_dashboard(True)
        dashboard.log_view.clear()
        timeline = self._timelines.setdefault(identity(endpoint), Timeline())
        self.session = Session(endpoint, timeline, self, dashboard.log_view.feed)

    def on_session_sampled(self, message: Session.Sampled) -> None:
        session, sample = message.session, message.sample
        if session is self.session:
            if session.quiet_seconds is not None:
                self._dashboard.zoom_to_show(session.quiet_seconds)
                session.quiet_seconds = None
            session.timeline.add(sample)
            if self.display:
                self._show(session, sample)

    def _show(self, session: Session, sample: Sample) -> None:
        server = session.server
        condition = sample.state == "down", server and server.state, bool(session.failure)
        if condition != self._shown_state:
            self._shown_state, self._good_build = condition, None
            self.refresh_bindings()
            self.tell_app(ServersChanged())
            if server and server.state == "failed":
                good = partial(history.last_good_build, server.profile, server.build)
                self.work(good, self._offer_build, latest="good")
        self._dashboard.show(session, sample, self._keys_on_offer(session, sample))

    def on_session_ended(self, message: Session.Ended) -> None:
        if not isinstance(message.failure, KilnError):
            raise message.failure
        if message.session is self.session:
            self.session = self._endpoint = None
            self._show_dashboard(False)
            self.report(message.failure)

    def _offer_build(self, build: str | None) -> None:
        self._good_build = build
        self.refresh_bindings()

    def _keys_on_offer(self, session: Session, sample: Sample) -> list[Entry]:
        keys = ["e explains it"] if session.failure else []
        if self._good_build:
            keys.append(f"R launches it on {self._good_build}, where it last worked")
        if self.is_possible("start"):
            keys.append("l launches it again")
        if any(finding.cause == "key-needed" for finding in sample.findings):
            keys.append("K asks for the key")
        if session.server and sample.state == "idle" and not sample.requests:
            keys.append("Ready: c shows how to use it, and t sends a test prompt")
        return [("note", " · ".join(keys))] if keys else []

    def is_possible(self, action: str) -> bool:
        session = self.session
        if session is None:
            return action in ("switch", "attach", "history", "home_focus", "menu")
        alive = bool(session.server and session.server.alive)
        answers = bool(session.latest and session.latest.state != "down")
        return {
            "test": answers,
            "prompt": answers,
            "connect": answers,
            "stop": alive,
            "start": bool(session.endpoint.profile and session.latest) and not alive,
            "explain": session.failure is not None,
            "go_back": self._good_build is not None,
            "let_sleep": session.endpoint.sleeps is None,
        }.get(action, True)

    def action_test(self, prompt: str = TEST_PROMPT) -> None:
        if not (prompt and self.session and self.session.watch and self.session.latest):
            return
        view = self._dashboard.answer
        cancel = view.begin(prompt)
        self._dashboard.enlarge("answer")
        watch, latest = self.session.watch, self.session.latest

        def failed(failure: KilnError) -> None:
            if isinstance(failure, Cancelled):
                return
            self._dashboard.enlarge("")
            if failure.finding.cause == "server-unreachable":  # the dashboard is about to say why
                self.tell("The server went away before it had answered.", "error")
            else:
                self.report(failure)

        ask = partial(send_prompt, watch, latest, prompt, partial(view.add, cancel), cancel)
        self.work(ask, view.finish, failed, latest="answer")

    def action_prompt(self) -> None:
        self.ask("Send a prompt", self.action_test, hint="Neither it nor its answer is kept.")

    def action_connect(self) -> None:
        from llamakiln.launch.connecting import connection_to
        from llamakiln.tui.monitor.connect import Connect

        assert self.session
        if server := self.session.server:
            member = self.session.latest.model if self.session.latest else None
            self.work(partial(connection_to, server, member), lambda how: self.open(Connect(how)))
        else:  # of another's server, only the address is known
            endpoint = f"{without_credentials(self.session.endpoint.url)}/v1"
            self.copy(endpoint, f"Copied {endpoint}")

    def action_enlarge(self, pane: str) -> None:
        self._dashboard.enlarge("" if self._dashboard.has_class(f"-{pane}") else pane)
        if self._dashboard.has_class("-log"):
            self._dashboard.log_view.focus()
        else:
            self.focus()

    def action_search(self) -> None:
        self._dashboard.enlarge("log")
        self._dashboard.log_view.action_search()

    def action_zoom(self, by: int) -> None:
        place = STEPS.index(self._dashboard.step) + by
        self._dashboard.step = STEPS[min(max(place, 0), len(STEPS) - 1)]
        self._dashboard.redraw()

    def action_switch(self) -> None:
        def offer(found: list[tuple[str, Endpoint]]) -> None:
            if not found:
                return self.action_attach()
            options: list[tuple[str, Endpoint | str]] = [*found, ("An address…", "address")]
            return self.choose("Watch", options, chosen)

        def chosen(endpoint: Endpoint | str) -> None:
            if isinstance(endpoint, Endpoint):
                self.watch_endpoint(endpoint)
            else:
                self.action_attach()

        models = self.session.watch.models if self.session and self.session.watch else ()
        self.work(partial(every_choice, self._attached, self._endpoint, models), offer)

    def action_attach(self) -> None:
        def attach(typed: str) -> None:
            self.work(lambda: identified(endpoint_at(typed)), self._remember)

        hint = "A port on this machine, HOST:PORT or a URL. It asks for a key if one is needed."
        self.ask("Watch a server at an address", attach, hint=hint, check=endpoint_at)

    def _remember(self, endpoint: Endpoint) -> None:
        if not (endpoint.profile or endpoint.process):
            others = (each for each in self._attached if each.url != endpoint.url)
            self._attached = [*others, endpoint]
        self.watch_endpoint(endpoint)

    def action_key(self) -> None:
        def use(key: str) -> None:
            assert self._endpoint
            self._remember(replace(self._endpoint, api_key=key or None))

        self.ask("API key", use, hint="It is kept until you quit, and never saved.", password=True)

    def action_let_sleep(self) -> None:
        assert self._endpoint
        self._remember(replace(self._endpoint, sleeps=True))

    def action_history(self) -> None:
        self.work(
            partial(history.runs, limit=_RUNS_SHOWN),
            lambda runs: self.app.push_screen(History(runs)),
        )

    def action_stop(self) -> None:
        assert self.session
        if server := self.session.server:
            question = f"Stop {server.profile}? Requests in flight are lost."
            self.confirm(question, "Stop it", lambda: self.work(partial(servers.stop, server)))

    def action_explain(self) -> None:
        from llamakiln.advice.servers import advise_server

        assert self.session
        if (failure := self.session.failure) and (profile := self.session.endpoint.profile):
            advise = partial(advise_server, profile, None, failure)
            self.work(advise, self.report)

    def action_go_back(self) -> None:
        self.action_start(self._good_build)

    def action_start(self, build: str | None = None) -> None:
        from llamakiln.launch.run import launch
        from llamakiln.store.builds import get_build

        assert self.session
        profile = self.session.endpoint.profile or ""

        def start(cancel: threading.Event) -> tuple[Finding, ...]:
            chosen = get_build(build) if build else None
            return launch(profile, build=chosen, cancel=cancel).findings

        self.tell(f"Launching {profile}{f' on {build}, for this once' if build else ''}…")
        self.long_work(f"launching {profile}", start, self.warn_of)

    async def before_quit(self) -> bool:
        running = await in_thread(servers.list_servers)
        if not running:
            return True
        stop = await self.app.push_screen_wait(StopOnQuit([each.profile for each in running]))
        for server in running if stop else ():
            self.tell(f"Stopping {server.profile}…")
            try:
                await in_thread(partial(servers.stop, server))
            except KilnError as failure:
                self.report(failure)
                return False
        return stop is not None
