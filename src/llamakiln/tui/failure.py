"""A failure, opened on its finding, with the log at that line and a key for the fix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from llamakiln import diagnose
from llamakiln.advice.fixes import Advised, Rebuild, Remedy
from llamakiln.diagnose.reader import excerpt
from llamakiln.findings import Cancelled, KilnError, Refused, errors_in
from llamakiln.findings.catalogue import cause_of
from llamakiln.profiles.saved import profile_names
from llamakiln.report.sections import write_report
from llamakiln.report.subject import Subject, gather
from llamakiln.toolbox.files import user_path
from llamakiln.tui.background import failures_to, in_background, in_thread
from llamakiln.tui.dialogs import Ask, Choose, Confirm, Dialog, ShowText
from llamakiln.tui.text import MUTED, finding_text, lines, literal
from llamakiln.tui.widgets.findings import Entry, FindingsView
from llamakiln.tui.widgets.log import KEPT_LINES, LogView

if TYPE_CHECKING:
    from llamakiln.tui.app import KilnApp

T = TypeVar("T")

_NAMED_FIXES = 3


class FailureScreen(Dialog[None]):
    HELP = (
        "The root cause comes first, and the log below stands at its line. "
        "A fix shows its change before anything is touched."
    )
    AUTO_FOCUS = "#findings"
    BINDINGS = [
        Binding("f", "fix", "Fix", tooltip="Show a fix's change, then apply it"),
        Binding("j", "jump", "Jump to line", tooltip="Show the next finding's line in the log"),
        Binding("r", "report", "Report", tooltip="Write a report for llama.cpp's maintainers"),
        Binding("c", "copy", "Copy", tooltip="Copy the findings"),
        Binding("slash", "search", "Search", tooltip="Search the log", show=False),
        Binding("q", "close", show=False),
    ]

    def __init__(self, failure: KilnError, title: str = "That did not work") -> None:
        cause = cause_of(failure.finding)
        super().__init__(f"{title} · {cause.boundary}" if cause else title)
        self.failure, self._why = failure, cause.why if cause and failure.log else ""
        self._remedies = failure.remedies if isinstance(failure, Advised) else ()
        self._lines = list(dict.fromkeys(one.line for one in failure.findings if one.line))
        self.set_class(failure.log is not None, "large")

    @property
    def kiln(self) -> "KilnApp":
        return cast("KilnApp", self.app)

    def body(self) -> ComposeResult:
        root, *rest = self.failure.findings_beside_offers
        why: list[Entry] = [("note", literal(self._why, MUTED))] if self._why else []
        with VerticalScroll(id="findings"):
            yield FindingsView([root, *why, *rest])
        if self._remedies:
            yield Static(self._offers(), id="fixes")
        if self.failure.log:
            log = LogView("Reading the log…")
            log.add_class("pane")
            log.border_title = literal(self.failure.log.name)
            yield log

    def _offers(self) -> Content:
        titles = [remedy.title for remedy in self._remedies[:_NAMED_FIXES]]
        return lines(
            Content.assemble((" or " if place else " f  ", "bold $text-accent"), literal(title))
            for place, title in enumerate(titles)
        )

    def on_mount(self) -> None:
        if self.failure.log:
            self._show_line(self._lines[0] if self._lines else None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        has_log = self.failure.log is not None
        possible = {
            "fix": bool(self._remedies),
            "jump": has_log and bool(self._lines),
            "search": has_log,
            "report": has_log,
        }
        return possible.get(action, True)

    def _work(self, job: Callable[[], T], done: Callable[[T], object]) -> None:
        def failed(failure: KilnError) -> None:
            self.kiln.tell(f"{failure.finding.message} {failure.finding.fix}", "error")

        in_background(self, job, done, failed)

    def _show_line(self, line: int | None) -> None:
        view, path, half = self.query_one(LogView), self.failure.log, KEPT_LINES // 2
        if line and view.first_number <= line < view.first_number + len(view.lines):
            view.jump_to(line)
        elif path:
            read = partial(excerpt, path, line, half, half - 1)
            self._work(read, lambda window: view.show_window(window, line))

    def action_jump(self) -> None:
        view = self.query_one(LogView)
        on_one = view.has_focus and view.marked in self._lines
        place = self._lines.index(view.marked) + 1 if on_one and view.marked else 0
        view.focus()
        self._show_line(self._lines[place % len(self._lines)])

    def action_search(self) -> None:
        self.query_one(LogView).action_search()

    def action_copy(self) -> None:
        self.kiln.copy("\n".join(finding_text(one).plain for one in self.failure.findings))

    def action_report(self) -> None:

        name = self.failure.profile if isinstance(self.failure, Advised) else None
        self.app.run_worker(show_report(self.kiln, name, self.failure))

    def action_fix(self) -> None:
        if len(self._remedies) == 1:
            self._propose(self._remedies[0])
        else:
            choices = [(_with_changes(remedy), remedy) for remedy in self._remedies]
            self.app.push_screen(Choose("Which fix? Enter applies it", choices), self._apply)

    def _propose(self, remedy: Remedy) -> None:
        question = Confirm(
            _with_changes(remedy), "Build" if isinstance(remedy, Rebuild) else "Apply"
        )
        self.app.push_screen(question, lambda agreed: self._apply(remedy if agreed else None))

    def _apply(self, remedy: Remedy | None) -> None:
        if isinstance(remedy, Rebuild):
            self.dismiss()
            self.kiln.start_build(remedy.choices, remedy.jobs)
        elif remedy:
            self._work(remedy.apply, self._applied)

    def _applied(self, done: str) -> None:
        self.kiln.tell(f"{done} Press 4 to launch it again.")
        self.kiln.reload_tab()
        self.dismiss()


def _with_changes(remedy: Remedy) -> Content:
    changes = (literal(f"  {change}") for change in remedy.changes)
    caveat = [literal(f"  {remedy.caveat}", MUTED)] if remedy.caveat else []
    return lines([literal(remedy.title, "bold"), *changes, *caveat])


async def explain_a_log(app: "KilnApp") -> None:
    hint = "A build, server or kernel log, from llamakiln or from anywhere else."
    if typed := await app.push_screen_wait(Ask("Explain a log file", "~/", hint, path=True)):
        path = user_path(typed)
        findings = await _shown_if_it_fails(app, lambda: diagnose.explain_file(path))
        if findings:
            title = "What went wrong" if errors_in(findings) else "No failure, but a warning"
            app.push_screen(FailureScreen(Refused.of(findings, path), title))
        elif findings is not None:
            app.tell(f"No failure is to be seen in {path.name}.")


async def choose_and_report(app: "KilnApp") -> None:
    choices = [("Whatever failed last", ""), *((name, name) for name in profile_names())]
    name = await app.push_screen_wait(Choose("Write a report on", choices)) if choices[1:] else ""
    if name is not None:
        await show_report(app, name or None, None)


async def show_report(app: "KilnApp", name: str | None, failure: KilnError | None) -> None:
    log = failure.log if failure else None
    subject = await _shown_if_it_fails(app, lambda: gather(app.machine, name, log))
    if subject and failure:
        subject = replace(subject, findings=failure.findings)
    if subject and _crashed_while_serving(subject):
        subject = await _offer_to_reproduce(app, subject)
    if subject and (markdown := await _shown_if_it_fails(app, lambda: write_report(subject))):
        app.push_screen(ShowText("Report: nothing has been sent", markdown))


def _crashed_while_serving(subject: Subject) -> bool:
    server = subject.server
    return bool(server and server.crashes and server.crashes[0].ready and not server.alive)


async def _offer_to_reproduce(app: "KilnApp", subject: Subject) -> Subject | None:
    choices = [("Write it now", False), ("First launch it again, to reproduce the crash", True)]
    hint = "Maintainers will ask for a request that reproduces it."
    wanted = await app.push_screen_wait(Choose("Write a report", choices, hint))
    if not wanted:
        return None if wanted is None else subject
    job = app.jobs.add(f"Reproducing the crash of {subject.name}")

    def reproduce() -> Subject:
        try:
            return subject.reproduced(cancel=job.cancel)
        finally:
            job.ended.set()

    app.tell(f"{job.title}. The report opens when that is done.")
    return await _shown_if_it_fails(app, reproduce)


async def _shown_if_it_fails(app: "KilnApp", job: Callable[[], T]) -> T | None:
    def show(failure: KilnError) -> None:
        if not isinstance(failure, Cancelled):
            app.show_failure(failure)

    with failures_to(show):
        return await in_thread(job)
    return None
