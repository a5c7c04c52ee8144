"""Help for whatever has the focus, and the list of what can be done there."""

from textwrap import dedent

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from llamakiln.tui.dialogs import Choose, Dialog
from llamakiln.tui.keys import Key, active_keys, is_ours, key_line
from llamakiln.tui.text import MUTED, lines, literal
from llamakiln.tui.widgets.lists import RowList


class HelpScreen(Dialog[None]):
    BINDINGS = [Binding("question_mark,f1,q", "close", show=False)]

    def __init__(self, about: Screen[object]) -> None:
        super().__init__("Help")
        nodes = reversed((about.focused or about).ancestors_with_self)
        self._paragraphs = [
            " ".join(paragraph.split())
            for node in nodes
            if is_ours(type(node))
            for paragraph in dedent(node.HELP or "").split("\n\n")
            if paragraph.strip()
        ]
        self._keys = active_keys(about)
        self._row = about.focused.about if isinstance(about.focused, RowList) else None

    def body(self) -> ComposeResult:
        with VerticalScroll(classes="reading"):
            if self._row:
                yield Static(self._row, classes="paragraph")
            with Container(id="help-columns"):
                yield Static(lines(self._key_lines()), id="help-keys")
                yield Static(literal("\n\n".join(self._paragraphs)), id="help-text")

    def _key_lines(self) -> list[Content]:
        here = [key.line for key in self._keys if key.node is not self.app]
        everywhere = [key.line for key in self._keys if key.node is self.app]
        if not everywhere:
            return here
        moving = [
            key_line("1 to 5", "Go to a tab"),
            key_line("tab", "Go to the next pane"),
            key_line("j k", "Move down and up, as the arrows do"),
        ]
        return [*here, Content(), literal("On every tab", MUTED), *moving, *everywhere]


class ActionList(Choose[Key]):
    """Every action of a tab, for the arrows and the mouse. Its own key works here too."""

    BINDINGS = [Binding("space", "close", show=False)]

    def __init__(self, about: Screen[object]) -> None:
        self._keys = [key for key in active_keys(about) if key.binding.action != "menu"]
        super().__init__("Actions", [(key.line, key) for key in self._keys])

    def on_key(self, pressed: events.Key) -> None:
        for key in self._keys:
            if pressed.key == key.binding.key != "enter":
                pressed.stop()
                pressed.prevent_default()
                self.dismiss(key)
                return
