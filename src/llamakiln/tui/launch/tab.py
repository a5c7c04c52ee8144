"""The Launch tab's actions."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from textual.binding import Binding
from textual.widgets import OptionList

from llamakiln.findings import KilnError
from llamakiln.fitting.fit import Fit, fit_profile
from llamakiln.launch.fit import build_for
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import profile_names, save_profile
from llamakiln.server.servers import stop
from llamakiln.toolbox.text import listed
from llamakiln.tui.background import in_thread
from llamakiln.tui.dialogs import Choose, ShowText
from llamakiln.tui.experiments import starting
from llamakiln.tui.keys import spare_key
from llamakiln.tui.launch import editors, files, panes
from llamakiln.tui.launch.form import ProfileForm
from llamakiln.tui.launch.launching import Launching
from llamakiln.tui.launch.rows import stepped
from llamakiln.tui.launch.view import Checked, ProfileView
from llamakiln.tui.text import command_text
from llamakiln.views.memory import summary

_NEED_A_PROFILE = {"launch", "fit", "tune", "command", "checks", "measured", "export", "duplicate"}
_COME_AND_GO = ("cancel", "stop", "save", "launch", "fit", "remove")


class LaunchTab(ProfileView):
    HELP = """
        A profile is a saved way to launch a model. The bars show what it would take of the memory
        that is free now: weights and context by llama.cpp's own rules, compute by estimate.

        Fit for me chooses the context, cards and split, and says what it had to give up.
        Launching saves your edits, waits for the model to load, and opens the Monitor.
        """
    BINDINGS = [
        Binding("l", "launch", "Launch", tooltip="Save and launch"),
        Binding("x", "cancel", "Cancel", tooltip="Cancel the launch"),
        Binding("x", "stop", "Stop", tooltip="Stop its server"),
        Binding("s", "save", "Save", tooltip="Save your edits"),
        Binding("f", "fit", "Fit", tooltip="Fit for me"),
        Binding("n", "new", "New", tooltip="Make a new profile"),
        spare_key("i", "import_profile", "Import", "Import a command, script or process"),
        spare_key("c", "command", "Command", "Show and copy the exact command"),
        spare_key("u", "undo", "Undo", "Undo your unsaved edits"),
        spare_key("slash", "find", "Find", "Find a profile by name"),
        spare_key("T", "tune", "Tune", "Tune it for speed"),
        spare_key("L", "launch(True)", "", "Launch in spite of the checks"),
        spare_key("v", "checks", "", "Show the checks in full"),
        spare_key("m", "measured", "", "Show predicted beside actual memory"),
        spare_key("e", "export", "Export", "Export the profile"),
        spare_key("d", "duplicate", "Duplicate", "Duplicate the profile"),
        spare_key("o", "open_file", "File", "Edit the profile's file"),
        spare_key("delete", "remove", "Remove", "Remove the profile"),
    ]

    launching: Launching | None = None
    _possible: list[bool] = []

    @classmethod
    def palette_entries(cls) -> Iterable[tuple[str, str]]:
        return [
            (f"Launch: Open the profile {name}", f"open_profile({name!r})")
            for name in profile_names()
        ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "cancel":
            return self.launching is not None
        if action == "stop":
            return self.name_shown in self.running and not self.launching
        if action in ("save", "undo"):
            return self.name_shown in self.drafts.unsaved
        if action in _NEED_A_PROFILE:
            return self.name_shown in self.drafts.saved and not (
                action == "launch" and self.launching
            )
        return bool(self.name_shown) or action not in ("open_file", "remove", "find")

    def redraw(self) -> None:
        super().redraw()
        self._refresh_keys()

    def _refresh_keys(self) -> None:
        """Only on a change: drawing the key bar holds up the memory bars on every arrow key."""
        possible = [self.check_action(action, ()) for action in _COME_AND_GO]
        if possible != self._possible:
            self._possible = possible
            self.refresh_bindings()

    def on_option_list_option_selected(self, selected: OptionList.OptionSelected) -> None:
        if not (profile := self.profile):
            self.action_open_file()
        elif selected.option_list is self.form:
            editors.edit(self, profile, self.form.rows[selected.option_index])
        else:
            self.form.focus()

    def on_settings_stepped(self, step: ProfileForm.Stepped) -> None:
        row = self.form.rows[step.place]
        if row.steps and (profile := self.profile):
            self.change(**stepped(row, step.by, profile, self.outlook))

    def on_settings_reset(self, reset: ProfileForm.Reset) -> None:
        self.change(**editors.defaults(self.form.rows[reset.place].key))

    def action_find(self) -> None:
        self.find("profile", self.drafts.names, self.select)

    def action_open_profile(self, name: str) -> None:
        self.select(name)

    def action_tune(self) -> None:
        edited = self.name_shown in self.drafts.unsaved
        starting.tune(self, self.name_shown, self.profile if edited else None)

    def action_new(self) -> None:
        files.new(self)

    def action_import_profile(self) -> None:
        files.import_(self)

    def action_export(self) -> None:
        if profile := self.profile:
            files.export(self, self.name_shown, profile)

    def action_duplicate(self) -> None:
        if profile := self.profile:
            files.duplicate(self, self.name_shown, profile)

    def action_open_file(self) -> None:
        if self.name_shown in self.drafts.unsaved:
            self.kiln.tell("Save (s) or undo (u) your edits first.", "warning")
        else:
            files.edit_text(self, self.name_shown)

    def action_remove(self) -> None:
        files.remove(self, self.name_shown)

    def action_save(self) -> None:
        name, profile = self.name_shown, self.profile
        if profile:
            self.work(lambda: save_profile(name, profile), lambda saved: self.saved(name, saved))

    def action_undo(self) -> None:
        def undo() -> None:
            self.drafts.discard(self.name_shown)
            self.remarks = []
            self.redraw()

        self.confirm(f"Drop the unsaved edits to {self.name_shown}?", "Drop them", undo)

    async def before_quit(self) -> bool:
        if not (names := self.drafts.unsaved):
            return True
        choices = [("Save them and quit", "save"), ("Drop them and quit", "drop"), ("Stay", "")]
        title = f"Unsaved edits to {listed(names)}"
        answer = await self.app.push_screen_wait(Choose(title, choices))
        for name in names if answer == "save" else ():
            if profile := self.drafts.get(name):
                try:
                    self.drafts.settle(name, await in_thread(partial(save_profile, name, profile)))
                except (KilnError, OSError) as failure:
                    self.kiln.tell(f"{name} could not be saved: {failure}", "error")
                    return False
        return bool(answer)

    def action_command(self) -> None:
        self._once_checked(
            lambda checked: ShowText(
                "The exact command", checked.command, command_text(checked.command)
            )
        )

    def action_checks(self) -> None:
        def screen(checked: Checked) -> ShowText:
            shown = panes.checks_in_full(checked.findings, self.ready_line())
            return ShowText("Checks before launch", shown.plain, shown)

        self._once_checked(screen)

    def _once_checked(self, screen: Callable[[Checked], ShowText]) -> None:
        name, profile = self.name_shown, self.profile
        if profile:
            self.work(
                lambda: self.checked or self.check_now(name, profile),
                lambda checked: self.app.push_screen(screen(checked)),
            )

    def action_measured(self) -> None:
        if measurement := self.outlook.measurement:
            table = panes.comparison(measurement)
            title = f"This model's launch of {measurement.when.astimezone():%Y-%m-%d %H:%M}"
            self.app.push_screen(ShowText(title, table.plain, table))
        else:
            self.kiln.tell("Nothing has been measured yet for this model on this build.")

    def action_fit(self) -> None:
        if not (profile := self.profile):
            return
        goals: list[tuple[str, set[str]]] = [("The largest context", set())]
        if profile.context:
            goals.insert(0, (f"The best split for {profile.context:,} tokens", {"context"}))
        if profile.gpus and len(profile.gpus) < len(self.machine.visible_gpus):
            goals += [(f"{goal}, on its present cards", {*keep, "gpus"}) for goal, keep in goals]
        self.choose("Fit for me", goals, lambda keep: self._fit(self.name_shown, profile, keep))

    def _fit(self, name: str, profile: Profile, keep: Collection[str]) -> None:
        def fitted(result: Fit) -> None:
            if (name, profile) != (self.name_shown, self.profile):
                return
            if not result.estimate.fits:
                self.report(KilnError.of(result.estimate.findings))
                return
            self.adopt(result.profile)
            self.say_gave_up(result.gave_up)
            if not result.gave_up:  # a toast would cover what it gave up
                self.kiln.tell(f"Fitted: {summary(result.estimate)}.")

        self.work(
            lambda: fit_profile(profile, self.machine_now(name), build_for(profile), keep), fitted
        )

    def say_gave_up(self, gave_up: Sequence[str]) -> None:
        self.remarks = [("warning", f"To fit: {concession}") for concession in gave_up]
        self.show_checks()

    def action_launch(self, force: bool = False) -> None:
        name, profile = self.name_shown, self.profile
        if self.machine.from_file:
            self.kiln.tell("This machine is on paper, so nothing can be launched on it.", "warning")
        elif profile and name in self.running:
            question = f"{name} is running. Stop it and launch it again?"
            self.confirm(question, "Restart", lambda: self._launch(name, profile, force))
        elif profile:
            self._launch(name, profile, force)

    def _launch(self, name: str, profile: Profile, force: bool) -> None:
        self.launching = Launching(self, name, profile, force=force)
        self._refresh_keys()

    def action_cancel(self) -> None:
        if self.launching:
            self.launching.cancel()

    def action_stop(self) -> None:
        def stopped(_: object) -> None:
            self.kiln.servers.look()
            self.reload()

        name = self.name_shown
        question = f"Stop {name}? Requests in flight are lost."
        self.confirm(question, "Stop it", lambda: self.work(partial(stop, name), stopped))
