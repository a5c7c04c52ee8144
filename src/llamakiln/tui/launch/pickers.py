"""Choosing a profile's model files and its cards."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Static

from llamakiln.findings import Finding
from llamakiln.machine.model import Gpu
from llamakiln.models.library import Library, add_folder, find_models, is_repository, with_projector
from llamakiln.models.model import Model, read_model
from llamakiln.store.abilities import known_to
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import MIB, listed, size
from llamakiln.tui.dialogs import Ask, Dialog, Narrowing
from llamakiln.tui.text import MUTED, finding_text, lines, literal, marked, shortened, with_tilde
from llamakiln.tui.widgets.line import Line
from llamakiln.tui.widgets.lists import OrderedPicks
from llamakiln.views.memory import tokens

_FACTS_WIDTH = 43

_LONGEST_NAME = 42


class ModelPicker(Narrowing[Model | str]):
    """Gives a model on this machine, or the name of a repository."""

    DEFAULT_CLASSES = "large"
    HELP = """
        Type to narrow the list. Enter also takes the path of a GGUF file, the path of a folder to
        search from now on, or a Hugging Face repository as owner/name:QUANT, which the server
        downloads at launch. ✗ marks an architecture that the profile's build does not know.
        """
    BINDINGS = [Binding("ctrl+o", "add_folder", "Add a folder")]

    def __init__(self, title: str, build: Build | None, *, projectors: bool = False) -> None:
        hint = "Type to search, or a path" + ("" if projectors else ", or owner/repository:QUANT")
        super().__init__(title, Line(usual=hint, path=True))
        self._build, self._projectors = build, projectors
        self._library = Library((), (), {}, ())
        self._known: dict[str, bool | None] = {}
        self._listed: list[Model | Finding] = []
        self._detail = Static("Looking for models…", id="complaint")

    def body(self) -> ComposeResult:
        yield from (self.line, self.options, self._detail)

    def on_mount(self) -> None:
        self._search_again()

    def _search_again(self, _added: object = None) -> None:
        self.work(self._search, self._found, self.complain)

    def _search(self) -> Library:
        library = find_models()
        self._known = known_to(self._build, library.models)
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
        self.options.set_options(self._line(text, entry) for text, entry in matching)
        self.options.highlighted = 0 if matching else None
        if not matching:
            self._detail.update(literal(self._nothing(), MUTED))

    def _nothing(self) -> str:
        if typed := self.line.value.strip():
            what = "Hugging Face repository" if self._is_repository(typed) else "path"
            return f"Nothing here matches. Enter takes it as a {what}."
        folders = listed(map(with_tilde, self._library.folders), "or")
        return f"None found. Type a path, or press ctrl+o to add a folder.\nSearched: {folders}"

    def _line(self, text: str, entry: Model | Finding) -> Content:
        if isinstance(entry, Finding):
            return marked("error", literal(f"{text.rpartition('/')[2]}  cannot be used", MUTED))
        room = max(self.options.size.width - _FACTS_WIDTH, 12)
        context = tokens(entry.trained_context) if entry.trained_context else ""
        kind = {True: "ok", False: "error", None: "note"}[self._known.get(entry.architecture)]
        return Content.assemble(
            literal(entry.stem).truncate(room, ellipsis=True, pad=True),
            f" {entry.quantisation:<9} {size(entry.size_bytes):>9} {context:>5} ",
            marked(kind, entry.architecture),
        )

    def on_option_list_option_highlighted(self) -> None:
        if isinstance(entry := self._highlighted(), Finding):
            self._detail.update(finding_text(entry))
        elif entry:
            about = [literal(with_tilde(entry.path), MUTED)]
            if entry.projector:
                about.append(literal(f"With the projector {entry.projector.name}", MUTED))
            if self._build and self._known.get(entry.architecture) is False:
                unknown = f"Build {self._build.name} does not know this architecture."
                about.append(marked("error", unknown))
            self._detail.update(lines(about))

    def _highlighted(self) -> Model | Finding | None:
        return None if self.options.highlighted is None else self._listed[self.options.highlighted]

    def on_option_list_option_selected(self) -> None:
        if isinstance(entry := self._highlighted(), Model):
            self.dismiss(entry)

    def _is_repository(self, typed: str) -> bool:
        return not self._projectors and is_repository(typed) and not user_path(typed).exists()

    def on_input_submitted(self) -> None:
        typed = self.line.value.strip().strip("'\"")
        if "/" in typed and user_path(typed).is_dir():
            self.line.value = ""
            self.work(lambda: add_folder(typed), self._search_again, self.complain)
        elif self._listed and not user_path(typed).is_file():
            self.on_option_list_option_selected()
        elif self._is_repository(typed):
            self.dismiss(typed)
        elif typed:
            self.work(
                lambda: with_projector(read_model(user_path(typed))), self._take, self.complain
            )

    def _take(self, model: Model) -> None:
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
