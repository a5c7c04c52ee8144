"""One moment of a server and its cards, and the last hours of them. None means unknown."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from llamakiln.findings import Finding
from llamakiln.machine.telemetry import GpuReading
from llamakiln.models.forecast import Speed
from llamakiln.server.supervisor.activity import Answered

State = Literal["loading", "idle", "busy", "sleeping", "down"]
Phase = Literal["idle", "prompt", "generating", "working"]
"""working: busy, and the server has not yet shown with what."""

KEPT_SECONDS = 6 * 3600

GENERATION, PROMPT = "generation", "prompt"


@dataclass(frozen=True)
class Slot:
    id: int
    phase: Phase
    context: int | None = None
    context_used: int | None = None
    generation_tps: float | None = None
    prompt_tps: float | None = None
    prompt_progress: float | None = None


@dataclass(frozen=True)
class Request:
    task: int
    slot: int
    ended: float | None
    """None for one that had ended before the watching began."""
    complete: bool | None
    """False when it was cancelled or failed. Only the log tells."""
    prompt_tokens: int | None
    """Those computed, which leaves out the cached ones."""
    cached_tokens: int | None
    prompt_tps: float | None
    generated_tokens: int | None
    generation_tps: float | None
    draft_acceptance: float | None


@dataclass(frozen=True, kw_only=True)
class Sample:
    time: float
    state: State
    generation_tps: float | None = None
    prompt_tps: float | None = None
    """Both are totals over all slots."""
    expected: Speed | None = None
    """The forecast for one request as deep as the latest. Only our own servers have one."""
    generated_tokens: int = 0
    """By the requests seen since the watching began."""
    queued: int | None = None
    loading_progress: float | None = None
    tokens_per_joule: float | None = None
    """Generated tokens, over the power of all the cards that the server uses."""
    model: str | None = None
    slots: tuple[Slot, ...] = ()
    requests: tuple[Request, ...] = ()
    """The latest first."""
    cards: tuple[GpuReading, ...] = ()
    findings: tuple[Finding, ...] = ()


def tokens_per_joule(generation_tps: float | None, *cards: GpuReading) -> float | None:
    watts = [card.watts for card in cards if card.watts]
    known = generation_tps and watts and len(watts) == len(cards)
    return generation_tps / sum(watts) if generation_tps and known else None


def card_series(index: int, what: str) -> str:
    return f"gpu{index}.{what}"


def _points(sample: Sample) -> Iterator[tuple[str, float | None]]:
    yield GENERATION, sample.generation_tps
    yield PROMPT, sample.prompt_tps
    yield from card_points(sample.cards)


def card_points(cards: Iterable[GpuReading]) -> Iterator[tuple[str, float | None]]:
    for card in cards:
        yield card_series(card.index, "load"), card.load_percent
        yield card_series(card.index, "memory"), card.memory_used
        yield card_series(card.index, "watts"), card.watts


class Timeline:
    """Each series is a ring with a place for every second. NaN is a second that nobody saw."""

    def __init__(self) -> None:
        self._series: dict[str, array[float]] = {}
        self._latest: int | None = None
        self._settled: dict[tuple[str, int], dict[int, float | None]] = {}

    def add(self, sample: Sample) -> None:
        self.add_points(int(sample.time), _points(sample))

    def recall(self, answered: Sequence[Answered], until: float) -> None:
        """Draw a server's earlier requests, with the idle time between them up to `until`."""
        rates = {name: defaultdict[int, float](float) for name in (GENERATION, PROMPT)}
        for request in answered:
            first_token = request.ended - request.generation_seconds
            began = first_token - request.prompt_seconds
            _spread(rates[PROMPT], request.prompt_tps, began, first_token)
            _spread(rates[GENERATION], request.generation_tps, first_token, request.ended)
        first = min((second for one in rates.values() for second in one), default=int(until))
        for second in range(max(first, int(until) - KEPT_SECONDS), int(until)):
            self.add_points(second, ((name, one[second]) for name, one in rates.items()))

    @property
    def is_empty(self) -> bool:
        return self._latest is None

    def add_points(self, second: int, points: Iterable[tuple[str, float | None]]) -> None:
        latest = second if self._latest is None else self._latest
        for skipped in range(max(latest, second - KEPT_SECONDS) + 1, second + 1):
            for ring in self._series.values():
                ring[skipped % KEPT_SECONDS] = math.nan
        self._latest = max(latest, second)
        for name, value in points:
            if value is not None:
                if name not in self._series:
                    self._series[name] = array("f", [math.nan]) * KEPT_SECONDS
                ring, place = self._series[name], second % KEPT_SECONDS
                ring[place] = max(value, ring[place])  # max keeps its first argument beside NaN

    def columns(self, name: str, count: int, step: int = 1) -> list[float | None]:
        """The latest `count` spans of `step` seconds, oldest first: the mean of the work in each.

        Idle seconds are left out of a span's mean, so a column's height is a speed at any zoom.
        """
        ring, latest = self._series.get(name), self._latest
        if ring is None or latest is None:
            return [None] * count
        last, settled = latest // step, self._settled.get((name, step), {})
        columns = {
            column: settled[column] if column in settled else _mean(ring, column, step, latest)
            for column in range(last - count + 1, last + 1)
        }
        values = list(columns.values())
        del columns[last]  # the one that is still filling
        self._settled[name, step] = columns
        return values


def _spread(rates: defaultdict[int, float], tps: float, began: float, ended: float) -> None:
    """Requests side by side add up. One that starts as another ends must not."""
    seconds = range(int(began), int(ended)) or [int(began)]
    for second in seconds:
        rates[second] = rates[second] + tps if ended - began >= 1 else max(rates[second], tps)


def _mean(ring: "array[float]", column: int, step: int, latest: int) -> float | None:
    first, end = max(column * step, latest - KEPT_SECONDS + 1), min((column + 1) * step, latest + 1)
    values = (ring[second % KEPT_SECONDS] for second in range(first, end))
    known = [value for value in values if not math.isnan(value)]
    working = [value for value in known if value]
    if working:
        return sum(working) / len(working)
    return 0.0 if known else None
