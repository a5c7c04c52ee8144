"""A fix as the tab and the key that make it."""

from typing import NamedTuple

from llamakiln.findings.fix import Action, Fix
from llamakiln.tui.tab_bar import TABS


class Place(NamedTuple):
    tab: str
    """Empty for a key that works everywhere."""
    key: str = ""
    """Empty where the tab itself is the answer."""


PLACES: dict[Action, Place] = {
    "detect": Place("machine", "f5"),
    "write-machine-file": Place("machine", "E"),
    "plan": Place("compile"),
    "build": Place("compile"),
    "add-kernels": Place("launch", "b"),
    "fetch": Place("compile"),
    "fetch-runtime": Place("builds", "g"),
    "list-toolchains": Place("machine", "delete"),
    "list-builds": Place("builds"),
    "use-build": Place("builds"),
    "remove-build": Place("builds", "delete"),
    "prune": Place("builds", "P"),
    "adopt": Place("builds", "a"),
    "export-build": Place("builds", "E"),
    "inspect": Place("builds", "W"),
    "verify": Place("builds", "v"),
    "upgrade": Place("builds", "U"),
    "bisect": Place("builds", "B"),
    "compare": Place("builds", "C"),
    "list-models": Place("launch", "n"),
    "get-model": Place("launch", "g"),
    "list-profiles": Place("launch"),
    "list-starters": Place("launch", "n"),
    "new-profile": Place("launch", "n"),
    "import-running": Place("launch", "i"),
    "edit-profile": Place("launch"),
    "remove-profile": Place("launch", "delete"),
    "make-key": Place("launch", "K"),
    "fit": Place("launch", "F"),
    "tune": Place("launch", "T"),
    "export-profile": Place("launch", "E"),
    "list-groups": Place("launch"),
    "show-group": Place("launch"),
    "edit-group": Place("launch"),
    "remove-group": Place("launch", "delete"),
    "make-group-key": Place("launch", "K"),
    "autostart": Place("launch", "A"),
    "no-autostart": Place("launch", "A"),
    "run": Place("launch", "l"),
    "restart": Place("launch", "r"),
    "stop": Place("launch", "x"),
    "list-servers": Place("monitor", "S"),
    "monitor": Place("monitor"),
    "read-log": Place("monitor", "o"),
    "explain-profile": Place("monitor", "e"),
    "explain-kernel-log": Place("", "f2"),
    "explain-end-of-log": Place("", "f2"),
    "report": Place("", "f3"),
}
RECIPE_ROWS = {"arch": "architectures", "target": "targets", "source": "source", "patch": "patches"}
"""The row of the recipe that stands for the option which a retry would add."""
BY_DETAIL: dict[tuple[Action | None, str], Place] = {
    ("monitor", "let_sleep"): Place("monitor", "Z"),
    ("run", "build"): Place("monitor", "R"),
    ("run", "replace"): Place("launch", "w"),
    ("retry", "api_key_file"): Place("monitor", "K"),
    **{("retry", name): Place("compile") for name in (*RECIPE_ROWS, "toolkit")},
}


def place_of(fix: Fix) -> Place | None:
    """None for a retry whose question the app asks by itself."""
    for name, _ in fix.details:
        if (fix.action, name) in BY_DETAIL:
            return BY_DETAIL[fix.action, name]
    return PLACES.get(fix.action) if fix.action else None


def is_a_key(fix: Fix) -> bool:
    """A command that only the user can run is copied."""
    return bool(place_of(fix) or fix.command)


def choices_shown(fix: Fix) -> list[Fix]:
    """A second choice that only the command line has is left out."""
    return [one for one in fix.choices if one and (one is fix or is_a_key(one) or not one.action)]


def keys_for(place: Place) -> str:
    """As in "3, then P"."""
    tab, key = place
    number = str(TABS.index(tab) + 1) if tab else ""
    return ", then ".join(filter(None, [number, key if len(key) == 1 else key.title()]))


def with_keys(fix: Fix, between: str = " ") -> str:
    """For a passing message, or a dialog that takes typing: the keys that lead to each choice."""
    sentences = []
    for choice in choices_shown(fix):
        if place := place_of(choice):
            sentences.append(f"{choice.text.removesuffix('.')}: press {keys_for(place)}.")
        else:
            sentences.append(choice.sentence)
    return between.join(sentences)
