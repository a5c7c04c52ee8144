"""The recipe as rows, and what Enter, the arrows and Backspace do on each."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from textual.content import Content
from textual.message import Message
from textual.widgets.option_list import Option

from llamakiln.builder.choices import Choices, choices_from, parse_options, programs_for
from llamakiln.builder.cost import round_minutes
from llamakiln.builder.planner import Plan
from llamakiln.builder.source import source_from
from llamakiln.builder.tree import Tree
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import BadInput, errors_in
from llamakiln.launch.tailoring import tailored
from llamakiln.machine.model import Machine, read_machine
from llamakiln.models.forks import FORKS
from llamakiln.store.builds import check_new_name
from llamakiln.store.manifest import SERVER, UPSTREAM, Recipe, Source
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed
from llamakiln.tui.build.dialogs import ArchitecturesDialog, KernelsDialog, PatchesDialog
from llamakiln.tui.build.recipe import EditedRecipe
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.text import MUTED, literal, marked, shortened, with_tilde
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
    ref = source.ref or ("the newest on your line" if source.is_remote else "as it stands")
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
        value += f" {less} min, all {full}" if names else f" {full} min, tailored {less}"
    return Row("Kernels", value, bool(names), ", ".join(name.rpartition("/")[2] for name in names))


def _reset(edited: EditedRecipe, row: str) -> EditedRecipe:
    if row in _TYPED:
        return _TYPED[row].read(edited, "")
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


def _words(typed: str) -> list[str]:
    try:
        return [word for word in shlex.split(typed) if word != "-D"]
    except ValueError as failure:
        raise BadInput("option-invalid", f"{failure}.", "Close the quotation.") from None


def _read_source(edited: EditedRecipe, typed: str) -> EditedRecipe:
    return edited.changed(source=source_from(typed) if typed else None)


def _read_ref(edited: EditedRecipe, typed: str) -> EditedRecipe:
    return edited.changed(source=source_from(edited.source.location, typed or None))


def _read_programs(edited: EditedRecipe, typed: str) -> EditedRecipe:
    choices = choices_from({"program": [typed]})
    programs_for(choices, Tree())
    return edited.changed(programs=[name for name in choices.programs if name != SERVER])


class _Typed(NamedTuple):
    title: str
    hint: str
    current: Callable[[EditedRecipe], str]
    read: Callable[[EditedRecipe, str], EditedRecipe]


_SOURCES = [
    ("A git URL, a checkout or an archive…", ""),
    ("llama.cpp, from upstream", UPSTREAM),
    *((f"{fork.name}, {fork.good_for}", fork.url) for fork in FORKS.values()),
]

_TYPED = {
    "source": _Typed(
        "Source",
        "A git URL, a checkout or an archive. A checkout is copied, and never changed.",
        lambda edited: edited.source.location,
        _read_source,
    ),
    "ref": _Typed(
        "Ref",
        "A tag, branch or commit, or the line to follow from now on: stable or nightly. "
        "Empty: the newest on your line, or a folder with its edits.",
        lambda edited: edited.source.ref or "",
        _read_ref,
    ),
    "programs": _Typed(
        "Programs beside llama-server",
        "Such as: llama-cli llama-mtmd-cli llama-bench ggml-rpc-server",
        lambda edited: " ".join(edited.choices.programs),
        _read_programs,
    ),
    "options": _Typed(
        "CMake options",
        "Such as: BUILD_SHARED_LIBS=OFF GGML_CUDA_FA_QUANTS=all",
        lambda edited: shlex.join(
            f"{key}={value}" for key, value in edited.choices.options.items()
        ),
        lambda edited, typed: edited.changed(options=parse_options(_words(typed))),
    ),
    "name": _Typed(
        "Name of the build",
        "Empty: named after the ref and the toolkit.",
        lambda edited: edited.name or "",
        lambda edited, typed: replace(edited, name=check_new_name(typed) if typed else None),
    ),
}


class RecipeList(RowList, Asking):
    HELP = """
    Enter edits a row, and Backspace leaves it to llamakiln again. A row that you have
    set is marked with a dot. Left and right step a value that sits between arrows.
    """

    class Edited(Message):
        pass

    def __init__(self, recipe: EditedRecipe) -> None:
        super().__init__(classes="pane")
        self.border_title = "Recipe"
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
        return Content.assemble(label, value, literal(f"  {detail}", MUTED))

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

    def edit(self, row: str) -> None:
        recipe = self.recipe
        if row == "source":
            self.choose("Source", _SOURCES, self._set_source)
        elif row in _TYPED:
            self._type(row)
        elif row == "architectures":
            self.open(ArchitecturesDialog(recipe), self._set_architectures)
        elif row == "patches":
            chosen = (recipe.plan.recipe or recipe.choices).patches
            self.open(PatchesDialog(chosen), partial(self._set_patches, chosen))
        elif row == "kernels":
            tailoring = recipe.choices.tailoring
            self.open(KernelsDialog(tailoring.names if tailoring else ()), self._tailor_to)
        elif row == "targets":
            self._choose_targets()
        else:
            tools = [(_judged(recipe, label, made), made) for label, made in _tools(recipe, row)]
            planners = (literal("  Let llamakiln choose"), _LEFT_TO_THE_PLANNER[row])
            self.choose(row.title(), [planners, *tools], self._change)

    def _type(self, row: str) -> None:
        recipe, (title, hint, current, read) = self.recipe, _TYPED[row]
        self.ask(
            title,
            lambda typed: self._take(read(recipe, typed)),
            value=current(recipe),
            hint=hint,
            check=lambda typed: read(recipe, typed),
            path=row == "source",
        )

    def _set_source(self, location: str) -> None:
        if location:
            self._take(_read_source(self.recipe, location))
        else:
            self._type("source")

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

        hint = "On that machine, m on the Machine tab saves one."
        self.ask(
            "Build for the machine in this file", add, hint=hint, check=_read_machine, path=True
        )
