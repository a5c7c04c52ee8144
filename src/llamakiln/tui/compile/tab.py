"""Choosing a recipe, seeing whether it will run, and building it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rich.syntax import Syntax
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.message import Message
from textual.widgets import Static

from llamakiln.advice.fixes import Rebuild
from llamakiln.builder.choices import Choices, choices_in, with_named_tools
from llamakiln.builder.cmake import commands_by_hand
from llamakiln.builder.cost import job_count
from llamakiln.builder.preparation import PreparedBuild, dry_run
from llamakiln.builder.progress import Event, Listener, Output, Phase, Planned, Progress, Refitted
from llamakiln.builder.remembering import WrittenChoices, last_choices, remember_choices
from llamakiln.detached.orders import BuildOrder, ToolchainOrder
from llamakiln.detached.tasks import Task, tasks
from llamakiln.findings import Cancelled, Finding, Fix, KilnError, errors_in
from llamakiln.machine.model import Machine
from llamakiln.profiles.saved import profile_names
from llamakiln.store.builds import build_if_any, current_name, get_build
from llamakiln.store.features import lacks_in_words
from llamakiln.store.manifest import Build
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import duration, plain
from llamakiln.tui.background import Job
from llamakiln.tui.compile.form import RecipeList
from llamakiln.tui.compile.phase_line import PhaseLine
from llamakiln.tui.compile.recipe import EditedRecipe
from llamakiln.tui.dialogs import ShowText
from llamakiln.tui.fixes import RECIPE_ROWS
from llamakiln.tui.following import follow
from llamakiln.tui.keys import spare_key
from llamakiln.tui.log import LogView
from llamakiln.tui.messages import Detected, SetStatus, StoreChanged
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.text import command_text, literal, with_tilde
from llamakiln.tui.widgets.findings import Entry, FindingsView
from llamakiln.views.builds import kernels_added

_ROOM_FOR_EVERY_ROW = 46
_TITLES = {"build": "the build", "toolchain": "the toolchain's download"}


class CompileTab(KilnTab):
    HELP = """
    The proposed recipe is the best that this machine's toolkits and compilers allow: b builds it.
    Your changes to it are remembered. Every build starts from an empty folder, and appears under
    Builds only once it is whole. It can go on after you quit, and is found again.
    """
    FOCUS = "RecipeList"
    BINDINGS = [
        Binding("b", "build", "Build", tooltip="Build this recipe"),
        Binding("x", "cancel", "Stop", tooltip="Stop the build"),
        Binding("e", "explain", "Explain", tooltip="Show why the build failed"),
        Binding("t", "check", "Test", tooltip="Test the source, patches and toolchain first"),
        Binding("c", "command", "Copy command", tooltip="Show and copy the CMake command"),
        Binding("d", "diffs", "Diff", tooltip="Show the patches' diffs"),
        Binding("slash", "search", "Search", tooltip="Search the log"),
        spare_key("ctrl+z", "undo", "Undo", "Undo your changes to the recipe"),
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
        self._outcome, self._outlook = FindingsView(), FindingsView()
        yield PhaseLine()
        yield VerticalScroll(self._outcome, id="outcome", can_focus=False)
        with Container(id="choosing"):
            yield RecipeList(self.recipe)
            with VerticalScroll(id="outlook", classes="pane") as outlook:
                outlook.border_title = "Will it run?"
                yield self._outlook
        about = Static(id="about", classes="pane")
        about.border_title = "What the rows mean"
        yield about
        log = LogView("The build's output appears here.").add_class("pane")
        log.border_title = "Log"
        yield log
        with VerticalScroll(id="command", classes="pane") as command:
            command.border_title = "The same build by hand"
            yield Static()

    def on_mount(self) -> None:
        self.show_recipe(self.recipe)
        if not self.machine.from_file:
            self.work(partial(_as_it_was_left, self.machine), self._go_on, latest=LOADING)

    def _go_on(self, left: tuple[EditedRecipe, Task | None]) -> None:
        edited, task = left
        if self.recipe.choices == Choices():  # keys may have been quicker
            self._untouched = edited.choices
            self.show_recipe(edited)
            self._check_if_cheap()
        if task and not self._busy:
            self._follow(task)

    def machine_changed(self) -> None:
        self.show_recipe(replace(self.recipe, machine=self.machine))

    def show_recipe(self, edited: EditedRecipe) -> None:
        before, self.recipe = self.recipe.choices, edited
        self.query_one(RecipeList).show(edited)
        self._outlook.show(edited.outlook())
        command = command_text(with_tilde(self._command()))
        self.query_one("#command Static", Static).update(command)
        if not self.has_class("-logging"):  # how the last build ended stays until the next edit
            self._outcome.show([self._next_step()])
        if (before.source, before.patches) != (edited.choices.source, edited.choices.patches):
            self._check_if_cheap()
        self.refresh_bindings()

    def _edit(self, edited: EditedRecipe) -> None:
        """The user's own change, which the next start finds again."""
        self.set_class(self._busy, "-logging")
        self.show_recipe(edited)
        if not self.machine.from_file:
            remember_choices(edited.choices)

    def on_option_list_option_highlighted(self) -> None:
        rows, has_room = self.query_one(RecipeList), self.app.size.height >= _ROOM_FOR_EVERY_ROW
        self.query_one("#about", Static).update(rows.about_all if has_room else rows.about)

    def on_resize(self) -> None:
        self.on_option_list_option_highlighted()

    def take(self, fix: Fix) -> None:
        rows = [RECIPE_ROWS[name] for name, _ in fix.details if name in RECIPE_ROWS]
        if fix.action == "fetch":
            self._fetch()
        elif fix.action == "retry" and rows:  # its value may be only an example
            self.query_one(RecipeList).edit(rows[0], fix.known_details.get("arch"))
        elif fix.known_details:
            self.work(partial(choices_in, fix, self.recipe.choices), self._show_choices)

    def _show_choices(self, choices: Choices) -> None:
        self._edit(self.recipe.changed(**dict(choices)))

    def start_from(self, build: Build) -> None:
        def edit_ref() -> None:
            self._edit(self.recipe)
            self.query_one(RecipeList).edit("ref")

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
            self.tell("A build is under way. Stop it with x, or wait for it.", "warning")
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

    @property
    def _is_edited(self) -> bool:
        return not self._busy and self.recipe.choices not in (Choices(), self._untouched)

    @property
    def _busy(self) -> bool:
        return self._job is not None

    def is_possible(self, action: str) -> bool:
        return {
            "build": not self._busy and not self.machine.from_file,
            "check": not self._busy,
            "cancel": self._busy,
            "command": self.recipe.plan.recipe is not None,
            "diffs": any(report.diff for report in self.recipe.patches),
            "undo": self.recipe.choices != Choices() or self.recipe.name is not None,
            "explain": self._failure is not None,
            "search": self.has_class("-logging"),
        }.get(action, True)

    def on_recipe_list_edited(self) -> None:
        self._edit(self.query_one(RecipeList).recipe)

    def on_compile_tab_happened(self, happened: Happened) -> None:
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
            self._end(self._next_step())
            self.remove_class("-logging")
            self._take_check(edited, prepared)

        self._begin(self.long_work("testing the recipe", check, checked, self._failed), time.time())

    def _fetch(self) -> None:
        if self._busy or self.machine.from_file:
            self.tell("Nothing can be fetched just now.", "warning")
        else:
            self._follow(ToolchainOrder(recipe=WrittenChoices.of(self.recipe.choices)))

    def action_cancel(self) -> None:
        if job := self._job:
            self.confirm(f"Stop {job.title}?", "Stop it", job.cancel.set)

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
        question = "Drop your changes, and go back to the proposed recipe?"
        self.confirm(question, "Drop them", lambda: self._edit(EditedRecipe(self.machine)))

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
            if not (self.has_class("-logging") or isinstance(failure, Cancelled)):
                self._outcome.show([failure.finding])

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
        recipe, name = WrittenChoices.of(choices), self.recipe.name
        if not old:  # adding kernels is no recipe to come back to
            remember_choices(choices)
        self._follow(BuildOrder(recipe=recipe, name=name, jobs=jobs, in_place_of=old and old.name))
        if not profile_names():
            meanwhile = "Log · meanwhile, to get a model: press 4, then g"
            self.query_one(LogView).border_title = meanwhile

    def _follow(self, work: BuildOrder | ToolchainOrder | Task) -> None:
        order, started = (
            (work.order, work.started) if isinstance(work, Task) else (work, time.time())
        )
        done = partial(self._built, order) if isinstance(order, BuildOrder) else self._fetched
        job = follow(self, _TITLES[order.kind], work, self._listener(), done, self._failed)
        self._begin(job, started)

    def _built(self, order: BuildOrder, name: str) -> None:
        self._untouched = order.recipe.whole.replace(force=False)
        self.show_recipe(replace(self.recipe, name=None))
        self.tell_app(StoreChanged(name))
        self._end(("ok", f"Built {name}."))
        self.work(partial(_news_of, name, order.in_place_of), self._announce, lambda _: None)

    def _fetched(self, message: str) -> None:
        self._end(("ok", message))
        self._announce(f"{message} Press b to build.")

    def _announce(self, message: str) -> None:
        self._outcome.show([("ok", message)])
        if not self.display:
            self.tell(message)

    def _begin(self, job: Job, started: float) -> None:
        self._job, self._failure = job, None
        self.add_class("-logging", "-busy")
        self.query_one(PhaseLine).begin(started)
        self.refresh_bindings()

    def _end(self, *outcome: Entry) -> None:
        self._job = None
        self.remove_class("-busy")
        self.query_one(PhaseLine).end()
        self._outcome.show(outcome)
        self.query_one(LogView).border_title = "Log"
        self.tell_app(SetStatus("build"))
        self.refresh_bindings()

    def _failed(self, failure: KilnError) -> None:
        finding = failure.finding
        if isinstance(failure, Cancelled):
            self._end(("note", finding.message))
            return
        self._failure = failure
        self._end(finding)
        if finding.line:
            self.call_after_refresh(self.query_one(LogView).jump_to, finding.line)
        self.report(failure)


def _as_it_was_left(machine: Machine) -> tuple[EditedRecipe, Task | None]:
    """The last recipe, with the tools that it names, and the work that has gone on since."""
    task = next((one for one in tasks() if one.order.kind in _TITLES), None)
    try:
        return EditedRecipe(*with_named_tools(machine, last_choices())), task
    except KilnError:  # the recipe will show which has gone
        return EditedRecipe(machine, last_choices()), task


def _news_of(name: str, in_place_of: str | None) -> str:
    build = get_build(name)
    if old := in_place_of and build_if_any(in_place_of):
        if build.manifest.has_source_of(old.manifest):
            return kernels_added(old, build)
        return f"{kernels_added(old, build)} Press 3, then u, to use the new one."
    is_current = current_name() == build.name
    step = "Press 4 to launch a model." if is_current else "Press 3, then u, to use it."
    took = duration(build.manifest.seconds or 0)
    return f"Built {build.name} in {took}{lacks_in_words(build)}. {step}"
