"""What a build tells whoever is watching, and how long it has left."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from llamakiln.builder.cost import cost_of
from llamakiln.builder.planner import Plan
from llamakiln.findings import Finding
from llamakiln.machine.model import Machine
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import duration

PhaseName = Literal["source", "patch", "test", "configure", "compile", "verify"]
PHASES: tuple[PhaseName, ...] = get_args(PhaseName)

_CUDA_STATEMENT = re.compile(r"^build (\S+\.cu\.o): .*\n(?:  .*\n)*", re.MULTILINE)

_STEP = re.compile(r"\[([0-9]+)/([0-9]+)\] (.*)")
_WINDOW_SECONDS = 180
_SETTLING_SECONDS = 3


@dataclass(frozen=True)
class Phase:
    """One has begun, so those before it are done."""

    name: PhaseName


@dataclass(frozen=True)
class Output:
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Planned:
    """The recipe that will be built, after the source and the test compile."""

    plan: Plan


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    seconds_left: float | None

    @property
    def fraction(self) -> float:
        return self.done / max(self.total, 1)

    @property
    def summary(self) -> str:
        left = "" if self.seconds_left is None else f"  {duration(self.seconds_left)} left"
        return f"{self.done}/{self.total}{left}"


@dataclass(frozen=True)
class Refitted:
    """The machine, now that a toolchain has been fetched."""

    machine: Machine


Event = Phase | Output | Planned | Refitted | Progress | Transfer | Finding
Listener = Callable[[Event], object]


def ignore(_event: Event) -> None:
    """The listener of a build that nobody watches."""


def longest_first(ninja_file: str) -> str:
    """Among steps that are equally urgent, Ninja starts the one written first.

    Left in alphabetical order, a file of three minutes starts late and keeps many cores waiting.
    """
    statements = _CUDA_STATEMENT.finditer(ninja_file)
    ordered = iter(sorted(statements, key=lambda statement: -cost_of(statement[1])))
    return _CUDA_STATEMENT.sub(lambda _: next(ordered)[0], ninja_file)


class ProgressMeter:
    """Steps differ a hundredfold in cost, so time left goes by cost and by the recent pace."""

    def __init__(self, planned_lines: Iterable[str], started: float) -> None:
        """`planned_lines` are what a dry run of Ninja prints."""
        steps = filter(None, map(_STEP.match, planned_lines))
        self._planned = sum(cost_of(step[3]) for step in steps)
        self._spent = 0.0
        self._marks = deque([(started, 0.0)])

    def read(self, line: str, now: float) -> Progress | None:
        step = _STEP.match(line)
        if not step:
            return None
        done, total = int(step[1]), int(step[2])
        self._spent += cost_of(step[3])
        self._marks.append((now, self._spent))
        while len(self._marks) > 2 and self._marks[1][0] < now - _WINDOW_SECONDS:
            self._marks.popleft()
        since, spent_then = self._marks[0]
        if now - since < _SETTLING_SECONDS:
            return Progress(done, total, None)
        left = self._planned - self._spent
        if left <= 0:  # the dry run told nothing, so go by the count
            left = (total - done) * self._spent / max(done, 1)
        return Progress(done, total, left * (now - since) / (self._spent - spent_then))
