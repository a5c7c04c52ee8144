"""Choosing a recipe, seeing whether it will run, and building it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rich.syntax import Syntax
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.message import Message
from textual.widgets import Static

from llamakiln.advice.builds import build_and_advise
from llamakiln.advice.fixes import Rebuild
from llamakiln.builder import on_request
from llamakiln.builder.choices import Choices, choices_in, with_named_tools
from llamakiln.builder.cmake import commands_by_hand
from llamakiln.builder.cost import job_count
from llamakiln.builder.preparation import PreparedBuild, dry_run
from llamakiln.builder.progress import Event, Listener, Output, Phase, Planned, Progress, Refitted
from llamakiln.findings import Cancelled, Finding, Fix, KilnError, errors_in
from llamakiln.launch.tailoring import build_in_place_of
from llamakiln.machine.model import Machine
from llamakiln.profiles.saved import profile_names
from llamakiln.store.builds import current_name
from llamakiln.store.features import lacks_in_words
from llamakiln.store.manifest import Build
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import duration, plain
from llamakiln.tui.background import Job
from llamakiln.tui.build.form import RecipeList
from llamakiln.tui.build.phase_line import PhaseLine
from llamakiln.tui.build.recipe import EditedRecipe
from llamakiln.tui.consent import consent_in
from llamakiln.tui.dialogs import Confirm, ShowText
from llamakiln.tui.log import LogView
from llamakiln.tui.messages import Detected, SetStatus, StoreChanged
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import command_text, literal
from llamakiln.tui.widgets.findings import FindingsView
from llamakiln.views.builds import kernels_added
from llamakiln.views.toolchains import outcome


class BuildTab(KilnTab):
    HELP = """
    The proposed recipe is the best that this machine's toolkits and compilers allow: b builds it.
    Every build starts from an empty folder, and appears under Builds only once it is whole.
    """
    FOCUS = "RecipeList"
    BINDINGS = [
        Binding("b", "build", "Build", tooltip="Build this recipe"),
        Binding("f", "fetch", "Fetch", tooltip="Fetch the toolchain that the plan offers"),
        Binding("x", "cancel", "Cancel", tooltip="Cancel the build"),
        Binding("t", "check", "Try", tooltip="Try the source, patches and toolchain first"),
        Binding("c", "command", "Command", tooltip="Show and copy the CMake command"),
        Binding("d", "diffs", "Diffs", tooltip="Show the patches' diffs"),
        Binding("e", "explain", "Explain", tooltip="Show why the build failed"),
        Binding("slash", "search", "Search", tooltip="Search the log"),
        Binding("u", "undo", "Undo", tooltip="Undo your edits to the recipe", show=False),
    ]

    @dataclass
    class Happened(Message):
        event: Event

    recipe: EditedRecipe
    _job: Job | None = None
    _reading: Job | None = None
    _failure: KilnError | None = None
    _untouched = Choices()
    """The latest recipe that can be had again: one that was built, or taken from a build."""

    def compose(self) -> ComposeResult:
        self.recipe = EditedRecipe(self.machine)
        with Container(id="choosing"):
            yield RecipeList(self.recipe)
            with VerticalScroll(id="outlook", classes="pane") as outlook:
                outlook.border_title = "Will it run?"
                yield FindingsView()
        yield PhaseLine()
        with VerticalScroll(id="command", classes="pane") as command:
            command.border_title = "Command"
            yield Static()
        log = LogView("The build's output appears here.").add_class("pane")
        log.border_title = "Log"
        yield log

    def on_mount(self) -> None:
        self.show_recipe(self.recipe)
        self._check_if_cheap()

    def machine_changed(self) -> None:
        self.show_recipe(replace(self.recipe, machine=self.machine))

    def show_recipe(self, edited: EditedRecipe) -> None:
        before, self.recipe = self.recipe.choices, edited
        self.query_one(RecipeList).show(edited)
        self.query_one(FindingsView).show(edited.outlook())
        self.query_one("#command Static", Static).update(command_text(self._command()))
        if not self._busy:
            self.remove_class("-logging")
            self.query_one(PhaseLine).show_outcome(*self._next_step())
        if (before.source, before.patches) != (edited.choices.source, edited.choices.patches):
            self._check_if_cheap()
        self.refresh_bindings()

    def take(self, fix: Fix) -> None:
        if fix.action == "build" and fix.known_details:
            self.work(partial(choices_in, fix, self.recipe.choices), self._show_choices)

    def _show_choices(self, choices: Choices) -> None:
        self.show_recipe(self.recipe.changed(**dict(choices)))

    def start_from(self, build: Build) -> None:
        edit_ref = partial(self.query_one(RecipeList).edit, "ref")
        self._open(f"{build.name}'s", partial(Choices.like_build, build), edit_ref)

    def build_with(self, fix: Rebuild) -> None:
        if self._failure:  # the fix carries its edits
            self._untouched = self.recipe.choices
        self._build_at_once(fix.choices_to_build, fix.jobs, None)

    def replace_build(self, old: Build, choices: Choices) -> None:
        self._build_at_once(choices, None, old)

    def _build_at_once(self, choices: Choices, jobs: int | None, old: Build | None) -> None:
        def start() -> None:
            if not self._busy:
                self._start(self.recipe.choices, jobs, old)

        if self._busy:
            self.tell("A build is under way. Cancel it with x, or wait for it.", "warning")
        else:
            self._open("the fix's", lambda: choices, start)

    def _open(self, whose: str, choices: Callable[[], Choices], then: Callable[[], object]) -> None:
        """A recipe from elsewhere may name tools that detection knows by another path, or not."""

        def show(found: tuple[Machine, Choices]) -> None:
            self._untouched = found[1]
            self.show_recipe(EditedRecipe(*found))
            then()

        def read() -> None:
            self.work(lambda: with_named_tools(self.machine, choices()), show, latest="recipe")

        if self._is_edited:
            self.confirm(f"Drop your edits to the recipe, for {whose}?", "Drop them", read)
        else:
            read()

    async def before_quit(self) -> bool:
        if not self._is_edited or self.machine.from_file:
            return True
        question = "The recipe on the Build tab has edits that were never built."
        return bool(await self.app.push_screen_wait(Confirm(question, "Quit anyway")))

    @property
    def _is_edited(self) -> bool:
        return not self._busy and self.recipe.choices not in (Choices(), self._untouched)

    @property
    def _busy(self) -> bool:
        return self._job is not None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {
            "build": not self._busy and not self.machine.from_file,
            "fetch": not self._busy
            and not self.machine.from_file
            and bool(self.recipe.plan.downloads),
            "check": not self._busy,
            "cancel": self._busy,
            "command": self.recipe.plan.recipe is not None,
            "diffs": any(report.diff for report in self.recipe.patches),
            "undo": self.recipe.choices != Choices() or self.recipe.name is not None,
            "explain": self._failure is not None,
            "search": self.has_class("-logging"),
        }.get(action, True)

    def on_recipe_list_edited(self) -> None:
        self.show_recipe(self.query_one(RecipeList).recipe)

    def on_build_tab_happened(self, happened: Happened) -> None:
        match happened.event:
            case Phase(name) if self._busy:
                self.query_one(PhaseLine).show_phase(name)
                self.tell_app(SetStatus("build", f"build: {name}"))
            case Progress() as progress if self._busy:
                self.query_one(PhaseLine).show_phase("compile", progress)
                self.tell_app(SetStatus("build", f"build: {progress.summary}"))
            case Transfer() as transfer if self._busy:
                self.query_one(PhaseLine).show_transfer(transfer)
                self.tell_app(SetStatus("build", f"fetch: {transfer.fraction:.0%}"))
            case Planned(plan):
                self.query_one(LogView).border_title = literal(f"Log · {plan.outlook}")
            case Refitted(machine):
                self.tell_app(Detected(machine))
            case Finding() as finding if finding.severity != "note":
                self.tell(finding.message, "warning")

    def action_build(self) -> None:
        choices, plan = self.recipe.choices, self.recipe.plan
        # Until the source is here, what it needs of a toolkit is only assumed.
        if (
            plan.ok
            or plan.downloads
            or plan.recipe is None
            or not any(not card.runs for card in plan.cards)
        ):
            self._start(choices)
        else:
            reason = errors_in(plan.findings)[0]
            question = f"{reason.message}\n{reason.evidence}"
            self.confirm(
                question, "Build it anyway", lambda: self._start(choices.replace(force=True))
            )

    def action_check(self) -> None:
        edited, listener = self.recipe, self._listener()

        def check(cancel: threading.Event) -> PreparedBuild:
            choices = edited.choices.replace(source=edited.source)
            return dry_run(edited.machine, choices, listener=listener, cancel=cancel)

        def checked(prepared: PreparedBuild) -> None:
            self._end()
            self._take_check(edited, prepared)

        self._begin(self.long_work("trying the recipe", check, checked, self._failed))

    def action_fetch(self) -> None:
        edited, listener, app = self.recipe, self._listener(), self.app

        def fetch(cancel: threading.Event) -> on_request.Equipped:
            consent = consent_in(app, cancel)
            return on_request.install(edited.machine, edited.choices, consent, listener, cancel)

        def fetched(done: on_request.Equipped) -> None:
            self._end()
            self._take_check(edited, done.prepared)
            self.tell(" ".join(line for _, line in outcome(done)))

        self._begin(self.long_work("the download", fetch, fetched, self._failed))

    def action_cancel(self) -> None:
        if job := self._job:
            self.confirm(f"Cancel {job.title}?", "Cancel it", job.cancel.set)

    def action_command(self) -> None:
        command = self._command()
        self.app.push_screen(ShowText("The same build by hand", command, command_text(command)))

    def action_diffs(self) -> None:
        text = "\n".join(f"# {report.summary}\n{report.diff}" for report in self.recipe.patches)
        theme = "ansi_dark" if self.app.current_theme.dark else "ansi_light"
        self.app.push_screen(
            ShowText("Patches", text, Syntax(plain(text), "diff", theme=theme, word_wrap=True))
        )

    def action_explain(self) -> None:
        if self._failure:
            self.report(self._failure)

    def action_search(self) -> None:
        self.query_one(LogView).action_search()

    def action_undo(self) -> None:
        question = "Drop your edits to the recipe?"
        self.confirm(question, "Drop them", lambda: self.show_recipe(EditedRecipe(self.machine)))

    def _command(self) -> str:
        plan = self.recipe.plan
        jobs = job_count(self.machine.system, plan.backend)
        return commands_by_hand(plan.recipe, plan.cmake_args, jobs) if plan.recipe else ""

    def _next_step(self) -> tuple[str, str]:
        plan = self.recipe.plan
        if not plan.ok and plan.downloads and not self.machine.from_file:
            return "note", f"Press b to fetch {plan.downloads[0].label}, and build."
        if not plan.ok:
            return "error", plan.headline
        if self.machine.from_file:
            return "note", "This is a machine file, so nothing is compiled."
        return "ok", "Press b to build this, or Enter to edit a row."

    def _check_if_cheap(self) -> None:
        """A remote source is fetched only once the user has named it, or chosen a patch."""
        if self._reading:
            self._reading.cancel.set()
        edited = self.recipe
        asked = edited.choices.source or edited.choices.patches
        if not asked and (edited.source.is_remote or self.machine.from_file):
            return

        def failed(failure: KilnError) -> None:
            if not (self._busy or isinstance(failure, Cancelled)):
                self.query_one(PhaseLine).show_outcome("error", failure.finding.message)

        choices = edited.choices.replace(source=edited.source)
        self._reading = self.long_work(
            "reading the source",
            lambda cancel: dry_run(edited.machine, choices, test_compile=False, cancel=cancel),
            lambda prepared: self._take_check(edited, prepared),
            failed,
            asks_before_quit=False,
        )

    def _take_check(self, checked: EditedRecipe, prepared: PreparedBuild) -> None:
        if (checked.source, checked.choices.patches) == (
            self.recipe.source,
            self.recipe.choices.patches,
        ):
            self.show_recipe(replace(self.recipe, checked=prepared))

    def _listener(self) -> Listener:
        log = self.query_one(LogView)
        log.clear()
        log.border_title = "Log"

        def listen(event: Event) -> None:
            if isinstance(event, Output):
                log.feed(event.lines)
            else:
                self.post_message(self.Happened(event))

        return listen

    def _start(self, choices: Choices, jobs: int | None = None, old: Build | None = None) -> None:
        """The new build takes the place of `old`."""
        machine, name, listener, app = self.machine, self.recipe.name, self._listener(), self.app
        make = partial(build_in_place_of, old) if old else build_and_advise

        def build(cancel: threading.Event) -> Build:
            consent = consent_in(app, cancel, for_helpers_alone=False)
            return make(
                machine,
                choices,
                name=name,
                jobs=jobs,
                listener=listener,
                cancel=cancel,
                consent=consent,
            )

        def built(build: Build) -> None:
            self._untouched = choices.replace(force=False)
            self.show_recipe(replace(self.recipe, name=None))
            self._end()
            self.tell_app(StoreChanged(build.name))
            message = kernels_added(old, build) if old else _built(build)
            if old and not build.manifest.has_source_of(old.manifest):
                message += " Press 3, then u, to use the new one."
            self.query_one(PhaseLine).show_outcome("ok", message)
            if not self.display:
                self.tell(message)

        self._begin(self.long_work("the build", build, built, self._failed))
        if not profile_names():
            self.query_one(
                LogView
            ).border_title = "Log · meanwhile, to get a model: press 4, then g"

    def _begin(self, job: Job) -> None:
        self._job, self._failure = job, None
        self.add_class("-logging")
        self.query_one(PhaseLine).show_phase("source")
        self.refresh_bindings()

    def _end(self) -> None:
        self._job = None
        self.query_one(LogView).border_title = "Log"
        self.tell_app(SetStatus("build"))
        self.refresh_bindings()

    def _failed(self, failure: KilnError) -> None:
        cancelled = isinstance(failure, Cancelled)
        self._failure = None if cancelled else failure
        self._end()
        finding = failure.finding
        self.query_one(PhaseLine).show_outcome("note" if cancelled else "error", finding.message)
        if finding.line:
            self.query_one(LogView).jump_to(finding.line)
        if not cancelled:
            self.report(failure)


def _built(build: Build) -> str:
    is_current = current_name() == build.name
    step = "Press 4 to launch a model." if is_current else "Press 3, then u, to use it."
    took = duration(build.manifest.seconds or 0)
    return f"Built {build.name} in {took}{lacks_in_words(build)}. {step}"
