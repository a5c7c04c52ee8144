"""Lists that are edited in place: settings, a row each, and things to tick."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.message import Message
from textual.style import Style
from textual.widgets import OptionList

from llamakiln.tui.text import literal


def between_arrows(value: Content) -> Content:
    """A value that left and right step, as do clicks on its arrows."""
    less, more = (
        Content(arrow).stylize(Style.from_meta({"step": by}))
        for arrow, by in (("◂ ", -1), (" ▸", 1))
    )
    return Content.assemble(less, value, more)


class Options(OptionList):
    """Textual's list raises on a page key while it is empty, or has yet to be laid out."""

    def action_page_up(self) -> None:
        with contextlib.suppress(KeyError):
            super().action_page_up()  # type: ignore[no-untyped-call]

    def action_page_down(self) -> None:
        with contextlib.suppress(KeyError):
            super().action_page_down()  # type: ignore[no-untyped-call]


class CursorInView(Options):
    """For a list that gives way as the words below it grow."""

    def on_resize(self) -> None:
        self.call_after_refresh(self.scroll_to_highlight)


class RowList(Options):
    BINDINGS = [
        Binding("enter", "select", "Edit", tooltip="Edit this row"),
        Binding("left", "step(-1)", "Step this row down", show=False),
        Binding("right", "step(1)", "Step this row up", show=False),
        Binding("backspace", "reset", "Reset", tooltip="Reset this row", show=False),
    ]

    @property
    def about(self) -> Content:
        """What the row under the cursor is for."""
        if self.highlighted is None:
            return Content()
        title, text = self.explain_row(self.highlighted)
        return Content.assemble(literal(title, "bold $text-accent"), "\n", literal(text))

    def explain_row(self, place: int) -> tuple[str, str]:
        raise NotImplementedError

    def edit_row(self, place: int) -> None:
        raise NotImplementedError

    def step_row(self, place: int, by: int) -> None:
        raise NotImplementedError

    def reset_row(self, place: int) -> None:
        raise NotImplementedError

    def on_option_list_option_selected(self, selected: OptionList.OptionSelected) -> None:
        selected.stop()
        if selected.option_index < self.option_count:  # its rows may have changed since
            self.edit_row(selected.option_index)

    def action_step(self, by: int) -> None:
        if self.highlighted is not None:
            self.step_row(self.highlighted, by)

    def action_reset(self) -> None:
        if self.highlighted is not None:
            self.reset_row(self.highlighted)

    def on_click(self, click: events.Click) -> None:
        meta = click.style.meta
        if "step" in meta:
            click.prevent_default()
            self.highlighted = meta["option"]
            self.action_step(meta["step"])


class TickList(Options):
    """Space or a click toggles. Whoever owns it keeps the ticks, and shows them again."""

    BINDINGS = [Binding("space", "select", "Tick"), Binding("enter", "accept", "Accept")]

    @dataclass
    class Toggled(Message):
        place: int

    class Accepted(Message):
        pass

    def __init__(self) -> None:
        super().__init__(compact=True)

    def show(
        self, labels: Sequence[str], ticked: Collection[int], place: int | None = None
    ) -> None:
        place = self.highlighted or 0 if place is None else place
        rows = (f"[{'x' if n in ticked else ' '}] {label}" for n, label in enumerate(labels))
        self.set_options(map(literal, rows))
        self.highlighted = place if labels else None

    def on_option_list_option_selected(self, selected: OptionList.OptionSelected) -> None:
        selected.stop()
        self.post_message(self.Toggled(selected.option_index))

    def action_accept(self) -> None:
        self.post_message(self.Accepted())


class Picks(TickList):
    """It keeps its own ticks. `one` makes a tick move, where it would otherwise be added."""

    def __init__(
        self,
        names: Iterable[str],
        ticked: Iterable[str] = (),
        *,
        one: bool = False,
        label: Callable[[str], str] = str,
    ):
        super().__init__()
        self.names, self._one, self._label = list(names), one, label
        self.ticked = [name for name in ticked if name in self.names]
        """In the order of ticking."""

    def on_mount(self) -> None:
        self.redraw(self.names.index(self.ticked[0]) if self.ticked else 0)

    def redraw(self, place: int) -> None:
        ticked = [self.names.index(name) for name in self.ticked]
        self.show(list(map(self._label, self.names)), ticked, place)

    def on_tick_list_toggled(self, toggled: TickList.Toggled) -> None:
        name = self.names[toggled.place]
        if self._one:
            self.ticked = [name]
        elif name in self.ticked:
            self.ticked.remove(name)
        else:
            self.ticked.append(name)
        self.redraw(toggled.place)


class OrderedPicks(Picks):
    BINDINGS = [
        Binding("left,shift+up", "move(-1)", "Earlier"),
        Binding("right,shift+down", "move(1)", "Later"),
    ]

    @property
    def in_order(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name in self.ticked)

    def action_move(self, by: int) -> None:
        place = self.highlighted or 0
        if 0 <= place + by < len(self.names):
            self.names.insert(place + by, self.names.pop(place))
            self.redraw(place + by)
