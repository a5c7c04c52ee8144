"""The profiles, the chosen one's memory and checks, and all that can be done with it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.timer import Timer
from textual.widgets import OptionList, Static

from llamakiln.findings import Finding, Fix, KilnError, errors_in
from llamakiln.fitting.choosing import Fit
from llamakiln.fitting.files import downloaded_model
from llamakiln.fitting.holders import machine_for
from llamakiln.housekeeping.profiles import check_removable
from llamakiln.housekeeping.profiles import remove as remove_profile
from llamakiln.launch.checking import is_doubtful
from llamakiln.launch.editing import edits_from
from llamakiln.launch.fit import FitChoice, fit_choices
from llamakiln.launch.getting import Got, with_model
from llamakiln.launch.preview import Outlook, Preview, outlook_of, preview
from llamakiln.launch.run import Started, launch
from llamakiln.llamacpp import options
from llamakiln.machine.model import Machine
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.saved import (
    duplicate_profile,
    edit_profile,
    list_profiles,
    profile_names,
    profile_path,
    profile_text,
    save_text,
    set_keys,
)
from llamakiln.server.servers import list_servers, stop_named
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.text import listed
from llamakiln.transfer.exporting import Export, export_saved
from llamakiln.tui.background import Job, failures_to, in_thread
from llamakiln.tui.dialogs import Choose, Find, ShowText, TextEditor
from llamakiln.tui.experiments import starting
from llamakiln.tui.keys import spare_key
from llamakiln.tui.launch import fitting, new_profile, panes
from llamakiln.tui.launch.downloads import Downloads
from llamakiln.tui.launch.form import ProfileForm, file_edits
from llamakiln.tui.launch.hub import hub_dialog
from llamakiln.tui.launch.panes import LEGEND, MemoryBars, SpeedLine
from llamakiln.tui.launch.unsaved import UnsavedEdits
from llamakiln.tui.messages import GoTo, ServersChanged, SetStatus
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.text import command_text, finding_text, lines, literal, marked, with_tilde
from llamakiln.tui.widgets.findings import EmptyState, Entry, FindingsView
from llamakiln.views.memory import basis, summary

_SETTLE_SECONDS = 0.3
"""The checks run programs, so they wait for the keys to stop."""
_THREE_COLUMNS, _ROOM_FOR_EVERY_ROW = 140, 48
_FIRST_STEPS = (
    ("n", "Make one for a model, fitted to this machine"),
    ("g", "Get a model from Hugging Face"),
    ("i", "Import your own command or script"),
)

_NEED_A_PROFILE = {
    "api_key",
    "launch",
    "fit",
    "tune",
    "command",
    "checks",
    "measured",
    "export",
    "duplicate",
}
_COME_AND_GO = ("cancel", "stop", "save", "launch", "fit", "remove")
_EXPORTS = (
    ("A shell script", "script"),
    ("A systemd user unit", "systemd"),
    ("A llama-swap entry", "llama-swap"),
    ("A llama.cpp router preset", "preset"),
)


class LaunchTab(KilnTab):
    HELP = """
        A profile is a saved way to launch a model. The bars show what it would take of the memory
        that is free now: weights and context by llama.cpp's own rules, compute by estimate.

        Under them is its speed for one request, with an empty cache and a fuller one. A figure with
        ~ is forecast, and its likely range is in brackets. Your own runs correct it.

        Fit for me offers the fastest settings, the longest context, and a balance of the two.
        Launching saves your edits, waits for the model to load, and opens the Monitor.
        """
    FOCUS = "#profiles"
    BINDINGS = [
        Binding("l", "launch", "Launch", tooltip="Save and launch"),
        Binding("x", "cancel", "Cancel", tooltip="Cancel the launch"),
        Binding("x", "stop", "Stop", tooltip="Stop its server"),
        Binding("s", "save", "Save", tooltip="Save your edits"),
        Binding("f", "fit", "Fit", tooltip="Fit for me"),
        Binding("n", "new", "New", tooltip="Make a new profile"),
        Binding("X", "stop_download", "Stop download", tooltip="Stop a download"),
        spare_key("g", "get", "Get", "Get a model from Hugging Face"),
        spare_key("i", "import_profile", "Import", "Import a command, script or process"),
        spare_key("c", "command", "Command", "Show and copy the exact command"),
        spare_key("u", "undo", "Undo", "Undo your unsaved edits"),
        spare_key("slash", "find", "Find", "Find a profile by name"),
        spare_key("k", "api_key", "", "Make, type or copy its API key"),
        spare_key("T", "tune", "Tune", "Tune it for speed"),
        spare_key("L", "launch(True)", "", "Launch in spite of the checks"),
        spare_key("v", "checks", "", "Show the checks in full"),
        spare_key("m", "measured", "", "Show predicted beside actual memory"),
        spare_key("e", "export", "Export", "Export the profile"),
        spare_key("d", "duplicate", "Duplicate", "Duplicate the profile"),
        spare_key("o", "open_file", "File", "Edit the profile's file"),
        spare_key("delete", "remove", "Remove", "Remove the profile"),
    ]

    def __init__(self, machine: Machine, id: str) -> None:
        super().__init__(machine, id)
        self.profiles = UnsavedEdits()
        self.name_shown = ""
        self.running: dict[str, Server] = {}
        self.outlook = Outlook()
        self.preview: Preview | None = None
        self.remarks: list[Entry] = []
        """What the latest action has to say, shown above the checks."""
        self.progress: Entry | None = None
        self.launching: Job | None = None
        self._possible: list[bool] = []
        self._labels: dict[str, tuple[str, str | Content]] = {}
        self._last_seen: dict[str, Machine] = {}
        """By profile, what its last checks found: the bars cannot wait for the driver."""
        self._settling: Timer | None = None
        self._list, self.form = panes.ProfileList("profiles"), ProfileForm("form", machine)
        self._downloads = Downloads()
        self._bars, self._speed, self._checks = MemoryBars(), SpeedLine(), FindingsView()

    def compose(self) -> ComposeResult:
        yield self._downloads
        yield EmptyState("No profiles yet.", _FIRST_STEPS)
        with Vertical(id="launch-panes"):
            with Horizontal(id="launch-top"):
                yield _titled(Vertical(self._list, id="profiles-pane"), "Profiles")
                yield _titled(Vertical(self.form, Static(id="broken"), id="form-pane"), "")
                with Vertical(id="launch-side"):
                    for name, title in (("command", "Command"), ("actual", "Last launch")):
                        yield _titled(VerticalScroll(Static(id=name), id=f"{name}-pane"), title)
            yield _titled(VerticalScroll(self._bars, self._speed, id="memory-pane"), "Memory")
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
        self._last_seen = {}
        if self.display:
            self.redraw()

    @property
    def profile(self) -> Profile | None:
        return self.profiles.get(self.name_shown)

    def reload(self) -> None:
        def loaded(found: tuple[Any, list[Server]]) -> None:
            self.profiles.read(*found[0])
            self.running = {server.profile: server for server in found[1] if server.alive}
            latest_first = sorted(found[1], key=lambda one: (one.alive, one.run.started))[::-1]
            names = self.profiles.names
            wanted = (self.name_shown, *(server.profile for server in latest_first), *names)
            self.select(next((name for name in wanted if name in names), ""))

        self._last_seen = {}
        self.work(lambda: (list_profiles(), list_servers(ended=True)), loaded, latest=LOADING)

    def select(self, name: str) -> bool:
        if name and name not in self.profiles.names:
            return False
        if name != self.name_shown:
            self.name_shown, self.outlook, self.remarks = name, Outlook(), []
            self._checks.show([self.progress or ("note", "Checking…")])
        body, empty = self.query_one("#launch-panes"), self.query_one(EmptyState)
        changed = body.display != bool(name)
        body.display, empty.display = bool(name), not name
        if changed and self.display:
            self.action_home_focus()
        self.redraw()
        return True

    def saved(self, name: str, profile: Profile) -> None:
        self.profiles.settle(name, profile)
        self.select(name)

    def on_option_list_option_highlighted(self, moved: OptionList.OptionHighlighted) -> None:
        if moved.option_list is self._list:
            self.select(self._list.names[moved.option_index])

    def _machine_for(self, name: str) -> Machine:
        """From a thread: only a profile's first estimate asks the driver."""
        if name not in self._last_seen:
            self._last_seen[name] = machine_for(name, self.machine)
        return self._last_seen.get(name, self.machine)

    def on_profile_form_edited(self) -> None:
        for edits in self.form.take_edits():
            self.change(edits)

    def change(self, edits: Edits) -> None:
        if self.profile:
            with failures_to(self.report):
                self.profiles.add(self.name_shown, edits)
            self.remarks = []
            self.redraw()

    def take(self, fix: Fix) -> None:
        if fix.action == "edit-profile" and fix.subject:
            self.change(edits_from(fix.known_details))

    def on_profile_form_key_given(self, given: ProfileForm.KeyGiven) -> None:
        name = self.name_shown

        def written(saved: Profile) -> None:
            self.profiles.saved[name] = saved
            self.profiles.add(name, {"api_key_file": saved.api_key_file})
            self.redraw()
            if given.made:
                self.copy(given.key, "Copied the new key")

        def write() -> None:
            self.work(lambda: set_keys(name, given.key.split()), written)

        if self.profiles.saved[name].value("api_key_file"):
            self.confirm("Replace this profile's key? The old one is lost.", "Replace it", write)
        else:
            write()

    def redraw(self) -> None:
        name, profile = self.name_shown, self.profile
        self.preview = None
        self._list.show(self.profiles, self.running, name)
        self._share_room()
        edited = "edited: s saves, u undoes" if name in self.profiles.unsaved else ""
        self._label("#form-pane", name, edited)
        broken = self.profiles.broken.get(name)
        self.form.display, self.query_one("#broken").display = not broken, bool(broken)
        if self._settling:
            self._settling.stop()
        self._refresh_keys()
        if not profile:
            self._show_broken(broken)
            return
        self.form.profile = profile
        self.work(
            lambda: outlook_of(profile, self._machine_for(name), probe=False),
            lambda outlook: self._show_outlook(profile, outlook),
            latest="outlook",
        )
        if self.display:
            self._settling = self.set_timer(_SETTLE_SECONDS, lambda: self._check(name, profile))

    def _show_broken(self, finding: Finding | None) -> None:
        self.query_one("#broken", Static).update(finding_text(finding) if finding else "")
        self.query_one("#command", Static).update("")
        self.query_one("#actual", Static).update("")
        self._show_memory(Outlook())
        self._checks.show([("error", "This profile cannot be read. o opens its file to mend it.")])

    def _show_outlook(self, profile: Profile, outlook: Outlook) -> None:
        if profile != self.profile:
            return
        self.outlook, measurement = outlook, outlook.measurement
        self.form.show(outlook, self.machine)
        self._show_memory(outlook)
        actual = panes.comparison(measurement) if measurement else "Not measured yet."
        _update(self.query_one("#actual", Static), actual)

    def _show_memory(self, outlook: Outlook) -> None:
        estimate = outlook.estimate
        self._bars.show(estimate, outlook.problem.message if outlook.problem else "")
        self._speed.show(outlook.forecast, fits=bool(estimate and estimate.fits))
        title = f"Memory ({basis(estimate)})" if estimate else "Memory"
        self._label("#memory-pane", title, LEGEND if estimate else "")

    def _label(self, selector: str, title: str, subtitle: str | Content) -> None:
        """Only on a change, since even the same words would repaint the pane."""
        if self._labels.get(selector) != (title, subtitle):
            self._labels[selector], pane = (title, subtitle), self.query_one(selector)
            pane.border_title, pane.border_subtitle = literal(title), subtitle

    def _check(self, name: str, profile: Profile) -> None:
        def done(previewed: Preview) -> None:
            if (name, profile) == (self.name_shown, self.profile):
                self.preview, self._last_seen[name] = previewed, previewed.machine
                self._show_outlook(profile, previewed.outlook)
                self.query_one("#command", Static).update(command_text(previewed.command))
                self.show_checks()

        self.work(lambda: preview(name, profile, self.machine), done, latest="checks")

    def show_checks(self) -> None:
        found = self._verdict(self.preview) if self.preview else []
        self._checks.show([self.progress] if self.progress else [*self.remarks, *found])

    def _verdict(self, previewed: Preview) -> list[Entry]:
        """What the checks come to, then what they found, the worst first."""
        findings = [one for one in previewed.findings if one.cause != "already-running"]
        if errors_in(findings):
            return list(findings)
        ready: Entry = ("ok", self.ready_line())
        if is_doubtful(findings) and self.name_shown not in self.running:
            if self.machine.from_file:
                return list(findings)
            ready = ("note", "Press l to launch it all the same.")
        warned = any(finding.severity == "warning" for finding in findings)
        return [*findings, ready] if warned else [ready, *findings]

    def ready_line(self) -> str:
        if server := self.running.get(self.name_shown):
            return f"Running at {server.url}. Press 5 to watch it, or x to stop it."
        return "It fits." if self.machine.from_file else "Ready. Press l to launch it."

    @classmethod
    def palette_entries(cls) -> Iterable[tuple[str, str]]:
        return [
            (f"Launch: Open the profile {name}", f"select({name!r})") for name in profile_names()
        ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "cancel":
            return self.launching is not None
        if action == "stop_download":
            return bool(self._downloads.running)
        if action == "stop":
            return self.name_shown in self.running and not self.launching
        if action in ("save", "undo"):
            return self.name_shown in self.profiles.unsaved
        if action in _NEED_A_PROFILE:
            is_busy = action == "launch" and self.launching
            return self.name_shown in self.profiles.saved and not is_busy
        return bool(self.name_shown) or action not in ("open_file", "remove", "find")

    def _refresh_keys(self) -> None:
        """Only on a change: drawing the key bar holds up the memory bars on every arrow key."""
        possible = [self.check_action(action, ()) for action in _COME_AND_GO]
        if possible != self._possible:
            self._possible = possible
            self.refresh_bindings()

    def on_option_list_option_selected(self) -> None:
        if self.profile:
            self.form.focus()
        else:
            self.action_open_file()

    def action_api_key(self) -> None:
        self.form.choose_key()

    def _made(self, name: str, profile: Profile, findings: Sequence[Finding] = ()) -> None:
        self.saved(name, profile)
        self.remarks = list(findings)
        self.show_checks()

    def action_find(self) -> None:
        self.open(Find("Find a profile", self.profiles.names), self.select)

    def action_select(self, name: str) -> None:
        self.select(name)

    def action_tune(self) -> None:
        edited = self.name_shown in self.profiles.unsaved
        starting.tune(self, self.name_shown, self.profile if edited else None)

    def action_new(self) -> None:
        new_profile.from_a_model(self, self._downloads, self._made)

    def action_get(self) -> None:
        """Straight to the search, unless something is left to fetch."""
        on_hub = partial(new_profile.from_a_model, self, self._downloads, self._made)
        steps = self._downloads.to_go_on_with(on_hub)
        settings = self.profile.settings if self.profile else None
        if settings and not downloaded_model(settings) and (own := settings[options.REPOSITORY]):
            quants = hub_dialog(own, self.machine, self.outlook.build)
            pick = partial(self.open, quants, partial(self.form.take_file, "model"))
            steps.append((f"Download {own} for {self.name_shown}", pick))
        if steps:
            steps.append(("Search Hugging Face", partial(on_hub, "")))
            self.choose("Get a model", steps, lambda step: step())
        else:
            on_hub("")

    def on_profile_form_ordered(self, ordered: ProfileForm.Ordered) -> None:
        name, key, before = self.name_shown, ordered.key, self.form.profile

        def take(got: Got) -> None:
            profile = self.profiles.get(name)
            if not profile or profile.value(key) != before.value(key):
                self.tell(f"{got.order.name} has arrived.")
                return
            if key == "model":
                self.profiles.add(name, profile.edits_to(with_model(profile, got)))
            else:
                self.profiles.add(name, file_edits(key, got.model))
            self.redraw()
            self.tell(f"{name} now has {got.order.name}. f fits it, and s saves.")

        self._downloads.start(ordered.order, take)

    def action_stop_download(self) -> None:
        self._downloads.cancel_one()

    def action_import_profile(self) -> None:
        new_profile.by_importing(self, self._made)

    def action_export(self) -> None:
        name, edits = self.name_shown, self.profiles.edits(self.name_shown)

        def show(form: str, result: Export) -> None:
            shown = lines([*map(finding_text, result.findings), literal(result.text)])
            self.open(ShowText(f"{name}, exported", result.text, shown, is_script=form == "script"))

        def export(form: str) -> None:
            self.work(partial(export_saved, name, form, edits), partial(show, form))

        self.choose(f"Export {name} as", _EXPORTS, export)

    def action_duplicate(self) -> None:
        name, edits = self.name_shown, self.profiles.edits(self.name_shown)

        def copy_to(new_name: str) -> None:
            self.work(
                lambda: duplicate_profile(name, new_name, edits), partial(self._made, new_name)
            )

        new_profile.ask_name(self, name, copy_to)

    def action_open_file(self) -> None:
        name = self.name_shown

        def opened(text: str) -> None:
            hint = f"{with_tilde(profile_path(name))}\nctrl+s saves it."
            editor = TextEditor(name, text, hint, lambda new: save_text(name, new, opened=text))
            self.open(editor, lambda _: self.reload())

        if name in self.profiles.unsaved:
            self.tell("Save (s) or undo (u) your edits first.", "warning")
        else:
            self.work(lambda: profile_text(name), opened)

    def action_remove(self) -> None:
        name = self.name_shown

        def removed(_: None) -> None:
            self.profiles.discard(name)
            self.reload()

        def ask(_: None) -> None:
            question = f"Remove the profile {name}, and its key if it has one? The model stays."
            self.confirm(
                question, "Remove it", lambda: self.work(lambda: remove_profile(name), removed)
            )

        self.work(lambda: check_removable(name), ask)

    def action_save(self) -> None:
        name, edits = self.name_shown, self.profiles.edits(self.name_shown)
        self.work(lambda: edit_profile(name, edits), partial(self.saved, name))

    def action_undo(self) -> None:
        def undo() -> None:
            self.profiles.discard(self.name_shown)
            self.remarks = []
            self.redraw()

        self.confirm(f"Drop the unsaved edits to {self.name_shown}?", "Drop them", undo)

    async def before_quit(self) -> bool:
        if not (names := self.profiles.unsaved):
            return True
        choices = [("Save them and quit", "save"), ("Drop them and quit", "drop"), ("Stay", "")]
        title = f"Unsaved edits to {listed(names)}"
        answer = await self.app.push_screen_wait(Choose(title, choices))
        for name in names if answer == "save" else ():
            try:
                await in_thread(partial(edit_profile, name, self.profiles.edits(name)))
            except (KilnError, OSError) as failure:
                self.tell(f"{name} could not be saved: {failure}", "error")
                return False
            self.profiles.discard(name)
        return bool(answer)

    def action_command(self) -> None:
        def dialog(previewed: Preview) -> ShowText:
            return ShowText("The exact command", previewed.command, command_text(previewed.command))

        self._once_checked(dialog)

    def action_checks(self) -> None:
        def screen(previewed: Preview) -> ShowText:
            entries = self._verdict(previewed)
            shown = lines(
                finding_text(e) if isinstance(e, Finding) else marked(*e) for e in entries
            )
            return ShowText("Checks before launch", shown.plain, shown)

        self._once_checked(screen)

    def _once_checked(self, screen: Callable[[Preview], ShowText]) -> None:
        name, profile = self.name_shown, self.profile
        if profile:
            self.work(
                lambda: self.preview or preview(name, profile, self.machine),
                lambda previewed: self.app.push_screen(screen(previewed)),
            )

    def action_measured(self) -> None:
        if measurement := self.outlook.measurement:
            table = panes.comparison(measurement)
            title = f"This model's launch of {measurement.when.astimezone():%Y-%m-%d %H:%M}"
            self.app.push_screen(ShowText(title, table.plain, table))
        else:
            self.tell("Nothing has been measured yet for this model on this build.")

    def action_fit(self) -> None:
        name, profile = self.name_shown, self.profile
        if not profile:
            return

        def take(fit: Fit) -> None:
            self.change(profile.edits_to(fit.profile))
            self.remarks = list(fit.concessions)
            self.show_checks()
            if not fit.gave_up:  # a toast would cover what it gave up
                self.tell(f"Fitted: {summary(fit.estimate)}.")

        def found(choices: list[FitChoice]) -> None:
            self.show_checks()
            if self.outlook.problem:  # its header may have been read just now
                self.redraw()
            if (name, profile) == (self.name_shown, self.profile) and self.display:
                fitting.offer(self, choices, take)

        def failed(failure: KilnError) -> None:
            self.show_checks()
            self.report(failure)

        self._checks.show([("note", "Weighing the placements…")])
        self.work(lambda: fit_choices(name, profile, self.machine), found, failed, latest="fit")

    def action_launch(self, force: bool = False) -> None:
        name = self.name_shown
        if self.machine.from_file:
            self.tell("This is a machine file, so nothing can be launched on it.", "warning")
        elif name in self.running:
            question = f"{name} is running. Stop it and launch it again?"
            self.confirm(question, "Restart", partial(self._launch, name, force, again=True))
        else:
            self._launch(name, force, again=False)

    def _launch(self, name: str, force: bool, *, again: bool) -> None:
        edits = self.profiles.edits(name)

        def show(line: str) -> None:
            if self.launching:
                self.progress = ("note", f"{line}… x cancels.")
                self.show_checks()

        # From the thread, nothing waits for the app: one that is closing would never answer.
        def run(cancel: threading.Event) -> Started:
            if edits:
                self.call_later(self.saved, name, edit_profile(name, edits))
            tell = partial(self.call_later, show)
            return launch(name, force=force, again=again, on_progress=tell, cancel=cancel)

        def failed(failure: KilnError) -> None:
            self._end_launch()
            self.report(failure)

        self.launching = self.long_work(f"launching {name}", run, self._launched, failed)
        self.tell_app(SetStatus("launch", f"{name} · launching"))
        show(f"Launching {name}")
        self._refresh_keys()

    def _end_launch(self) -> None:
        self.launching = self.progress = None
        self.tell_app(SetStatus("launch"))
        self.tell_app(ServersChanged())
        self.show_checks()
        self.reload()

    def _launched(self, started: Started) -> None:
        self._end_launch()
        self.warn_of(started.findings)
        if self.display:
            self.tell_app(GoTo("monitor"))
        else:
            self.tell(f"{started.server.profile} is ready. Press 5 to watch it.")

    def action_cancel(self) -> None:
        if self.launching:
            self.launching.cancel.set()

    def action_stop(self) -> None:
        def stopped(_: object) -> None:
            self.tell_app(ServersChanged())
            self.reload()

        name = self.name_shown
        question = f"Stop {name}? Requests in flight are lost."
        self.confirm(question, "Stop it", lambda: self.work(partial(stop_named, name), stopped))


def _titled(pane: Vertical | VerticalScroll, title: str) -> Vertical | VerticalScroll:
    pane.border_title = title
    pane.can_focus = pane.id in ("checks-pane", "memory-pane", "command-pane")
    return pane.add_class("pane")


def _update(static: Static, content: Any) -> None:
    """Even an unchanged text would lay the whole screen out again."""
    if static.content != content:
        static.update(content)
