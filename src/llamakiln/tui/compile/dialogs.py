"""Choosing the ref, the arch list, and the patches, kernels, programs and options."""

import contextlib
import shlex
import threading
from collections.abc import Callable, Mapping
from functools import partial

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Label, OptionList, Static

from llamakiln.builder.choices import choices_from, parse_options, programs_for
from llamakiln.builder.git import checked_ref
from llamakiln.builder.offers import Ref, refs_of, usual_options, usual_programs
from llamakiln.builder.patches import BUILTIN_PATCHES, patch_id
from llamakiln.builder.tree import Tree
from llamakiln.cuda import architectures, kernels, releases
from llamakiln.cuda.architectures import Architecture, Target
from llamakiln.cuda.compatibility import native_target
from llamakiln.findings import BadInput, KilnError, errors_in
from llamakiln.models.library import find_models
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.store.manifest import SERVER, Source
from llamakiln.tui.background import failures_to
from llamakiln.tui.compile.recipe import EditedRecipe, gpu_entries, usual_ref
from llamakiln.tui.dialogs import Ask, Dialog, Narrowing
from llamakiln.tui.text import MUTED, literal, shortened, with_tilde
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

_LINES = {"stable": "follow the releases", "nightly": "follow the newest b-tag"}
_FORMS = "A diff file, pick:COMMIT, revert:COMMIT, or a pull request as pr:NUMBER."


class ArchitecturesDialog(Dialog[str]):
    HELP = """
    Tick with Space, or press Tab and type a list in any usual spelling, such as 120;86 or
    12.0 8.6+PTX or native. 86-real is SASS alone, 86-virtual is PTX alone, and 86 is both.
    An empty list is left to llamakiln.
    """
    AUTO_FOCUS = "TickList"
    BINDINGS = [Binding("up,down", "app.focus_next", show=False)]

    def __init__(self, edited: EditedRecipe) -> None:
        super().__init__("Architectures")
        self._edited = edited
        recipe = edited.plan.recipe
        proposed = architectures.cmake_list(recipe.architectures) if recipe else ""
        self._input = Line(edited.choices.architectures or proposed)
        self._input.select_on_focus = False
        toolkit = recipe.toolkit if recipe else None
        able = (toolkit and toolkit.known_targets) or releases.NEWEST.targets
        usual = {Target.parse(target): cards for target, cards in _EXAMPLE_CARDS.items()}
        ours = {native_target(card.compute_capability): card.name for card in edited.plan.cards}
        named = {target: cards for target, cards in usual.items() if target in able} | ours
        self._offered = sorted(named.items(), reverse=True)

    def body(self) -> ComposeResult:
        yield TickList()
        yield Horizontal(Label("Or Tab, and type  ", classes="hint"), self._input)
        with VerticalScroll(can_focus=False, classes="pane") as verdicts:
            verdicts.border_title = "Will it run?"
            yield FindingsView()

    def on_mount(self) -> None:
        self.on_input_changed()

    def on_input_changed(self) -> None:
        plan = self._edited.changed(architectures=self._input.value.strip() or None, cpu=False).plan
        errors = [("error", one.message) for one in errors_in(plan.findings)]
        self.query_one(FindingsView).show([*gpu_entries(plan), *errors])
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


class RefPicker(Narrowing[str]):
    """An empty answer leaves the ref to llamakiln."""

    HELP = """
    A tag, a branch or a commit is built once. A line is followed from then on: stable is
    llama.cpp's numbered releases, and nightly its b-tags, of which there are several a day.
    """

    def __init__(self, source: Source) -> None:
        super().__init__("Ref", Line(usual="Type a tag, a branch or a commit, or pick one"))
        self._source, self._cancel = source, threading.Event()
        self._refs = {"": usual_ref(source), **_LINES}
        self._listed: list[str] = []

    def body(self) -> ComposeResult:
        yield from (self.line, self.options, Static("Reading its tags…", id="complaint"))

    def on_mount(self) -> None:
        self.on_input_changed()
        self.work(partial(refs_of, self._source, self._cancel), self._offer, self.complain)

    def on_unmount(self) -> None:
        self._cancel.set()

    def _offer(self, refs: list[Ref]) -> None:
        self._refs |= {ref.name: f"{ref.date}  {ref.subject}" for ref in refs}
        self.query_one("#complaint", Static).update("")
        self._fill(self.options.highlighted or 0)

    def on_input_changed(self) -> None:
        self._fill(0)

    def _fill(self, place: int) -> None:
        """What is typed comes first, since it may be a commit."""
        matching = (name for name, about in self._refs.items() if self.matches(f"{name} {about}"))
        self._listed = list(dict.fromkeys([self.line.typed, *matching]))
        self.options.set_options(
            literal(f"{name or 'usual':<12} ") + literal(self._refs.get(name, "as typed"), MUTED)
            for name in self._listed
        )
        self.options.highlighted = place

    def take(self, place: int) -> None:
        ref = self._listed[place]
        with failures_to(self.complain):
            self.dismiss(ref and checked_ref(ref))


