"""What tabs and dialogs tell the app. None of them knows the app, or another tab."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from textual.message import Message

if TYPE_CHECKING:
    from llamakiln.builder.choices import Choices
    from llamakiln.findings import Fix, KilnError
    from llamakiln.machine.model import Machine
    from llamakiln.store.manifest import Build


@dataclass
class SetStatus(Message):
    """A few words at the right of the tab bar, seen from every tab. Empty text removes them."""

    about: str
    text: str = ""


@dataclass
class GoTo(Message):
    tab: str
    then_press: str = ""


@dataclass
class ShowFailure(Message):
    failure: KilnError


@dataclass
class TakeFix(Message):
    fix: Fix


@dataclass
class RebuildLike(Message):
    build: Build


@dataclass
class AddKernels(Message):
    """Build `old` again, as these choices say, to take its place."""

    old: Build
    choices: Choices


@dataclass
class Detected(Message):
    machine: Machine


@dataclass
class StoreChanged(Message):
    """Builds or profiles have changed. `built` is a new build, for the Builds tab's cursor."""

    built: str | None = None


class ServersChanged(Message):
    pass
