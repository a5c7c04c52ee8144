"""When a run's requests were answered, and how fast. Few builds put times in their logs."""

import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

from llamakiln.server.supervisor.logs import LogEvent, RotatingLog
from llamakiln.toolbox.text import MIB

_FILE = "activity"


class Answered(NamedTuple):
    ended: float
    prompt_seconds: float
    prompt_tps: float
    generation_seconds: float
    generation_tps: float


class ActivityLog:
    def __init__(self, folder: Path) -> None:
        self._log = RotatingLog(folder / _FILE, MIB)
        self._prompts: dict[tuple[int | None, int], LogEvent] = {}

    def hear(self, event: LogEvent) -> None:
        """Both of a request's timings are logged at its end, the prompt's first."""
        if event.kind == "prompt":
            self._prompts[event.port, event.slot] = event
        elif event.kind == "generation" and (
            prompt := self._prompts.pop((event.port, event.slot), None)
        ):
            answered = Answered(time.time(), *_span(prompt), *_span(event))
            self._log.write(json.dumps(answered).encode() + b"\n")

    def close(self) -> None:
        self._log.close()


def _span(event: LogEvent) -> tuple[float, float]:
    """The rate of one token alone is noise."""
    return event.seconds, event.rate if event.tokens > 1 else 0


def read_activity(folder: Path) -> list[Answered]:
    """Of the latest run, the oldest first."""
    answered = []
    with contextlib.suppress(OSError, ValueError, TypeError):
        for line in (folder / _FILE).read_bytes().splitlines():
            answered.append(Answered(*map(float, json.loads(line))))
    return answered
