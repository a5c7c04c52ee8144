"""The Launch tab's panes, its list of profiles, and the figures of the last launch."""

from collections.abc import Mapping

from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList

from llamakiln.fitting.evidence import Measurement
from llamakiln.server.supervisor.records import Server
from llamakiln.tui.launch.unsaved import UnsavedEdits
from llamakiln.tui.text import MUTED, STYLES, lines, literal, shortened
from llamakiln.views.memory import COMPARISON_HEADERS, comparison_rows

_AROUND_A_NAME, _NARROWEST, _WIDEST = 5, 16, 44
_SIGN_STYLES = {"✗": STYLES["error"], "●": STYLES["ok"], "○": STYLES["ok"], " ": ""}

_TAKE_FOCUS = ("checks-pane", "memory-pane", "command-pane")


class Pane(VerticalScroll):
    def __init__(self, *children: Widget, id: str, title: str = "") -> None:
        super().__init__(*children, id=id, classes="pane", can_focus=id in _TAKE_FOCUS)
        self._labels: object = None
        self.label(title)

    def label(self, title: str, subtitle: str | Content = "") -> None:
        """Only on a change, since even the same words would repaint the pane."""
        if self._labels != (title, subtitle):
            self._labels = title, subtitle
            self.border_title, self.border_subtitle = literal(title), subtitle


class ProfileList(OptionList):
    HELP = """
        ● marks what is running, ○ a member of a running group, * unsaved edits and ✗ a file that
        cannot be read. Groups come first, each with the number of its members.
        """
    BINDINGS = [
        Binding("enter", "select", "Edit", tooltip="Go to the profile's settings"),
        Binding("right", "select", show=False),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id, compact=True)
        self.names: list[str] = []
        self._width = _WIDEST
        self._entries: list[tuple[str, str, str, str]] = []

    def fit_within(self, room: int) -> int:
        """Returns its pane's width: enough for the longest name, up to a share of the room."""
        wanted = max((len(one[2] + one[3]) for one in self._entries), default=0) + _AROUND_A_NAME
        width = max(min(wanted, room * 28 // 100, _WIDEST), _NARROWEST)
        if width != self._width:
            self._width = width
            for place, entry in enumerate(self._entries):
                self.replace_option_prompt_at_index(place, self._line(*entry))
        return width

    def _line(self, sign: str, star: str, name: str, count: str) -> Content:
        """Names of one family differ at their ends, so the middle gives way."""
        name = shortened(name, self._width - _AROUND_A_NAME - len(count))
        return Content.assemble((sign, _SIGN_STYLES[sign]), star, literal(name), (count, MUTED))

    def show(self, saved: UnsavedEdits, running: Mapping[str, Server], chosen: str) -> None:
        self.names, unsaved = saved.names, saved.unsaved
        signs = {member: "○" for server in running.values() for member in server.members}
        signs |= dict.fromkeys(running, "●") | dict.fromkeys(saved.broken, "✗")
        counts = {name: f" ({len(group.members)})" for name, group in saved.groups.items()}
        entries = [
            (signs.get(name, " "), "*" if name in unsaved else " ", name, counts.get(name, ""))
            for name in self.names
        ]
        with self.prevent(OptionList.OptionHighlighted):
            if entries != self._entries:
                self._entries = entries
                self.set_options(self._line(*entry) for entry in entries)
            self.highlighted = self.names.index(chosen) if chosen in self.names else None


def comparison(measurement: Measurement) -> Content:
    rows = [COMPARISON_HEADERS, *comparison_rows(measurement.predicted, measurement.actual)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in rows
    )
    return lines([literal(header, MUTED), *map(literal, body)])
