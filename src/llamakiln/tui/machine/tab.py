"""What this machine has, and the steps from there to tokens."""

import json
from collections.abc import Sequence
from functools import partial

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import Static

from llamakiln.findings import worst_first
from llamakiln.housekeeping import toolchains as removing
from llamakiln.launch.steps import Standing, standing_of
from llamakiln.machine.detect import detect, remember_folder
from llamakiln.machine.fetched import Toolchain, toolchains
from llamakiln.machine.model import Machine
from llamakiln.tui.dialogs import ShowText
from llamakiln.tui.keys import spare_key
from llamakiln.tui.machine.steps import Steps
from llamakiln.tui.messages import Detected, GoTo, SetStatus
from llamakiln.tui.tab import LOADING, KilnTab
from llamakiln.tui.text import MUTED, literal
from llamakiln.tui.widgets.cards import Cards
from llamakiln.tui.widgets.columns import Columns
from llamakiln.tui.widgets.findings import FindingsView
from llamakiln.views import machine as describe
from llamakiln.views.toolchains import row as toolchain_row


class MachineTab(KilnTab):
    HELP = """
    The steps from a driver to tokens, of which Enter takes the next. Below them are the cards
    with the programs that hold their memory, and the CUDA toolkits and host compilers that were
    found. ● marks the two that a build would use. What is missing can be fetched, with no sudo,
    into llamakiln's own folder.

    Three numbers are easily confused. A card's capability is its hardware generation.
    A toolkit's version says which capabilities it can compile for. The driver's CUDA
    version is the newest toolkit whose PTX it can load.
    """
    FOCUS = "VerticalScroll"
    BINDINGS = [
        Binding("enter", "next_step", "Next step", tooltip="Take the step that is lit"),
        Binding("a", "add_folder", "Add toolkits", tooltip="Add a folder of toolkits"),
        Binding("f5,ctrl+r", "detect", "Refresh", tooltip="Detect again"),
        spare_key(
            "E", "machine_file", "Export", "Export the machine file, to build for it elsewhere"
        ),
        spare_key("delete", "toolchains", "Remove", "List and remove fetched toolchains"),
    ]

    def compose(self) -> ComposeResult:
        self._cards = Cards(self.machine)
        with VerticalScroll():
            yield Static(id="system")
            with Vertical(id="steps", classes="pane") as steps:
                steps.border_title = "Steps to tokens"
                yield Steps()
                yield FindingsView()
            yield self._cards
            with Container(id="tools"):
                yield Columns(
                    describe.TOOLKIT_HEADERS,
                    id="toolkits",
                    least_needed=("Up to", "Cards"),
                    elastic=("nvcc",),
                ).add_class("pane")
                yield Columns(
                    describe.COMPILER_HEADERS, id="compilers", elastic=("C++",)
                ).add_class("pane")

    def on_mount(self) -> None:
        self.query_one("#toolkits").border_title = "CUDA toolkits"
        self.query_one("#compilers").border_title = "Host compilers"
        self.machine_changed()

    def shown(self) -> None:
        self._cards.start()
        self.reload()

    def hidden(self) -> None:
        self._cards.stop()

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
        self._cards.show_machine(machine)
        if self.display:
            self.reload()

    def reload(self) -> None:
        self.work(partial(standing_of, self.machine), self._show, latest=LOADING)

    def _show(self, standing: Standing) -> None:
        machine, recipe = self.machine, standing.plan.recipe
        self.query_one(Steps).show(standing)
        to_act_on = (one for one in standing.plan.findings if one.severity != "note")
        on_path = (one for one in standing.plan.findings if one.cause == "toolkit-shadowed")
        remarks = (
            *describe.remarks(machine),
            *to_act_on,
            *(one.replace(fix="") for one in on_path),
        )
        self.query_one(FindingsView).show(
            worst_first({one.message: one for one in remarks}.values())
        )
        nvcc = recipe and recipe.toolkit and recipe.toolkit.nvcc
        cxx = recipe and recipe.host_compiler and recipe.host_compiler.cxx
        self.query_one("#toolkits", Columns).show(
            [_marked(describe.toolkit_row(one), one.nvcc == nvcc) for one in machine.toolkits],
            "None found. If you have one, a adds its folder.",
        )
        self.query_one("#compilers", Columns).show(
            [
                _marked(describe.compiler_row(one, machine), one.cxx == cxx)
                for one in machine.compilers
            ],
            "None found.",
        )

    def is_possible(self, action: str) -> bool:
        return not self.machine.from_file or action not in ("detect", "add_folder", "toolchains")

    def action_next_step(self) -> None:
        self.work(partial(standing_of, self.machine), self._take_step, latest="step")

    def _take_step(self, standing: Standing) -> None:
        match standing.next_step:
            case "toolchain" if standing.plan.downloads:
                self.tell_app(GoTo("compile", "b"))
            case "toolchain" | "build":
                self.tell_app(GoTo("compile"))
            case "model":
                self.tell_app(GoTo("launch", "n"))
            case "launch":
                self.tell_app(GoTo("launch"))
            case _:
                self.tell_app(GoTo("monitor"))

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
        self.app.push_screen(
            ShowText("Machine file, to plan and build for this machine on another", text)
        )


def _marked(row: Sequence[str], is_chosen: bool) -> tuple[str, ...]:
    return f"{'●' if is_chosen else ' '} {row[0]}", *row[1:]
