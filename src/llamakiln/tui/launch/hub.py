"""Finding a repository on the hub, and choosing one of its quants."""

import threading
from functools import partial

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.timer import Timer
from textual.widgets import Static

from llamakiln.findings import KilnError
from llamakiln.hub.listing import MAIN, Quant, names_a_repository
from llamakiln.hub.repositories import OUTAGES, Repository, look_up
from llamakiln.hub.search import Found, search
from llamakiln.launch.getting import ModelOrder
from llamakiln.launch.prospects import Conditions, conditions_for
from llamakiln.launch.quants import Recommendation, Row, judged_rows, recommend, rows_of
from llamakiln.machine.model import Machine
from llamakiln.models.repository import is_repository
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import size
from llamakiln.tui.dialogs import Asking, Dialog, Narrowing
from llamakiln.tui.text import MUTED, finding_text, in_columns, lines, literal, marked
from llamakiln.tui.widgets.line import Line
from llamakiln.tui.widgets.lists import CursorInView
from llamakiln.views import hub as describe

_SETTLE_SECONDS = 0.5
_FOUND_WIDTHS = (0, -7, -9, 19)
_QUANT_WIDTHS = (1, 28, -10, -9, -9, -11, 16, 0)
"""At the most."""


def hub_dialog(typed: str, machine: Machine, build: Build | None) -> Dialog[ModelOrder | str]:
    """A repository's quants, or else a search for these words."""
    if "/" in typed:
        return QuantPicker(typed, machine, build)
    return HubSearch(typed, machine, build)


class HubSearch(Narrowing[ModelOrder | str], Asking):
    """Gives what the quants' dialog gives."""

    DEFAULT_CLASSES = "large"
    HELP = """
        Type words to search Hugging Face for GGUF repositories, or paste a name or a link. With
        nothing typed, these are the ones that are popular now and small enough for this machine.
        Where a model would go is a guess from its number of weights. Enter gives the exact figures.
        """

    def __init__(self, typed: str, machine: Machine, build: Build | None) -> None:
        super().__init__("Get a model", Line(typed, "Type to search, or paste a name or a link"))
        self._machine, self._build = machine, build
        self._found: list[Found] = []
        self._found_for: str | None = None
        self._settling: Timer | None = None
        self._headings, self._detail = Static(classes="headings"), Static(id="complaint")

    def body(self) -> ComposeResult:
        yield from (self.line, self._headings, self.options, self._detail)

    def on_mount(self) -> None:
        self._search()

    def on_input_changed(self) -> None:
        self._stop_settling()
        if names_a_repository(self.line.typed):
            self._detail.update(literal("Enter shows its quants.", MUTED))
        elif self.line.typed != self._found_for and self.is_active:
            self._settling = self.set_timer(_SETTLE_SECONDS, self._search)

    def _stop_settling(self) -> None:
        if self._settling:
            self._settling.stop()

    def submit(self) -> None:
        if names_a_repository(self.line.typed):
            self._show_quants(self.line.typed)
        elif self.line.typed == self._found_for:
            super().submit()
        else:
            self._search()

    def _search(self) -> None:
        words = self.line.typed

        def found(repositories: list[Found]) -> None:
            self._found, self._found_for = repositories, words
            self._fill()
            self.options.highlighted = 0 if repositories else None
            about = "The most downloaded first." if words else "Popular now, and small enough."
            nothing = "Nothing was found. Try fewer words, or check their spelling."
            about = f"{about} Enter shows its quants." if repositories else nothing
            self._detail.update(literal(about, MUTED))

        self._stop_settling()
        self._detail.update(literal("Asking the hub…", MUTED))
        self.work(partial(search, words, self._machine), found, self.complain, latest="search")

    def on_resize(self) -> None:
        self.call_after_refresh(self._fill)

    def _fill(self) -> None:
        room, place = self.options.size.width - 2, self.options.highlighted
        self._headings.update(in_columns(describe.FOUND_HEADERS, _FOUND_WIDTHS, room))
        rows = map(describe.found_row, self._found)
        self.options.set_options(in_columns(row, _FOUND_WIDTHS, room) for row in rows)
        self.options.highlighted = place

    def take(self, place: int) -> None:
        self._show_quants(self._found[place].repository)

    def _show_quants(self, typed: str) -> None:
        self._stop_settling()
        self.open(QuantPicker(typed, self._machine, self._build), self.dismiss)


class _Quants(CursorInView):
    BINDINGS = [Binding("enter", "select", "Download")]


