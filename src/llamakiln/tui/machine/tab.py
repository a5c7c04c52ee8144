"""What this machine has, and what llamakiln would build on it."""

import json
from collections.abc import Sequence
from functools import partial

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget
from textual.widgets import Static

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.findings import Fix, worst_first
from llamakiln.housekeeping import toolchains as removing
from llamakiln.machine.detect import detect, remember_folder
from llamakiln.machine.fetched import Toolchain, toolchains
from llamakiln.machine.model import Machine
from llamakiln.toolbox.text import plain
from llamakiln.tui.dialogs import ShowText
from llamakiln.tui.messages import Detected, SetStatus, TakeFix
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import MUTED, lines, literal, shortened, with_tilde
from llamakiln.tui.widgets.findings import Entry, FindingsView
from llamakiln.views import machine as describe
from llamakiln.views.toolchains import row as toolchain_row

_GAP = 2
_NARROWEST_ELASTIC, _NARROWEST_LAST = 28, 12


class Columns(Widget):
    """`elastic` is the column that may be shortened in the middle, as a path can be."""

    def __init__(
        self,
        headers: Sequence[str],
        *,
        id: str,
        least_needed: Sequence[int] = (),
        elastic: int | None = None,
    ) -> None:
        super().__init__(id=id)
        self._headers, self._least_needed, self._elastic = headers, least_needed, elastic
        self._rows: Sequence[Sequence[str]] = ()
        self._empty = ""

    def show(self, rows: Sequence[Sequence[str]], empty: str) -> None:
        self._rows, self._empty = [[plain(with_tilde(cell)) for cell in row] for row in rows], empty
        self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._lines(width))

    def render(self) -> Content:
        return lines(self._lines(self.size.width))

    def _lines(self, room: int) -> list[Content]:
        if not self._rows:
            return literal(self._empty, MUTED).wrap(max(room, 1))
        widths = self._widths(room)
        header = (line.stylize(MUTED) for line in _fitted(self._headers, widths, room))
        return [*header, *(line for row in self._rows for line in _fitted(row, widths, room))]

    def _widths(self, room: int) -> dict[int, int]:
        columns = zip(self._headers, *self._rows, strict=True)
        widths = {n: max(map(cell_len, cells)) for n, cells in enumerate(columns) if any(cells[1:])}

        def excess() -> int:
            return sum(widths.values()) + _GAP * (len(widths) - 1) - room

        give = max(widths.get(self._elastic or -1, 0) - _NARROWEST_ELASTIC, 0)
        for column in self._least_needed:
            if excess() > give:
                widths.pop(column, None)
        if self._elastic:
            widths[self._elastic] -= min(max(excess(), 0), give)
        return widths


def _fitted(cells: Sequence[str], widths: dict[int, int], room: int) -> list[Content]:
    """The last column goes on below, where the others leave it too little."""
    *columns, last = widths
    start = Content("").join(
        literal(shortened(cells[n], widths[n])).truncate(widths[n] + _GAP, pad=True)
        for n in columns
    )
    first, *rest = literal(cells[last]).wrap(max(room - start.cell_length, _NARROWEST_LAST))
    rows = [start + first, *(Content(" " * start.cell_length) + row for row in rest)]
    return [row.rstrip().truncate(room, ellipsis=True) for row in rows]


