"""What a task has to tell, a line of JSON for each event, so that it can be told again later."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import TypeAdapter

from llamakiln.advice.fixes import Rebuild, with_fixes
from llamakiln.builder.progress import Event, Output
from llamakiln.findings import Cancelled, Finding, KilnError, Refused


@dataclass(frozen=True)
class Question:
    """The task waits for a yes or a no to a download."""

    number: int
    paragraphs: tuple[str, ...]


@dataclass(frozen=True)
class Done:
    answer: str


@dataclass(frozen=True)
class Failed:
    findings: tuple[Finding, ...]
    log: Path | None
    fixes: tuple[Rebuild, ...]

    @classmethod
    def of(cls, failure: KilnError) -> Self:
        fixes = tuple(fix for fix in failure.fixes if isinstance(fix, Rebuild))
        return cls(failure.findings_beside_fixes, failure.log, fixes)

    @property
    def failure(self) -> KilnError:
        if self.findings[0].cause == "cancelled":
            return Cancelled.of(self.findings)
        return with_fixes(Refused.of(self.findings, self.log), self.findings, self.fixes)


Entry = Event | Question | Done | Failed

_KINDS = {kind.__name__: kind for kind in get_args(Entry)}


@functools.cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[name])


def as_line(entry: Entry) -> bytes:
    name = next(name for name, kind in _KINDS.items() if isinstance(entry, kind))
    if isinstance(entry, Output):  # it need not be UTF-8, and pydantic takes no other text
        value = entry.lines
    else:
        value = _adapter(name).dump_python(entry, mode="json")
    return json.dumps([name, value]).encode() + b"\n"


def read_line(line: bytes) -> list[Entry]:
    """Nothing for a line that a crash has damaged, or that only another release knows."""
    try:
        name, value = json.loads(line)
        return [Output(tuple(value)) if name == "Output" else _adapter(name).validate_python(value)]
    except (ValueError, KeyError, TypeError):
        return []