class _SomeOf(Dialog[tuple[str, ...]]):
    """Things to tick, to which the user can add."""

    BINDINGS = [Binding("a", "add", "Add your own")]

    def __init__(self, title: str, hint: str, picks: Picks, to_add: str) -> None:
        super().__init__(title)
        self._hint, self._picks, self._to_add = hint, picks, to_add

    def read(self, typed: str) -> list[str]:
        """What was typed, as entries of the list. It may raise a KilnError."""
        return [typed]

    def body(self) -> ComposeResult:
        yield from (Static(self._hint, classes="hint"), self._picks)

    def on_tick_list_accepted(self) -> None:
        picks = self._picks
        self.dismiss(picks.in_order if isinstance(picks, OrderedPicks) else tuple(picks.ticked))

    def action_add(self) -> None:
        def add(typed: str | None) -> None:
            if typed and (added := self.read(typed)):
                picks = self._picks
                picks.names = list(dict.fromkeys((*picks.names, *added)))
                picks.ticked = list(dict.fromkeys((*picks.ticked, *added)))
                picks.redraw(picks.names.index(added[0]))

        self.app.push_screen(Ask("Add", hint=self._to_add, check=self.read, path=True), add)


def _labeller(uses: Mapping[str, str]) -> Callable[[str], str]:
    width = max(map(len, uses), default=0) + 2
    return lambda name: f"{name:<{width}}{uses[name]}" if name in uses else _short(name)


def _short(name: str) -> str:
    return shortened(with_tilde(name), 66)


class PatchesDialog(_SomeOf):
    HELP = "Ticked patches apply from the top down, to llamakiln's own copy of the source."

    def __init__(self, chosen: tuple[str, ...]) -> None:
        uses = {name: patch.summary for name, patch in BUILTIN_PATCHES.items()}
        picks = OrderedPicks(dict.fromkeys((*chosen, *uses)), chosen, label=_labeller(uses))
        super().__init__("Patches", "Once accepted, they are tried on the source.", picks, _FORMS)

    def body(self) -> ComposeResult:
        yield from super().body()
        yield Static(id="about")

    def read(self, typed: str) -> list[str]:
        return [patch_id(typed)]

    def on_option_list_option_highlighted(self, moved: OptionList.OptionHighlighted) -> None:
        builtin = BUILTIN_PATCHES.get(self._picks.names[moved.option_index])
        self.query_one("#about", Static).update(literal(builtin.wanted_when if builtin else ""))


class ProgramsDialog(_SomeOf):
    def __init__(self, chosen: tuple[str, ...], tree: Tree) -> None:
        uses = usual_programs(tree)
        picks = Picks(dict.fromkeys((*uses, *chosen)), chosen, label=_labeller(uses))
        hint, to_add = f"{SERVER} is always built.", "The names of any other CMake targets."
        super().__init__("Programs", hint, picks, to_add)

    def read(self, typed: str) -> list[str]:
        choices = choices_from({"program": [typed]})
        programs_for(choices, Tree())
        return [name for name in choices.programs if name != SERVER]


class OptionsDialog(_SomeOf):
    """Gives KEY=VALUE for each. Of two for one key, the one ticked later counts."""

    def __init__(self, options: Mapping[str, str], tree: Tree) -> None:
        uses, chosen = usual_options(tree), [f"{key}={value}" for key, value in options.items()]
        picks = Picks(dict.fromkeys((*uses, *chosen)), chosen, label=_labeller(uses))
        to_add = "KEY=VALUE, or several, quoted as for a shell."
        super().__init__("CMake options", "Most builds need none.", picks, to_add)

    def read(self, typed: str) -> list[str]:
        try:
            words = [word for word in shlex.split(typed) if word != "-D"]
        except ValueError as failure:
            raise BadInput("option-invalid", f"{failure}.", "Close the quotation.") from None
        return [f"{key}={value}" for key, value in parse_options(words).items()]


class KernelsDialog(_SomeOf):
    HELP = """
    Most of a build's time goes to kernels for tensor types and attention head sizes that your
    models do not have. A tailored build leaves those out. If a model needs one later, the Launch
    tab says so, and one key compiles what is missing.
    """

    def __init__(self, chosen: tuple[str, ...]) -> None:
        super().__init__(
            "Compile only the kernels for",
            f"With nothing ticked, all are compiled.\n{kernels.UNTRIED}",
            Picks(chosen, chosen, label=_short),
            "A GGUF file, or owner/repository:QUANT, of which only the header is read.",
        )

    def on_mount(self) -> None:
        self.work(lambda: [*profile_names(), *group_names()], self._offer)
        self.work(lambda: [str(model.path) for model in find_models().models], self._offer)

    def _offer(self, names: list[str]) -> None:
        picks = self._picks
        picks.names = sorted({*picks.names, *names}, key=lambda name: ("/" in name, name))
        picks.redraw(picks.highlighted or 0)
