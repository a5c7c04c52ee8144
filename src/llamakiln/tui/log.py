"""A log of any length. It holds a window of lines, and draws only those in view."""

import re
import threading
from collections import deque
from collections.abc import Iterable

from rich.text import Text
from textual.binding import Binding
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from llamakiln.toolbox.text import plain
from llamakiln.tui.dialogs import Ask
from llamakiln.tui.keys import spare_key
from llamakiln.tui.text import literal

KEPT_LINES = 10_000
LONGEST_LINE = 1_000
_FLUSH_SECONDS = 0.08
_OBJECT_FOLDER = re.compile(r"(?<= object )\S*CMakeFiles/\S*/")
"""It would push the name of the file that is compiled out of a narrow window."""

_TONES = (
    ("log--error", re.compile(r"\berror\b[: ]|\bError\b|^FAILED|^[0-9.]+ E |\bfatal\b")),
    ("log--warning", re.compile(r"\bwarning\b[: ]|\bWarning\b|^[0-9.]+ W ")),
)


class LogView(ScrollView, can_focus=True):
    HELP = "Scrolling up pauses the log, and End follows it again. The whole log is kept on disk."
    COMPONENT_CLASSES = {"log--error", "log--warning", "log--marked", "log--placeholder"}
    BINDINGS = [
        Binding("slash", "search", "Search", tooltip="Search the log"),
        spare_key("right_square_bracket", "next_match(1)", "Next", "Go to the next match"),
        spare_key("left_square_bracket", "next_match(-1)", "Previous", "Go to the match before"),
        Binding("end", "follow", "Follow the log", show=False),
    ]

    class Fed(Message, bubble=False):
        pass

    def __init__(self, placeholder: str = "", *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.lines: deque[str] = deque(maxlen=KEPT_LINES)
        self.marked: int | None = None
        """The number of the line that a search or a finding points at."""
        self._placeholder = placeholder
        self._count = self._width = self._unread = self._waiting_count = 0
        self._waiting: deque[str] = deque(maxlen=KEPT_LINES)
        self._waiting_lock = threading.Lock()
        self._following = True
        self._wanted = ""

    @property
    def first_number(self) -> int:
        return self._count - len(self.lines) + 1

    def feed(self, lines: Iterable[str]) -> None:
        """Add lines, from any thread. They appear together, a moment later."""
        with self._waiting_lock:
            was_idle = not self._waiting_count
            for line in lines:
                self._waiting.append(line[:LONGEST_LINE])
                self._waiting_count += 1
            if was_idle and self._waiting_count:
                self.post_message(self.Fed())

    def clear(self) -> None:
        self.show_window((1, []))

    def show_window(self, window: tuple[int, list[str]], marked: int | None = None) -> None:
        """Replace everything with what `excerpt` gave, and point at a line."""
        with self._waiting_lock:
            self._waiting = deque(window[1], maxlen=KEPT_LINES)
            self._waiting_count = len(window[1])
        self.lines.clear()
        self._count, self._width, self._unread = window[0] - 1, 0, 0
        self.marked, self._following = None, marked is None
        self._flush()
        if marked:
            self.call_after_refresh(self.jump_to, marked)

    def jump_to(self, number: int) -> None:
        self._flush()
        self.marked, self._following, self._unread = number, False, 0
        row = number - self.first_number
        self.scroll_to(0, max(row - self.size.height // 3, 0), animate=False, immediate=True)
        self._show_pause()
        self.refresh()

    def on_log_view_fed(self) -> None:
        self.set_timer(_FLUSH_SECONDS, self._flush)

    def on_resize(self) -> None:
        if self._following:
            self.action_follow()

    def _flush(self) -> None:
        with self._waiting_lock:
            arrived, count = self._waiting, self._waiting_count
            self._waiting, self._waiting_count = deque(maxlen=KEPT_LINES), 0
        first = self.first_number
        self.lines.extend(arrived)
        self._count += count
        self._width = max(self._width, *map(len, arrived), 0)
        self.virtual_size = Size(self._width, len(self.lines))
        if self._following:
            self.action_follow()
        else:
            self._unread += count
            self.scroll_to(y=self.scroll_y - (self.first_number - first), animate=False)
            self._show_pause()
        self.refresh()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if new_value >= self.max_scroll_y and new_value > old_value:
            self._following, self._unread = True, 0
        elif new_value < min(old_value, self.max_scroll_y):
            self._following = False
        self._show_pause()

    def _show_pause(self) -> None:
        unread = f"{self._unread:,} new lines · " if self._unread else ""
        paused = not self._following and self.scroll_y < self.max_scroll_y
        subtitle = f"{unread}End follows" if paused else ""
        if subtitle != (self.border_subtitle or ""):
            self.border_subtitle = literal(subtitle)

    def action_follow(self) -> None:
        self._following, self._unread = True, 0
        self.scroll_end(animate=False, immediate=True, x_axis=False)

    def action_search(self) -> None:
        def search(text: str | None) -> None:
            if text:
                self._wanted, self.marked = text.lower(), None
                self.focus()
                self.action_next_match(1)

        hint = "Then ] goes to the next match, and [ to the one before."
        self.app.push_screen(Ask("Search the log", self._wanted, hint), search)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_match" or bool(self._wanted)

    def action_next_match(self, step: int) -> None:
        numbered = enumerate(self.lines, self.first_number)
        matches = [number for number, line in numbered if self._wanted in line.lower()][::step]
        if not matches:
            return self.notify(f"No line holds {self._wanted!r}.", markup=False)
        beyond = (number for number in matches if (number - (self.marked or 0)) * step > 0)
        return self.jump_to(next(beyond, matches[0]))

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        text = self._styled(top + y)
        strip = Strip(text.render(self.app.console), text.cell_len).apply_style(self.rich_style)
        return strip.crop_extend(left, left + self.size.width, self.rich_style)

    def _styled(self, row: int) -> Text:
        if row >= len(self.lines):
            text = Text(self._placeholder if row == 0 else "")
            text.stylize(self.get_component_rich_style("log--placeholder"))
            return text
        line = plain(self.lines[row]).expandtabs()
        text = Text(_OBJECT_FOLDER.sub("…/", line, 1) if len(line) > self.size.width else line)
        tone = next((name for name, pattern in _TONES if pattern.search(text.plain)), None)
        if row + self.first_number == self.marked:
            tone = "log--marked"
        if tone:
            text.stylize(self.get_component_rich_style(tone))
        if self._wanted:
            text.highlight_words([self._wanted], "underline", case_sensitive=False)
        return text
