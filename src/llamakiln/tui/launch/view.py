"""The tab's layout, and keeping it in step with the chosen profile."""

import time
from dataclasses import dataclass
from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.timer import Timer
from textual.widgets import OptionList, Static

from llamakiln.findings import Finding, KilnError, note, worst_first
from llamakiln.launch.fit import Outlook, outlook_of, released
from llamakiln.launch.run import prepare
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Estimate
from llamakiln.profiles.profile import Profile, argv_of, env_of, lifted, shell_line
from llamakiln.profiles.saved import list_profiles
from llamakiln.profiles.secrets import put_away_secrets, split_secrets
from llamakiln.server.servers import list_servers
from llamakiln.server.supervisor.records import Server
from llamakiln.tui.background import failures_to
from llamakiln.tui.launch import panes
from llamakiln.tui.launch.drafts import Drafts
from llamakiln.tui.launch.form import ProfileForm
from llamakiln.tui.launch.panes import LEGEND, MemoryBars
from llamakiln.tui.launch.rows import rows_for
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.text import command_text, finding_text, literal
from llamakiln.tui.widgets.findings import EmptyState, Entry, FindingsView
from llamakiln.views.memory import basis

_SETTLE_SECONDS = 0.3
"""The checks run programs, so they wait for the keys to stop."""
_CARDS_FRESH_SECONDS = 3.0
_THREE_COLUMNS, _ROOM_FOR_EVERY_ROW = 140, 48
_FIRST_STEPS = (
    ("n", "Make one for a model, fitted to this machine"),
    ("i", "Import your own command or script"),
)


@dataclass(frozen=True)
class Checked:
    outlook: Outlook
    findings: tuple[Finding, ...]
    command: str