class MachineTab(KilnTab):
    HELP = """
    The cards, driver, CUDA toolkits and host compilers that were found, and the recipe
    that llamakiln proposes for them. What is missing can be fetched, with no sudo, into
    llamakiln's own folder.

    Three numbers are easily confused. A card's capability is its hardware generation.
    A toolkit's version says which capabilities it can compile for. The driver's CUDA
    version is the newest toolkit whose PTX it can load.
    """
    FOCUS = "VerticalScroll"
    BINDINGS = [
        Binding("enter", "app.tab('build')", "Go on", tooltip="Go on to the proposed recipe"),
        Binding("f", "fetch", "Fetch", tooltip="Fetch the toolchain that is on offer"),
        Binding("t", "toolchains", "Toolchains", tooltip="List and remove fetched toolchains"),
        Binding("r", "detect", "Detect", tooltip="Detect again"),
        Binding("a", "add_folder", "Add", tooltip="Add a folder of toolkits"),
        Binding("m", "machine_file", "Machine file", tooltip="Show, copy or save the machine file"),
    ]

    _has_offer = False

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(id="system")
            yield FindingsView(id="proposal")
            yield Columns(describe.GPU_HEADERS, id="cards", least_needed=(4,), elastic=1)
            yield Columns(describe.TOOLKIT_HEADERS, id="toolkits", least_needed=(3, 2), elastic=1)
            yield Columns(describe.COMPILER_HEADERS, id="compilers", elastic=1)

    def on_mount(self) -> None:
        self.query("Columns, #proposal").add_class("pane")
        self.query_one("#proposal").border_title = "Proposed"
        self.machine_changed()

    def machine_changed(self) -> None:
        machine = self.machine
        name = f"{machine.name}, from a machine file" if machine.from_file else machine.name
        system = literal(describe.system_line(machine), MUTED)
        self.query_one("#system", Static).update(
            Content("  ").join([literal(name, "bold"), system])
        )
        self.tell_app(
            SetStatus("machine", f"from a file: {machine.name}" if machine.from_file else "")
        )
        cards = [describe.gpu_row(gpu) for gpu in machine.gpus]
        title = f"Cards · {describe.driver_line(machine)}" if machine.driver else "Cards"
        self._fill("cards", title, cards, describe.no_gpus_line(machine))
        toolkits = [describe.toolkit_row(toolkit) for toolkit in machine.toolkits]
        self._fill("toolkits", "CUDA toolkits", toolkits, "None found. Press a to add a folder.")
        compilers = [describe.compiler_row(compiler, machine) for compiler in machine.compilers]
        self._fill("compilers", "Host compilers", compilers, "None found.")
        self.query_one(FindingsView).show(self._proposal())

    def _fill(self, pane: str, title: str, rows: Sequence[Sequence[str]], empty: str) -> None:
        columns = self.query_one(f"#{pane}", Columns)
        columns.border_title = literal(title)
        columns.show(rows, empty)

    def _proposal(self) -> list[Entry]:
        proposed = plan(self.machine, Choices())
        self._has_offer = bool(proposed.downloads)
        self.refresh_bindings()
        remarks = {
            one.message: one for one in (*describe.remarks(self.machine), *proposed.findings)
        }
        if not proposed.ok:
            return [*worst_first(remarks.values()), ("note", "Press Enter to see the choices.")]
        headline = literal(f"{proposed.headline}. Press Enter to go on.", "bold")
        return [("ok", headline), *worst_first(remarks.values())]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self.machine.from_file:
            return action not in ("detect", "add_folder", "fetch", "toolchains")
        return self._has_offer or action != "fetch"

    def action_fetch(self) -> None:
        self.tell_app(TakeFix(Fix(action="fetch")))

    def action_toolchains(self) -> None:
        def listing() -> list[tuple[str, Toolchain]]:
            return [("  ".join(toolchain_row(one)[:3]), one) for one in toolchains()]

        def offer(rows: list[tuple[str, Toolchain]]) -> None:
            if rows:
                self.choose("Fetched toolchains", rows, self._remove, "Enter removes one.")
            else:
                self.tell("Nothing has been fetched.")

        self.work(listing, offer, latest="toolchains")

    def _remove(self, toolchain: Toolchain) -> None:
        def remove() -> None:
            self.work(partial(removing.remove, toolchain.name, force=True), removed)

        def removed(_: None) -> None:
            self.tell(f"Removed {toolchain.name}.")
            self.work(detect, lambda machine: self.tell_app(Detected(machine)), latest="detect")

        def ask(consequences: list[str]) -> None:
            self.confirm("\n".join([f"Remove {toolchain.name}?", *consequences]), "Remove", remove)

        self.work(partial(removing.consequences_of_removing, toolchain.name), ask)

    def action_detect(self) -> None:
        def show(machine: Machine) -> None:
            self.tell_app(Detected(machine))
            self.tell("Detected again.")

        self.work(detect, show, latest="detect")

    def action_add_folder(self) -> None:
        hint = "A toolkit's own folder, or one that holds several. It is remembered."
        self.ask(
            "Add a folder of toolkits or compilers",
            lambda _: self.action_detect(),
            hint=hint,
            check=remember_folder,
            path=True,
        )

    def action_machine_file(self) -> None:
        text = json.dumps(self.machine.model_dump(mode="json"), indent=2)
        self.app.push_screen(ShowText("Machine file, for --machine and --target elsewhere", text))
