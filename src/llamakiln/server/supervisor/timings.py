"""The rates of requests that had the server to themselves, kept to correct its forecast."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamakiln.server.supervisor.logs import LogEvent

_FORMAT = 1
_KEPT = 40
SHORTEST_ANSWER = 16
"""Fewer tokens say more about starting up than about the pace."""


@dataclass(frozen=True, kw_only=True)
class TimingOrders:
    path: str
    forecast: dict[str, Any]
    """A Curve as JSON."""
    shortest_prompt: int
    files_kept: int
    """In its folder, the oldest going first."""


class Timekeeper:
    def __init__(self, orders: TimingOrders) -> None:
        self._orders, self._path = orders, Path(orders.path)
        self._running: dict[int, dict[str, LogEvent]] = {}
        """By slot, what has been logged of its request."""
        self._shared = False

    def hear(self, event: LogEvent) -> None:
        if event.kind == "started":
            # One that was cancelled never logs its timings.
            busy = {slot: own for slot, own in self._running.items() if "released" not in own}
            self._running = busy | {event.slot: {}}
            self._shared = len(self._running) > 1
        if event.slot not in self._running:
            return
        events = self._running[event.slot]
        events[event.kind] = event
        # Builds differ in whether the timings come before the slot's release or after it.
        if {"released", "generation", "prompt"} <= events.keys():
            if not self._shared:
                self._keep(events["prompt"], events["generation"], events["released"].tokens)
            del self._running[event.slot]

    def _keep(self, prompt: LogEvent, answer: LogEvent, held: int) -> None:
        new: dict[str, list[Any]] = {"generation": [], "prompt": []}
        if answer.tokens >= SHORTEST_ANSWER and answer.rate:
            new["generation"].append((max(held - answer.tokens // 2, 0), answer.rate))
        if prompt.tokens >= self._orders.shortest_prompt and prompt.rate:
            halfway = held - answer.tokens - (prompt.tokens + self._orders.shortest_prompt) // 2
            new["prompt"].append((max(halfway, 0), prompt.rate))
        if not any(new.values()):
            return
        with contextlib.suppress(OSError):
            self._write(new)

    def _write(self, new: dict[str, list[Any]]) -> None:
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            earlier = json.loads(self._path.read_bytes())
            if earlier["format"] > _FORMAT:
                return
            new = {kind: [*rates, *earlier[kind]][:_KEPT] for kind, rates in new.items()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"format": _FORMAT, "forecast": self._orders.forecast, **new}))
        draft.replace(self._path)
        by_age = sorted(self._path.parent.iterdir(), key=lambda path: path.stat().st_mtime)
        for oldest in by_age[: -self._orders.files_kept]:
            oldest.unlink()
