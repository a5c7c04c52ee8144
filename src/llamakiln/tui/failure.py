"""A failure, opened on its finding with a key for the fix, and explaining or reporting one."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll

from llamakiln.diagnose.explain import explain_log
from llamakiln.diagnose.reader import excerpt, open_log
from llamakiln.findings import Finding, Fix, KilnError, Refused, errors_in
from llamakiln.findings.catalogue import cause_of
from llamakiln.machine.model import Machine
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.report.sections import write_report
from llamakiln.report.subject import Subject, gather
from llamakiln.toolbox.files import user_path
from llamakiln.tui.dialogs import Asking, ShowText
from llamakiln.tui.fixing import FIX_KEY, FixingDialog
from llamakiln.tui.log import KEPT_LINES, LogView
from llamakiln.tui.text import MUTED, finding_text, literal
from llamakiln.tui.widgets.findings import Entry, FindingsView

_TITLE = "What went wrong"


class FailureScreen(FixingDialog):
    HELP = (
        "The root cause comes first, and the log below stands at its line. "
        "A fix shows its change before anything is touched."
    )
    AUTO_FOCUS = "#findings"
    BINDINGS = [
        FIX_KEY,
        Binding(
            "right_square_bracket", "jump", "Next line", tooltip="Show the next finding's line"
        ),
        Binding("f3", "report", "Report", tooltip="Write a report for llama.cpp's maintainers"),
        Binding("c", "copy", "Copy", tooltip="Copy the findings"),
        Binding("slash", "search", "Search", tooltip="Search the log", show=False),
        Binding("q", "close", show=False),
    ]

    def __init__(self, failure: KilnError, machine: Machine, title: str = _TITLE) -> None:
        super().__init__(title)
        cause = cause_of(failure.finding)
        self.failure, self._why = failure, cause.why if cause and failure.log else ""
        self._machine = machine
        self._lines = list(dict.fromkeys(one.line for one in failure.findings if one.line))
        self.set_class(failure.log is not None, "large")

    def body(self) -> ComposeResult:
        findings, worked_out = self.failure.findings_beside_fixes, self.failure.fixes
        root, *rest = map(_with_advice_alone, findings) if worked_out else findings
        why: list[Entry] = [("note", literal(self._why, MUTED))] if self._why else []
        with VerticalScroll(id="findings"):
            yield FindingsView([root, *why, *rest])
        if worked_out:
            yield FindingsView(worked_out, id="fixes")
        if self.failure.log:
            log = LogView("Reading the log…")
            log.add_class("pane")
            log.border_title = literal(self.failure.log.name)
            yield log

    def on_mount(self) -> None:
        if self.failure.log:
            self._show_line(self._lines[0] if self._lines else None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        has_log = self.failure.log is not None
        possible = {
            "fix": bool(self.fixes),
            "jump": has_log and bool(self._lines),
            "search": has_log,
            "report": has_log,
        }
        return possible.get(action, True)

    def _show_line(self, line: int | None) -> None:
        view, path, half = self.query_one(LogView), self.failure.log, KEPT_LINES // 2
        if line and view.first_number <= line < view.first_number + len(view.lines):
            view.jump_to(line)
        elif path:
            read = partial(excerpt, path, line, half, half - 1)
            self.work(read, lambda window: view.show_window(window, line), self._complain)

    def action_jump(self) -> None:
        view = self.query_one(LogView)
        on_one = view.has_focus and view.marked in self._lines
        place = self._lines.index(view.marked) + 1 if on_one and view.marked else 0
        view.focus()
        self._show_line(self._lines[place % len(self._lines)])

    def action_search(self) -> None:
        self.query_one(LogView).action_search()

    def action_copy(self) -> None:
        self.copy("\n".join(finding_text(one).plain for one in self.failure.findings))

    def action_report(self) -> None:
        _report(self, self._machine, self.failure.profile, self.failure)

    def take_fix(self, fix: Fix) -> None:
        if fix.action == "report":
            self.action_report()
        else:
            super().take_fix(fix)

    def _complain(self, failure: KilnError) -> None:
        self.tell(f"{failure.finding.message} {failure.finding.fix}", "error")


def _with_advice_alone(finding: Finding) -> Finding:
    """Fixes that were worked out for this very failure take the place of general ones."""
    return finding.replace(
        fix=" ".join(one.sentence for one in finding.fix.choices if not one.action)
    )


def explain_a_log(asker: Asking, machine: Machine) -> None:
    def explain(path: Path) -> tuple[Finding, ...]:
        with open_log(path) as file:
            return explain_log(file)

    def show(path: Path, findings: tuple[Finding, ...]) -> None:
        if findings:
            title = _TITLE if errors_in(findings) else "A warning"
            asker.open(FailureScreen(Refused.of(findings, path), machine, title))
        else:
            asker.tell(f"No failure is to be seen in {path.name}.")

    def named(typed: str) -> None:
        path = user_path(typed)
        asker.work(partial(explain, path), partial(show, path))

    hint = "A build, server or kernel log, from llamakiln or from anywhere else."
    asker.ask("Explain a log file", named, value="~/", hint=hint, path=True)


def choose_and_report(asker: Asking, machine: Machine) -> None:
    choices = [
        ("Whatever failed last", ""),
        *((name, name) for name in (*group_names(), *profile_names())),
    ]
    if len(choices) > 1:
        asker.choose(
            "Write a report on", choices, lambda name: _report(asker, machine, name or None)
        )
    else:
        _report(asker, machine, None)


def _report(
    asker: Asking, machine: Machine, name: str | None, failure: KilnError | None = None
) -> None:
    def write(subject: Subject) -> None:
        asker.work(
            lambda: write_report(subject),
            lambda markdown: asker.open(ShowText("Report: nothing has been sent", markdown)),
        )

    def reproduce(subject: Subject) -> None:
        title = f"Reproducing the crash of {subject.name}"
        asker.tell(f"{title}. The report opens when that is done.")
        asker.long_work(title, lambda cancel: subject.reproduced(cancel=cancel), write)

    def gathered(subject: Subject) -> None:
        if failure:
            subject = replace(subject, findings=failure.findings)
        if not _crashed_while_serving(subject):
            return write(subject)
        ways = [
            ("Write it now", write),
            ("First launch it again, to reproduce the crash", reproduce),
        ]
        hint = "Maintainers will ask for a request that reproduces it."
        return asker.choose("Write a report", ways, lambda way: way(subject), hint)

    asker.work(lambda: gather(machine, name, failure.log if failure else None), gathered)


def _crashed_while_serving(subject: Subject) -> bool:
    server = subject.server
    return bool(server and server.crashes and server.crashes[0].ready and not server.alive)
