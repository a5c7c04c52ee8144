"""What this machine has, and what llamakiln would build on it."""

import json
from collections.abc import Sequence

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.findings import worst_first
from llamakiln.machine.detect import detect, remember_folder
from llamakiln.machine.model import Machine
from llamakiln.tui.dialogs import ShowText
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import MUTED, literal
from llamakiln.tui.widgets.columns import Columns
from llamakiln.tui.widgets.findings import Entry, FindingsView
from llamakiln.views import machine as describe


class MachineTab(KilnTab):
    HELP = """
    The cards, driver, CUDA toolkits and host compilers that were found, and the recipe
    that llamakiln proposes for them. Nothing here changes the machine.

    Three numbers are easily confused. A card's capability is its hardware generation.
    A toolkit's version says which capabilities it can compile for. The driver's CUDA
    version is the newest toolkit whose PTX it can load.
    """
    FOCUS = "VerticalScroll"
    BINDINGS = [
        Binding("enter", "app.tab('build')", "Go on", tooltip="Go on to the proposed recipe"),
        Binding("r", "detect", "Detect", tooltip="Detect again"),
        Binding("a", "add_folder", "Add", tooltip="Add a folder of toolkits"),
        Binding("m", "machine_file", "Machine file", tooltip="Show, copy or save the machine file"),
    ]

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(id="system")
            yield FindingsView(id="proposal")
            yield Columns(describe.CARD_HEADERS, id="cards", least_needed=(4,), elastic=1)
            yield Columns(describe.TOOLKIT_HEADERS, id="toolkits", least_needed=(3, 2), elastic=1)
            yield Columns(describe.COMPILER_HEADERS, id="compilers", elastic=1)

    def on_mount(self) -> None:
        self.query("Columns, #proposal").add_class("pane")
        self.query_one("#proposal").border_title = "Proposed"
        self.machine_changed()

    def machine_changed(self) -> None:
        machine = self.machine
        name = f"{machine.name}, on paper" if machine.from_file else machine.name
        system = literal(describe.system_line(machine), MUTED)
        self.query_one("#system", Static).update(
            Content("  ").join([literal(name, "bold"), system])
        )
        self.kiln.set_status("machine", f"on paper: {machine.name}" if machine.from_file else "")
        cards = [describe.card_row(gpu) for gpu in machine.gpus]
        title = f"Cards · {describe.driver_line(machine)}" if machine.driver else "Cards"
        self._fill("cards", title, cards, describe.no_cards_line(machine))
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
        remarks = {
            one.message: one for one in (*describe.remarks(self.machine), *proposed.findings)
        }
        if not proposed.ok:
            return [*worst_first(remarks.values()), ("note", "Press Enter to see the choices.")]
        headline = literal(f"{proposed.headline}. Press Enter to go on.", "bold")
        return [("ok", headline), *worst_first(remarks.values())]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (self.machine.from_file and action in ("detect", "add_folder"))

    def action_detect(self) -> None:
        def show(machine: Machine) -> None:
            self.kiln.set_machine(machine)
            self.kiln.tell("Detected again.")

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
