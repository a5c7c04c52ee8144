"""Choosing a recipe, seeing whether it will run, and building it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from rich.syntax import Syntax
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.message import Message
from textual.widgets import OptionList, Static

from llamakiln.advice.builds import build_and_advise
from llamakiln.builder.choices import Choices, with_named_tools
from llamakiln.builder.cmake import commands_by_hand
from llamakiln.builder.preparation import PreparedBuild, dry_run
from llamakiln.builder.progress import Event, Listener, Output, Phase, Progress
from llamakiln.builder.workspace import job_count
from llamakiln.findings import Cancelled, Finding, KilnError, errors_in
from llamakiln.machine.model import Machine
from llamakiln.store.builds import current_name
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import duration, plain
from llamakiln.tui.background import Job
from llamakiln.tui.build import form
from llamakiln.tui.build.form import RecipeList, recipe_rows
from llamakiln.tui.build.progress import PhaseLine
from llamakiln.tui.build.recipe import EditedRecipe
from llamakiln.tui.dialogs import Confirm, ShowText
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import command_text
from llamakiln.tui.widgets.findings import FindingsView
from llamakiln.tui.widgets.log import LogView


class BuildTab(KilnTab):
    HELP = """
    The proposed recipe is the best that this machine's toolkits and compilers allow: b builds it.
    Every build starts from an empty folder, and appears under Builds only once it is whole.
    """
    FOCUS = "RecipeList"
    BINDINGS = [
        Binding("b", "build", "Build", tooltip="Build this recipe"),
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

    draft: EditedRecipe
    _job: Job | None = None
    _reading: Job | None = None
    _failure: KilnError | None = None
    _untouched = Choices()
    """The latest recipe that can be had again: one that was built, or taken from a build."""

    def compose(self) -> ComposeResult:
        with Container(id="choosing"):
            yield RecipeList()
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
        self.draft = EditedRecipe(self.machine)
        self.show_draft(self.draft)
        self._check_if_cheap()

    def machine_changed(self) -> None:
        self.show_draft(replace(self.draft, machine=self.machine))

    def show_draft(self, draft: EditedRecipe) -> None:
        before, self.draft = self.draft.choices, draft
        rows = recipe_rows(draft.choices, draft.plan, draft.source, draft.name)
        self.query_one(RecipeList).show(rows)
        self.query_one(FindingsView).show(draft.outlook())
        self.query_one("#command Static", Static).update(command_text(self._command()))
        if not self._busy:
            self.remove_class("-logging")
            self.query_one(PhaseLine).show_outcome(*self._next_step())
        if (before.source, before.patches) != (draft.choices.source, draft.choices.patches):
            self._check_if_cheap()
        self.refresh_bindings()

    def start_from(self, build: Build) -> None:
        def start() -> None:
            self._open(lambda: Choices.like_build(build), lambda: form.edit(self, "ref"))

        if self._edited:
            self.confirm(f"Drop your edits to the recipe, for {build.name}'s?", "Drop them", start)
        else:
            start()

    def build_with(self, choices: Choices, jobs: int | None = None) -> None:
        def start() -> None:
            if not self._busy:
                self._start(self.draft.choices, jobs)

        if self._busy:
            self.kiln.tell("A build is under way. Cancel it with x, or wait for it.", "warning")
        else:
            self._open(lambda: choices, start)

    def _open(self, choices: Callable[[], Choices], then: Callable[[], object]) -> None:
        """A recipe from elsewhere may name tools that detection knows by another path, or not."""

        def show(found: tuple[Machine, Choices]) -> None:
            self._untouched = found[1]
            self.show_draft(EditedRecipe(*found))
            then()

        self.work(lambda: with_named_tools(self.machine, choices()), show, latest="recipe")

    async def before_quit(self) -> bool:
        if not self._edited or self.machine.from_file:
            return True
        question = "The recipe on the Build tab has edits that were never built."
        return bool(await self.app.push_screen_wait(Confirm(question, "Quit anyway")))

    @property
    def _edited(self) -> bool:
        return not self._busy and self.draft.choices not in (Choices(), self._untouched)

    @property
    def _busy(self) -> bool:
        return self._job is not None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {
            "build": not self._busy and not self.machine.from_file,
            "check": not self._busy,
            "cancel": self._busy,
            "command": self.draft.plan.recipe is not None,
            "diffs": any(report.diff for report in self.draft.patches),
            "undo": self.draft.choices != Choices() or self.draft.name is not None,
            "explain": self._failure is not None,
            "search": self.has_class("-logging"),
        }.get(action, True)

    def on_option_list_option_selected(self, selected: OptionList.OptionSelected) -> None:
        form.edit(self, selected.option_id or "")

    def on_settings_stepped(self, stepped: RecipeList.Stepped) -> None:
        row = self.query_one(RecipeList).row_at(stepped.place)
        self.show_draft(form.stepped(self.draft, row, stepped.by))

    def on_settings_reset(self, reset: RecipeList.Reset) -> None:
        self.show_draft(form.reset(self.draft, self.query_one(RecipeList).row_at(reset.place)))

    def on_build_tab_happened(self, happened: Happened) -> None:
        match happened.event:
            case Phase(name) if self._busy:
                self.query_one(PhaseLine).show_phase(name)
                self.kiln.set_status("build", f"build: {name}")
            case Progress() as progress if self._busy:
                self.query_one(PhaseLine).show_phase("compile", progress)
                self.kiln.set_status("build", f"build: {progress.summary}")
            case Finding() as finding:
                self.kiln.tell(finding.message, "warning")

    def action_build(self) -> None:
        choices, plan = self.draft.choices, self.draft.plan
        # Until the source is here, what it needs of a toolkit is only assumed.
        if plan.ok or plan.recipe is None or not any(not card.runs for card in plan.cards):
            self._start(choices)
        else:
            reason = errors_in(plan.findings)[0]
            question = f"{reason.message}\n{reason.evidence}"
            self.confirm(
                question, "Build it anyway", lambda: self._start(choices.replace(force=True))
            )

    def action_check(self) -> None:
        draft, listener = self.draft, self._listener()

        def check(cancel: threading.Event) -> PreparedBuild:
            choices = draft.choices.replace(source=draft.source)
            return dry_run(draft.machine, choices, listener=listener, cancel=cancel)

        def checked(prepared: PreparedBuild) -> None:
            self._end()
            self._take_check(draft, prepared)

        self._begin(self.long_work("trying the recipe", check, checked, self._failed))

    def action_cancel(self) -> None:
        if job := self._job:
            self.confirm(f"Cancel {job.title}?", "Cancel it", job.cancel.set)

    def action_command(self) -> None:
        command = self._command()
        self.app.push_screen(ShowText("The same build by hand", command, command_text(command)))

    def action_diffs(self) -> None:
        text = "\n".join(f"# {report.summary}\n{report.diff}" for report in self.draft.patches)
        theme = "ansi_dark" if self.app.current_theme.dark else "ansi_light"
        self.app.push_screen(
            ShowText("Patches", text, Syntax(plain(text), "diff", theme=theme, word_wrap=True))
        )

    def action_explain(self) -> None:
        if self._failure:
            self.kiln.show_failure(self._failure)

    def action_search(self) -> None:
        self.query_one(LogView).action_search()

    def action_undo(self) -> None:
        question = "Drop your edits to the recipe?"
        self.confirm(question, "Drop them", lambda: self.show_draft(EditedRecipe(self.machine)))

    def _command(self) -> str:
        plan = self.draft.plan
        jobs = job_count(self.machine.system, plan.backend)
        return commands_by_hand(plan.recipe, plan.cmake_args, jobs) if plan.recipe else ""

    def _next_step(self) -> tuple[str, str]:
        if not self.draft.plan.ok:
            return "error", self.draft.plan.headline
        if self.machine.from_file:
            return "note", "This machine is on paper, so nothing is compiled."
        return "ok", "Press b to build this, or Enter to edit a row."

    def _check_if_cheap(self) -> None:
        """A remote source is fetched only once the user has named it, or chosen a patch."""
        if self._reading:
            self._reading.cancel.set()
        draft = self.draft
        asked = draft.choices.source or draft.choices.patches
        if not asked and (draft.source.is_remote or self.machine.from_file):
            return

        def failed(failure: KilnError) -> None:
            if not (self._busy or isinstance(failure, Cancelled)):
                self.query_one(PhaseLine).show_outcome("error", failure.finding.message)

        choices = draft.choices.replace(source=draft.source)
        self._reading = self.long_work(
            "reading the source",
            lambda cancel: dry_run(draft.machine, choices, trial=False, cancel=cancel),
            lambda prepared: self._take_check(draft, prepared),
            failed,
            asks_before_quit=False,
        )

    def _take_check(self, checked: EditedRecipe, prepared: PreparedBuild) -> None:
        if (checked.source, checked.choices.patches) == (
            self.draft.source,
            self.draft.choices.patches,
        ):
            self.show_draft(replace(self.draft, checked=prepared))

    def _listener(self) -> Listener:
        log = self.query_one(LogView)
        log.clear()

        def listen(event: Event) -> None:
            if isinstance(event, Output):
                log.feed(event.lines)
            else:
                self.post_message(self.Happened(event))

        return listen

    def _start(self, choices: Choices, jobs: int | None = None) -> None:
        machine, name, listener = self.machine, self.draft.name, self._listener()

        def build(cancel: threading.Event) -> Build:
            return build_and_advise(
                machine, choices, name=name, jobs=jobs, listener=listener, cancel=cancel
            )

        def built(build: Build) -> None:
            self._untouched = choices.replace(force=False)
            self.show_draft(replace(self.draft, name=None))
            self._end()
            self.kiln.just_built = build.name
            is_current = current_name() == build.name
            step = "Press 4 to launch a model." if is_current else "Press 3, then u, to use it."
            message = f"Built {build.name} in {duration(build.manifest.seconds or 0)}. {step}"
            self.query_one(PhaseLine).show_outcome("ok", message)
            if not self.display:
                self.kiln.tell(message)
                self.kiln.reload_tab()

        self._begin(self.long_work("the build", build, built, self._failed))

    def _begin(self, job: Job) -> None:
        self._job, self._failure = job, None
        self.add_class("-logging")
        self.query_one(PhaseLine).show_phase("source")
        self.refresh_bindings()

    def _end(self) -> None:
        self._job = None
        self.kiln.set_status("build", "")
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
            self.kiln.show_failure(failure)
