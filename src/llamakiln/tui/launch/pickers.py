"""Choosing a profile's model files and its cards."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Static

from llamakiln.findings import Finding
from llamakiln.hub.listing import is_link, names_a_repository
from llamakiln.launch.getting import ModelOrder
from llamakiln.launch.prospects import Conditions, Prospect, conditions_for
from llamakiln.machine.model import Gpu, Machine
from llamakiln.models.library import Library, add_folder, find_models, with_projector
from llamakiln.models.model import Model, read_model
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import known_to
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import MIB, listed, size, without_credentials
from llamakiln.tui.dialogs import Ask, Asking, Dialog, Narrowing
from llamakiln.tui.launch.hub import hub_dialog
from llamakiln.tui.text import (
    MUTED,
    STYLES,
    finding_text,
    in_columns,
    lines,
    literal,
    marked,
    shortened,
    with_tilde,
)
from llamakiln.tui.widgets.line import Line
from llamakiln.tui.widgets.lists import OrderedPicks
from llamakiln.views import hub as describe

_HEADERS = ("Model", "Quant", "Size", *describe.PROSPECT_HEADERS, "Architecture")
_WIDTHS = (0, 7, -9, -7, -6, 12)
_JUDGED_AROUND = 50
"""Only so many rows on each side of the cursor are fitted, since a library may hold hundreds."""
_LONGEST_NAME = 42


Picked = Model | ModelOrder | str
"""A model on this machine, a quant to download, or a repository for the server to download."""


class ModelPicker(Narrowing[Picked], Asking):
    DEFAULT_CLASSES = "large"
    HELP = """
        Type to narrow the list. Enter also takes the path of a GGUF file, the path of a folder to
        search from now on, or a Hugging Face repository's name or link. The last row searches
        Hugging Face, which is not asked before.

        Context and tok/s are those of the balanced fit on this machine. ✗ marks an architecture
        that the profile's build does not know.
        """
    BINDINGS = [
        Binding("ctrl+g", "search_hub", "Get one", tooltip="Search Hugging Face"),
        Binding("ctrl+o", "add_folder", "Add a folder"),
    ]

    def __init__(
        self, title: str, machine: Machine, build: Build | None, *, projectors: bool = False
    ) -> None:
        hint = "Type to search, or a path" + ("" if projectors else ", or owner/repository:QUANT")
        super().__init__(title, Line(usual=hint, path=True))
        self._machine, self._build, self._projectors = machine, build, projectors
        self._library = Library((), (), {}, ())
        self._known: dict[str, bool | None] = {}
        self._conditions: Conditions | None = None
        self._prospects: dict[Path, Prospect] = {}
        self._is_judging = False
        self._listed: list[Model | Finding] = []
        self._headings = Static(classes="headings")
        self._detail = Static("Looking for models…", id="complaint")

    def body(self) -> ComposeResult:
        yield from (self.line, self._headings, self.options, self._detail)

    def on_mount(self) -> None:
        self._search_again()

    def _search_again(self, _added: object = None) -> None:
        self.work(self._search, self._found, self.complain)

    def _search(self) -> Library:
        library = find_models()
        self._known = known_to(self._build, library.models)
        self._conditions = None if self._projectors else conditions_for(self._machine, self._build)
        return library

    def _found(self, library: Library) -> None:
        self._library = library
        self._fill()

    def on_input_changed(self) -> None:
        self._fill()

    def on_resize(self) -> None:
        self.call_after_refresh(self._fill)

    def _fill(self) -> None:
        library = self._library
        if not library.folders:
            return
        models = library.projectors if self._projectors else library.models
        entries: list[tuple[str, Model | Finding]] = [
            *((f"{m.path} {m.architecture} {m.quantisation}", m) for m in models),
            *((str(path), finding) for path, finding in library.broken.items()),
        ]
        matching = [entry for entry in entries if self.matches(entry[0])]
        self._listed = [entry for _, entry in matching]
        self._headings.update(self._in_columns(_HEADERS) if matching else "")
        rows = [self._line(text, entry) for text, entry in matching]
        self.options.set_options([*rows, *self._hub_row()])
        self.options.highlighted = 0 if self.options.option_count else None
        self.on_option_list_option_highlighted()

    def _hub_row(self) -> list[Content]:
        typed = self._typed
        if self._projectors or self._is_path(typed):
            return []
        if names_a_repository(typed):
            return [literal(f"Show the quants of {without_credentials(typed)}", STYLES["note"])]
        words = f"Search Hugging Face for {typed}" if typed else "Get a model from Hugging Face"
        return [literal(words, STYLES["note"])]

    @property
    def _typed(self) -> str:
        return self.line.typed.strip("'\"")

    def _is_path(self, typed: str) -> bool:
        if names_a_repository(typed):
            return not is_link(typed) and os.path.exists(user_path(typed))  # noqa: PTH110
        return "/" in typed or typed.startswith("~") or typed.lower().endswith(".gguf")

    def _nothing(self) -> str:
        if self._typed:
            as_path = " Enter takes it as a path." if not self._hub_row() else ""
            return f"Nothing here matches.{as_path}"
        folders = listed(map(with_tilde, self._library.folders), "or")
        return f"None found. Type a path, or press ctrl+o to add a folder.\nSearched: {folders}"

    def _in_columns(self, cells: Sequence[str]) -> Content:
        shown = 3 if self._projectors else len(cells)
        return in_columns(cells[:shown], _WIDTHS[:shown], self.options.size.width - 2)

    def _line(self, text: str, entry: Model | Finding) -> Content:
        if isinstance(entry, Finding):
            return marked("error", literal(f"{text.rpartition('/')[2]}  cannot be used", MUTED))
        return self._model_line(entry)

    def _model_line(self, model: Model) -> Content:
        figures = describe.prospect_cells(self._prospects.get(model.path))
        kind = describe.architecture_cell(model.architecture, self._known.get(model.architecture))
        facts = (model.quantisation, size(model.size_bytes))
        return self._in_columns((model.stem, *facts, *figures, kind))

    def _judge_the_nearest(self) -> None:
        conditions, cursor = self._conditions, self.options.highlighted or 0
        distances = {
            abs(place - cursor): entry
            for place, entry in enumerate(self._listed)
            if isinstance(entry, Model) and entry.path not in self._prospects
        }
        if self._is_judging or not conditions or min(distances, default=math.inf) > _JUDGED_AROUND:
            return
        model, self._is_judging = distances[min(distances)], True
        self.work(
            partial(conditions.prospect, model.path, model.projector), partial(self._judged, model)
        )

    def _judged(self, model: Model, prospect: Prospect) -> None:
        self._prospects[model.path], self._is_judging = prospect, False
        if model in self._listed:
            place = self._listed.index(model)
            self.options.replace_option_prompt_at_index(place, self._model_line(model))
        if model == self._highlighted():
            self._describe(model)
        self._judge_the_nearest()

    def on_option_list_option_highlighted(self) -> None:
        if isinstance(entry := self._highlighted(), Finding):
            self._detail.update(finding_text(entry))
        elif entry:
            self._describe(entry)
        else:
            self._detail.update(literal("" if self._listed else self._nothing(), MUTED))
        self._judge_the_nearest()

    def _describe(self, model: Model) -> None:
        about = [literal(with_tilde(model.path), MUTED)]
        if model.projector:
            about.append(literal(f"With the projector {model.projector.name}", MUTED))
        if self._conditions and (prospect := self._prospects.get(model.path)):
            doubt = self._conditions.doubt_about(prospect)
            about += [marked("error", doubt.message)] if doubt else []
            about.append(literal(describe.prospect_sentence(prospect)))
            about.append(literal(describe.basis_line(self._conditions), MUTED))
        self._detail.update(lines(about))

    def _highlighted(self) -> Model | Finding | None:
        """None on the hub's row too."""
        place = self.options.highlighted
        return self._listed[place] if place is not None and place < len(self._listed) else None

    def take(self, place: int) -> None:
        if isinstance(entry := self._highlighted(), Model):
            self.dismiss(entry)
        elif not entry:
            self.action_search_hub()

    def submit(self) -> None:
        typed, path = self._typed, user_path(self._typed)
        if "/" in typed and os.path.isdir(path):  # noqa: PTH112
            self.line.value = ""
            self.work(lambda: add_folder(typed), self._search_again, self.complain)
        elif self.options.option_count and not os.path.isfile(path):  # noqa: PTH113
            super().submit()
        elif typed:
            self.work(lambda: with_projector(read_model(path)), self._take_file, self.complain)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "search_hub" or not self._projectors

    def action_search_hub(self) -> None:
        typed = "" if self._is_path(self._typed) else self._typed
        self.open(hub_dialog(typed, self._machine, self._build), self.dismiss)

    def _take_file(self, model: Model) -> None:
        if model.is_projector != self._projectors:
            kinds = ("a projector", "a model")
            found, wanted = kinds[::-1] if self._projectors else kinds
            self._detail.update(marked("error", f"{model.path.name} is {found}, not {wanted}."))
        else:
            self.dismiss(model)

    def action_add_folder(self) -> None:
        ask = Ask(
            "Add a folder of models", "~/", "It will be searched from now on.", add_folder, True
        )
        self.app.push_screen(ask, self._search_again)


class GpuPicker(Dialog[tuple[str, ...]]):
    def __init__(self, gpus: Sequence[Gpu], chosen: Sequence[str]) -> None:
        super().__init__("Cards")
        labels = {gpu.uuid: _label(gpu) for gpu in gpus}
        used = [uuid for start in chosen for uuid in labels if uuid.startswith(start)]
        order = dict.fromkeys([*used, *labels])
        self._picks = OrderedPicks(order, used or labels, label=labels.__getitem__)

    def body(self) -> ComposeResult:
        yield Static("The split follows this order. Cards are saved by UUID.", classes="hint")
        yield self._picks

    def on_tick_list_accepted(self) -> None:
        if self._picks.ticked:
            self.dismiss(self._picks.in_order)
        else:
            self.tell("Tick at least one card.", "warning")


def _label(gpu: Gpu) -> str:
    free = f"  {size(gpu.free_mib * MIB)} free" if gpu.free_mib is not None else ""
    return f"GPU {gpu.index}  {shortened(gpu.short_name, _LONGEST_NAME)}{free}"
