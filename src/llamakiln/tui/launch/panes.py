"""The Launch tab's panes, its list of profiles, and the figures of the last launch."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget
from textual.widgets import OptionList

from llamakiln.fitting.evidence import Measurement
from llamakiln.profiles.profile import Profile
from llamakiln.server.supervisor.records import Server
from llamakiln.tui.launch.unsaved import UnsavedEdits
from llamakiln.tui.text import MUTED, STYLES, lines, literal, shortened
from llamakiln.tui.widgets.lists import Options
from llamakiln.views.memory import COMPARISON_HEADERS, comparison_rows

_AROUND_A_NAME, _NARROWEST, _WIDEST = 5, 16, 44
_AROUND_THE_LIST = 18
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


class _Entry(NamedTuple):
    sign: str
    is_edited: bool
    name: str
    members: str
    summary: str

    def width(self, with_summary: bool) -> int:
        return max(len(self.name + self.members), (len(self.summary) + 2) * with_summary)

    def content(self, width: int, with_summary: bool) -> Content:
        """Names of one family differ at their ends, so the middle gives way."""
        room = width - _AROUND_A_NAME
        line = Content.assemble(
            (self.sign, _SIGN_STYLES[self.sign]),
            "*" if self.is_edited else " ",
            literal(shortened(self.name, room - len(self.members))),
            (self.members, MUTED),
        )
        summary = literal(f"  └ {shortened(self.summary, room - 2)}", MUTED)
        return lines([line, summary]) if with_summary else line


class ProfileList(Options):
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
        self._entries: list[_Entry] = []
        self._shape = _WIDEST, False

    def fit_within(self, room: Size) -> int:
        """Returns its pane's width: enough for the longest name, up to a share of the room."""
        has_summaries = room.height - _AROUND_THE_LIST >= 2 * max(len(self._entries), 8)
        longest = max((one.width(has_summaries) for one in self._entries), default=0)
        width = max(min(longest + _AROUND_A_NAME, room.width * 28 // 100, _WIDEST), _NARROWEST)
        if (width, has_summaries) != self._shape:
            self._shape = width, has_summaries
            for place, entry in enumerate(self._entries):
                self.replace_option_prompt_at_index(place, entry.content(*self._shape))
        return width

    def show(self, saved: UnsavedEdits, running: Mapping[str, Server], chosen: str) -> None:
        self.names, unsaved = saved.names, saved.unsaved
        signs = {member: "○" for server in running.values() for member in server.members}
        signs |= dict.fromkeys(running, "●") | dict.fromkeys(saved.broken, "✗")
        counts = {name: f" ({len(group.members)})" for name, group in saved.groups.items()}
        summaries = {name: ", ".join(group.members) for name, group in saved.groups.items()}
        summaries |= {name: _model_of(profile) for name, profile in saved.saved.items()}
        entries = [
            _Entry(
                signs.get(name, " "),
                name in unsaved,
                name,
                counts.get(name, ""),
                summaries.get(name, "cannot be read"),
            )
            for name in self.names
        ]
        with self.prevent(OptionList.OptionHighlighted):
            if entries != self._entries:
                self._entries = entries
                self.set_options(entry.content(*self._shape) for entry in entries)
            self.highlighted = self.names.index(chosen) if chosen in self.names else None


def _model_of(profile: Profile) -> str:
    return Path(profile.model).name.removesuffix(".gguf") if profile.model else profile.hf or ""


def comparison(measurement: Measurement) -> Content:
    rows = [COMPARISON_HEADERS, *comparison_rows(measurement.predicted, measurement.actual)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in rows
    )
    return lines([literal(header, MUTED), *map(literal, body)])
