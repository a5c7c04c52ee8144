"""Lists that are edited in place: settings, a row each, and things to tick."""

from collections.abc import Collection, Sequence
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


class RowList(OptionList):
    BINDINGS = [
        Binding("enter", "select", "Edit", tooltip="Edit this row"),
        Binding("left", "step(-1)", "Step this row down", show=False),
        Binding("right", "step(1)", "Step this row up", show=False),
        Binding("backspace", "reset", "Reset", tooltip="Reset this row", show=False),
    ]

    def edit_row(self, place: int) -> None:
        raise NotImplementedError

    def step_row(self, place: int, by: int) -> None:
        raise NotImplementedError

    def reset_row(self, place: int) -> None:
        raise NotImplementedError

    def on_option_list_option_selected(self, selected: OptionList.OptionSelected) -> None:
        selected.stop()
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


class TickList(OptionList):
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
