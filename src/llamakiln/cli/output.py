"""How commands print, and say that they failed. Text is never read as markup."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from llamakiln.cli.fixes import command_for, documents_of, in_words
from llamakiln.cli.json_output import print_json as print_json
from llamakiln.findings import BadInput, Cancelled, Finding, Fix, KilnError
from llamakiln.findings.finding import MARKS
from llamakiln.toolbox.crashes import as_kiln_error
from llamakiln.toolbox.text import plain

_UNWRAPPED = 100_000
STYLES = {"error": "red", "warning": "yellow", "note": "cyan", "ok": "green"}


def _console(*, stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    # In a pipe, a path or a command must stay on one line.
    width = None if stream.isatty() else _UNWRAPPED
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


out = _console(stderr=False)
err = _console(stderr=True)


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(plain(str(value)), style)


def marked(kind: str, message: str) -> Text:
    """A line that starts with the sign for ok, error, warning or note."""
    return Text.assemble((MARKS[kind], STYLES[kind]), " ", plain(message))


def show(value: object = "", style: str = "") -> None:
    """A line of the answer, on standard output. The terminal wraps it, so it copies whole."""
    out.print(text(value, style), soft_wrap=True)


def say(value: object = "", style: str = "") -> None:
    """A line about the work, on standard error."""
    err.print(text(value, style), soft_wrap=True)


def table_of(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Aligned columns. With only empty headers, there is no header line."""
    table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="dim")
    for header in headers:
        table.add_column(text(header), overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    return table


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: int = 0) -> None:
    table = table_of(headers, rows)
    for line in out.render_lines(Padding(table, (0, 0, 0, indent), expand=False), pad=False):
        trimmed = Text.assemble(*((part.text, part.style or "") for part in line))
        trimmed.rstrip()
        out.print(trimmed, soft_wrap=True)


def show_findings(findings: Iterable[Finding], console: Console = out) -> None:
    for finding in findings:
        headline = marked(finding.severity, finding.message)
        if finding.severity == "error":
            headline.stylize("bold", 2)
        console.print(headline, soft_wrap=True)
        where = f"line {finding.line}: " if finding.line else ""
        for detail, style in ((where + finding.evidence, "dim"), (in_words(finding.fix), "")):
            for line in detail.splitlines():
                console.print(text(f"  {line}", style), soft_wrap=True)


def show_fixes(fixes: Iterable[Fix], console: Console = out) -> None:
    for number, fix in enumerate(fixes, 1):
        console.print(text(f"Fix {number}: {fix.text}", "bold"), soft_wrap=True)
        for line in filter(None, (*fix.changes, fix.caveat)):
            console.print(text(f"  {line}", "dim"), soft_wrap=True)
        console.print(text(f"  {command_for(fix)}"), soft_wrap=True)


def live(status: Callable[[], Table]) -> AbstractContextManager[object]:
    """A status that stays below what is said, on a terminal."""
    from rich.live import Live

    if not err.is_terminal:
        return contextlib.nullcontext()
    return Live(console=err, transient=True, get_renderable=status, redirect_stdout=False)


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, *, yes: bool = False) -> None:
    """Ask before something destructive. Without a terminal, the command itself is the consent."""
    if not yes and can_ask() and not typer.confirm(plain(question), err=True):
        raise Cancelled


def report(failure: Exception, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    known = as_kiln_error(failure)
    with contextlib.suppress(OSError):  # the full disk may be the one that the output goes to
        show_findings(known.findings_beside_fixes, err)
        show_fixes(known.fixes, err)
        if known.log:
            say(f"The whole log is in {known.log}")
    _answer_in_json(known, arguments)
    return known.exit_status


def report_usage(message: str, arguments: Sequence[str]) -> None:
    """Typer has said it in words already."""
    fix = f"See: llamakiln {' '.join(arguments[:1])} --help"
    _answer_in_json(BadInput("usage", message, fix), arguments)


def _answer_in_json(failure: KilnError, arguments: Sequence[str]) -> None:
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "--json" in ours:
        answer = {
            "findings": failure.findings,
            "fixes": documents_of(failure.fixes),
            "log": failure.log,
        }
        with contextlib.suppress(OSError):
            print_json({"ok": False, **answer}, one_line=ours[0] == "monitor")
