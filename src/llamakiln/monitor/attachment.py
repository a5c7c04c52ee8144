"""The watching of one server process: its replies and its log, as a state, rates and concerns."""

import contextlib
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from llamakiln.findings import Finding, Fix, KilnError, error, warning
from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.endpoints import Endpoint
from llamakiln.monitor.local import LogFollower, Processes
from llamakiln.monitor.poller import Poller, Round, now, parse_progress
from llamakiln.monitor.rates import Meter
from llamakiln.monitor.sample import Sample
from llamakiln.toolbox.background import BackgroundCall
from llamakiln.toolbox.text import MIB, duration, listed, plain, size

NEARLY_FULL = 256 * MIB
"""Free memory. What a long prompt adds to CUDA's pools does not depend on the card's size."""
STALLED_GENERATING_SECONDS = 20
STALLED_SECONDS = 180
"""One batch of a long prompt can take minutes on a CPU, and shows nothing until it is done."""

_FALLBACK = re.compile(
    rb"^.{0,200}(?:failed to initialize CUDA|no usable GPU found|offloaded 0/\d+ layers).{0,200}",
    re.MULTILINE,
)
_OFFLOADED = re.compile(rb"offloaded [1-9]\d*/\d+ layers")

_PATIENCE_SECONDS = 0.3
_SLOW_SECONDS = 0.7
_SILENT_SECONDS = 3


