"""The store's builds, the evidence on the one under the cursor, and all that can be done to it."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding

from llamakiln.findings import KilnError
from llamakiln.profiles.profile import Profile
from llamakiln.store import builds
from llamakiln.store.inspection import Inspection, inspect_build, inspect_named
from llamakiln.store.manifest import Build
from llamakiln.store.results import Step
from llamakiln.toolbox.text import counted, size
from llamakiln.tui.background import Job
from llamakiln.tui.builds import moving, verifying
from llamakiln.tui.builds.panes import (
    BuildTable,
    Details,
    DifferencesScreen,
    InspectionScreen,
    LogScreen,
)
from llamakiln.tui.experiments import starting
from llamakiln.tui.keys import spare_key
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.widgets.findings import EmptyState
from llamakiln.tui.widgets.log import read_window
from llamakiln.verify.verification import Verification, verify
from llamakiln.views.builds import BuildRow, differences, overview

T = TypeVar("T")

_FIRST_STEPS = (
    ("2", "Build one"),
    ("a", "Adopt a llama-server that you have"),
    ("i", "Import one from another machine"),
)
_NEED_A_BUILD = {"use", "verify", "inspect", "rebuild", "differences", "log", "export", "mark"}
_LONG = {"verify", "export", "import"}


class BuildsTab(KilnTab):
    HELP = (
        "● marks the current build, which profiles use unless they name another. Here says how a "
        "build stands with this machine; only real answers make it tested."
    )
    FOCUS = "BuildTable"
    BINDINGS = [
        Binding("x", "cancel", "Cancel", tooltip="Cancel the work under way"),
        Binding("u", "use", "Use", tooltip="Make this build the current one"),
        Binding("v", "verify", "Verify", tooltip="Verify it, up to real requests"),
        Binding("U", "upgrade", "Upgrade", tooltip="Upgrade, if your profiles pass on it"),
        Binding("a", "adopt", "Adopt", tooltip="Adopt an existing llama-server"),
        spare_key("b", "rollback", "Roll back", "Roll back to the build used before"),
        spare_key("w", "inspect", "Will it run?", "Inspect its CUDA code: will it run?"),
        spare_key("W", "inspect_path", "", "Inspect any binary, folder or wheel"),
        spare_key("slash", "find", "Find", "Find a build by name"),
        spare_key("r", "rebuild", "Rebuild", "Rebuild its recipe at another ref"),
        spare_key("d", "differences", "Diff", "Show how it differs from another"),
        spare_key("l", "log", "Log", "Read its log"),
        spare_key("B", "bisect", "Bisect", "Bisect, to find the first bad commit"),
        spare_key("C", "compare", "Compare", "Compare builds on your profiles"),
        spare_key("R", "results", "", "Show past upgrades, bisects and comparisons"),
        spare_key("i", "import", "Import", "Import an exported build"),
        spare_key("e", "export", "Export", "Export it to an archive"),
        spare_key("m", "mark", "", "Mark it planned or excluded for a machine"),
        spare_key("delete", "remove", "Remove", "Remove it"),
        spare_key("p", "prune", "Prune", "Prune the builds that nothing uses"),
    ]

    _job: Job | None = None
    _climbing: tuple[str, list[Step]] | None = None
    """The build that is being verified, and its rungs so far."""

    def compose(self) -> ComposeResult:
        self.table, self._details = BuildTable(), Details(classes="pane")
        yield self.table
        yield self._details
        yield EmptyState("No builds yet.", _FIRST_STEPS)

    @property
    def build(self) -> Build | None:
        """The one under the cursor, if it can be read."""
        return self.table.chosen.build if self.table.chosen else None

    def shown(self) -> None:
        self.reload(self.kiln.just_built)
        self.kiln.just_built = None

    def machine_changed(self) -> None:
        self.reload()

    def reload(self, select: str | None = None) -> None:
        self.work(
            lambda: overview(self.machine),
            lambda entries: self._list(entries, select),
            latest=LOADING,
        )

    def changed(self, message: str, select: str | None = None) -> None:
        self.kiln.tell(message)
        self.reload(select)

    def _list(self, entries: list[BuildRow], select: str | None) -> None:
        flipped = bool(entries) != bool(self.table.entries) or not entries
        self.set_class(bool(entries), "-filled").set_class(not entries, "-empty")
        self.table.show(entries, select)
        total = size(sum(entry.size_bytes for entry in entries))
        self.table.border_title = f"{counted(len(entries), 'build')}, {total}"
        if flipped and self.display:
            self.screen.set_focus(self.table if entries else self)
        self._describe()

    def _describe(self) -> None:
        if entry := self.table.chosen:
            name, steps = self._climbing or (None, None)
            self._details.show(entry, self.machine, steps if name == entry.name else None)
        self.refresh_bindings()

    def on_data_table_row_highlighted(self) -> None:
        self._describe()

    def on_data_table_row_selected(self) -> None:
        self.action_menu()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "cancel":
            return self._job is not None
        if action in _LONG and self._job is not None:
            return False
        if action in ("rollback", "remove", "prune", "upgrade", "compare", "find"):
            return bool(self.table.entries)
        return self.build is not None if action in _NEED_A_BUILD else True

    def start(
        self, title: str, job: Callable[[threading.Event], T], done: Callable[[T], object]
    ) -> None:
        """Run the tab's one long job, which the tab bar names and x cancels."""

        def ending(then: Callable[..., object]) -> Callable[[object], None]:
            def end(outcome: object) -> None:
                self._job = self._climbing = None
                self.kiln.set_status("builds", "")
                self.reload()
                then(outcome)

            return end

        self.kiln.set_status("builds", f"{title}…")
        self._job = self.long_work(title, job, ending(done), ending(self.report))
        self._describe()

    def verify(self, build: Build, name: str | None = None, profile: Profile | None = None) -> None:
        steps: list[Step] = []

        def settled(step: Step) -> None:
            steps.append(step)
            self.call_later(self._describe)

        def climb(cancel: threading.Event) -> Verification:
            result = verify(build, self.machine, name, profile, on_step=settled, cancel=cancel)
            if result.boundary == "model":
                raise verifying.advised(result, build, profile)
            return result

        def done(result: Verification) -> None:
            warnings = [one.message for one in result.findings if one.severity == "warning"]
            message = " ".join([result.summary[1], *warnings[:1]])
            self.kiln.tell(message, "information" if result.ok else "error")

        self._climbing = build.name, steps
        self.start(f"Verifying {build.name}", climb, done)

    def action_find(self) -> None:
        entries = self.table.entries
        self.find("build", [one.name for one in entries], partial(self.table.show, entries))

    def action_cancel(self) -> None:
        if self._job:
            self._job.cancel.set()

    def _now_current(self, build: Build) -> None:
        self.changed(f"{build.name} is now current. Running servers keep their build.", build.name)

    def action_use(self) -> None:
        if build := self.build:
            self.work(lambda: builds.use_build(build.name), self._now_current)

    def action_rollback(self) -> None:
        self.work(builds.rollback, self._now_current)

    def action_verify(self) -> None:
        if self.machine.from_file:
            self.kiln.tell("A machine on paper cannot verify. Export the build with e.", "warning")
        elif self.build:
            verifying.choose_model(self, self.build)

    def action_mark(self) -> None:
        if self.build:
            verifying.mark(self, self.build)

    def _inspect(self, job: Callable[[], Inspection]) -> None:
        def ended(outcome: Inspection | KilnError) -> None:
            self.kiln.set_status("inspect", "")
            if isinstance(outcome, KilnError):
                self.report(outcome)
            else:
                self.app.push_screen(InspectionScreen(outcome))

        self.kiln.set_status("inspect", "Inspecting…")
        self.work(job, ended, ended, latest="inspect")

    def action_inspect(self) -> None:
        if build := self.build:
            self._inspect(lambda: inspect_build(build, self.machine))

    def action_inspect_path(self) -> None:
        self.ask(
            "Inspect",
            lambda typed: self._inspect(lambda: inspect_named(Path(typed), self.machine)),
            hint="An executable, a library, an object, a folder, a wheel or a Python environment.",
            path=True,
        )

    def action_rebuild(self) -> None:
        if self.build:
            self.kiln.rebuild_like(self.build)

    def action_differences(self) -> None:
        chosen = self.build
        entries = sorted(self.table.entries, key=lambda entry: not entry.current)
        others = [(one.name, one.build) for one in entries if one.build and one.build != chosen]
        if not chosen or not others:
            self.kiln.tell("There is no other build to compare it with.")
            return

        def show(other: Build) -> None:
            if found := differences(chosen.manifest, other.manifest):
                self.app.push_screen(DifferencesScreen(chosen.name, other.name, found))
            else:
                self.kiln.tell(f"Nothing recorded differs between {chosen.name} and {other.name}.")

        self.choose(f"Show how {chosen.name} differs from", others, show)

    def action_log(self) -> None:
        build = self.build
        if build and build.log.is_file():
            self.work(
                lambda: read_window(build.log),
                lambda window: self.app.push_screen(LogScreen(f"The log of {build.name}", window)),
            )
        elif build:
            self.kiln.tell(f"{build.name} has no log: llamakiln did not build it.")

    def action_upgrade(self) -> None:
        starting.upgrade(self)

    def action_bisect(self) -> None:
        starting.bisect(self, self.build.name if self.build else None)

    def action_compare(self) -> None:
        starting.compare(self, self.build.name if self.build else None)

    def action_results(self) -> None:
        starting.results(self)

    def action_adopt(self) -> None:
        moving.adopt(self)

    def action_export(self) -> None:
        if self.build:
            moving.export(self, self.build)

    def action_import(self) -> None:
        moving.import_archive(self)

    def action_remove(self) -> None:
        if self.table.chosen:
            moving.remove(self, self.table.chosen)

    def action_prune(self) -> None:
        moving.prune(self)
