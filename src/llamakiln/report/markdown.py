"""The parts of a report. Whatever text they hold stays text, and stays inside them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from llamakiln.toolbox.text import plain

Scrub = Callable[[str], str]

# Also what GitHub would turn into a mention, a link to an issue, or a formula.
_SPECIAL = re.compile(r"[\\`*\[\]<>|~$&]|(?<!\w)_|_(?!\w)")
_REFERENCE = re.compile(r"([@#])(?=\w)")


def _inline(text: str, scrub: Scrub) -> str:
    escaped = _SPECIAL.sub(r"\\\g<0>", " ".join(scrub(plain(text)).split()))
    return _REFERENCE.sub("\\1\N{WORD JOINER}", escaped)


@dataclass(frozen=True)
class Paragraph:
    text: str

    def markdown(self, scrub: Scrub) -> str:
        return re.sub(r"^[#+=-]", r"\\\g<0>", _inline(self.text, scrub))


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "text"

    def markdown(self, scrub: Scrub) -> str:
        text = scrub(plain(self.text)).strip("\n")
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
        return f"{fence}{self.language}\n{text}\n{fence}"


@dataclass(frozen=True)
class MarkdownTable:
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]

    def markdown(self, scrub: Scrub) -> str:
        cells = [[_inline(str(cell), scrub) for cell in row] for row in (self.headers, *self.rows)]
        cells.insert(1, ["---"] * len(self.headers))
        return "\n".join(f"| {' | '.join(row)} |" for row in cells)


@dataclass(frozen=True)
class Facts:
    """Named values as a list. Empty ones are left out."""

    values: dict[str, str]

    def markdown(self, scrub: Scrub) -> str:
        named = ((name, value) for name, value in self.values.items() if value)
        return "\n".join(f"- **{name}:** {_inline(value, scrub)}" for name, value in named)


Part = Paragraph | Code | MarkdownTable | Facts


def section(title: str, parts: Iterable[Part], scrub: Scrub) -> str:
    """Nothing at all when there are no parts."""
    body = list(filter(None, (part.markdown(scrub) for part in parts)))
    return "\n\n".join([f"### {title}", *body]) if body else ""
