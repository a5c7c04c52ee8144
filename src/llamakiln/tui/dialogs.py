"""Small questions and long answers, over the tab. Escape always backs out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from rich.console import RenderableType
from textual import events
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import Button, OptionList, Static, TextArea

from llamakiln.findings import KilnError
from llamakiln.toolbox.files import user_path, write_new
from llamakiln.toolbox.text import listed
from llamakiln.tui.background import Working, failures_to
from llamakiln.tui.keys import KeyBar, key_line
from llamakiln.tui.text import finding_text, literal
from llamakiln.tui.widgets.line import Line
from llamakiln.tui.widgets.lists import CursorInView, Options

T = TypeVar("T")

_NAMES_IN_VIEW = 16


class Dialog(ModalScreen[T | None], Working, Generic[T]):
    """A titled box. Subclasses fill it in `body`. The class `wide` widens it, `large` fills all."""

    BINDINGS = [
        Binding("escape", "close", "Close"),
        Binding("f1,question_mark", "app.help", show=False),
    ]

    def __init__(self, title: str = "") -> None:
        super().__init__()
        self._title = title

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = literal(self._title)
            yield from self.body()
        yield KeyBar()

    def body(self) -> ComposeResult:
        yield from ()

    def complain(self, failure: KilnError) -> None:
        """For a dialog whose body has a place with the id `complaint`."""
        self.query_one("#complaint", Static).update(finding_text(failure.finding))

    def on_click(self, click: events.Click) -> None:
        # The second half of a double click that opened it must not close it again.
        if click.chain == 1 and self.get_widget_at(*click.screen_offset)[0] is self:
            self.action_close()

    def dismiss(self, result: T | None = None) -> AwaitComplete:
        """Only once: keys or clicks that arrive together may each try to close it."""
        return super().dismiss(result) if self.is_active else AwaitComplete()

    def check_message_enabled(self, message: Message) -> bool:
        """What was typed after its answer must not answer again."""
        is_late_input = isinstance(message, events.Key | Line.Submitted) and not self.is_active
        return not is_late_input and super().check_message_enabled(message)

    def action_close(self) -> None:
        self.dismiss(None)


class Confirm(Dialog[bool]):
    AUTO_FOCUS = "#no"
    BINDINGS = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n", "dismiss(False)", "No"),
        Binding("left,right", "app.focus_next", show=False),
        Binding("up", "scroll_by(-1)", show=False),
        Binding("down", "scroll_by(1)", show=False),
    ]

    def __init__(self, question: str | Content, yes: str = "Yes") -> None:
        super().__init__()
        self._question, self._yes = question, yes

    def body(self) -> ComposeResult:
        with VerticalScroll(classes="question", can_focus=False):
            yield Static(literal(self._question))
        with Horizontal(classes="buttons"):
            yield Button(literal(f"y  {self._yes}"), id="yes", compact=True)
            yield Button("n  No", id="no", compact=True)

    def action_scroll_by(self, rows: int) -> None:
        self.query_one(".question").scroll_relative(y=rows)

    def on_button_pressed(self, pressed: Button.Pressed) -> None:
        self.dismiss(pressed.button.id == "yes")


class Ask(Dialog[str]):
    """A line of text. `check` may raise a KilnError, which is shown while the text stays."""

    def __init__(
        self,
        title: str,
        value: str = "",
        hint: str = "",
        check: Callable[[str], object] | None = None,
        path: bool = False,
        password: bool = False,
    ) -> None:
        super().__init__(title)
        self._hint, self._check = hint, check
        self._input = Line(value, path=path, password=password)

    def body(self) -> ComposeResult:
        if self._hint:
            yield Static(literal(self._hint), classes="hint")
        yield self._input
        yield Static(id="complaint")

    def on_input_submitted(self) -> None:
        with failures_to(self.complain):
            if self._check:
                self._check(self._input.typed)
            self.dismiss(self._input.typed)


class _Choices(Options):
    BINDINGS = [Binding("enter", "select", "Choose")]


class Choose(Dialog[T]):
    """One of a few labelled values."""

    def __init__(self, title: str, choices: Sequence[tuple[str | Content, T]], hint: str = ""):
        super().__init__(title)
        self._choices, self._hint = choices, hint

    def body(self) -> ComposeResult:
        if self._hint:
            yield Static(literal(self._hint), classes="hint")
        yield _Choices(*(literal(label) for label, _ in self._choices), compact=True)

    def on_option_list_option_selected(self, chosen: OptionList.OptionSelected) -> None:
        self.dismiss(self._choices[chosen.option_index][1])


class StopOnQuit(Choose[bool]):
    """True to stop what is running, False to leave it; Escape stays in the app."""

    BINDINGS = [
        Binding("q", "dismiss(False)", "Quit, and leave running"),
        Binding("x", "dismiss(True)", "Stop"),
    ]

    def __init__(self, names: Sequence[str]) -> None:
        them = "it" if len(names) == 1 else "them"
        choices = [
            (key_line("q", f"Leave {them} running: the next start finds {them} again"), False),
            (key_line("x", f"Stop {them}"), True),
        ]
        super().__init__("Quit", choices, f"Still running: {listed(names)}.")


class Narrowing(Dialog[T], Generic[T]):
    """A line to type in above a list, whose cursor the arrows move meanwhile."""

    AUTO_FOCUS = "Input"
    BINDINGS = [
        Binding("up", "move('cursor_up')", show=False),
        Binding("down", "move('cursor_down')", show=False),
        Binding("pageup", "move('page_up')", show=False),
        Binding("pagedown", "move('page_down')", show=False),
    ]

    def __init__(self, title: str, line: Line) -> None:
        super().__init__(title)
        self.line, self.options = line, CursorInView(compact=True)
        self.options.can_focus = False

    def matches(self, text: str) -> bool:
        return all(word in text.casefold() for word in self.line.value.casefold().split())

    def on_input_submitted(self) -> None:
        self.submit()

    def submit(self) -> None:
        """Textual would call a subclass's handler as well as this one's, not instead."""
        self.on_option_list_option_selected()

    def on_option_list_option_selected(self) -> None:
        """By the cursor, since what is typed next changes the list under a message's index."""
        if self.options.highlighted is not None:
            self.take(self.options.highlighted)

    def take(self, place: int) -> None:
        raise NotImplementedError

    async def action_move(self, how: str) -> None:
        await self.options.run_action(how)


