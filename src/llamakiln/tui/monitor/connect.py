"""How to use a server, with each part to copy."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import OptionList

from llamakiln.launch.connecting import Connection
from llamakiln.tui.dialogs import Dialog
from llamakiln.tui.text import MUTED, lines, literal
from llamakiln.tui.widgets.lists import Options
from llamakiln.views.connection import addresses, snippets


class _Parts(Options):
    BINDINGS = [Binding("enter", "select", "Copy"), Binding("c", "select", show=False)]


class Connect(Dialog[None]):
    HELP = "The lines for a shell read the API key from its file, so they are safe to show."
    DEFAULT_CLASSES = "wide"
    BINDINGS = [Binding("q", "close", show=False)]

    def __init__(self, connection: Connection) -> None:
        super().__init__(f"Use {connection.name}")
        self._addresses, self._snippets = addresses(connection), snippets(connection)

    def body(self) -> ComposeResult:
        width = max(len(title) for title, _ in self._addresses) + 2
        short = (
            Content.assemble((title.ljust(width), MUTED), literal(text))
            for title, text in self._addresses
        )
        long = (lines([literal(title, MUTED), literal(text)]) for title, text in self._snippets)
        yield _Parts(*short, *(part for one in long for part in (None, one)), compact=True)

    def on_option_list_option_selected(self, chosen: OptionList.OptionSelected) -> None:
        title, text = [*self._addresses, *self._snippets][chosen.option_index]
        self.copy(text, f"{title}: copied")