def fallback_line(log: Path) -> str | None:
    """The line of a server's start that shows it running on the CPU alone."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        start = file.read(MIB // 4)
        # A draft model may stay on the CPU while the main one does not.
        if (match := _FALLBACK.search(start)) and not _OFFLOADED.search(start, 0, match.start()):
            return plain(match[0].decode(errors="replace")).strip()
    return None


_VERIFY = Fix.by("verify", "See whether its build finds the cards.")


def cpu_fallback(line: str | None, cards: Sequence[GpuReading]) -> list[Finding]:
    """For an awake server that should be on a card."""
    holds_nothing = bool(cards) and all(card.memory_server == 0 for card in cards)
    if not line and not holds_nothing:
        return []
    return [
        warning(
            "cpu-fallback",
            "This server is running on the CPU, not on a card.",
            "The start of its log says why." if line else _VERIFY,
            line or "It holds no memory on any card.",
        )
    ]


def card_warnings(cards: Iterable[GpuReading], *, working: bool) -> list[Finding]:
    found = []
    for card in cards:
        name = f"GPU {card.index} ({card.short_name})"
        if card.lost:
            message = f"GPU {card.index} no longer answers the driver."
            found.append(error("gpu-lost", message, "Reboot, and check its power and seating."))
        if card.memory_free is not None and card.memory_free < NEARLY_FULL:
            free = size(card.memory_free)
            fix = "A long prompt may fail. Lower the context, or free the card."
            found.append(warning("gpu-memory-low", f"{name} is nearly full: {free} free.", fix))
        if card.throttled_by and (working or card.throttled_by != ("power limit",)):
            message = f"{name} is slowed down by its {listed(card.throttled_by)}."
            found.append(warning("gpu-throttled", message))
    return found


def stall(seconds: float, *, generating: bool) -> list[Finding]:
    """For a server whose busy slots have shown no progress for this long."""
    if seconds < (STALLED_GENERATING_SECONDS if generating else STALLED_SECONDS):
        return []
    message = f"Its slots are busy, but have made no progress for {duration(seconds)}."
    return [warning("server-stalled", message, "If a card has hung, restart the server.")]


class Attachment:
    def __init__(self, endpoint: Endpoint, meter: Meter, log: LogFollower | None) -> None:
        self.endpoint, self._meter, self._log = endpoint, meter, log
        self.round: Round | None = None
        self._poller = Poller(endpoint)
        self._processes = Processes(endpoint.process) if endpoint.process else None
        self._rounds: BackgroundCall[Round] = BackgroundCall()
        self._pulse: BackgroundCall[bool] = BackgroundCall()
        self._has_pulse: bool | None = None
        """Whether it answers at all, asked only while a round is slow to come back."""
        self._progress_stream: BackgroundCall[None] = BackgroundCall()
        self._progress: float | None = None
        self._queued: int | None = None
        self.fallback_line: str | None = None
        self.up_since = now()
        self._closed = threading.Event()

    def pids(self) -> set[int]:
        return self._processes.pids() if self._processes else set()

    def close(self) -> None:
        self._closed.set()
        self._poller.client.close()

    def sample(self) -> Sample:
        """Never takes much longer than half a second, whatever the server does."""
        may_sleep = self.endpoint.sleeps is not False or bool(self.round and self.round.models)
        stirring = self._meter.working or bool(
            may_sleep and self._processes and self._processes.stirring()
        )
        self._rounds.send(lambda: self._poller.round(stirring))
        if answer := self._rounds.collect(_PATIENCE_SECONDS):
            self._take(answer)
        for event in self._log.events() if self._log else ():
            if event.kind == "started":
                self._poller.latest_at_work = event.port
            if event.port == self._watched_port():  # a router's log mixes its models' tasks
                self._meter.saw_event(now(), event)
        if silence := self._silence():
            return Sample(time=now(), state="down", findings=(silence,))
        if self.round is None:
            return Sample(time=now(), state="busy" if self._poller.has_answered else "loading")
        return self._describe(self.round)

    def _watched_port(self) -> int | None:
        answer = self.round
        models = [one for one in answer.models if one.name == answer.model] if answer else []
        return models[0].port if models else None

    def _take(self, answer: Round) -> None:
        before, self.round = self.round, answer
        self._pulse, self._has_pulse = BackgroundCall(), None
        if (
            before
            and before.status == "up"
            and (answer.status, answer.model) != ("up", before.model)
        ):
            self._meter.restarted(now())
            self._queued = self._progress = None
        if answer.status == "up" and (before is None or before.status != "up"):
            self.up_since, log = now(), self.endpoint.log
            self.fallback_line = fallback_line(log) if log else None
        if self._processes and before and answer.models != before.models:
            self._processes.pids(fresh=True)
        if answer.slots is not None:
            self._meter.saw_slots(answer.time, answer.slots)
        if answer.counters:
            self._meter.saw_counters(now(), answer.counters)
            self._queued = answer.counters.deferred
        if answer.status == "loading" and not answer.models:
            self._progress_stream.send(self._follow_progress)  # once: it is never collected

    def _follow_progress(self) -> None:
        with contextlib.suppress(KilnError):
            for event in self._poller.client.events("/models/sse", timeout=60, cancel=self._closed):
                self._progress = parse_progress(event) or self._progress
                if self.round and self.round.status != "loading":
                    return

    def _silence(self) -> Finding | None:
        """Tells a server that is deep in a batch from one that has stopped answering."""
        if self.endpoint.process and self._rounds.age and self.endpoint.process.paused:
            pid = self.endpoint.process.pid
            return error("server-paused", "The server is paused.", f"Resume it: kill -CONT {pid}")
        if self._rounds.age < _SLOW_SECONDS:
            return None
        self._pulse.send(self._poller.answers)
        if (pulse := self._pulse.collect(_PATIENCE_SECONDS / 3)) is not None:
            if pulse and self._has_pulse is False:
                self._rounds = BackgroundCall()  # the old question went to a server that is gone
            self._has_pulse = pulse
        if self._has_pulse is not False and self._pulse.age < _SILENT_SECONDS:
            return None
        message = f"The server at {self._poller.client.url} has stopped answering."
        return error("server-silent", message, "If it stays so, restart it.")

    def _describe(self, answer: Round) -> Sample:
        moment, meter = now(), self._meter
        sample = Sample(time=moment, state="down", model=answer.model, findings=answer.findings)
        if answer.status == "loading":
            progress = self._progress or (self._log and self._log.loading_progress) or None
            return replace(sample, state="loading", loading_progress=progress)
        if answer.status == "sleeping":
            return replace(sample, state="sleeping", generation_tps=0.0, prompt_tps=0.0)
        if answer.status == "down":
            return sample
        # Older servers keep /slots waiting for as long as a batch takes.
        out_of_date = self._rounds.age > _SLOW_SECONDS and not meter.working
        unseen_work = out_of_date and bool(self._has_pulse)
        unknown = out_of_date or (self._poller.is_blind and not self._log)
        stalled = self._rounds.age if unseen_work else moment - meter.progressed_at
        can_see_progress = unseen_work or (meter.working and meter.sees_slots)
        found = stall(stalled, generating=meter.only_generating) if can_see_progress else []
        return replace(
            sample,
            state="busy" if unseen_work or meter.busy(moment) else "idle",
            generation_tps=None if unknown else meter.generation_tps(moment),
            prompt_tps=None if unknown else meter.prompt_tps(moment),
            queued=self._queued,
            slots=meter.slots(moment, answer.props),
            findings=(*found, *answer.findings),
        )
