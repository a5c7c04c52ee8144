"""The store's builds, the evidence on the one under the cursor, and all that can be done to it."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding

from llamakiln.builder.progress import Event
from llamakiln.builder.runtimes import supply_runtime
from llamakiln.diagnose.reader import excerpt
from llamakiln.experiments.speeds import MeasuredSpeed, measured_speeds
from llamakiln.experiments.upgrade import fork_to_upgrade
from llamakiln.findings import BadInput, Finding, Fix, KilnError
from llamakiln.housekeeping import removing
from llamakiln.machine.model import Machine, read_machine
from llamakiln.models.model import read_model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import list_profiles
from llamakiln.store import archive, builds
from llamakiln.store.adopt import adopt, adoption_message, find_server, installed_servers, name_for
from llamakiln.store.choosing import make_current, objections_to
from llamakiln.store.inspection import Inspection, inspect_build, inspect_named
from llamakiln.store.manifest import Build
from llamakiln.store.results import Marked, Step, mark
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import counted, size
from llamakiln.tui.background import Job
from llamakiln.tui.builds.panes import (
    BuildTable,
    Details,
    LogScreen,
    inspection_screen,
    wrapping_table,
)
from llamakiln.tui.consent import consent_in
from llamakiln.tui.dialogs import Find, ShowText
from llamakiln.tui.experiments import starting
from llamakiln.tui.keys import spare_key
from llamakiln.tui.log import KEPT_LINES
from llamakiln.tui.messages import RebuildLike, SetStatus
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.text import with_tilde
from llamakiln.tui.widgets.findings import EmptyState
from llamakiln.verify.verification import Verification, profile_for_model, verify
from llamakiln.views.builds import BuildRow, differences, now_current, overview

T = TypeVar("T")

_FIRST_STEPS = (
    ("2", "Compile one"),
    ("a", "Adopt a llama-server that you have"),
    ("i", "Import one from another machine"),
)
_NEED_A_BUILD = {"use", "verify", "inspect", "rebuild", "differences", "log", "export", "mark"}
_NEED_A_BUILD |= {"fetch_runtime"}
_LONG = {"verify", "export", "import", "fetch_runtime"}
_MARKS: list[tuple[str, Marked]] = [
    ("Planned: meant for it", "planned"),
    ("Excluded: not for it", "excluded"),
]


class BuildsTab(KilnTab):
    HELP = (
        "● marks the current build, which profiles use unless they name another. Only real answers "
        "make a build tested on this machine. Its speeds come from your own runs and comparisons."
    )
    FOCUS = "BuildTable"
    BINDINGS = [
        Binding("x", "cancel", "Stop", tooltip="Stop the work under way"),
        Binding("u", "use", "Use", tooltip="Make this build the current one"),
        Binding("v", "verify", "Verify", tooltip="Verify it, up to real requests"),
        Binding("U", "upgrade", "Upgrade", tooltip="Upgrade, if your profiles pass on it"),
        Binding("a", "adopt", "Add your own", tooltip="Adopt an existing llama-server"),
        spare_key("R", "rollback", "Roll back", "Roll back to the build used before"),
        spare_key("b", "rebuild", "Build again", "Build its recipe again, at another ref"),
        spare_key("C", "compare", "Compare", "Compare builds on your profiles"),
        spare_key("B", "bisect", "Bisect", "Bisect, to find the first bad commit"),
        spare_key("I", "inspect", "Inspect", "Inspect its CUDA code: will it run?"),
        spare_key("slash", "find", "Search", "Find a build by name"),
        spare_key("d", "differences", "Diff", "Show how it differs from another"),
        spare_key("o", "log", "Open log", "Read its log"),
        spare_key("h", "results", "History", "Show past upgrades, bisects and comparisons"),
        spare_key("delete", "remove", "Remove", "Remove it"),
        spare_key("P", "prune", "Prune", "Prune the builds that nothing uses"),
        spare_key("i", "import", "Import", "Import an exported build"),
        spare_key("E", "export", "Export", "Export it to an archive"),
        spare_key("W", "inspect_path", "Will it run?", "Inspect any binary, folder or wheel"),
        spare_key("g", "fetch_runtime", "Get runtime", "Fetch the CUDA runtime that it lacks"),
        spare_key("M", "mark", "Mark", "Mark it planned or excluded for a machine"),
    ]

    _speeds: Sequence[MeasuredSpeed] = ()
    _job: Job | None = None
    _wanted: str | None = None
    """Where the cursor goes once the list has been read."""
    _for_upgrade: dict[str, str] = {}
    """What a fix puts into the upgrade's form."""
    _verifying: tuple[str, list[Step]] | None = None
    """The build that is being verified, and its checks so far."""

    def compose(self) -> ComposeResult:
        self.table, self._details = BuildTable(), Details()
        yield self.table
        yield self._details
        yield EmptyState("No builds yet.", _FIRST_STEPS)

    @property
    def build(self) -> Build | None:
        """The one under the cursor, if it can be read."""
        return self.table.chosen.build if self.table.chosen else None

    def shown(self) -> None:
        self.reload()

    def select(self, name: str) -> bool:
        self._wanted = name
        self.table.show(self.table.entries, name)
        return any(entry.name == name for entry in self.table.entries)

    def take(self, fix: Fix) -> None:
        self._for_upgrade = fix.known_details if fix.action == "upgrade" else {}

    def machine_changed(self) -> None:
        self.reload()

    def reload(self) -> None:
        self.work(lambda: overview(self.machine), self._list, latest=LOADING)

    def changed(self, message: str, select: str | None = None) -> None:
        self.tell(message)
        self._wanted = select
        self.reload()

    def _list(self, entries: list[BuildRow]) -> None:
        flipped = bool(entries) != bool(self.table.entries) or not entries
        self.set_class(bool(entries), "-filled").set_class(not entries, "-empty")
        self.table.show(entries, self._wanted)
        self._wanted = None
        total = size(sum(entry.size_bytes for entry in entries))
        self.table.border_title = f"{counted(len(entries), 'build')}, {total}"
        if flipped and self.display:
            self.screen.set_focus(self.table if entries else self)
        self._describe()
        stored = [entry.build for entry in entries if entry.build]
        self.work(partial(measured_speeds, stored), self._show_speeds, latest="speeds")

    def _show_speeds(self, speeds: Sequence[MeasuredSpeed]) -> None:
        self._speeds = speeds
        self._describe()

    def _describe(self) -> None:
        if entry := self.table.chosen:
            name, steps = self._verifying or (None, None)
            so_far = steps if name == entry.name else None
            self._details.show(entry, self.machine, so_far, self._speeds)
        self.refresh_bindings()

    def on_data_table_row_highlighted(self) -> None:
        self._describe()

    def on_resize(self) -> None:
        self._describe()

    def on_data_table_row_selected(self) -> None:
        self.action_menu()

    def is_possible(self, action: str) -> bool:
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
                self._job = self._verifying = None
                self.tell_app(SetStatus("builds"))
                self.reload()
                then(outcome)

            return end

        self.tell_app(SetStatus("builds", f"{title}…"))
        self._job = self.long_work(title, job, ending(done), ending(self.report))
        self._describe()

    def verify(self, build: Build, name: str | None = None, profile: Profile | None = None) -> None:
        steps: list[Step] = []

        def settled(step: Step) -> None:
            steps.append(step)
            self.call_later(self._describe)

        def check(cancel: threading.Event) -> Verification:
            result = verify(build, self.machine, name, profile, on_step=settled, cancel=cancel)
            if result.failure and (result.boundary == "model" or result.failure.fixes):
                raise result.failure
            return result

        def done(result: Verification) -> None:
            warnings = [one.message for one in result.findings if one.severity == "warning"]
            message = " ".join([result.summary[1], *warnings[:1]])
            self.tell(message, "information" if result.ok else "error")

        self._verifying = build.name, steps
        self.start(f"Verifying {build.name}", check, done)

    def action_find(self) -> None:
        entries = self.table.entries
        self.open(
            Find.by_name("Find a build", [one.name for one in entries]),
            partial(self.table.show, entries),
        )

    def action_cancel(self) -> None:
        if self._job:
            self._job.cancel.set()

    def _make_current(self, name: str | None, question: str = "") -> None:
        """With no `question`, it asks only if something speaks against that build."""

        def done(made: tuple[Build, list[Finding]]) -> None:
            build, findings = made
            self.changed(now_current(build), build.name)
            self.warn_of(findings)

        def go_ahead() -> None:
            self.work(lambda: make_current(name), done)

        def ask(objections: list[Finding]) -> None:
            said = [one.message for one in objections]
            said.append(question or "Make it current all the same?")
            if objections or question:
                self.confirm("\n\n".join(said), "Use it", go_ahead)
            else:
                go_ahead()

        self.work(lambda: objections_to(name), ask)

    def action_use(self) -> None:
        if self.build:
            self._make_current(self.build.name)

    def action_rollback(self) -> None:
        def ask(names: tuple[str | None, str | None]) -> None:
            current, previous = names
            self._make_current(None, f"Roll back from {current} to {previous}?" if previous else "")

        self.work(lambda: (builds.current_name(), builds.previous_name()), ask)

    def action_verify(self) -> None:
        if self.machine.from_file:
            self.tell("A machine file cannot verify. Export the build with E.", "warning")
        elif build := self.build:
            self.work(lambda: list_profiles()[0], partial(self._choose_model, build))

    def _choose_model(self, build: Build, profiles: dict[str, Profile]) -> None:
        def ask_for_file() -> None:
            self.ask(
                "The model to try",
                lambda typed: self.verify(build, None, profile_for_model(user_path(typed))),
                check=lambda typed: read_model(user_path(typed)),
                path=True,
            )

        ways: list[tuple[str, Callable[[], None]]] = [
            (f"The profile {name}", partial(self.verify, build, name, profile))
            for name, profile in profiles.items()
        ]
        ways.append(("A model file…", ask_for_file))
        without_model = partial(self.verify, build)
        ways.append(("No model: only the files, the host and the cards", without_model))
        self.choose(f"Verify {build.name} with", ways, lambda way: way())

    def action_mark(self) -> None:
        if not (build := self.build):
            return

        def record(machine: Machine, status: Marked, note: str) -> None:
            self.work(
                lambda: mark(build, machine, status, note),
                lambda result: self.changed(result.summary),
            )

        def choose_status(typed: str) -> None:
            machine = _machine_in(typed) or self.machine
            self.choose(
                f"{build.name} on {machine.name}",
                _MARKS,
                lambda status: self.ask("Why? (optional)", partial(record, machine, status)),
            )

        hint = "A machine file, or nothing for the machine on the Machine tab."
        self.ask(
            "Mark it for which machine?", choose_status, hint=hint, check=_machine_in, path=True
        )

    def _inspect(self, job: Callable[[], Inspection]) -> None:
        def ended(outcome: Inspection | KilnError) -> None:
            self.tell_app(SetStatus("inspect"))
            if isinstance(outcome, KilnError):
                self.report(outcome)
            else:
                self.open(inspection_screen(outcome))

        self.tell_app(SetStatus("inspect", "Inspecting…"))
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
            self.tell_app(RebuildLike(self.build))

    def action_differences(self) -> None:
        chosen = self.build
        entries = sorted(self.table.entries, key=lambda entry: not entry.current)
        others = [(one.name, one.build) for one in entries if one.build and one.build != chosen]
        if not chosen or not others:
            self.tell("There is no other build to compare it with.")
            return

        def show(other: Build) -> None:
            if found := differences(chosen.manifest, other.manifest):
                rows = [("", chosen.name, other.name), *(one.row for one in found)]
                text = "\n".join("\t".join(row) for row in rows)
                self.open(
                    ShowText("How their recipes differ", text, wrapping_table(rows[0], rows[1:]))
                )
            else:
                self.tell(f"Nothing recorded differs between {chosen.name} and {other.name}.")

        self.choose(f"Show how {chosen.name} differs from", others, show)

    def action_log(self) -> None:
        build = self.build
        if build and build.log.is_file():
            self.work(
                partial(excerpt, build.log, None, KEPT_LINES - 1, 0),
                lambda window: self.app.push_screen(LogScreen(f"The log of {build.name}", window)),
            )
        elif build:
            self.tell(f"{build.name} has no log: llamakiln did not build it.")

    def action_upgrade(self) -> None:
        typed, self._for_upgrade = self._for_upgrade, {}
        chosen = fork_to_upgrade(self.build.name) if self.build and not typed else builds.CURRENT
        starting.upgrade(self, {"build": chosen} | typed)

    def action_bisect(self) -> None:
        starting.bisect(self, self.build.name if self.build else None)

    def action_compare(self) -> None:
        starting.compare(self, self.build.name if self.build else None)

    def action_results(self) -> None:
        starting.results(self)

    def action_adopt(self) -> None:
        def name_it(typed: str) -> None:
            server = find_server(Path(typed))
            self.ask(
                "Name this build",
                lambda name: self.work(lambda: adopt(server, name), adopted),
                value=name_for(server),
                check=builds.check_new_name,
            )

        def adopted(build: Build) -> None:
            self.changed(adoption_message(build), select=build.name)

        self.ask(
            "Adopt a llama-server",
            name_it,
            value=with_tilde(str(next(iter(installed_servers()), ""))),
            hint="The program, llama, or a build folder. Yours is copied; a package's stays.",
            check=lambda typed: find_server(Path(typed)),
            path=True,
        )

    def action_export(self) -> None:
        if not (build := self.build):
            return

        def write(typed: str) -> None:
            self.start(
                f"Exporting {build.name}",
                lambda cancel: archive.export_build(build, user_path(typed), cancel=cancel),
                lambda path: self.tell(f"Wrote {path}. Import it on the other machine."),
            )

        self.ask(
            f"Export {build.name} to", write, value=f"~/{build.name}{archive.SUFFIX}", path=True
        )

    def action_import(self) -> None:
        here = None if self.machine.from_file else self.machine

        def name_it(typed: str) -> None:
            path = user_path(typed)
            usual = builds.free_name(path.name.removesuffix(archive.SUFFIX))
            self.ask(
                "Name this build", partial(take_in, path), value=usual, check=builds.check_new_name
            )

        def take_in(path: Path, name: str) -> None:
            self.start(
                f"Importing {name}", partial(archive.import_build, path, name, here), imported
            )

        def imported(build: Build) -> None:
            self.changed(f"Imported {build.name}.", select=build.name)
            if here:
                self._verify_with_runtime(build)

        hint = (
            "An archive made by Export. It is checked, then verified here, which runs its programs."
        )
        self.ask("Import a build", name_it, hint=hint, check=_must_be_a_file, path=True)

    def action_fetch_runtime(self) -> None:
        if self.build:
            self._verify_with_runtime(self.build)

    def _verify_with_runtime(self, build: Build) -> None:
        app = self.app

        def show(event: Event) -> None:
            if isinstance(event, Transfer):
                app.post_message(SetStatus("builds", f"fetch: {event.summary}"))

        def supply(cancel: threading.Event) -> Build:
            return supply_runtime(build, self.machine, consent_in(app, cancel), show, cancel)

        self.start(f"Finding the libraries of {build.name}", supply, self.verify)

    def action_remove(self) -> None:
        if not (entry := self.table.chosen):
            return

        def remove() -> None:
            self.work(
                lambda: removing.remove(entry.name, force=True),
                lambda name: self.changed(f"Removed {name}."),
            )

        def ask(consequences: list[str]) -> None:
            taken = f" ({entry.size})" if entry.size else ""
            self.confirm(
                " ".join([f"Remove {entry.name}{taken}?", *consequences]), "Remove it", remove
            )

        self.work(lambda: removing.consequences_of_removing(entry.name), ask)

    def action_prune(self) -> None:
        def prune(plan: removing.Pruning) -> None:
            self.work(
                lambda: removing.prune(plan),
                lambda done: self.changed(f"Freed {size(done.freed)}."),
            )

        def ask(plan: removing.Pruning) -> None:
            if not plan.removed:
                self.tell("Nothing to prune: each is current, in use, the newest, or a rollback's.")
                return
            names = "\n".join(f"  {name}  {size(taken)}" for name, taken in plan.removed.items())
            question = f"Remove {counted(len(plan.removed), 'build')} that nothing uses?\n\n{names}"
            self.confirm(question, f"Free {size(plan.freed)}", partial(prune, plan))

        self.work(removing.plan_pruning, ask)


def _machine_in(typed: str) -> Machine | None:
    return read_machine(user_path(typed)) if typed else None


def _must_be_a_file(typed: str) -> None:
    if not user_path(typed).is_file():
        raise BadInput("file-missing", f"There is no file at {user_path(typed)}.")
