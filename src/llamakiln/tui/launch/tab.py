"""The profiles and groups, the chosen one's memory and checks, and what can be done with it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import OptionList, Static

from llamakiln.builder.choices import Choices
from llamakiln.detached.orders import Destination
from llamakiln.findings import Finding, Fix, KilnError, errors_in
from llamakiln.fitting.choosing import Fit
from llamakiln.fitting.holders import machine_alone
from llamakiln.fitting.sharing import GroupFit
from llamakiln.housekeeping import profiles as files
from llamakiln.launch import autostart
from llamakiln.launch.autostart import Autostart
from llamakiln.launch.checking import is_doubtful
from llamakiln.launch.editing import edits_from, group_edits_from
from llamakiln.launch.fit import FitChoice, fit_choices
from llamakiln.launch.getting import Got, with_model
from llamakiln.launch.groups import group_fit_choices, save_group_fit
from llamakiln.launch.preview import (
    GroupOutlook,
    Outlook,
    Preview,
    outlook_of,
    outlook_of_group,
    preview,
    preview_group,
)
from llamakiln.launch.tailoring import addition_for
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import downloaded_model
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import Group, list_groups
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.saved import (
    check_new_name,
    duplicate_profile,
    edit_profile,
    group_names,
    list_profiles,
    profile_names,
    set_keys,
)
from llamakiln.server.servers import list_servers, stop_named
from llamakiln.server.supervisor.records import Server
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed
from llamakiln.transfer.exporting import Export, export_saved
from llamakiln.transfer.groups import export_group
from llamakiln.tui.background import failures_to, in_thread
from llamakiln.tui.dialogs import Choose, Find, ShowText, TextEditor
from llamakiln.tui.experiments import starting
from llamakiln.tui.fixing import FindingsScreen
from llamakiln.tui.keys import spare_key
from llamakiln.tui.launch import fitting, new_profile, panes
from llamakiln.tui.launch.downloads import Downloads
from llamakiln.tui.launch.form import ProfileForm, file_edits
from llamakiln.tui.launch.group_form import GroupForm
from llamakiln.tui.launch.hub import hub_dialog
from llamakiln.tui.launch.launcher import Launcher
from llamakiln.tui.launch.memory import MemoryPane
from llamakiln.tui.launch.unsaved import UnsavedEdits
from llamakiln.tui.messages import AddKernels, ServersChanged
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.text import command_text, finding_text, lines, literal, with_tilde
from llamakiln.tui.widgets.findings import EmptyState, Entry, FindingsView
from llamakiln.tui.widgets.lists import RowList
from llamakiln.views.builds import nothing_to_add
from llamakiln.views.memory import summary

T = TypeVar("T")

_SETTLE_SECONDS = 0.3
"""The checks run programs, so they wait for the keys to stop."""
_THREE_COLUMNS = 140
_FIRST_STEPS = (
    ("n", "Make one for a model, fitted to this machine"),
    ("g", "Get a model from Hugging Face"),
    ("i", "Import your own command or script"),
)

_NEED_A_PROFILE = ("tune", "measured", "duplicate")
_NEED_IT_READABLE = ("api_key", "fit", "command", "checks", "export", "rename", "autostart")
_COME_AND_GO = ("cancel", "stop", "save", "launch", "swap", "restart", "fit", "tune", "remove")
_EXPORTS = (
    ("A shell script", "script"),
    ("A systemd user unit", "systemd"),
    ("A llama-swap entry", "llama-swap"),
    ("A llama.cpp router preset", "preset"),
)
_GROUP_EXPORTS = (("A llama-swap file", "llama-swap"), ("A llama.cpp router preset", "preset"))


class LaunchTab(KilnTab):
    HELP = """
        A profile is a saved way to launch a model. The bars show what it would take of the memory
        that other programs leave: weights and context by llama.cpp's rules, compute by estimate.

        Under them is its speed for one request, with an empty cache and a fuller one. A figure with
        ~ is forecast, and its likely range is in brackets. Your own runs correct it.

        Fit for me offers the fastest settings, the longest context, and a balance of the two.
        Launching saves your edits, waits for the model to load, and opens the Monitor. A swap
        first stops the servers in its way, and brings them back if it fails.
        """
    FOCUS = "#profiles"
    BINDINGS = [
        Binding("l", "launch", "Launch", tooltip="Save and launch"),
        Binding("w", "swap", "Swap", tooltip="Swap it in for the servers in its way"),
        Binding("r", "restart", "Restart", tooltip="Restart its server"),
        Binding("x", "cancel", "Stop", tooltip="Stop the launch"),
        Binding("x", "stop", "Stop", tooltip="Stop its server"),
        Binding("s", "save", "Save", tooltip="Save your edits"),
        Binding("F", "fit", "Fit", tooltip="Fit for me"),
        Binding("n", "new", "New", tooltip="Make a new profile"),
        Binding("X", "stop_download", "Stop download", tooltip="Stop a download"),
        spare_key("ctrl+z", "undo", "Undo", "Undo your unsaved edits"),
        spare_key("g", "get", "Get a model", "Get a model from Hugging Face"),
        spare_key("i", "import_profile", "Import", "Import a command, script or process"),
        spare_key("c", "command", "Copy command", "Show and copy the exact command"),
        spare_key("T", "tune", "Tune", "Tune it for speed"),
        spare_key("slash", "find", "Search", "Find a profile by name"),
        spare_key("N", "new_group", "New group", "Make a group, to serve several at one address"),
        spare_key("A", "autostart", "Autostart", "Start it after a reboot, or no longer"),
        spare_key("D", "duplicate", "Duplicate", "Duplicate the profile"),
        spare_key("m", "rename", "Rename", "Rename it"),
        spare_key("delete", "remove", "Remove", "Remove it"),
        spare_key("E", "export", "Export", "Export it"),
        spare_key("o", "open_file", "Open file", "Edit its file"),
        spare_key("K", "api_key", "Key", "Make, type or copy its API key"),
        spare_key("z", "checks", "Enlarge checks", "Show the checks in full"),
        spare_key("h", "measured", "History", "Show its last launch's real memory"),
        spare_key("b", "add_kernels", "Build kernels", "Compile the kernels that its build lacks"),
        spare_key("L", "launch(True)", "Launch anyway", "Launch in spite of the checks"),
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
        self._at_boot: list[str] = []
        self._possible: list[bool] = []
        self._last_seen: dict[str, Machine] = {}
        """By profile, what its last checks found: the bars cannot wait for the driver."""
        self._settling: Timer | None = None
        self._list, self.form = panes.ProfileList("profiles"), ProfileForm("form", machine)
        self.group_form = GroupForm("group-form")
        self._downloads, self._launcher = Downloads(machine), Launcher()
        self._form_pane = panes.Pane(
            self.form, self.group_form, Static(id="broken"), id="form-pane"
        )
        self._memory, self._checks = MemoryPane(), FindingsView()

    def compose(self) -> ComposeResult:
        yield from (self._downloads, self._launcher)
        yield EmptyState("No profiles yet.", _FIRST_STEPS)
        with Vertical(id="launch-panes"):
            with Horizontal(id="launch-top"):
                yield panes.Pane(self._list, id="profiles-pane", title="Profiles")
                yield self._form_pane
                with Vertical(id="launch-side"):
                    yield panes.Pane(Static(id="about"), id="about-pane")
                    yield panes.Pane(Static(id="command"), id="command-pane", title="Command")
                    yield panes.Pane(Static(id="actual"), id="actual-pane", title="Last launch")
            yield self._memory
            yield panes.Pane(self._checks, id="checks-pane", title="Checks")

    def on_mount(self) -> None:
        self.query_one("#launch-panes").display = self.query_one(EmptyState).display = False
        self.query_one("#checks-pane").border_subtitle = "z shows them in full"

    def on_resize(self) -> None:
        self._share_room()

    def _share_room(self) -> None:
        self.set_class(self.app.size.width >= _THREE_COLUMNS, "-three-columns")
        self.query_one("#profiles-pane").styles.width = self._list.fit_within(self.app.size)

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

    @property
    def group(self) -> Group | None:
        return self.profiles.groups.get(self.name_shown)

    @property
    def server(self) -> Server | None:
        """Its own, or that of a group that it is in."""
        in_groups = (one for one in self.running.values() if self.name_shown in one.members)
        return self.running.get(self.name_shown) or next(in_groups, None)

    @property
    def _others_running(self) -> list[str]:
        others = [name for name in self.running if name != self.name_shown]
        return [] if self.machine.from_file else others

    def reload(self, then: Callable[[], object] | None = None) -> None:
        def read() -> tuple[Any, Any, list[Server], list[str]]:
            return list_profiles(), list_groups(), list_servers(ended=True), autostart.autostarted()

        def loaded(found: tuple[Any, Any, list[Server], list[str]]) -> None:
            profiles, groups, servers, self._at_boot = found
            self.profiles.read(profiles, groups)
            self.running = {server.profile: server for server in servers if server.alive}
            latest_first = sorted(servers, key=lambda one: (one.alive, one.run.started))[::-1]
            names = self.profiles.names
            wanted = (self.name_shown, *(server.profile for server in latest_first), *names)
            self.select(next((name for name in wanted if name in names), ""))
            if then:
                then()

        self._last_seen = {}
        self.work(read, loaded, latest=LOADING)

    def select(self, name: str) -> bool:
        if name and name not in self.profiles.names:
            return False
        if name != self.name_shown:
            self.name_shown, self.outlook, self.remarks = name, Outlook(), []
            self._checks.show([("note", self._launcher.progress or "Checking…")])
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
        if moved.option_list is self._list and self._list.highlighted is not None:
            self.select(self._list.names[self._list.highlighted])
        elif isinstance(moved.option_list, RowList):
            _update(self.query_one("#about", Static), moved.option_list.about)

    def _machine_for(self, name: str) -> Machine:
        """From a thread: only a profile's first estimate asks the driver."""
        if name not in self._last_seen:
            self._last_seen[name] = machine_alone(self.machine)[0]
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
        elif fix.action == "edit-group" and self.group and fix.known_details:
            self.group_form.change(group_edits_from(fix.known_details))

    def on_group_form_saved(self) -> None:
        self.reload()

    def on_group_form_member_chosen(self, chosen: GroupForm.MemberChosen) -> None:
        self.select(chosen.name)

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
        name, profile, group = self.name_shown, self.profile, self.group
        self.preview = None
        self._list.show(self.profiles, self.running, name)
        self._share_room()
        self._form_pane.label(name, self._state_words())
        self._show_form(self.group_form if group else self.form if profile else None)
        if self._settling:
            self._settling.stop()
        self._refresh_keys()
        if profile:
            self.form.profile = profile
            self._estimate(lambda machine: outlook_of(profile, machine, probe=False))
        elif group:
            self.group_form.show(name, group)
            self._estimate(lambda machine: outlook_of_group(name, machine, probe=False))
        else:
            self._show_broken(self.profiles.broken.get(name))

    def _estimate(self, outlook_on: Callable[[Machine], Outlook | GroupOutlook]) -> None:
        """The bars at once, and the checks when the keys have stopped."""

        def done(outlook: Outlook | GroupOutlook) -> None:
            if shown == self._shown:
                self._show_outlook(outlook)

        name, shown = self.name_shown, self._shown
        self.work(lambda: outlook_on(self._machine_for(name)), done, latest="outlook")
        if self.display:
            self._settling = self.set_timer(_SETTLE_SECONDS, self._check)

    @property
    def _shown(self) -> object:
        """To tell whether a slow answer is still about what is in view."""
        return self.name_shown, self.profile, self.group

    def _state_words(self) -> str:
        if self.name_shown in self.profiles.unsaved:
            return "edited: s saves, ctrl+z undoes"
        return "starts by itself" if self.name_shown in self._at_boot else "? explains a row"

    def _show_form(self, shown: Widget | None) -> None:
        had_focus = self.form.has_focus or self.group_form.has_focus
        for form in (self.form, self.group_form):
            form.display = form is shown
        self.query_one("#broken").display = not shown
        if had_focus:
            (shown or self._list).focus()

    def _show_broken(self, finding: Finding | None) -> None:
        self.query_one("#broken", Static).update(finding_text(finding) if finding else "")
        self.query_one("#command", Static).update("")
        self.query_one("#actual", Static).update("")
        self._memory.show(Outlook(), ())
        self._checks.show([("error", "Its file cannot be read. o opens it, to mend it.")])

    def _show_outlook(self, outlook: Outlook | GroupOutlook) -> None:
        actual: str | Content = "Its memory has not been measured yet."
        if isinstance(outlook, GroupOutlook):
            self.group_form.show_outlook(outlook)
            self._memory.show_group(outlook, self._others_running)
            actual = "A group's members are not measured."
        else:
            self.outlook = outlook
            self.form.show(outlook, self.machine)
            self._memory.show(outlook, self._others_running)
            actual = panes.comparison(outlook.measurement) if outlook.measurement else actual
        _update(self.query_one("#actual", Static), actual)

    def _previewer(self) -> Callable[[], Preview]:
        if profile := self.profile:
            return partial(preview, self.name_shown, profile, self.machine)
        return partial(preview_group, self.name_shown, self.machine)

    def _check(self) -> None:
        def done(previewed: Preview) -> None:
            if not self.running.keys() >= set(previewed.in_the_way.names):  # started from a shell
                self.reload()
            elif shown == self._shown:
                self.preview, self._last_seen[self.name_shown] = previewed, previewed.machine
                self._show_outlook(previewed.outlook)
                self.query_one("#command", Static).update(
                    command_text(with_tilde(previewed.command))
                )
                self.show_checks()

        shown = self._shown
        self.work(self._previewer(), done, latest="checks")

    def show_checks(self) -> None:
        found = self._verdict(self.preview) if self.preview else []
        progress = self._launcher.progress
        entries: list[Entry] = [("note", progress)] if progress else [*self.remarks, *found]
        if self.screen.has_class("-short"):  # the evidence would push the fix out of sight
            entries = [
                one.replace(evidence="") if isinstance(one, Finding) else one for one in entries
            ]
        self._checks.show(entries)

    def _verdict(self, previewed: Preview) -> list[Entry]:
        """What the checks come to, then what they found, the worst first."""
        findings = [one for one in previewed.findings if one.cause != "already-running"]
        if self.name_shown not in self.running and self.server:
            findings = [one for one in findings if one not in previewed.in_the_way.findings]
        elif previewed.in_the_way.servers:
            return list(findings)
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
        if group := self.server:
            return f"Served by {group.profile}, at {group.url}. Press 5 to watch it."
        return "It fits." if self.machine.from_file else "Ready. Press l to launch it."

    @classmethod
    def palette_entries(cls) -> Iterable[tuple[str, str]]:
        for kind, names in (("group", group_names()), ("profile", profile_names())):
            yield from ((f"Launch: Open the {kind} {one}", f"select({one!r})") for one in names)

    def is_possible(self, action: str) -> bool:
        name, is_busy = self.name_shown, bool(self._launcher.job)
        is_readable = name in self.profiles.saved or name in self.profiles.groups
        possible = {
            "cancel": is_busy,
            "stop_download": bool(self._downloads.running),
            "launch": is_readable and not is_busy,
            "swap": is_readable and not is_busy and bool(self._others_running),
            "restart": is_readable and not is_busy and bool(self.server),
            "stop": name in self.running and not is_busy,
            **dict.fromkeys(("save", "undo"), name in self.profiles.unsaved),
            **dict.fromkeys(_NEED_A_PROFILE, name in self.profiles.saved),
            **dict.fromkeys(_NEED_IT_READABLE, is_readable),
            **dict.fromkeys(("open_file", "remove", "find"), bool(name)),
            "add_kernels": is_readable and not self.machine.from_file,
            "new_group": bool(self.profiles.saved),
        }
        return possible.get(action, True)

    def _refresh_keys(self) -> None:
        """Only on a change: drawing the key bar holds up the memory bars on every arrow key."""
        possible = [self.is_possible(action) for action in _COME_AND_GO]
        if possible != self._possible:
            self._possible = possible
            self.refresh_bindings()

    def on_option_list_option_selected(self) -> None:
        if self.profile:
            self.form.focus()
        elif self.group:
            self.group_form.focus()
        else:
            self.action_open_file()

    def action_api_key(self) -> None:
        (self.group_form if self.group else self.form).choose_key()

    def _made(self, name: str, profile: Profile, findings: Sequence[Finding] = ()) -> None:
        self.saved(name, profile)
        self.remarks = list(findings)
        self.show_checks()

    def _go_to(self, name: str, findings: Sequence[Finding] = ()) -> None:
        """Once its file has been written."""

        def remark() -> None:
            self.select(name)
            self.remarks = list(findings)
            self.show_checks()

        self.reload(remark)

    def action_new_group(self) -> None:
        def offer_a_fit(name: str) -> None:
            self.select(name)
            self.action_fit()

        new_profile.as_a_group(
            self, self.name_shown, lambda name: self.reload(partial(offer_a_fit, name))
        )

    def action_find(self) -> None:
        self.open(Find.by_name("Find a profile", self.profiles.names), self.select)

    def action_select(self, name: str) -> None:
        self.select(name)

    def action_tune(self) -> None:
        edited = self.name_shown in self.profiles.unsaved
        starting.tune(self, self.name_shown, self.profile if edited else None)

    def action_add_kernels(self) -> None:
        name = self.name_shown

        def order(addition: tuple[Build, Choices | None]) -> None:
            old, choices = addition
            if choices:
                self.tell_app(AddKernels(old, choices))
            else:
                self.tell(nothing_to_add(old, name))

        self.work(partial(addition_for, name, edited=self.profile), order)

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

    def on_downloads_arrived(self, arrived: Downloads.Arrived) -> None:
        if arrived.destination:
            self.reload(partial(self._put_in_profile, arrived.got, arrived.destination))
        else:
            new_profile.offer_profile(self, self._made, arrived.got)

    def on_profile_form_ordered(self, ordered: ProfileForm.Ordered) -> None:
        was = self.form.profile.value(ordered.key)
        destination = Destination(profile=self.name_shown, key=ordered.key, was=was)
        self._downloads.start(ordered.order, destination)

    def _put_in_profile(self, got: Got, destination: Destination) -> None:
        name, key = destination.profile, destination.key
        profile = self.profiles.get(name)
        if not profile or profile.value(key) != destination.was:
            self.tell(f"{got.order.name} has arrived.")
            return
        if key == "model":
            self.profiles.add(name, profile.edits_to(with_model(profile, got)))
        else:
            self.profiles.add(name, file_edits(key, got.model))
        self.select(name)
        self.tell(f"{name} now has {got.order.name}. F fits it, and s saves.")

    def action_stop_download(self) -> None:
        self._downloads.cancel_one()

    def action_import_profile(self) -> None:
        new_profile.by_importing(self, self._made, self._go_to)

    def action_export(self) -> None:
        name, edits = self.name_shown, self.profiles.edits(self.name_shown)

        def show(form: str, result: Export) -> None:
            shown = lines([*map(finding_text, result.findings), literal(result.text)])
            self.open(ShowText(f"{name}, exported", result.text, shown, is_script=form == "script"))

        def export(form: str) -> None:
            if self.group:
                self.work(partial(export_group, name, form), partial(show, form))
            else:
                self.work(partial(export_saved, name, form, edits), partial(show, form))

        self.choose(f"Export {name} as", _GROUP_EXPORTS if self.group else _EXPORTS, export)

    def action_duplicate(self) -> None:
        name, edits = self.name_shown, self.profiles.edits(self.name_shown)

        def copy_to(new_name: str) -> None:
            self.work(
                lambda: duplicate_profile(name, new_name, edits), partial(self._made, new_name)
            )

        new_profile.ask_name(self, name, copy_to)

    def _is_saved(self) -> bool:
        if edited := self.profiles.edits_in(self.name_shown):
            self.tell(f"Save (s) or undo (ctrl+z) your edits to {listed(edited)} first.", "warning")
        return not edited

    def action_rename(self) -> None:
        name = self.name_shown

        def rename(new_name: str) -> None:
            self.work(partial(files.rename, name, new_name), partial(self._go_to, new_name))

        if self._is_saved():
            self.ask(f"Rename {name}", rename, value=name, check=check_new_name)

    def action_open_file(self) -> None:
        name = self.name_shown

        def opened(text: str) -> None:
            hint = f"{with_tilde(files.path_of(name))}\nctrl+s saves it."
            editor = TextEditor(name, text, hint, lambda new: files.save_text(name, new, text))
            self.open(editor, lambda _: self.reload())

        if self.group or self._is_saved():
            self.work(partial(files.text_of, name), opened)

    def action_remove(self) -> None:
        name = self.name_shown
        question = f"Remove the profile {name}, and its key if it has one? The model stays."
        if self.group:
            question = f"Remove the group {name}, and its key if it has one? Its profiles stay."

        def removed(_: None) -> None:
            self.profiles.discard(name)
            self.reload()

        def ask(_: None) -> None:
            remove = partial(self.work, partial(files.remove, name), removed)
            self.confirm(question, "Remove it", remove)

        self.work(partial(files.check_removable, name), ask)

    def action_autostart(self) -> None:
        name = self.name_shown

        def enabled(made: Autostart) -> None:
            self.tell(made.summary)
            self._go_to(name, made.findings)

        def disabled(_: bool) -> None:
            self.tell(f"{name} will no longer start by itself.")
            self._go_to(name)

        if name in self._at_boot:
            self.work(partial(autostart.disable, name), disabled)
        else:
            self.work(partial(autostart.enable, name), enabled)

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

        self._once_checked(lambda previewed: self.open(dialog(previewed)))

    def action_checks(self) -> None:
        def show(previewed: Preview) -> None:
            self.open(FindingsScreen("Checks before launch", self._verdict(previewed)))

        self._once_checked(show)

    def _once_checked(self, then: Callable[[Preview], object]) -> None:
        previewer = self._previewer()
        self.work(lambda: self.preview or previewer(), then)

    def action_measured(self) -> None:
        if measurement := self.outlook.measurement:
            table = panes.comparison(measurement)
            title = f"This model's launch of {measurement.when.astimezone():%Y-%m-%d %H:%M}"
            self.app.push_screen(ShowText(title, table.plain, table))
        else:
            self.tell("Nothing has been measured yet for this model on this build.")

    def action_fit(self) -> None:
        if profile := self.profile:
            self._fit_profile(self.name_shown, profile)
        elif self._is_saved():
            self._fit_group(self.name_shown)

    def _fit_group(self, name: str) -> None:
        def take(fit: GroupFit) -> None:
            self.work(partial(save_group_fit, fit), lambda _: self._go_to(name, fit.findings))

        def found(choices: dict[str, GroupFit]) -> None:
            fitting.offer_for_group(self, choices, take)

        self._weigh(partial(group_fit_choices, name, self.machine), found)

    def _fit_profile(self, name: str, profile: Profile) -> None:
        def take(fit: Fit) -> None:
            self.change(profile.edits_to(fit.profile))
            self.remarks = list(fit.concessions)
            self.show_checks()
            if not fit.gave_up:  # a toast would cover what it gave up
                self.tell(f"Fitted: {summary(fit.estimate)}.")

        def found(choices: list[FitChoice]) -> None:
            if self.outlook.problem:  # its header may have been read just now
                self.redraw()
            fitting.offer(self, choices, take)

        self._weigh(partial(fit_choices, name, profile, self.machine), found)

    def _weigh(self, choices: Callable[[], T], offer: Callable[[T], object]) -> None:
        def found(weighed: T) -> None:
            self.show_checks()
            if shown == self._shown and self.display:
                offer(weighed)

        def failed(failure: KilnError) -> None:
            self.show_checks()
            self.report(failure)

        shown = self._shown
        self._checks.show([("note", "Weighing the placements…")])
        self.work(choices, found, failed, latest="fit")

    def action_launch(self, force: bool = False) -> None:
        name, edits = self.name_shown, self.profiles.edits_in(self.name_shown)
        if self.machine.from_file:
            self.tell("This is a machine file, so nothing can be launched on it.", "warning")
        elif name in self.running:
            restart = partial(self._launcher.start, name, edits, force=force, again=True)
            self.confirm(f"{name} is running. Stop it and launch it again?", "Restart", restart)
        elif self._others_running:
            start = partial(self._launcher.start_among_others, name, edits, force=force)
            self.work(self._previewer(), start)
        else:
            self._launcher.start(name, edits, force=force)

    def action_swap(self) -> None:
        self._launcher.start(self.name_shown, self.profiles.edits_in(self.name_shown), swap=True)

    def action_restart(self) -> None:
        if server := self.server:
            self._launcher.start(server.profile, self.profiles.edits_in(server.profile), again=True)

    def on_launcher_saved(self, saved: Launcher.Saved) -> None:
        self.profiles.settle(saved.name, saved.profile)
        self.redraw()

    def on_launcher_progressed(self) -> None:
        self.show_checks()
        self._refresh_keys()

    def on_launcher_ended(self) -> None:
        self.show_checks()
        self.reload()

    def action_cancel(self) -> None:
        if self._launcher.job:
            self._launcher.job.cancel.set()

    def action_stop(self) -> None:
        def stopped(_: object) -> None:
            self.tell_app(ServersChanged())
            self.reload()

        name = self.name_shown
        question = f"Stop {name}? Requests in flight are lost."
        self.confirm(question, "Stop it", lambda: self.work(partial(stop_named, name), stopped))


def _update(static: Static, content: Any) -> None:
    """Even an unchanged text would lay the whole screen out again."""
    if static.content != content:
        static.update(content)
