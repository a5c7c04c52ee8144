"""Everything that is on the screen while a server is watched, and how it shares the room."""

import math
import threading
import time
from functools import partial

from textual.app import ComposeResult
from textual.containers import Container, Vertical, VerticalScroll
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Static

from llamakiln.findings import Finding
from llamakiln.monitor.sample import Sample
from llamakiln.server.client import Answer
from llamakiln.tui.log import LogView
from llamakiln.tui.monitor import charts, tables
from llamakiln.tui.monitor.charts import figure_rows
from llamakiln.tui.monitor.session import Session
from llamakiln.tui.text import literal
from llamakiln.tui.widgets.charts import columns_in
from llamakiln.tui.widgets.findings import Entry, FindingsView
from llamakiln.tui.widgets.panel import Panel
from llamakiln.views.monitor import describe_answer

_BATCH_SECONDS = 0.1

_BORDER = 2
_LEAST_CHARTS, _LEAST_BOTTOM, _ROOM_FOR_FIGURES = 5, 4, 26


class AnswerView(VerticalScroll, can_focus=False):
    class Grew(Message, bubble=False):
        pass

    def __init__(self) -> None:
        self._text = Static(markup=False)
        super().__init__(self._text, id="answer", classes="pane")
        self.cancel = threading.Event()
        self._pieces: list[str] = []
        self._prompt, self._began = "", 0.0
        self._first: float | None = None
        self._due = self._over = False

    def begin(self, prompt: str) -> threading.Event:
        """Drops the answer before, and gives the event that cancels this one."""
        self.cancel.set()
        self.cancel, self._pieces = threading.Event(), []
        self._began, self._first, self._over = time.monotonic(), None, False
        self._prompt, self.border_title = prompt, literal(prompt)
        self.border_subtitle = "waiting for the first token · Escape cancels"
        self._text.update("")
        return self.cancel

    def add(self, cancel: threading.Event, piece: str) -> None:
        """From any thread."""
        if not cancel.is_set():
            self._first = self._first or time.monotonic() - self._began
            self._pieces.append(piece)
            if not self._due:
                self._due = True
                self.post_message(self.Grew())

    def finish(self, answer: Answer) -> None:
        self._over = True
        self.border_title = literal(f"Escape closes · {self._prompt}")
        self.border_subtitle = literal(describe_answer(answer))

    def on_answer_view_grew(self) -> None:
        self.set_timer(_BATCH_SECONDS, self._show)

    def _show(self) -> None:
        self._due = False
        self._text.update(literal("".join(self._pieces).strip()))
        self.scroll_end(animate=False)
        if self._first and not self._over:
            self.border_subtitle = (
                f"first token after {self._first * 1000:,.0f} ms · Escape cancels"
            )


class Dashboard(Vertical):
    def __init__(self) -> None:
        super().__init__()
        self.step = charts.STEPS[0]
        self.log_view = LogView("This server's log cannot be read from here.", id="server-log")
        self.answer = AnswerView()
        self._headline = Panel(id="headline")
        self._findings = FindingsView(id="concerns")
        self._figures = Panel(id="figures")
        self._charts = Panel("Activity", id="charts")
        self._slots = Panel("Slots", id="slots")
        self._cards = Panel("Cards", id="cards")
        self._requests = Panel("Requests", id="requests")
        self._bottom = Container(id="bottom")
        self._latest: tuple[Session, Sample, list[Entry]] | None = None

    def compose(self) -> ComposeResult:
        yield self._headline
        yield self._findings
        yield self._figures
        yield self._charts
        yield self._slots
        yield self._cards
        with self._bottom:
            yield self._requests
            self.log_view.border_title = "Log"
            yield self.log_view.add_class("pane")
            yield self.answer

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        if self._latest:
            self.show(*self._latest)

    def zoom_to_show(self, seconds: float) -> None:
        """The closest zoom that still shows what happened so long ago."""
        columns = columns_in(self.app.size.width - 4) * 0.8
        self.step = next((one for one in charts.STEPS if one * columns > seconds), charts.STEPS[0])

    def enlarge(self, pane: str) -> None:
        """Give the log, the requests or the answer the room of the slots and the cards."""
        for name in ("log", "requests", "answer"):
            self.set_class(name == pane, f"-{name}")
        self.set_class(bool(pane), "-enlarged")
        if pane != "answer":
            self.answer.cancel.set()
        self.redraw()

    def show(self, session: Session, sample: Sample, offers: list[Entry]) -> None:
        self._latest = session, sample, offers
        self._headline.draw(
            lambda width, _: [tables.headline(session.endpoint, session.server, sample, width)]
        )
        self._findings.show([*self._entries(sample), *offers])
        self._share_room(sample)
        self._figures.draw(partial(figure_rows, sample))
        self._charts.draw(partial(charts.chart_rows, sample, session.timeline, self.step))
        self._slots.draw(partial(tables.slot_rows, sample))
        self._requests.draw(partial(tables.request_rows, sample))
        if sample.cards:
            self._cards.draw(partial(tables.gpu_rows, sample))
        _subtitle(self._charts, charts.step_words(self.step))
        _subtitle(self._slots, tables.slots_summary(sample))
        _subtitle(self._cards, tables.cards_summary(sample))

    def _entries(self, sample: Sample) -> list[Entry]:
        def entry(finding: Finding) -> Entry:
            # The keys for a failure's fixes stand together, below its findings.
            brief = sample.state == "down" and finding is not sample.findings[0]
            cramped = self.screen.has_class("-short") and len(sample.findings) > 2
            return finding.replace(evidence="", fix="" if brief or cramped else finding.fix)

        def is_said_elsewhere(found: Finding) -> bool:
            return found.cause == "last-good-build" or found.message.endswith(": stopped.")

        return [entry(found) for found in sample.findings if not is_said_elsewhere(found)]

    def _share_room(self, sample: Sample) -> None:
        """The cards come first, then the slots; the log gives way when there is too little."""
        width, height = self.size
        room = height - 1 - self._findings.get_content_height(self.size, self.size, width - 2)
        enlarged, down = self.has_class("-enlarged"), sample.state == "down"
        cards = len(sample.cards) + 1 + _BORDER if sample.cards and not enlarged else 0
        count = max(len(sample.slots), 1)
        wanted = math.ceil(count / tables.slot_columns(count, width - 4))
        slots = 0 if enlarged or down else min(wanted, max(height // 8, 1)) + _BORDER
        if room - cards - slots < _LEAST_CHARTS:
            slots = min(slots, 1 + _BORDER)
            cards = min(cards, max(room - slots - _LEAST_CHARTS, 2 + _BORDER))
        for panel, rows in ((self._slots, slots), (self._cards, cards)):
            _display(panel, rows > 0)
            if rows and rows != panel.outer_size.height:
                panel.styles.height = rows
        self.set_class(room - cards - slots >= _ROOM_FOR_FIGURES, "-roomy")
        _display(self._bottom, enlarged or room - cards - slots >= _LEAST_CHARTS + _LEAST_BOTTOM)


def _display(widget: Widget, shown: bool) -> None:
    if widget.display != shown:
        widget.display = shown


def _subtitle(widget: Widget, text: str) -> None:
    # Setting it repaints the whole widget, even when it is the same.
    if (widget.border_subtitle or "") != text:
        widget.border_subtitle = literal(text)
