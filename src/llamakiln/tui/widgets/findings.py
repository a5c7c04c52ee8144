"""Lines that start with a sign, wrapped clear of it."""

import itertools
from collections.abc import Iterable, Sequence

from textual.content import Content
from textual.dom import DOMNode
from textual.geometry import Size
from textual.style import Style
from textual.widget import Widget

from llamakiln.findings import Finding, Fix
from llamakiln.tui.fixes import choices_shown, is_a_key
from llamakiln.tui.text import MUTED, finding_body, lines, literal, marked, with_tilde

Entry = Finding | Fix | tuple[str, str | Content]
"""A finding, a fix by itself, or a kind (ok, error, warning or note) with its text."""

_NARROWEST_COLUMN = 16

Step = tuple[str, str]
"""A key, and what it does."""


class FindingsView(Widget):
    """Whatever shows one also has the key `f`, from `Fixing`."""

    def __init__(self, entries: Iterable[Entry] = (), *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.auto_links = False
        self.entries = tuple(entries)

    def show(self, entries: Iterable[Entry]) -> None:
        entries, had_fixes = tuple(entries), bool(self.fixes)
        if entries != self.entries:
            self.entries = entries
            self.refresh(layout=True)
            if bool(self.fixes) != had_fixes and self.is_attached:
                self.refresh_bindings()

    @property
    def fixes(self) -> list[Fix]:
        """Those that the key takes."""
        whole = (one.fix if isinstance(one, Finding) else one for one in self.entries)
        choices = (choice for fix in whole if isinstance(fix, Fix) for choice in fix.choices)
        return list(filter(is_a_key, choices))

    def is_shown_in(self, owner: DOMNode) -> bool:
        within = itertools.takewhile(lambda node: node is not owner, self.ancestors_with_self)
        return all(node.display for node in within)

    def action_fix(self) -> None:
        self.app.simulate_key("f")

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._wrapped(width))

    def render(self) -> Content:
        return lines(self._wrapped(self.size.width))

    def _wrapped(self, width: int) -> list[Content]:
        rows, room = [], max(width - 2, 1)
        for entry in self.entries:
            if isinstance(entry, Fix):
                rows += _fix_rows(entry, width)
            elif isinstance(entry, Finding):
                rows += _hanging(marked(entry.severity, ""), _wrap(finding_body(entry), room))
                rows += [Content("  ") + row for row in _fix_rows(entry.fix, room)]
            else:
                rows += _hanging(marked(entry[0], ""), _wrap(literal(entry[1]), room))
        return [row.rstrip() for row in rows]


def _hanging(sign: Content, rows: Sequence[Content]) -> list[Content]:
    first, *rest = rows
    return [sign + first, *(Content(" " * sign.cell_length) + row for row in rest)]


def _fix_rows(fix: Fix, width: int) -> list[Content]:
    rows = []
    for choice in choices_shown(fix):
        text = literal(with_tilde(choice.text))
        if choice.command:
            text = lines(
                [literal(f"{choice.text.removesuffix('.')}:"), literal(choice.command, "bold")]
            )
            text += literal("  (f copies it)", MUTED)
        if is_a_key(choice):
            key = Content.assemble(("f", "bold $text-accent"), "  ")
            keyed = _hanging(key, text.wrap(max(width - key.cell_length, 1)))
            rows += [row.stylize(Style.from_meta({"@click": "fix"})) for row in keyed]
        else:
            rows += text.wrap(max(width, 1))
    return rows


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
