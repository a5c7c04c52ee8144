"""Choosing the arch list, the patches and the kernels."""

import contextlib

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Static

from llamakiln.builder.patches import BUILTIN_PATCHES, patch_id
from llamakiln.cuda import architectures, kernels, releases
from llamakiln.cuda.architectures import Architecture, Target
from llamakiln.cuda.compatibility import native_target
from llamakiln.findings import KilnError, errors_in
from llamakiln.models.library import find_models
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.tui.background import Working
from llamakiln.tui.build.recipe import EditedRecipe, gpu_entries
from llamakiln.tui.dialogs import Ask, Dialog
from llamakiln.tui.text import shortened, with_tilde
from llamakiln.tui.widgets.findings import FindingsView
from llamakiln.tui.widgets.line import Line
from llamakiln.tui.widgets.lists import OrderedPicks, Picks, TickList

_EXAMPLE_CARDS = {
    "61": "GTX 10",
    "70": "V100",
    "75": "RTX 20, T4",
    "80": "A100",
    "86": "RTX 30",
    "89": "RTX 40, L40",
    "90": "H100",
    "100": "B200",
    "103": "B300",
    "120a": "RTX 50",
    "121a": "GB10",
}

_FORMS = "A diff file, pick:COMMIT, revert:COMMIT, or a pull request as pr:NUMBER."


class ArchitecturesDialog(Dialog[str]):
    HELP = """
    Type a list in any usual spelling, such as 120;86 or 12.0 8.6+PTX or native, or press Tab
    and tick with Space. 86-real is SASS alone, 86-virtual is PTX alone, and 86 is both.
    An empty list is left to llamakiln.
    """

    def __init__(self, edited: EditedRecipe) -> None:
        super().__init__("Architectures")
        self._edited = edited
        recipe = edited.plan.recipe
        proposed = architectures.cmake_list(recipe.architectures) if recipe else ""
        self._input = Line(edited.choices.architectures or proposed)
        toolkit = recipe.toolkit if recipe else None
        able = (toolkit and toolkit.known_targets) or releases.NEWEST.targets
        usual = {Target.parse(target): cards for target, cards in _EXAMPLE_CARDS.items()}
        ours = {native_target(card.compute_capability): card.name for card in edited.plan.cards}
        named = {target: cards for target, cards in usual.items() if target in able} | ours
        self._offered = sorted(named.items(), reverse=True)

    def body(self) -> ComposeResult:
        yield self._input
        yield Static("Type a list, or Tab and tick with Space. Enter accepts.", classes="hint")
        with Horizontal():
            yield TickList()
            with VerticalScroll(can_focus=False):
                yield FindingsView()

    def on_mount(self) -> None:
        self.on_input_changed()

    def on_input_changed(self) -> None:
        plan = self._edited.changed(architectures=self._input.value.strip() or None, cpu=False).plan
        self.query_one(FindingsView).show([*gpu_entries(plan), *errors_in(plan.findings)])
        chosen = {entry.target for entry in self._typed()}
        self.query_one(TickList).show(
            [f"{target!s:<5}{cards}" for target, cards in self._offered],
            [place for place, (target, _) in enumerate(self._offered) if target in chosen],
        )

    def on_tick_list_toggled(self, toggled: TickList.Toggled) -> None:
        target, typed = self._offered[toggled.place][0], self._typed()
        others = [entry for entry in typed if entry.target != target]
        wanted = others if len(others) < len(typed) else [*typed, Architecture(target)]
        self._input.value = architectures.cmake_list(wanted)

    @on(Line.Submitted)
    @on(TickList.Accepted)
    def _accept(self) -> None:
        typed = self._input.value.strip()
        if not typed or self._typed():
            self.dismiss(typed)

    def _typed(self) -> tuple[Architecture, ...]:
        native = [card.compute_capability for card in self._edited.plan.cards]
        with contextlib.suppress(KilnError):
            return architectures.as_llama_cpp_builds(
                architectures.parse_architectures(self._input.value, native)
            )
        return ()


class PatchesDialog(Dialog[tuple[str, ...]]):
    HELP = "Ticked patches apply from the top down, to llamakiln's own copy of the source."
    BINDINGS = [Binding("a", "add", "Add your own")]

    def __init__(self, chosen: tuple[str, ...]) -> None:
        super().__init__("Patches")
        self._picks = OrderedPicks(dict.fromkeys((*chosen, *BUILTIN_PATCHES)), chosen, label=_label)

    def body(self) -> ComposeResult:
        yield Static("Once accepted, they are tried on the source.", classes="hint")
        yield self._picks

    def on_tick_list_accepted(self) -> None:
        self.dismiss(self._picks.in_order)

    def action_add(self) -> None:
        def add(typed: str | None) -> None:
            if typed:
                picks, patch = self._picks, patch_id(typed)
                picks.names = list(dict.fromkeys((*picks.names, patch)))
                picks.ticked = list(dict.fromkeys((*picks.ticked, patch)))
                picks.redraw(picks.names.index(patch))

        self.app.push_screen(Ask("Add a patch", hint=_FORMS, check=patch_id, path=True), add)


def _label(patch: str) -> str:
    builtin = BUILTIN_PATCHES.get(patch)
    return f"{patch:<20}{builtin.summary}" if builtin else shortened(patch, 66)


class KernelsDialog(Dialog[tuple[str, ...]], Working):
    HELP = """
    Most of a build's time goes to kernels for tensor types and attention head sizes that your
    models do not have. A tailored build leaves those out. If a model needs one later, the Launch
    tab says so, and one key compiles what is missing.
    """
    BINDINGS = [Binding("a", "add", "Add a model")]

    def __init__(self, chosen: tuple[str, ...]) -> None:
        super().__init__("Compile only the kernels for")
        self._picks = Picks(chosen, chosen, label=lambda name: shortened(with_tilde(name), 66))

    def body(self) -> ComposeResult:
        yield Static(f"With nothing ticked, all are compiled.\n{kernels.UNTRIED}", classes="hint")
        yield self._picks

    def on_mount(self) -> None:
        self.work(lambda: [*profile_names(), *group_names()], self._offer)
        self.work(lambda: [str(model.path) for model in find_models().models], self._offer)

    def _offer(self, names: list[str]) -> None:
        picks = self._picks
        picks.names = sorted({*picks.names, *names}, key=lambda name: ("/" in name, name))
        picks.redraw(picks.highlighted or 0)

    def on_tick_list_accepted(self) -> None:
        self.dismiss(tuple(self._picks.ticked))

    def action_add(self) -> None:
        def add(typed: str | None) -> None:
            if typed:
                self._picks.ticked.append(typed)
                self._offer([typed])

        hint = "A GGUF file, or owner/repository:QUANT, of which only the header is read."
        self.app.push_screen(Ask("Add a model", hint=hint, path=True), add)