class QuantPicker(Dialog[ModelOrder | str]):
    """Gives a quant to download, or owner/name:QUANT for a server to download."""

    DEFAULT_CLASSES = "large"
    HELP = """
        Each row comes from that quant's own header, and is the balanced fit on this machine: its
        context, its tok/s generating and reading a prompt, and what it gives up. ★ is the most
        accurate one that still runs well. ✗ marks an architecture that the build does not know.
        """
    BINDINGS = [
        Binding("a", "draft", "Add draft", tooltip="Take its draft model too, or not"),
        Binding(
            "ctrl+l", "at_launch", "Later, at launch", tooltip="Leave the download to the server"
        ),
        Binding("f5,ctrl+r", "retry", "Refresh", tooltip="Ask the hub again"),
    ]

    def __init__(self, typed: str, machine: Machine, build: Build | None) -> None:
        super().__init__("Quants")
        self._typed, self._machine, self._build = typed, machine, build
        self._repository: Repository | None = None
        self._conditions: Conditions | None = None
        self._rows: dict[Quant, Row] = {}
        self._choice: Recommendation | None = None
        self._failure: KilnError | None = None
        self._with_draft, self._cancel = False, threading.Event()
        self._list = _Quants(compact=True)
        self._headings, self._detail = Static(classes="headings"), Static(id="complaint")

    def body(self) -> ComposeResult:
        yield from (self._headings, self._list, self._detail)

    def on_mount(self) -> None:
        self.action_retry()

    def on_unmount(self) -> None:
        self._cancel.set()

    def action_retry(self) -> None:
        def compare() -> None:
            repository = look_up(self._typed)
            conditions = conditions_for(self._machine, self._build)
            self.call_later(self._listed, repository, conditions, rows_of(repository))
            for row in judged_rows(repository, conditions, self._cancel):
                self.call_later(self._arrived, row)

        self._failure = None
        self._redraw()
        self.work(compare, lambda _: self.call_later(self._compared), self._failed)

    def _listed(self, repository: Repository, conditions: Conditions, rows: list[Row]) -> None:
        self._repository, self._conditions = repository, conditions
        self._rows = {row.quant: row for row in rows}
        self.query_one(".dialog").border_title = literal(repository.name)
        self._list.set_options(Content() for _ in rows)
        self._redraw()
        begun = (row.quant for row in rows if 0 < row.bytes_here < row.quant.size)
        self._go_to(repository.asked_for or next(begun, None))

    def _arrived(self, row: Row) -> None:
        self._rows[row.quant] = row
        self._redraw()

    def _compared(self) -> None:
        self._choice = recommend(list(self._rows.values()))
        self._redraw()
        self._go_to(self._choice.quant)

    def _failed(self, failure: KilnError) -> None:
        self._failure = failure
        self.call_later(self._redraw)

    def _go_to(self, quant: Quant | None) -> None:
        """There is no cursor before, so that an early Enter downloads nothing by chance."""
        if quant and self._list.highlighted is None:
            self._list.highlighted = list(self._rows).index(quant)

    def on_resize(self) -> None:
        self.call_after_refresh(self._redraw)

    def _redraw(self) -> None:
        cells = [describe.quant_row(row, self._choice) for row in self._rows.values()]
        columns = zip(describe.QUANT_HEADERS, *cells, strict=True)
        longest = (max(1, *map(len, column)) for column in columns)
        widths = [
            min(need, abs(most)) * (1 if most > 0 else -1)
            for need, most in zip(longest, _QUANT_WIDTHS, strict=True)
        ]
        room = self._list.size.width - 2
        self._headings.update(in_columns(describe.QUANT_HEADERS, widths, room) if cells else "")
        for place, (row, shown) in enumerate(zip(self._rows.values(), cells, strict=True)):
            line = in_columns(shown, widths, room)
            is_out = row.prospect and not row.prospect.fits
            self._list.replace_option_prompt_at_index(
                place, line.stylize(MUTED) if is_out else line
            )
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        self._detail.update(lines([*self._about_the_row(), *self._about_all()]))
        self.refresh_bindings()

    def _about_the_row(self) -> list[Content]:
        if not (order := self._order()):
            return []
        prospect, missing = self._rows[order.quant].prospect, order.bytes_missing
        if prospect and prospect.problem:
            return [marked("error", prospect.problem.message)]
        action = f"Enter downloads {size(missing)}" if missing else "Enter takes it"
        draft = describe.draft_words(order.quant) if order.quant.draft else ""
        parts = [
            f"{action}.",
            describe.projector_sentence(order.quant),
            draft and f"Press a to {'leave out' if order.with_draft else 'add'} {draft}.",
            describe.prospect_sentence(prospect) if prospect else "",
        ]
        doubt = self._conditions.doubt_about(prospect) if self._conditions and prospect else None
        about = [literal(" ".join(filter(None, parts)))]
        return [*about, marked("error", doubt.message)] if doubt else about

    def _about_all(self) -> list[Content]:
        if self._failure:
            return [finding_text(self._failure.finding)]
        if not (self._repository and self._conditions):
            return [literal("Asking the hub…", MUTED)]
        if not self._choice:
            return [literal("Reading each one's header…", MUTED)]
        kind = "ok" if self._choice.quant else "error"
        about = [marked(kind, describe.recommendation_line(self._choice))]
        if outage := self._repository.outage:
            about.append(marked("warning", outage.message))
        return [*about, literal(describe.basis_line(self._conditions), MUTED)]

    def _order(self) -> ModelOrder | None:
        if not self._repository or self._list.highlighted is None:
            return None
        quant = list(self._rows)[self._list.highlighted]
        return ModelOrder(self._repository, quant, self._with_draft and bool(quant.draft))

    def _name_for_a_server(self) -> str | None:
        if not (order := self._order()):  # with the hub out of reach, what was typed may serve
            is_unknown = self._failure and self._failure.finding.cause in OUTAGES
            return self._typed if is_unknown and is_repository(self._typed) else None
        return order.name if order.quant.tag and order.repository.listing.revision == MAIN else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "draft":
            return bool((order := self._order()) and order.quant.draft)
        if action == "at_launch":
            return bool(self._name_for_a_server())
        return action != "retry" or bool(self._failure)

    def on_option_list_option_selected(self) -> None:
        order = self._order()
        prospect = self._rows[order.quant].prospect if order else None
        if not (prospect and prospect.problem):
            self.dismiss(order)

    def action_draft(self) -> None:
        self._with_draft = not self._with_draft
        self.on_option_list_option_highlighted()

    def action_at_launch(self) -> None:
        self.dismiss(self._name_for_a_server())
