"""A script's variables, including those whose value only running it would tell."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llamakiln.toolbox.text import MIB, size
from llamakiln.transfer.command import unsupported

_LONGEST_VALUE = 1 * MIB
_MARK = "\U0010fffe"  # Unicode sets it aside for uses like this: it is never part of a text
_UNKNOWN = re.compile(f"{_MARK}([0-9a-f]*){_MARK}?")

Elements = dict[str, str]
"""An array by its subscripts. A plain variable is an array with the one element "0"."""


def unknown(reason: str) -> str:
    """Text that stands for a value we cannot know, and carries the reason wherever it goes.

    The reason is in hexadecimal, so that splitting and a second parse leave it whole.
    """
    return f"{_MARK}{reason.encode(errors='replace').hex()}{_MARK}"


def why_unknown(*texts: str) -> str | None:
    for text in texts:
        if found := _UNKNOWN.search(text):
            return bytes.fromhex(found[1]).decode(errors="replace") or "an unknown value"
    return None


def check_length(length: int) -> None:
    if length > _LONGEST_VALUE:
        raise unsupported(f"Its variables expand to over {size(_LONGEST_VALUE)}.")


@dataclass
class Scope:
    inherited: Mapping[str, str]
    """The environment that the script would start in."""
    variables: dict[str, Elements | None] = field(default_factory=dict)
    """None for one that was unset. Elements are replaced, never changed, so copies are cheap."""
    exported: frozenset[str] = frozenset()
    associative: frozenset[str] = frozenset()
    cwd: str | None = None
    """None, or a relative path, until the script says where it stands."""
    exports_all: bool = False

    def copy(self) -> "Scope":
        return replace(self, variables=dict(self.variables))

    def elements(self, name: str) -> Elements | None:
        if name in self.variables:
            return self.variables[name]
        if name == "PWD":
            return {"0": self.absolute(".")}
        if name in ("RANDOM", "SECONDS", "$", "!", "?", "-", "PPID", "UID", "EUID", "HOSTNAME"):
            return {"0": unknown(f"${name}")}
        return {"0": self.inherited[name]} if name in self.inherited else None

    def get(self, name: str) -> str | None:
        return (self.elements(name) or {}).get("0")

    def set(self, name: str, value: str, key: str = "0") -> None:
        self.set_elements(name, {**(self.elements(name) or {}), key: value})

    def set_elements(self, name: str, elements: Elements) -> None:
        check_length(sum(len(value) + 1 for value in elements.values()))
        self.variables[name] = elements
        if self.exports_all or name in self.inherited:
            self.exported |= {name}

    @property
    def arguments(self) -> list[str]:
        return list((self.variables.get("@") or {}).values())

    @arguments.setter
    def arguments(self, words: Sequence[str]) -> None:
        self.variables["@"] = {str(number): word for number, word in enumerate(words, 1)}

    def environment(self) -> dict[str, str]:
        """What the script itself passes on to a program."""
        return {
            name: elements["0"]
            for name, elements in self.variables.items()
            if name in self.exported and elements and elements.keys() == {"0"}
        }

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(os.getcwd(), self.cwd or "", path))  # noqa: PTH109, PTH118

    def merged(self, other: "Scope", reason: str) -> "Scope":
        """What is certain after either of two paths through the script."""
        both = replace(self.copy(), exported=self.exported | other.exported)
        for name in {**self.variables, **other.variables}:
            if self.elements(name) != other.elements(name):
                both.variables[name] = {"1" if name == "@" else "0": unknown(reason)}
        for name in self.exported ^ other.exported:
            both.variables[name] = {"0": unknown(reason)}
        if self.cwd != other.cwd:
            both.cwd = unknown(reason)
        return both
