"""The cards by themselves, whether or not a server runs: their state, and who holds them."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import pynvml

from llamakiln.machine.model import Machine
from llamakiln.machine.nvml import nvml_session
from llamakiln.machine.telemetry import GpuReading, memory_by_process, read_gpus
from llamakiln.monitor.sample import card_points
from llamakiln.server.servers import list_servers
from llamakiln.toolbox.processes import program_of
from llamakiln.toolbox.text import MIB

EVERY_SECONDS = 2
CPU, RAM = "cpu", "ram"


class Holder(NamedTuple):
    name: str
    bytes: int
    is_ours: bool


@dataclass(frozen=True)
class Occupancy:
    time: float
    cards: tuple[GpuReading, ...]
    holders: Mapping[int, tuple[Holder, ...]]
    """By a card's index, the largest first. WSL2 and containers tell of none."""
    ram_used: int | None
    ram_total: int
    cpu_percent: float | None = None

    @property
    def points(self) -> list[tuple[str, float | None]]:
        """For a timeline."""
        return [*card_points(self.cards), (CPU, self.cpu_percent), (RAM, self.ram_used)]

    @classmethod
    def as_detected(cls, machine: Machine) -> "Occupancy":
        system = machine.system
        cards = tuple(
            GpuReading(
                gpu.index,
                gpu.uuid,
                gpu.name,
                memory_total=gpu.memory_mib and gpu.memory_mib * MIB,
                memory_used=_used(gpu.memory_mib, gpu.free_mib),
            )
            for gpu in machine.gpus
        )
        used = _used(system.memory_mib, system.free_mib)
        return cls(time.time(), cards, {}, used, system.memory_mib * MIB)


def _used(total_mib: int | None, free_mib: int | None) -> int | None:
    return None if total_mib is None or free_mib is None else (total_mib - free_mib) * MIB


def occupancies(stop: threading.Event) -> Iterator[Occupancy]:
    with contextlib.ExitStack() as session:
        has_driver = False
        with contextlib.suppress(pynvml.NVMLError):
            session.enter_context(nvml_session())  # held, since starting it is slow
            has_driver = True
        psutil.cpu_percent()  # it measures from the call before
        stop.wait(0.1)
        while not stop.is_set():
            cards, ram = read_gpus(traffic=True) if has_driver else (), psutil.virtual_memory()
            by_card = memory_by_process() if cards else {}
            ours = _our_processes() if any(by_card.values()) else {}
            holders = {one.index: _holders(by_card.get(one.uuid or "", {}), ours) for one in cards}
            used, load = ram.total - ram.available, psutil.cpu_percent()
            yield Occupancy(time.time(), cards, holders, used, ram.total, load)
            stop.wait(EVERY_SECONDS - time.time() % EVERY_SECONDS)  # one for each chart's column


def _our_processes() -> dict[int, str]:
    return {
        pid: one.profile for one in list_servers() if one.process for pid in one.process.family()
    }


def _holders(held: Mapping[int, int], ours: Mapping[int, str]) -> tuple[Holder, ...]:
    """A group's members are several processes, and count as one."""
    totals: dict[tuple[str, bool], int] = {}
    for pid, count in held.items():
        who = ours.get(pid) or program_of(pid), pid in ours
        totals[who] = totals.get(who, 0) + count
    holders = (Holder(name, count, is_ours) for (name, is_ours), count in totals.items())
    return tuple(sorted(holders, key=lambda holder: -holder.bytes))
