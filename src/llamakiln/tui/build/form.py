"""The recipe as rows, and what Enter, the arrows and Backspace do on each."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from textual.content import Content
from textual.widgets.option_list import Option

from llamakiln.builder.choices import Choices, parse_options, programs_for
from llamakiln.builder.plan import Plan
from llamakiln.builder.source import source_from
from llamakiln.builder.tree import Tree
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import BadInput, errors_in
from llamakiln.machine.model import Machine, read_machine
from llamakiln.store.builds import check_new_name
from llamakiln.store.manifest import SERVER, Recipe, Source
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed
from llamakiln.tui.build.dialogs import ArchitecturesDialog, PatchesDialog
from llamakiln.tui.build.recipe import EditedRecipe
from llamakiln.tui.dialogs import Choose
from llamakiln.tui.text import MUTED, literal, marked, shortened, with_tilde
from llamakiln.tui.widgets.lists import RowList, between_arrows

if TYPE_CHECKING:
    from llamakiln.tui.build.tab import BuildTab

_LABEL_WIDTH = 10

Changes = dict[str, Any]

_LEFT_TO_THE_PLANNER: dict[str, Changes] = {
    "toolkit": {"toolkit": None, "cpu": False},
    "compiler": {"host_compiler": None},
    "architectures": {"architectures": None},
    "audience": {"gpus": (), "machines": (), "cpu_flags": None},
    "patches": {"patches": (), "without_patches": ()},
}


@dataclass(frozen=True)
class Row:
    label: str
    value: str
    overridden: bool
    detail: str = ""
    steps: bool = False


def recipe_rows(choices: Choices, plan: Plan, source: Source, name: str | None) -> dict[str, Row]:
    recipe = plan.recipe or Recipe(backend=plan.backend)
    toolkit, compiler = recipe.toolkit, recipe.host_compiler
    no_toolkit = "none: CPU only" if plan.backend == "cpu" else choices.toolkit or "none works"
    cards = f"GPU {listed(choices.gpus)}" if choices.gpus else "this machine"
    return {
        "source": Row(
            "Source", with_tilde(source.replace(ref=None).label), choices.source is not None
        ),
        "ref": Row(
            "Ref",
            source.ref or ("the latest release" if source.is_remote else "as it stands"),
            source.ref is not None,
        ),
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
        "architectures": Row(
            "Archs",
            cmake_list(recipe.architectures) or choices.architectures or "none",
            bool(choices.architectures),
        ),
        "audience": Row(
            "For",
            listed(target.name for target in choices.machines) or cards,
            bool(choices.machines or choices.gpus),
        ),
        "patches": Row(
            "Patches",
            ", ".join(one.rpartition("/")[2] for one in recipe.patches or choices.patches)
            or "none",
            bool(choices.patches or choices.without_patches),
        ),
        "programs": Row("Programs", ", ".join(recipe.programs), bool(choices.programs)),
        "options": Row(
            "Options",
            " ".join(f"{key}={value}" for key, value in choices.options.items()) or "none",
            bool(choices.options),
        ),
        "name": Row("Name", name or "from the ref", name is not None),
    }


class RecipeList(RowList):
    HELP = """
    Enter edits a row, and Backspace leaves it to llamakiln again. A row that you have
    set is marked with a dot. Left and right step a value that sits between arrows.
    """

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self.border_title = "Recipe"
        self._rows: dict[str, Row] = {}

    def show(self, rows: dict[str, Row]) -> None:
        self._rows, place = rows, self.highlighted or 0
        self.set_options(Option(self._prompt(row), key) for key, row in rows.items())
        self.highlighted = place if rows else None

    def on_resize(self) -> None:
        self.show(self._rows)

    def row_at(self, place: int) -> str:
        return list(self._rows)[place]

    def _prompt(self, row: Row) -> Content:
        room = max(self.content_size.width - _LABEL_WIDTH - 2, 14)
        value = literal(shortened(row.value, room - 4 * row.steps), "bold" * row.overridden)
        value = between_arrows(value) if row.steps else value
        spare = room - value.cell_length - 2
        detail = shortened(row.detail, spare) if spare >= min(len(row.detail), 24) else ""
        label = f"{row.label:<{_LABEL_WIDTH - 1}}{'•' if row.overridden else ' '} "
        return Content.assemble(label, value, literal(f"  {detail}", MUTED))


def edit(tab: "BuildTab", row: str) -> None:
    draft = tab.draft
    if row in _TYPED:
        title, hint, current, read = _TYPED[row]
        tab.ask(
            title,
            lambda typed: tab.show_draft(read(draft, typed)),
            value=current(draft),
            hint=hint,
            check=lambda typed: read(draft, typed),
            path=row == "source",
        )
    elif row == "architectures":
        tab.app.push_screen(ArchitecturesDialog(draft), lambda typed: _set_list(tab, typed))
    elif row == "patches":
        chosen = draft.plan.recipe.patches if draft.plan.recipe else draft.choices.patches
        tab.app.push_screen(PatchesDialog(chosen), lambda ids: _set_patches(tab, chosen, ids))
    elif row == "audience":
        _choose_audience(tab)
    else:
        options = [
            (_judged(draft, label, changes), changes) for label, changes in _tools(draft, row)
        ]
        options.insert(0, (literal("  Let llamakiln choose"), _LEFT_TO_THE_PLANNER[row]))
        tab.app.push_screen(Choose(row.title(), options), lambda changes: _change(tab, changes))


def reset(draft: EditedRecipe, row: str) -> EditedRecipe:
    if row in _TYPED:
        return _TYPED[row].read(draft, "")
    return draft.changed(**_LEFT_TO_THE_PLANNER[row])


def stepped(draft: EditedRecipe, row: str, step: int) -> EditedRecipe:
    drafts = [draft.changed(**changes) for _, changes in _tools(draft, row)]
    if not drafts:
        return draft
    here = next((n for n, other in enumerate(drafts) if _same_tool(draft, other, row)), -1)
    return drafts[(here + step) % len(drafts)]


def _same_tool(draft: EditedRecipe, other: EditedRecipe, row: str) -> bool:
    recipe = draft.plan.recipe
    if row == "compiler":
        cxx = recipe and recipe.host_compiler and str(recipe.host_compiler.cxx)
        return other.choices.host_compiler == (cxx or draft.choices.host_compiler)
    nvcc = recipe and recipe.toolkit and str(recipe.toolkit.nvcc)
    return other.choices.toolkit == (nvcc or draft.choices.toolkit)


def _tools(draft: EditedRecipe, row: str) -> list[tuple[str, Changes]]:
    if row == "compiler":
        return [
            (f"{one.label:<12}{shortened(str(one.cxx), 56)}", {"host_compiler": str(one.cxx)})
            for one in draft.machine.compilers
        ]
    if row != "toolkit":
        return []
    toolkits: list[tuple[str, Changes]] = [
        (f"{one.label:<12}{shortened(str(one.nvcc), 56)}", {"toolkit": str(one.nvcc), "cpu": False})
        for one in draft.machine.toolkits
    ]
    return [*toolkits, ("CPU only", {"toolkit": None, "cpu": True})]


def _judged(draft: EditedRecipe, label: str, changes: Changes) -> Content:
    """The option, and why it would not work."""
    if errors := errors_in(draft.changed(**changes).plan.findings):
        return marked("error", label) + literal(f"\n  {shortened(errors[0].message, 68)}", MUTED)
    return marked("ok", label)


def _change(tab: "BuildTab", changes: Changes | None) -> None:
    if changes is not None:
        tab.show_draft(tab.draft.changed(**changes))


def _set_list(tab: "BuildTab", typed: str | None) -> None:
    if typed is not None:
        _change(tab, {"architectures": typed, "cpu": False} if typed else {"architectures": None})


def _set_patches(tab: "BuildTab", before: tuple[str, ...], ids: tuple[str, ...] | None) -> None:
    if ids is not None:
        dropped = {*before, *tab.draft.choices.without_patches} - set(ids)
        _change(tab, {"patches": ids, "without_patches": sorted(dropped)})


def _choose_audience(tab: "BuildTab") -> None:
    def add_machine() -> None:
        def add(typed: str) -> None:
            machines = (*tab.draft.choices.machines, _read_machine(typed))
            _change(tab, {"machines": machines, "gpus": ()})

        hint = "Make one there with: llamakiln detect --json > machine.json"
        tab.ask(
            "Build for the machine in this file", add, hint=hint, check=_read_machine, path=True
        )

    here = _LEFT_TO_THE_PLANNER["audience"]
    options: list[tuple[str, Changes]] = [("This machine, with all its cards", here)]
    if len(tab.machine.gpus) > 1:
        options += [(f"Only {gpu.label}", here | {"gpus": [gpu.index]}) for gpu in tab.machine.gpus]
    options.append(("Add another machine, from its machine file…", {}))
    tab.choose(
        "Build for", options, lambda picked: _change(tab, picked) if picked else add_machine()
    )


def _read_machine(typed: str) -> Machine:
    return read_machine(user_path(typed))


def _words(typed: str) -> list[str]:
    try:
        return [word for word in shlex.split(typed) if word != "-D"]
    except ValueError as failure:
        raise BadInput("option-invalid", f"{failure}.", "Close the quotation.") from None


def _read_source(draft: EditedRecipe, typed: str) -> EditedRecipe:
    return draft.changed(source=source_from(typed) if typed else None)


def _read_ref(draft: EditedRecipe, typed: str) -> EditedRecipe:
    return draft.changed(source=source_from(draft.source.location, typed or None))


def _read_programs(draft: EditedRecipe, typed: str) -> EditedRecipe:
    names = [name for name in typed.replace(",", " ").split() if name != SERVER]
    changed = draft.changed(programs=names)
    programs_for(changed.choices, Tree())
    return changed


class _Typed(NamedTuple):
    title: str
    hint: str
    current: Callable[[EditedRecipe], str]
    read: Callable[[EditedRecipe, str], EditedRecipe]


_TYPED = {
    "source": _Typed(
        "Source",
        "A git URL, a checkout or an archive. A checkout is copied, and never changed.",
        lambda draft: draft.source.location,
        _read_source,
    ),
    "ref": _Typed(
        "Ref",
        "A tag, branch or commit. Empty: the latest release, or a folder with its edits.",
        lambda draft: draft.source.ref or "",
        _read_ref,
    ),
    "programs": _Typed(
        "Programs beside llama-server",
        "Such as: llama-cli llama-mtmd-cli llama-bench ggml-rpc-server",
        lambda draft: " ".join(draft.choices.programs),
        _read_programs,
    ),
    "options": _Typed(
        "CMake options",
        "Such as: BUILD_SHARED_LIBS=OFF GGML_CUDA_FA_QUANTS=all",
        lambda draft: shlex.join(f"{key}={value}" for key, value in draft.choices.options.items()),
        lambda draft, typed: draft.changed(options=parse_options(_words(typed))),
    ),
    "name": _Typed(
        "Name of the build",
        "Empty: named after the ref and the toolkit.",
        lambda draft: draft.name or "",
        lambda draft, typed: replace(draft, name=check_new_name(typed) if typed else None),
    ),
}
