"""The list of builds, and what is known about the one under the cursor."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import rich.columns
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import DataTable, Static

from llamakiln.experiments.speeds import MeasuredSpeed
from llamakiln.findings import Fix
from llamakiln.findings.finding import MARKS
from llamakiln.machine.model import Machine
from llamakiln.store.inspection import Inspection
from llamakiln.store.results import Step
from llamakiln.store.verdicts import GpuVerdict, judge_build
from llamakiln.toolbox.text import plain
from llamakiln.tui.dialogs import Dialog
from llamakiln.tui.fixing import FindingsScreen
from llamakiln.tui.log import LogView
from llamakiln.tui.text import MUTED, cell, literal, shortened, with_tilde
from llamakiln.tui.widgets.columns import Columns
from llamakiln.tui.widgets.findings import Entry, FindingsView
from llamakiln.verify.verification import CHECKS
from llamakiln.views.builds import BuildRow, all_facts
from llamakiln.views.monitor import rate

_HEADERS = ("  Build", "On this machine", "Source", "Archs", "Size", "Made")
_SHRINKABLE = {0: 18, 1: 18, 2: 9, 3: 8}
"""The least that each of these columns is cut to, before the last column is given up."""
_FRAME = 3
_SPEED_HEADERS = ("Profile", "  Build", "Generation", "", "Prompt", "From")
_SPEED_BAR, _WIDEST_VALUE = 12, 20
_NOT_VERIFIED = "Not verified on this machine. Press v."

_TITLE_WIDTH = max(len(title) for *_, title in CHECKS) + 2


class BuildTable(DataTable[Text]):
    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css", classes="pane")
        self.entries: Sequence[BuildRow] = ()
        self._drawn_width = 0

    @property
    def chosen(self) -> BuildRow | None:
        return self.entries[self.cursor_row] if 0 <= self.cursor_row < len(self.entries) else None

    def show(self, entries: Sequence[BuildRow], select: str | None = None) -> None:
        """The cursor goes to `select`, or stays with its build, or else starts on the current."""
        wanted = select or (self.chosen.name if self.chosen else None)
        rows = [
            n for n, one in enumerate(entries) if (one.name == wanted if wanted else one.current)
        ]
        self.entries = entries
        self.styles.height = len(entries) + _FRAME  # "auto" is nil until they are measured
        self._draw(rows[0] if rows else self.cursor_row)

    def on_resize(self) -> None:
        if self.size.width != self._drawn_width:
            self._draw(self.cursor_row)

    def _draw(self, cursor: int) -> None:
        self._drawn_width = self.size.width
        rows = [self._cells(entry) for entry in self.entries]
        widths = _widths([[cell(header) for header in _HEADERS], *rows], self.size.width - 1)
        self.clear(columns=True)
        for header, width in zip(_HEADERS, widths, strict=False):
            self.add_column(header, width=width)
        self.add_rows(row[: len(widths)] for row in rows)
        self.move_cursor(row=max(min(cursor, len(rows) - 1), 0))

    def _cells(self, entry: BuildRow) -> list[Text]:
        theme = self.app.theme_variables
        tone = {"ok": "success"}.get(entry.severity, entry.severity)
        return [
            cell(f"{'●' if entry.current else ' '} {entry.name}", "bold" if entry.current else ""),
            cell(f"{MARKS[entry.severity]} {entry.standing}", theme.get(f"text-{tone}", "")),
            *map(cell, (entry.revision, entry.code, entry.size, entry.made)),
        ]


def _widths(rows: Sequence[Sequence[Text]], room: int) -> list[int]:
    widths = [max(text.cell_len for text in column) for column in zip(*rows, strict=True)]

    def excess() -> int:
        return sum(widths) + 2 * len(widths) - room

    if excess() > 0:
        widths.pop()
    while excess() > 0:
        widest = max(_SHRINKABLE, key=lambda column: widths[column] - _SHRINKABLE[column])
        if widths[widest] <= _SHRINKABLE[widest]:
            break
        widths[widest] -= 1
    return widths


class Details(VerticalScroll):
    def compose(self) -> ComposeResult:
        self._evidence, self._facts = FindingsView(id="evidence"), Static(id="facts")
        self._speeds = Columns(
            _SPEED_HEADERS,
            id="speeds",
            least_needed=("", "From"),
            elastic=_SPEED_HEADERS[:2],
            readable=16,
        )
        self._speeds.border_title, self._facts.border_title = "Measured speeds, tok/s", "Recipe"
        with Container():
            yield Vertical(self._evidence.add_class("pane"), self._speeds.add_class("pane"))
            yield self._facts.add_class("pane")
        self._values = Static(id="cmake-values", classes="pane")
        self._values.border_title = "CMake values that are set"
        yield self._values

    def show(
        self,
        entry: BuildRow,
        machine: Machine,
        so_far: Sequence[Step] | None,
        speeds: Sequence[MeasuredSpeed],
    ) -> None:
        """`so_far` holds the checks made, while this build is being verified."""
        self._evidence.border_title = literal(entry.name + (" (current)" if entry.current else ""))
        is_short = self.screen.has_class("-short")
        self._evidence.show(_evidence(entry, machine, so_far, briefly=is_short))
        none = "None yet. Each request that it serves counts, and C compares it with another."
        self._speeds.show(_speed_rows(entry.name, speeds), none)
        facts = all_facts(entry.build) if entry.build else {}
        rows = ((Text(name, "dim"), with_tilde(value)) for name, value in facts.items())
        self._facts.update(wrapping_table((), rows))
        self._values.update(_cmake_values(entry.build.manifest.cmake_values if entry.build else {}))


def _cmake_values(values: Mapping[str, str]) -> RenderableType:
    def named(name: str) -> Text:
        value = shortened(plain(with_tilde(values[name])), _WIDEST_VALUE)
        return Text.assemble((f"{plain(name)}=", "dim"), value)

    names = [name for name, value in values.items() if value and value.upper() != "OFF"]
    if not names:
        return Text("None were recorded.", "dim")
    return rich.columns.Columns(map(named, sorted(names)), padding=(0, 3), column_first=True)


def _speed_rows(build: str, speeds: Sequence[MeasuredSpeed]) -> list[tuple[str, ...]]:
    """Each profile that has run on the build, beside what it did on others."""
    own = {one.profile for one in speeds if one.build == build}
    shown = [one for one in speeds if one.profile in own]
    fastest = max((one.generation_tps for one in shown), default=1)
    return [
        (
            one.profile,
            f"{'▸' if one.build == build else ' '} {one.build}",
            rate(one.generation_tps).rjust(len("Generation")),
            "▆" * max(round(_SPEED_BAR * one.generation_tps / fastest), 1),
            rate(one.prompt_tps).rjust(len("Prompt")),
            one.basis,
        )
        for one in shown
    ]


def wrapping_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Columns that wrap rather than lose their ends."""
    table = Table(box=None, pad_edge=False, show_header=bool(headers), header_style="dim")
    rows = [[one if isinstance(one, Text) else Text(plain(one)) for one in row] for row in rows]
    for header in headers or [""] * (len(rows[0]) if rows else 0):
        table.add_column(Text(plain(header)), overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def gpu_entry(card: GpuVerdict) -> Entry:
    headline = f"{card.label}: {card.headline}"
    if finding := card.finding:
        return finding.replace(message=headline, fix=Fix.by("build", card.fix))
    return card.mark, headline


def _evidence(
    entry: BuildRow, machine: Machine, so_far: Sequence[Step] | None, *, briefly: bool
) -> Iterator[Entry]:
    if entry.build is None:
        yield from filter(None, [entry.problem])
        return
    if so_far is not None:
        yield from _checks(so_far)
        for _, _, title in CHECKS[len(so_far) :][:1]:
            yield "note", literal(f"{title:{_TITLE_WIDTH}}trying… (x stops it)", "bold")
        return
    here = next((result for result in entry.results if result.key == machine.identity), None)
    others = entry.results
    if here and here.failures and not (here.is_ruled_out or here.has_failed_check):
        yield from (("error", f"It {one.told}. {one.message}") for one in reversed(here.failures))
        others = tuple(result for result in others if result is not here)
    for card in judge_build(entry.build, machine):
        yield gpu_entry(card)
    if machine.visible_gpus and not entry.build.has_cuda:
        yield "warning", "It holds no CUDA code, so it runs on the CPU."
    if briefly and here and here.steps and all(one.status == "passed" for one in here.steps):
        yield "ok", f"All {len(here.steps)} checks passed, up to: {here.steps[-1].title}."
    elif here and here.steps:
        yield from _checks(here.steps)
    elif not machine.from_file:
        is_tested = bool(here and here.status == "tested")
        yield (
            "note",
            "It has answered here. If in doubt, v checks it step by step."
            if is_tested
            else _NOT_VERIFIED,
        )
    yield from ((result.mark, result.summary) for result in others)


def _checks(steps: Sequence[Step]) -> Iterator[Entry]:
    """The reason for a failure comes first, where a small screen shows it."""
    yield from (step.findings[0] for step in steps if step.status == "failed" and step.findings)
    for step in steps:
        yield step.mark, Content(f"{step.title:{_TITLE_WIDTH}}") + literal(step.remark, MUTED)
        if step.status == "failed":
            return


def inspection_screen(found: Inspection) -> FindingsScreen:
    above = [Static(literal(found.path), classes="hint")]
    if found.binaries:
        above.append(Static(wrapping_table(found.HEADERS, found.rows), classes="paragraph"))
    return FindingsScreen("Will it run?", [*map(gpu_entry, found.gpus), *found.findings], *above)


class LogScreen(Dialog[None]):
    DEFAULT_CLASSES = "large"

    def __init__(self, title: str, window: tuple[int, list[str]]) -> None:
        super().__init__(title)
        self._window = window

    def body(self) -> ComposeResult:
        yield LogView("The log is empty.")

    def on_mount(self) -> None:
        self.query_one(LogView).show_window(self._window)
