"""Xids, the driver's reports of a fault on a card, from NVML's events and the kernel's log.

The supervisor imports this module, so its values are plain dataclasses.
"""

import contextlib
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from llamakiln.machine.nvml import ask, call

KERNEL_LOG = Path("/dev/kmsg")

_KERNEL_LINE = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]{7,16})\): (\d{1,4})\b")
_MOST_EVENTS = 64  # a dying card can report thousands


@dataclass(frozen=True)
class Xid:
    code: int
    gpu: str = ""
    """The card's PCI address as the kernel writes it, such as 0000:01:00."""

    @property
    def kernel_line(self) -> str:
        return f"NVRM: Xid (PCI:{self.gpu or '0000:00:00'}): {self.code}, reported by the driver"


def describe_xids(xids: Iterable[Xid] | None) -> str:
    if xids is None:
        return "could not check"
    return ", ".join(dict.fromkeys(str(xid.code) for xid in xids)) or "none"


def xids_in(kernel_text: str) -> list[Xid]:
    return [Xid(int(code), _address(gpu)) for gpu, code in _KERNEL_LINE.findall(kernel_text)]


def recent_xids() -> tuple[Xid, ...] | None:
    """The latest Xids since the machine started, or None where the kernel's log is closed."""
    with contextlib.closing(_KernelLog(KERNEL_LOG, since=None)) as log:
        found = log.read()
    return None if found is None else tuple(found[-_MOST_EVENTS:])


def _address(bus_id: str) -> str:
    """NVML's 00000000:01:00.0 and the kernel's 0000:01:00 name the same card."""
    return bus_id.lower().partition(".")[0][-10:]


class _KernelLog:
    """The kernel's own buffer where it may be read, else the journal's copy of it."""

    def __init__(self, path: Path, since: float | None) -> None:
        self._since = since
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if since is not None:
                os.lseek(self._descriptor, 0, os.SEEK_END)

    def read(self) -> list[Xid] | None:
        if self._descriptor is None:
            return self._from_journal()
        found: list[Xid] = []
        while True:
            try:
                record = os.read(self._descriptor, 8192)
            except BrokenPipeError:  # older records were overwritten; the next read goes on
                continue
            except OSError:
                return found
            if not record:
                return found
            found += xids_in(record.decode(errors="replace"))

    def _from_journal(self) -> list[Xid] | None:
        # Without the right group, journalctl succeeds and prints nothing.
        if not _journal("--lines=1"):
            return None
        text = _journal("--lines=20000", *([f"--since=@{self._since:.6f}"] if self._since else []))
        return None if text is None else xids_in(text)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _journal(*options: str) -> str | None:
    argv = ["journalctl", "--dmesg", "--quiet", "--output=cat", *options]
    try:
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=3)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.decode(errors="replace")


class XidWatch:
    """The Xids on some cards from now on. With cards, it needs an NVML session."""

    def __init__(self, cards: Iterable[Any], kernel_log: Path = KERNEL_LOG) -> None:
        cards = list(cards)
        self._kernel = _KernelLog(kernel_log, since=time.time())
        self._addresses = {_address_of(card) for card in cards}
        self._events = ask("nvmlEventSetCreate") if cards else None
        listening = [self._events is not None and self._register(card) for card in cards]
        self._hears_all = bool(listening) and all(listening)
        self._hears_any = any(listening)
        self._seen: list[Xid] = []

    def _register(self, card: Any) -> bool:
        try:
            call(
                "nvmlDeviceRegisterEvents", card, pynvml.nvmlEventTypeXidCriticalError, self._events
            )
        except pynvml.NVMLError:
            return False
        return True

    def collect(self) -> None:
        """Take the events that are waiting."""
        while self._hears_any and len(self._seen) < _MOST_EVENTS:
            event = ask("nvmlEventSetWait_v2", self._events, 1)
            if event is None:
                return
            self._seen.append(Xid(event.eventData, _address_of(event.device)))

    def finish(self) -> tuple[Xid, ...] | None:
        """All that were seen, or None where neither NVML nor the kernel's log could tell."""
        self.collect()
        with contextlib.closing(self._kernel):
            logged = self._kernel.read()
        if self._events is not None:
            ask("nvmlEventSetFree", self._events)
        any_card = not self._addresses or "" in self._addresses
        ours = [xid for xid in logged or () if any_card or xid.gpu in self._addresses]
        # Both sources report the same faults: a union, not a sum.
        found = tuple((Counter(self._seen) | Counter(ours[:_MOST_EVENTS])).elements())
        return found if found or self._hears_all or logged is not None else None


def _address_of(card: Any) -> str:
    info = ask("nvmlDeviceGetPciInfo", card)
    return _address(os.fsdecode(info.busId)) if info else ""