class ProfileView(KilnTab):
    FOCUS = "#profiles"

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.drafts = Drafts()
        self.name_shown = ""
        self.running: dict[str, Server] = {}
        self.outlook = Outlook()
        self.checked: Checked | None = None
        self.remarks: list[Entry] = []
        """What the latest action has to say, shown above the checks."""
        self.progress: Entry | None = None
        self._cards: tuple[float, Machine] | None = None
        self._settling: Timer | None = None
        self._list, self.form = panes.ProfileList("profiles"), ProfileForm("form")
        self._bars, self._checks = MemoryBars(), FindingsView()

    def compose(self) -> ComposeResult:
        yield EmptyState("No profiles yet.", _FIRST_STEPS)
        with Vertical(id="launch-panes"):
            with Horizontal(id="launch-top"):
                yield _titled(Vertical(self._list, id="profiles-pane"), "Profiles")
                yield _titled(Vertical(self.form, Static(id="broken"), id="form-pane"), "")
                with Vertical(id="launch-side"):
                    yield _titled(
                        VerticalScroll(Static(id="command"), id="command-pane"), "Command"
                    )
                    yield _titled(
                        VerticalScroll(Static(id="actual"), id="actual-pane"), "Last launch"
                    )
            yield _titled(VerticalScroll(self._bars, id="memory-pane"), "Memory")
            yield _titled(VerticalScroll(self._checks, id="checks-pane"), "Checks")

    def on_mount(self) -> None:
        self.query_one("#launch-panes").display = self.query_one(EmptyState).display = False
        self.query_one("#checks-pane").border_subtitle = "v shows them in full"

    def on_resize(self) -> None:
        self._share_room()

    def _share_room(self) -> None:
        width, height = self.app.size
        self.set_class(height >= _ROOM_FOR_EVERY_ROW, "-roomy")
        self.set_class(width >= _THREE_COLUMNS, "-three-columns")
        self.query_one("#profiles-pane").styles.width = self._list.width_within(width)

    def shown(self) -> None:
        self.reload()

    def hidden(self) -> None:
        if self._settling:
            self._settling.stop()

    def machine_changed(self) -> None:
        self._cards = None
        if self.display:
            self.redraw()

    @property
    def profile(self) -> Profile | None:
        return self.drafts.get(self.name_shown)

    def machine_now(self, name: str, *, fresh: bool = True) -> Machine:
        """With the memory that a profile's server would find. `fresh` asks the driver again."""
        if self.machine.from_file:
            return self.machine
        if fresh and (not self._cards or time.monotonic() > self._cards[0] + _CARDS_FRESH_SECONDS):
            self._cards = time.monotonic(), detect_gpus()
        machine = self._cards[1] if self._cards else self.machine
        run = self.running[name].run if name in self.running else None
        return released(machine, run.peak_gpu_bytes, run.peak_host_bytes or 0) if run else machine

    def reload(self) -> None:
        def loaded(found: tuple[Any, list[Server]]) -> None:
            self.drafts.read(*found[0])
            self.running = {server.profile: server for server in found[1] if server.alive}
            latest_first = sorted(found[1], key=lambda one: (one.alive, one.run.started))[::-1]
            names = self.drafts.names
            wanted = (self.name_shown, *(server.profile for server in latest_first), *names)
            self.select(next((name for name in wanted if name in names), ""))

        self.work(lambda: (list_profiles(), list_servers(ended=True)), loaded, latest=LOADING)

    def select(self, name: str) -> None:
        if name != self.name_shown:
            self.name_shown, self.outlook, self.remarks = name, Outlook(), []
            self._checks.show([self.progress or ("note", "Checking…")])
        body, empty = self.query_one("#launch-panes"), self.query_one(EmptyState)
        changed = body.display != bool(name)
        body.display, empty.display = bool(name), not name
        if changed and self.display:
            self.action_home_focus()
        self.redraw()

    def saved(self, name: str, profile: Profile) -> None:
        self.drafts.settle(name, profile)
        self.select(name)

    def on_option_list_option_highlighted(self, moved: OptionList.OptionHighlighted) -> None:
        if moved.option_list is self._list:
            self.select(self._list.names[moved.option_index])

    def change(self, **typed: Any) -> None:
        if profile := self.profile:
            self.adopt(profile, typed)

    def adopt(self, profile: Profile, typed: dict[str, Any] | None = None) -> None:
        """Make this the shown profile's draft. A secret in it is put away at once."""
        with failures_to(self.report):
            profile = lifted(profile.changed(**(typed or {})))
            if split_secrets(profile)[0] != profile:
                profile = put_away_secrets(self.name_shown, profile)
            self.drafts.put(self.name_shown, profile)
            self.remarks = []
            self.redraw()

    def redraw(self) -> None:
        name, profile = self.name_shown, self.profile
        self.checked = None
        self._list.show(self.drafts, self.running, name)
        self._share_room()
        pane = self.query_one("#form-pane")
        pane.border_title = literal(name)
        pane.border_subtitle = "edited: s saves, u undoes" if name in self.drafts.unsaved else ""
        broken = self.drafts.broken.get(name)
        self.form.display, self.query_one("#broken").display = not broken, bool(broken)
        if self._settling:
            self._settling.stop()
        if not profile:
            self._show_broken(broken)
            return
        self.work(
            lambda: outlook_of(profile, self.machine_now(name, fresh=False), probe=False),
            lambda outlook: self._show_outlook(profile, outlook),
            latest="outlook",
        )
        if self.display:
            self._settling = self.set_timer(_SETTLE_SECONDS, lambda: self._check(name, profile))

    def _show_broken(self, finding: Finding | None) -> None:
        self.query_one("#broken", Static).update(finding_text(finding) if finding else "")
        self.query_one("#command", Static).update("")
        self.query_one("#actual", Static).update("")
        self._show_memory(None, "")
        self._checks.show([("error", "This profile cannot be read. o opens its file to mend it.")])

    def _show_outlook(self, profile: Profile, outlook: Outlook) -> None:
        if profile != self.profile:
            return
        self.outlook, estimate, measurement = outlook, outlook.estimate, outlook.measurement
        self.form.show(rows_for(profile, outlook, self.machine))
        self._show_memory(estimate, outlook.problem.message if outlook.problem else "")
        actual = panes.comparison(measurement) if measurement else "Not measured yet."
        _update(self.query_one("#actual", Static), actual)

    def _show_memory(self, estimate: Estimate | None, instead: str) -> None:
        self._bars.show(estimate, instead)
        pane = self.query_one("#memory-pane")
        title = f"Memory ({basis(estimate)})" if estimate else "Memory"
        if pane.border_title != title:
            pane.border_title, pane.border_subtitle = title, LEGEND if estimate else ""

    def _check(self, name: str, profile: Profile) -> None:
        def done(checked: Checked) -> None:
            if (name, profile) == (self.name_shown, self.profile):
                self.checked = checked
                self._show_outlook(profile, checked.outlook)
                self.query_one("#command", Static).update(command_text(checked.command))
                self.show_checks()

        self.work(lambda: self.check_now(name, profile), done, latest="checks")

    def check_now(self, name: str, profile: Profile) -> Checked:
        machine = self.machine_now(name)
        outlook = outlook_of(profile, machine, probe=True)
        command = shell_line("llama-server", argv_of(profile), env_of(profile))
        own = outlook.estimate.findings if outlook.estimate else [*filter(None, [outlook.problem])]
        if machine.from_file:
            paper = note("on-paper", f"{machine.name} is on paper: only memory is checked.")
            return Checked(outlook, worst_first([*own, paper]), command)
        try:
            prepared = prepare(name, profile, machine=machine)
        except KilnError as failure:
            return Checked(outlook, worst_first([*failure.findings, *own]), command)
        its_own = ("port-in-use", "already-running") if name in self.running else ()
        found = (finding for finding in prepared.findings if finding.cause not in its_own)
        return Checked(outlook, worst_first(found), prepared.launch.command)

    def show_checks(self) -> None:
        found = panes.verdict(self.checked.findings, self.ready_line()) if self.checked else []
        self._checks.show([self.progress] if self.progress else [*self.remarks, *found])

    def ready_line(self) -> str:
        if server := self.running.get(self.name_shown):
            return f"Running at {server.url}. Press 5 to watch it, or x to stop it."
        return "It fits." if self.machine.from_file else "Ready. Press l to launch it."


def _titled(pane: Vertical | VerticalScroll, title: str) -> Vertical | VerticalScroll:
    pane.border_title = title
    pane.can_focus = pane.id in ("checks-pane", "memory-pane", "command-pane")
    return pane.add_class("pane")


def _update(static: Static, content: Any) -> None:
    """Even an unchanged text would lay the whole screen out again."""
    if static.content != content:
        static.update(content)
