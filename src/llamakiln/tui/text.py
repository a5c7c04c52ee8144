"""Text for widgets. Whatever comes from users and programs is shown as it is, never as markup."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.text import Text
from textual.content import Content

from llamakiln.findings import Finding
from llamakiln.findings.finding import MARKS
from llamakiln.toolbox.text import plain
from llamakiln.tui.fixes import with_keys

STYLES = {
    "ok": "$text-success",
    "error": "$text-error",
    "warning": "$text-warning",
    "note": "$text-primary",
}
MUTED = "$foreground 65%"
_GAP, _NARROWEST = 2, 8
_OPTION_NAME = re.compile(r"(?<![^\s'])(--?[A-Za-z][\w-]*=?|[A-Z][A-Z_]+=)")


def literal(value: object, style: str = "") -> Content:
    if isinstance(value, Content):
        return value
    text = plain(str(value)).expandtabs()
    return Content.styled(text, style) if style else Content(text)


def cell(value: object, style: str = "") -> Text:
    """For a DataTable, which cuts Content short. The style is Rich's, such as "dim"."""
    return Text(plain(str(value)).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")


def marked(kind: str, message: object) -> Content:
    """A line that starts with the sign for ok, error, warning or note."""
    return Content.assemble((MARKS[kind], STYLES[kind]), " ", literal(message))


def lines(parts: Iterable[Content]) -> Content:
    return Content("\n").join(parts)


def in_columns(cells: Sequence[str], widths: Sequence[int], room: int) -> Content:
    """A width below zero aligns to the right, and the one of zero takes what is left."""
    rest = max(room - sum(map(abs, widths)) - _GAP * (len(widths) - 1), _NARROWEST)
    shown = (
        literal(text.replace("\n", " ").rjust(-width)).truncate(
            abs(width) or rest, ellipsis=True, pad=True
        )
        for text, width in zip(cells, widths, strict=True)
    )
    return Content(" " * _GAP).join(shown)


def finding_body(finding: Finding) -> Content:
    """What happened, and the evidence."""
    where = f"line {finding.line}: " if finding.line and finding.evidence else ""
    parts = (
        literal(with_tilde(finding.message), "bold" if finding.severity == "error" else ""),
        literal(with_tilde(where + finding.evidence), MUTED),
    )
    return lines(part for part in parts if part)


def finding_text(finding: Finding) -> Content:
    """With what to do, for a place where `f` cannot take it."""
    parts = (finding_body(finding), literal(with_keys(finding.fix, between="\n")))
    return marked(finding.severity, lines(part for part in parts if part))


def progress_bar(fraction: float, width: int) -> Content:
    filled = int(width * min(fraction, 1))
    return Content.assemble(("━" * filled, "$text-accent"), ("─" * (width - filled), MUTED))


def command_text(command: str) -> Content:
    """A shell command whose values stand out from the names of its options and variables."""
    return literal(command).highlight_regex(_OPTION_NAME, style=MUTED)


def with_tilde(value: object) -> str:
    """Paths in the user's home, as they would type them. Not for a text that may be copied."""
    home = re.escape(str(Path.home()).rstrip("/"))
    return re.sub(rf"(?<![^\s(=';:,]){home}(?=/)", "~", str(value)) if home else str(value)


def shortened(text: str, width: int) -> str:
    """Cut in the middle, where a path says least."""
    if len(text) <= width:
        return text
    head = max(width - 1, 0) // 3
    return f"{text[:head]}…{text[len(text) - max(width - 1 - head, 0) :]}"
