"""A fix as the tab and the key that make it."""

from typing import NamedTuple

from llamakiln.findings.fix import Action, Fix
from llamakiln.tui.tab_bar import TABS


class Place(NamedTuple):
    tab: str
    """Empty for a key that works everywhere."""
    key: str = ""
    """Empty where the tab itself is the answer."""


# A retry has no place: the question that it answers is asked again where it was.
PLACES: dict[Action, Place] = {
    "detect": Place("machine", "r"),
    "write-machine-file": Place("machine", "m"),
    "plan": Place("build"),
    "build": Place("build"),
    "add-kernels": Place("launch", "K"),
    "fetch": Place("build", "f"),
    "fetch-runtime": Place("builds", "f"),
    "list-toolchains": Place("machine", "t"),
    "list-builds": Place("builds"),
    "use-build": Place("builds"),
    "remove-build": Place("builds", "delete"),
    "prune": Place("builds", "p"),
    "adopt": Place("builds", "a"),
    "export-build": Place("builds", "e"),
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
    "make-key": Place("launch", "k"),
    "fit": Place("launch", "f"),
    "tune": Place("launch", "T"),
    "export-profile": Place("launch", "e"),
    "list-groups": Place("launch"),
    "show-group": Place("launch"),
    "edit-group": Place("launch"),
    "remove-group": Place("launch", "delete"),
    "make-group-key": Place("launch", "k"),
    "autostart": Place("launch", "b"),
    "no-autostart": Place("launch", "b"),
    "run": Place("launch", "l"),
    "restart": Place("launch", "r"),
    "stop": Place("launch", "x"),
    "list-servers": Place("monitor", "s"),
    "monitor": Place("monitor"),
    "read-log": Place("monitor", "l"),
    "explain-profile": Place("monitor", "e"),
    "explain-kernel-log": Place("", "f2"),
    "explain-end-of-log": Place("", "f2"),
    "report": Place("", "f3"),
}
_BY_DETAIL = {
    "let_sleep": Place("monitor", "z"),
    "build": Place("monitor", "b"),
    "replace": Place("launch", "w"),
}


def place_of(fix: Fix) -> Place | None:
    if fix.action in ("run", "monitor"):
        for name, _ in fix.details:
            if name in _BY_DETAIL:
                return _BY_DETAIL[name]
    return PLACES.get(fix.action) if fix.action else None


def keys_for(place: Place) -> str:
    """As in "3, then p"."""
    tab, key = place
    number = str(TABS.index(tab) + 1) if tab else ""
    if place == PLACES["fetch"]:  # it is offered on two tabs, and both have the key
        number = ""
    return ", then ".join(filter(None, [number, key if len(key) == 1 else key.title()]))


def with_keys(fix: Fix, between: str = " ") -> str:
    """Its choices, each with its keys. A second choice that the app cannot take is left out."""
    sentences = []
    for choice in fix.choices:
        if place := place_of(choice):
            sentences.append(f"{choice.text.removesuffix('.')}: press {keys_for(place)}.")
        elif choice is fix or not choice.action:
            sentences.append(choice.text)
    return between.join(sentences)