class Find(Narrowing[T]):
    """One of many labelled values."""

    def __init__(self, title: str, choices: Sequence[tuple[str | Content, T]]) -> None:
        super().__init__(title, Line(usual="Type a part of its name"))
        self._choices = self._matching = choices

    @staticmethod
    def by_name(title: str, names: Iterable[str]) -> "Find[str]":
        return Find(title, [(name, name) for name in names])

    def body(self) -> ComposeResult:
        yield from (self.line, self.options)

    def on_mount(self) -> None:
        self.offer(self._choices)

    def offer(self, choices: Sequence[tuple[str | Content, T]]) -> None:
        self._choices = choices
        self.options.styles.height = min(len(choices), _NAMES_IN_VIEW)
        self.on_input_changed()

    def on_input_changed(self) -> None:
        self._matching = [one for one in self._choices if self.matches(str(one[0]))]
        self.options.set_options(literal(label) for label, _ in self._matching)
        self.options.highlighted = 0 if self._matching else None

    def take(self, place: int) -> None:
        self.dismiss(self._matching[place][1])


class ShowText(Dialog[None]):
    """Text to read, copy or save. `shown` is a styled form of the same text."""

    DEFAULT_CLASSES = "wide"
    BINDINGS = [
        Binding("c", "copy", "Copy"),
        Binding("s", "save", "Save to a file"),
        Binding("q", "close", show=False),
    ]

    def __init__(
        self,
        title: str,
        text: str,
        shown: Content | RenderableType | None = None,
        *,
        is_script: bool = False,
    ) -> None:
        super().__init__(title)
        self.text, self._shown, self._is_script = text, shown or literal(text), is_script

    def body(self) -> ComposeResult:
        with VerticalScroll(classes="reading"):
            yield Static(self._shown, markup=False)

    def action_copy(self) -> None:
        self.copy(self.text)

    def action_save(self) -> None:
        self.app.push_screen(Ask("Save to a new file", "~/", check=self._save, path=True))

    def _save(self, typed: str) -> None:
        path = user_path(typed)
        write_new(path, self.text.removesuffix("\n") + "\n", executable=self._is_script)
        self.tell(f"Saved {path}")


class TextEditor(Dialog[str]):
    """`check` may raise a KilnError, which is shown while the text stays."""

    DEFAULT_CLASSES = "large"
    BINDINGS = [Binding("ctrl+s", "accept", "Accept")]

    def __init__(self, title: str, text: str, hint: str, check: Callable[[str], object]) -> None:
        super().__init__(title)
        self._text, self._hint, self._check = text, hint, check
        self._area = TextArea(text, show_line_numbers=True, compact=True)
        self._area.cursor_blink = False

    def body(self) -> ComposeResult:
        yield Static(literal(self._hint), classes="hint")
        yield self._area
        yield Static(id="complaint")

    def action_accept(self) -> None:
        with failures_to(self.complain):
            self._check(self._area.text)
            self.dismiss(self._area.text)

    def action_close(self) -> None:
        def answered(agreed: bool | None) -> None:
            if agreed:
                self.dismiss(None)

        if self._area.text == self._text:
            self.dismiss(None)
        else:
            self.app.push_screen(Confirm("Drop what you typed here?", "Drop it"), answered)


class Asking(Working):
    """For a tab or a widget: a question, and what to do with its answer. Escape does nothing."""

    def open(self, dialog: Dialog[T], then: Callable[[T], object] | None = None) -> None:
        def answered(answer: T | None) -> None:
            if then and answer is not None:
                with failures_to(self.report):
                    then(answer)

        self.app.push_screen(dialog, answered)

    def confirm(self, question: str | Content, yes: str, then: Callable[[], object]) -> None:
        self.open(Confirm(question, yes), lambda agreed: agreed and then())

    def ask(self, title: str, then: Callable[[str], object], **ask_options: Any) -> None:
        self.open(Ask(title, **ask_options), then)

    def choose(
        self,
        title: str,
        choices: Sequence[tuple[str | Content, T]],
        then: Callable[[T], object],
        hint: str = "",
    ) -> None:
        self.open(Choose(title, choices, hint), then)
