"""Lines that start with a sign, wrapped clear of it."""

from collections.abc import Iterable, Sequence

from textual.content import Content
from textual.geometry import Size
from textual.style import Style
from textual.widget import Widget

from llamakiln.findings import Finding
from llamakiln.tui.text import finding_body, lines, literal, marked

Entry = Finding | tuple[str, str | Content]
"""A finding, or a kind (ok, error, warning or note) with its text."""

_NARROWEST_COLUMN = 16

Step = tuple[str, str]
"""A key, and what it does."""


class FindingsView(Widget):
    def __init__(self, entries: Iterable[Entry] = (), *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.entries = tuple(entries)

    def show(self, entries: Iterable[Entry]) -> None:
        entries = tuple(entries)
        if entries != self.entries:
            self.entries = entries
            self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._wrapped(width))

    def render(self) -> Content:
        return lines(self._wrapped(self.size.width))

    def _wrapped(self, width: int) -> list[Content]:
        rows = []
        for entry in self.entries:
            kind, text = (
                (entry.severity, finding_body(entry)) if isinstance(entry, Finding) else entry
            )
            first, *rest = _wrap(literal(text), max(width - 2, 1))
            rows += [marked(kind, first), *(Content("  ") + row for row in rest)]
        return [row.rstrip() for row in rows]


def _wrap(text: Content, width: int) -> list[Content]:
    """A line in columns, set apart by two spaces, goes on under its last column if that is wide."""
    last = text.plain.rfind("  ") + 2
    if last < 2 or "\n" in text.plain or width - last < _NARROWEST_COLUMN:
        return text.wrap(width)
    first, *rest = text[last:].wrap(width - last)
    return [text[:last] + first, *(Content(" " * last) + row for row in rest)]


class EmptyState(Widget):
    ALLOW_SELECT = False

    def __init__(self, reason: str, steps: Sequence[Step]) -> None:
        super().__init__()
        self.auto_links = False
        self._reason, self._steps = reason, steps

    def show(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.refresh(layout=True)

    def render(self) -> Content:
        shown = [literal(self._reason, "bold"), Content()]
        for key, title in self._steps:
            step = Content.assemble((key, "bold $text-accent"), "  ", literal(title))
            shown.append(step.stylize(Style.from_meta({"@click": f"press({key!r})"})))
        return lines(shown)

    def action_press(self, key: str) -> None:
        self.app.simulate_key(key)
