"""A llama-server command line as a list of options, each with its values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(?:=.*)?", re.DOTALL)
# Free text, which may itself start with a dash.
_TAKES_TEXT = ("--api-key", "-hft", "--hf-token", "-a", "--alias", "-r", "--reverse-prompt")


@dataclass(frozen=True)
class Argument:
    flag: str
    """As llama.cpp looks it up: --ctx_size is --ctx-size. Empty for words before any flag."""
    values: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    """The very words that it was read from, if any."""

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""

    @property
    def words(self) -> tuple[str, ...]:
        return (self.flag, *self.values) if self.flag else self.values

    def __str__(self) -> str:
        return " ".join(self.words)


def arguments_in(words: Sequence[str]) -> list[Argument]:
    """Whatever follows a flag and does not look like one is its value."""
    groups: list[list[str]] = []
    for word in words:
        wanted = bool(groups) and len(groups[-1]) == 1 and groups[-1][0] in _TAKES_TEXT
        is_text = wanted and not word.startswith("--")
        if (_FLAG.fullmatch(word) and not is_text) or not groups:
            groups.append([])
        groups[-1].append(word)
    return [_option(group) for group in groups]


def _option(group: list[str]) -> Argument:
    if not _FLAG.fullmatch(group[0]):
        return Argument("", tuple(group), tuple(group))
    flag, equals, attached = group[0].partition("=")
    flag = flag.replace("_", "-") if flag.startswith("--") else flag
    return Argument(flag, (attached, *group[1:]) if equals else tuple(group[1:]), tuple(group))


def as_written(options: Iterable[Argument]) -> tuple[str, ...]:
    return tuple(word for option in options for word in option.written or option.words)


def last(options: Sequence[Argument], *names: str) -> Argument | None:
    """The one that llama.cpp obeys, where a flag is given several times."""
    return next((option for option in reversed(options) if option.flag in names), None)
