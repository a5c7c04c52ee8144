"""A server's speed against its forecast, and the likely cause when it is far below it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import psutil

from llamakiln.findings import Finding, Fix, warning
from llamakiln.machine.telemetry import GpuReading
from llamakiln.models.forecast import Curve, Speed
from llamakiln.monitor.local import cpu_seconds
from llamakiln.monitor.sample import Sample, Slot
from llamakiln.toolbox.text import MIB, listed, size

_FAR_BELOW = 0.75
"""Of the low end of the forecast's range."""
_GENERATING_SECONDS, _READING_SECONDS = 3, 6
"""A rate has to stay low this long. A prompt's comes in whole batches."""
_PAGING_BYTES = 4 * MIB
_BUSY_CORES = 0.5


class _Usage(NamedTuple):
    time: float
    others: float
    """Seconds of the processor that went to other programs."""
    read: int
    """Bytes that the server has fetched from disk, which includes swap and a mapped model."""


def _usage(moment: float, pids: Collection[int]) -> _Usage:
    everyone, read = psutil.cpu_times(), 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            read += psutil.Process(pid).io_counters().read_bytes
    return _Usage(moment, everyone.user + everyone.system - cpu_seconds(pids), read)


class Pace:
    """The forecast is for one request at a time, so only those are judged."""

    def __init__(self, profile: str, curve: Curve, pids: Callable[[], set[int]]) -> None:
        self._profile, self._curve, self._pids = profile, curve, pids
        self._depth = 0
        self._slow_since: tuple[str, _Usage] | None = None
        self._concerns: dict[str, Finding] = {}
        """By phase. Each stays until that phase is seen at its proper speed."""

    @property
    def expected(self) -> Speed:
        """At the depth of the latest request."""
        return self._curve.at(self._depth)

    def concerns(self, sample: Sample, cards: Sequence[GpuReading]) -> list[Finding]:
        busy = [slot for slot in sample.slots if slot.phase != "idle"]
        # ik_llama.cpp does not tell how deep an answer is, and the depth decides its speed.
        if len(busy) == 1 and (busy[0].context_used is not None or busy[0].phase != "generating"):
            self._depth = busy[0].context_used or self._depth
            self._judge(busy[0], sample, cards)
        else:
            self._slow_since = None
        return list(self._concerns.values())[:1]

    def _judge(self, slot: Slot, sample: Sample, cards: Sequence[GpuReading]) -> None:
        speed, generates = self.expected, slot.phase == "generating"
        actual = slot.generation_tps if generates else slot.prompt_tps
        low, high = speed.generation_range if generates else speed.prompt_range
        if not actual:
            return
        if actual >= low * _FAR_BELOW:
            self._slow_since = None
            self._concerns.pop(slot.phase, None)
            return
        now = _usage(sample.time, self._pids())
        if not self._slow_since or self._slow_since[0] != slot.phase:
            self._slow_since = slot.phase, now
        then = self._slow_since[1]
        if now.time - then.time < (_GENERATING_SECONDS if generates else _READING_SECONDS):
            return
        doing = "generated" if generates else "read a prompt"
        message = (
            f"It {doing} at {actual:,.{actual < 100:d}f} tok/s, "
            f"where {low:,.0f} to {high:,.0f} was expected."
        )
        unknown = ("No cause shows.", Fix.by("tune", "Time other settings.", self._profile))
        why, fix = next(self._causes(sample, cards, then, now), unknown)
        self._concerns[slot.phase] = warning("slower-than-forecast", f"{message} {why}", fix)

    def _causes(
        self, sample: Sample, cards: Sequence[GpuReading], then: _Usage, now: _Usage
    ) -> Iterator[tuple[str, Fix | str]]:
        """The likeliest first."""
        seconds = now.time - then.time
        if any(finding.cause == "cpu-fallback" for finding in sample.findings):
            yield "It has fallen back on the CPU.", "The start of its log says why."
        if (paging := (now.read - then.read) / seconds) > _PAGING_BYTES:
            why = f"It is not all in memory, and reads {size(int(paging))} a second from disk."
            yield why, "If that goes on, close other programs or take a smaller file."
        for card in cards:
            # A busy card is always at its power limit.
            if reasons := [one for one in card.throttled_by or () if one != "power limit"]:
                why = f"GPU {card.index} is held back by its {listed(reasons)}."
                yield why, "Check its cooling and its power cables."
        crosses_the_link = self._curve.on_host or len(cards) > 1
        for card in cards if crosses_the_link else ():
            if card.lanes and card.most_lanes and card.lanes * 2 < card.most_lanes:
                why = f"GPU {card.index} has {card.lanes} of its {card.most_lanes} PCIe lanes."
                yield why, "Move it to a wider slot."
        cores = (now.others - then.others) / seconds
        if self._curve.on_host and cores > _BUSY_CORES:
            why = f"Other programs are taking {cores:.1f} of the processor's cores."
            yield why, "Close them, or give the server fewer threads."
        for card in cards:
            if card.throttled_by and card.watts_limit:
                why = f"GPU {card.index} is at its power limit of {card.watts_limit:.0f} W."
                yield why, "If that limit was lowered, raise it."
