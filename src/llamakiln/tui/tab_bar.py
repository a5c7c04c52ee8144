"""Which tabs there are, and the bar that names them."""

from __future__ import annotations

from textual.content import Content
from textual.reactive import reactive
from textual.style import Style
from textual.widget import Widget

TABS = ("machine", "compile", "builds", "launch", "monitor")


class TabBar(Widget):
    ALLOW_SELECT = False

    active = reactive("")

    def __init__(self, active: str) -> None:
        super().__init__()
        self.set_reactive(TabBar.active, active)
        self.auto_links = False
        self._statuses: dict[str, str] = {}

    def set_status(self, key: str, text: str) -> None:
        if self._statuses.get(key, "") != text:
            self._statuses[key] = text
            self.refresh()

    def render(self) -> Content:
        bar = Content("").join(self._label(number, name) for number, name in enumerate(TABS, 1))
        room = max(self.size.width - bar.cell_length - 2, 0)
        # What is under way comes before the servers, which are always there.
        statuses = sorted(self._statuses.items(), key=lambda status: status[0] == "servers")
        status = Content("  ".join(text for _, text in statuses if text))
        status = status.truncate(room, ellipsis=True).stylize("dim")
        return bar + " " * (room - status.cell_length + 1) + status

    def _label(self, number: int, name: str) -> Content:
        if name == self.active:
            label = Content.styled(f"[{number} {name.title()}]", "bold $text-accent")
        else:
            label = Content.assemble((f" {number} ", "dim"), f"{name.title()} ")
        return label.stylize(Style.from_meta({"@click": f"app.tab('{name}')"}))
