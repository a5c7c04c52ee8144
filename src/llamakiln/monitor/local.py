"""What only the server's own machine shows: its log, its processes and the cards."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil
import pynvml

from llamakiln.machine.nvml import nvml_session
from llamakiln.machine.telemetry import GpuReading, read_gpus
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.server.supervisor.logs import POLL_LINE, LogEvent, LogReader, Tail
from llamakiln.toolbox.background import BackgroundCall

WITHHELD = "llamakiln: this log is verbose and holds prompts, so only its timings are shown here"

_VERBOSE = re.compile(
    r"\b(?:request|response): +[{\[]|converted request|launching slot|prompt token +\d|next token:"
    r"|Parsing (?:PEG )?input|data stream, to_send|streamed chunk|^[\d.]+ D "
)
_OWN_LINE = re.compile(r" ?(INFO|WARN|ERR|VERB) \[")
_LOADING_DOTS = re.compile(rb"\.{1,100}")
_CARDS_EVERY_SECONDS = 0.9
_FAMILY_EVERY_SECONDS = 10
_DRIVER_SILENT_SECONDS = 5
_STIRRING_SHARE = 0.08


class LogFollower:
    def __init__(self, path: Path, show: Callable[[list[str]], object] | None) -> None:
        self._tail, self._reader, self._show = Tail(path), LogReader(), show
        self._verbose = self._in_a_quote = False

    def events(self) -> list[LogEvent]:
        """Those of the new lines, which are shown as well."""
        lines = [line for line in self._tail.read() if not POLL_LINE.match(f"{line}\n".encode())]
        parsed = [(line, self._reader.event(line)) for line in lines]
        if self._show and lines:
            if not self._verbose and any(map(_VERBOSE.search, lines)):
                self._verbose = True
                self._show([WITHHELD])
            shown = (line for line, event in parsed if event or not self._verbose)
            self._show(list(self._without_quotes(shown)))
        return [event for _, event in parsed if event]

    def _without_quotes(self, lines: Iterable[str]) -> Iterator[str]:
        """Even when not verbose, ik_llama.cpp quotes a prompt where it parts from the cache."""
        for line in lines:
            goes_on = self._in_a_quote and not _OWN_LINE.match(line)
            self._in_a_quote = goes_on or line.startswith(("cache : ", "prompt: "))
            if not self._in_a_quote:
                yield line.partition(' params={"')[0]

    @property
    def loading_progress(self) -> float | None:
        """Older servers print a dot for each hundredth of the weights."""
        dots = _LOADING_DOTS.fullmatch(self._tail.unfinished)
        return len(dots[0]) / 100 if dots else None

    def close(self) -> None:
        self._tail.close()


class Processes:
    """A server and its descendants, which are a router's workers."""

    def __init__(self, server: ProcessId) -> None:
        self._server = server
        self._pids: set[int] = set()
        self._listed = -float(_FAMILY_EVERY_SECONDS)
        self._usage: tuple[float, float] | None = None

    def pids(self, *, fresh: bool = False) -> set[int]:
        if fresh or time.monotonic() - self._listed > _FAMILY_EVERY_SECONDS:
            self._pids, self._listed = self._server.family(), time.monotonic()
        return self._pids

    def stirring(self) -> bool:
        """Whether they have used the processor since the last call. Even a GPU's feeder does."""
        before, self._usage = self._usage, (time.monotonic(), cpu_seconds(self.pids()))
        if before is None:
            return False
        return self._usage[1] - before[1] > _STIRRING_SHARE * (self._usage[0] - before[0]) + 0.01


def cpu_seconds(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:2])
    return total


class GpuReader:
    """The latest readings. A driver that hangs leaves them unknown, and holds up nothing."""

    def __init__(self) -> None:
        self._session = contextlib.ExitStack()
        self._started: bool | None = None
        self._asking: BackgroundCall[tuple[GpuReading, ...]] = BackgroundCall()
        self._latest: tuple[GpuReading, ...] = ()
        self._asked = 0.0

    def latest(self, pids: Callable[[], set[int]]) -> tuple[GpuReading, ...]:
        if self._started is not False and time.monotonic() - self._asked > _CARDS_EVERY_SECONDS:
            self._asked = time.monotonic()
            self._asking.send(lambda: self._read(pids))
        if (readings := self._asking.collect(0.05)) is not None:
            self._latest = readings
        if self._asking.age > _DRIVER_SILENT_SECONDS:
            return tuple(GpuReading(card.index, card.uuid, card.name) for card in self._latest)
        return self._latest

    def _read(self, pids: Callable[[], set[int]]) -> tuple[GpuReading, ...]:
        if self._started is None:
            try:
                self._session.enter_context(nvml_session())
            except pynvml.NVMLError:
                self._started = False
                return ()
            self._started = True
        return read_gpus(pids(), traffic=True)

    def close(self) -> None:
        self._asking.collect(0.2)
        self._asking.send(self._end_session)
        self._asking.collect(0.2)

    def _end_session(self) -> tuple[GpuReading, ...]:
        self._session.close()
        return ()
