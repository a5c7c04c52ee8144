"""Upstream's two lines of tags: stable is vX.Y.Z, made by hand; nightly is bNNNN, made all day."""

import re
from collections.abc import Iterable, Sequence
from typing import get_args

from llamakiln.toolbox.preferences import Line, load_preferences, save_preferences
from llamakiln.toolbox.text import without_credentials
from llamakiln.values import Version

LATEST = "latest"
"""The newest on whichever line was chosen last."""
LINES: tuple[Line, ...] = get_args(Line)

_TAGS = {
    "stable": re.compile(r"v([0-9]{1,9}(\.[0-9]{1,9}){2})"),
    "nightly": re.compile(r"b([0-9]{1,9})"),
}
_ON_GITHUB = re.compile(r"(?i)(?:\w+://)?(?:git@)?(?:www\.)?github\.com[:/](.+)")
_UPSTREAMS = ("ggml-org/llama.cpp", "ggerganov/llama.cpp")
_SQUASHED = re.compile(r"\(#[0-9]+\)$")
_MOST_UNTAGGED = 30  # upstream leaves only commits that change no code without a tag


def newest_tag(tags: Iterable[str], line: Line = "stable") -> str | None:
    """On that line, or on the other where it has none."""
    tags = list(tags)
    for name in sorted(LINES, key=lambda name: name != line):
        if matches := list(filter(None, map(_TAGS[name].fullmatch, tags))):
            return max(matches, key=lambda match: Version.parse(match[1]))[0]
    return None


def build_number(tags: Iterable[str]) -> int | None:
    matches = filter(None, map(_TAGS["nightly"].fullmatch, tags))
    return max((int(match[1]) for match in matches), default=None)


def chosen_line() -> Line:
    return load_preferences().line


def remember(line: Line) -> None:
    if line != chosen_line():
        save_preferences(line=line)


def address_of(url: str) -> str:
    return without_credentials(url).rstrip("/").removesuffix(".git")


def is_fork(url: str, untagged: Sequence[str], last_tagged: str) -> bool:
    """Whether its tags are only inherited. Both are the subjects of commits on its main branch.

    Away from GitHub, only what it holds can tell a fork from a mirror of upstream.
    """
    if on_github := _ON_GITHUB.fullmatch(address_of(url)):
        return on_github[1].lower() not in _UPSTREAMS
    if not untagged:
        return False
    if _SQUASHED.search(last_tagged):
        return len(untagged) > _MOST_UNTAGGED or not all(map(_SQUASHED.search, untagged))
    stands_for_upstream = address_of(load_preferences().source or "") == address_of(url)
    return not stands_for_upstream or len(untagged) > _MOST_UNTAGGED
