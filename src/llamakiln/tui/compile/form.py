"""The recipe as rows, and what Enter, the arrows and Backspace do on each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from textual.content import Content
from textual.message import Message
from textual.widgets.option_list import Option

from llamakiln.builder.choices import Choices, parse_options
from llamakiln.builder.cost import round_minutes
from llamakiln.builder.patches import BUILTIN_PATCHES
from llamakiln.builder.planner import Plan
from llamakiln.builder.source import source_from
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import errors_in
from llamakiln.launch.tailoring import tailored
from llamakiln.machine.model import Machine, read_machine
from llamakiln.models.forks import FORKS
from llamakiln.store.builds import check_new_name
from llamakiln.store.manifest import PDL_PATCH, SERVER, UPSTREAM, Recipe, Source
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed
from llamakiln.tui.compile.dialogs import (
    ArchitecturesDialog,
    KernelsDialog,
    OptionsDialog,
    PatchesDialog,
    ProgramsDialog,
    RefPicker,
)
from llamakiln.tui.compile.recipe import EditedRecipe, usual_ref
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.text import MUTED, lines, literal, marked, shortened, with_tilde
from llamakiln.tui.widgets.lists import RowList, between_arrows

_LABEL_WIDTH = 10

Changes = dict[str, Any]

_LEFT_TO_THE_PLANNER: dict[str, Changes] = {
    "toolkit": {"toolkit": None, "cpu": False},
    "compiler": {"host_compiler": None},
    "architectures": {"architectures": None},
    "targets": {"gpus": (), "machines": (), "cpu_flags": None},
    "patches": {"patches": (), "without_patches": ()},
    "kernels": {"tailoring": None},
    "programs": {"programs": ()},
    "options": {"options": {}},
    "source": {"source": None},
}
_ABOUT = {
    "source": "Where llama.cpp comes from: upstream, a fork, or a checkout or archive of yours, "
    "which is copied and never changed.",
    "ref": "Which version of the source. A new model often needs a newer llama.cpp than the "
    "latest release: nightly has it first.",
    "toolkit": "The CUDA compiler and libraries. It must know your newest card and still know "
    "your oldest, and your driver must be able to run what it makes.",
    "compiler": "The C++ compiler that nvcc works with. Each toolkit refuses those newer than "
    "itself, so the system's own is not always the one.",
    "architectures": "The generations of cards to compile for: 86 is RTX 30, 89 is RTX 40 and 120a "
    "is RTX 50. Each one adds to the time, and a card that is left out fails or starts slowly.",
    "targets": "The cards that the build must run on: all here, one of them, or those of another "
    "machine, from its machine file.",
    "patches": "Changes to llamakiln's copy of the source: a pull request, a revert, a diff of "
    f"yours, or one of ours. {PDL_PATCH}: {BUILTIN_PATCHES[PDL_PATCH].wanted_when}",
    "kernels": "All of them, so that any model runs, or tailored: only those that your models can "
    "reach. The minutes are each one's time to compile. One key adds what a later model needs.",
    "programs": "What to build beside llama-server, such as llama-cli or llama-bench.",
    "options": "CMake options, as you would give them with -D. Most builds need none.",
    "name": "What the build is called under Builds, and in a profile that keeps to it.",
}


@dataclass(frozen=True)
class Row:
    label: str
    value: str
    overridden: bool
    detail: str = ""
    steps: bool = False


def _rows(choices: Choices, plan: Plan, source: Source, name: str | None) -> dict[str, Row]:
    recipe = plan.recipe or Recipe(backend=plan.backend)
    toolkit, compiler = recipe.toolkit, recipe.host_compiler
    no_toolkit = "none: CPU only" if plan.backend == "cpu" else choices.toolkit or "none works"
    cards = f"GPU {listed(choices.gpus)}" if choices.gpus else "this machine"
    location = with_tilde(source.replace(ref=None).label)
    ref = source.ref or usual_ref(source)
    archs = cmake_list(recipe.architectures) or choices.architectures or "none"
    targets = listed(target.name for target in choices.machines) or cards
    patches = ", ".join(one.rpartition("/")[2] for one in recipe.patches or choices.patches)
    defines = " ".join(f"{key}={value}" for key, value in choices.options.items())
    return {
        "source": Row("Source", location, choices.source is not None),
        "ref": Row("Ref", ref, source.ref is not None),
        "toolkit": Row(
            "Toolkit",
            toolkit.label if toolkit else no_toolkit,
            bool(choices.toolkit or choices.cpu),
            with_tilde(toolkit.nvcc) if toolkit else "",
            steps=True,
        ),
        "compiler": Row(
            "Compiler",
            compiler.label if compiler else choices.host_compiler or "none",
            bool(choices.host_compiler),
            with_tilde(compiler.cxx) if compiler else "",
            steps=True,
        ),
        "architectures": Row("Archs", archs, bool(choices.architectures)),
        "targets": Row("For", targets, bool(choices.machines or choices.gpus)),
        "patches": Row(
            "Patches", patches or "none", bool(choices.patches or choices.without_patches)
        ),
        "kernels": _kernels_row(choices, plan),
        "programs": Row("Programs", ", ".join(recipe.programs), bool(choices.programs)),
        "options": Row("Options", defines or "none", bool(choices.options)),
        "name": Row("Name", name or "from the ref", name is not None),
    }


def _kernels_row(choices: Choices, plan: Plan) -> Row:
    names = choices.tailoring.names if choices.tailoring else ()
    value = "tailored" if names else "all"
    if plan.backend == "cpu":
        value = "none: CPU only"
    elif plan.seconds_in_full and plan.seconds_tailored:
        full, less = (round_minutes(one) for one in (plan.seconds_in_full, plan.seconds_tailored))
        value += f": {less} min (all {full})" if names else f": {full} min (tailored {less})"
    return Row("Kernels", value, bool(names), ", ".join(name.rpartition("/")[2] for name in names))


def _reset(edited: EditedRecipe, row: str) -> EditedRecipe:
    if row == "ref":
        return _with_ref(edited, "")
    if row == "name":
        return _with_name(edited, "")
    return edited.changed(**_LEFT_TO_THE_PLANNER[row])


def _stepped(edited: EditedRecipe, row: str, step: int) -> EditedRecipe:
    candidates = [edited.changed(**changes) for _, changes in _tools(edited, row)]
    if not candidates:
        return edited
    here = next((n for n, other in enumerate(candidates) if _same_tool(edited, other, row)), -1)
    return candidates[(here + step) % len(candidates)]


def _same_tool(edited: EditedRecipe, other: EditedRecipe, row: str) -> bool:
    recipe = edited.plan.recipe
    if row == "compiler":
        cxx = recipe and recipe.host_compiler and str(recipe.host_compiler.cxx)
        return other.choices.host_compiler == (cxx or edited.choices.host_compiler)
    nvcc = recipe and recipe.toolkit and str(recipe.toolkit.nvcc)
    return other.choices.toolkit == (nvcc or edited.choices.toolkit)


def _tools(edited: EditedRecipe, row: str) -> list[tuple[str, Changes]]:
    if row == "compiler":
        return [
            (f"{one.label:<12}{shortened(str(one.cxx), 56)}", {"host_compiler": str(one.cxx)})
            for one in edited.machine.compilers
        ]
    if row != "toolkit":
        return []
    toolkits: list[tuple[str, Changes]] = [
        (f"{one.label:<12}{shortened(str(one.nvcc), 56)}", {"toolkit": str(one.nvcc), "cpu": False})
        for one in edited.machine.toolkits
    ]
    return [*toolkits, ("CPU only", {"toolkit": None, "cpu": True})]


def _judged(edited: EditedRecipe, label: str, changes: Changes) -> Content:
    """The option, and why it would not work."""
    if errors := errors_in(edited.changed(**changes).plan.findings):
        return marked("error", label) + literal(f"\n  {shortened(errors[0].message, 68)}", MUTED)
    return marked("ok", label)


def _read_machine(typed: str) -> Machine:
    return read_machine(user_path(typed))


def _with_source(edited: EditedRecipe, typed: str) -> EditedRecipe:
    return edited.changed(source=source_from(typed) if typed else None)


def _with_ref(edited: EditedRecipe, typed: str) -> EditedRecipe:
    return edited.changed(source=source_from(edited.source.location, typed or None))


def _with_name(edited: EditedRecipe, typed: str) -> EditedRecipe:
    return replace(edited, name=check_new_name(typed) if typed else None)


_SOURCES = [
    ("A git URL, a checkout or an archive…", ""),
    ("llama.cpp, from upstream", UPSTREAM),
    *((f"{fork.name}, {fork.good_for}", fork.url) for fork in FORKS.values()),
]


class RecipeList(RowList, Asking):
    HELP = """
    Enter edits a row, and Backspace leaves it to llamakiln again. A row that you have
    set is marked with a dot. Left and right step a value that sits between arrows.
    """

    class Edited(Message):
        pass

    def __init__(self, recipe: EditedRecipe) -> None:
        super().__init__(classes="pane")
        self.border_title, self.border_subtitle = "Recipe", "? explains a row"
        self.recipe = recipe
        self._rows: dict[str, Row] = {}

    def show(self, recipe: EditedRecipe) -> None:
        self.recipe, place = recipe, self.highlighted or 0
        self._rows = _rows(recipe.choices, recipe.plan, recipe.source, recipe.name)
        self.set_options(Option(self._prompt(row), key) for key, row in self._rows.items())
        self.highlighted = place

    def on_resize(self) -> None:
        self.show(self.recipe)

    def _prompt(self, row: Row) -> Content:
        room = max(self.scrollable_content_region.width - _LABEL_WIDTH - 2, 14)
        value = literal(shortened(row.value, room - 4 * row.steps), "bold" * row.overridden)
        value = between_arrows(value) if row.steps else value
        spare = room - value.cell_length - 2
        detail = shortened(row.detail, spare) if spare >= min(len(row.detail), 24) else ""
        label = f"{row.label:<{_LABEL_WIDTH - 1}}{'•' if row.overridden else ' '} "
        return Content.assemble(label, value, literal(detail and f"  {detail}", MUTED))

    def _take(self, recipe: EditedRecipe) -> None:
        self.recipe = recipe  # keys may outrun the tab
        self.post_message(self.Edited())

    def _change(self, changes: Changes) -> None:
        self._take(self.recipe.changed(**changes))

    def step_row(self, place: int, by: int) -> None:
        self._take(_stepped(self.recipe, list(self._rows)[place], by))

    def reset_row(self, place: int) -> None:
        self._take(_reset(self.recipe, list(self._rows)[place]))

    def edit_row(self, place: int) -> None:
        self.edit(list(self._rows)[place])

    def explain_row(self, place: int) -> tuple[str, str]:
        key = list(self._rows)[place]
        return self._rows[key].label, _ABOUT[key]

    @property
    def about_all(self) -> Content:
        """With the row under the cursor lit."""
        width = max(self.screen.size.width - _LABEL_WIDTH - 6, 20)
        shown = []
        for place in range(len(self._rows)):
            label, text = self.explain_row(place)
            styles = ("bold $text-accent", "") if place == self.highlighted else (MUTED, MUTED)
            rows = Content("\n" + " " * _LABEL_WIDTH).join(literal(text, styles[1]).wrap(width))
            shown.append(literal(label.ljust(_LABEL_WIDTH), styles[0]) + rows)
        return lines(shown)

    def edit(self, row: str, architectures: str | None = None) -> None:
        """`architectures` are offered in place of the recipe's."""
        recipe = self.recipe
        match row:
            case "source":
                self.choose("Source", _SOURCES, self._set_source)
            case "ref":
                self.open(RefPicker(recipe.source), lambda ref: self._take(_with_ref(recipe, ref)))
            case "architectures":
                offered = recipe.changed(
                    architectures=architectures or recipe.choices.architectures
                )
                self.open(ArchitecturesDialog(offered), self._set_architectures)
            case "patches":
                chosen = (recipe.plan.recipe or recipe.choices).patches
                self.open(PatchesDialog(chosen), partial(self._set_patches, chosen))
            case "kernels":
                tailoring = recipe.choices.tailoring
                self.open(KernelsDialog(tailoring.names if tailoring else ()), self._tailor_to)
            case "programs":
                chosen = tuple(name for name in recipe.choices.programs if name != SERVER)
                programs = ProgramsDialog(chosen, recipe.tree)
                self.open(programs, lambda names: self._change({"programs": names}))
            case "options":
                options = OptionsDialog(recipe.choices.options, recipe.tree)
                self.open(options, lambda typed: self._change({"options": parse_options(typed)}))
            case "targets":
                self._choose_targets()
            case "name":
                hint = "Empty: named after the ref and the toolkit."
                self._type("Name of the build", _with_name, value=recipe.name or "", hint=hint)
            case _:
                tools = [(_judged(recipe, name, made), made) for name, made in _tools(recipe, row)]
                planners = (literal("  Let llamakiln choose"), _LEFT_TO_THE_PLANNER[row])
                self.choose(row.title(), [planners, *tools], self._change)

    def _type(
        self, title: str, read: Callable[[EditedRecipe, str], EditedRecipe], **ask_options: Any
    ) -> None:
        edited = partial(read, self.recipe)
        self.ask(title, lambda typed: self._take(edited(typed)), check=edited, **ask_options)

    def _set_source(self, location: str) -> None:
        if location:
            self._take(_with_source(self.recipe, location))
        else:
            hint = "A git URL, a checkout or an archive. A checkout is copied, and never changed."
            now = self.recipe.source.location
            self._type("Source", _with_source, value=now, hint=hint, path=True)

    def _set_architectures(self, typed: str) -> None:
        self._change({"architectures": typed, "cpu": False} if typed else {"architectures": None})

    def _set_patches(self, before: tuple[str, ...], ids: tuple[str, ...]) -> None:
        dropped = {*before, *self.recipe.choices.without_patches} - set(ids)
        self._change({"patches": ids, "without_patches": sorted(dropped)})

    def _tailor_to(self, names: tuple[str, ...]) -> None:
        def take(choices: Choices) -> None:
            self._change({"tailoring": choices.tailoring})

        self.work(partial(tailored, Choices(), names), take, latest="tailoring")

    def _choose_targets(self) -> None:
        here, gpus = _LEFT_TO_THE_PLANNER["targets"], self.recipe.machine.gpus
        choices: list[tuple[str, Changes]] = [("This machine, with all its cards", here)]
        if len(gpus) > 1:
            choices += [(f"Only {gpu.label}", here | {"gpus": [gpu.index]}) for gpu in gpus]
        choices.append(("Add another machine, from its machine file…", {}))
        self.choose(
            "Build for", choices, lambda one: self._change(one) if one else self._add_machine()
        )

    def _add_machine(self) -> None:
        def add(typed: str) -> None:
            self._change(
                {"machines": (*self.recipe.choices.machines, _read_machine(typed)), "gpus": ()}
            )

        hint = "On that machine, E on the Machine tab exports one."
        self.ask(
            "Build for the machine in this file", add, hint=hint, check=_read_machine, path=True
        )
