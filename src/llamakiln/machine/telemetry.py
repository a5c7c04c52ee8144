"""What the cards are doing at this moment. None always means that the card would not say.

The supervisor imports this module, so its values are plain dataclasses.
"""

import platform
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from llamakiln.machine.nvml import ask, ask_first, ask_memory, nvml_session
from llamakiln.toolbox.text import MIB

# Bits of NVML's clock event reasons. Idling and clocks set by hand are not throttling.
_THROTTLES = {
    0x04: "power limit",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power supply",
}
_HARDWARE_SLOWDOWN = 0x08

_TEMPERATURE = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
_CLOCK_REASONS = (
    "nvmlDeviceGetCurrentClocksEventReasons",
    "nvmlDeviceGetCurrentClocksThrottleReasons",
)
_COMPUTING = (
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetComputeRunningProcesses_v2",
)
_DRAWING = (
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v2",
)
_DRIVERS_OWN = 512 * MIB
"""The most that a card uses for no process at all."""


@dataclass(frozen=True)
class GpuReading:
    index: int
    uuid: str | None = None
    name: str | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    memory_server: int | None = None
    """The watched server's share of `memory_used`; all in bytes."""
    memory_free: int | None = None
    """Less than the total minus the used, by what the driver reserves."""
    load_percent: int | None = None
    temperature: int | None = None
    watts: float | None = None
    watts_limit: float | None = None
    throttled_by: tuple[str, ...] | None = None
    lanes: int | None = None
    most_lanes: int | None = None
    """The width of its PCIe link, and the widest that it could have."""
    lost: bool = False
    pcie_in: int | None = None
    pcie_out: int | None = None
    """Bytes a second, to the card and from it."""

    @property
    def short_name(self) -> str:
        return (self.name or "unknown card").removeprefix("NVIDIA ").removeprefix("GeForce ")

    @property
    def memory_others(self) -> int | None:
        if self.memory_used is None or self.memory_server is None:
            return None
        return max(self.memory_used - self.memory_server, 0)


def card_handles() -> list[Any | None]:
    """A handle for each card, in NVML's order; None for one that is lost. Needs a session."""
    count = ask("nvmlDeviceGetCount") or 0
    return [ask("nvmlDeviceGetHandleByIndex", index) for index in range(count)]


def read_gpus(pids: Collection[int] = (), *, traffic: bool = False) -> tuple[GpuReading, ...]:
    """Every card, with the share of its memory that these processes hold.

    Starting NVML is slow: whoever reads again and again should hold a session meanwhile.
    The driver takes 40 ms for each card to measure its `traffic`.
    """
    try:
        with nvml_session():
            return tuple(
                GpuReading(index, lost=True)
                if card is None
                else _read_card(index, card, pids, traffic)
                for index, card in enumerate(card_handles())
            )
    except pynvml.NVMLError:
        return ()


def _read_card(index: int, card: Any, pids: Collection[int], traffic: bool) -> GpuReading:
    memory = ask_memory(card)
    load = ask("nvmlDeviceGetUtilizationRates", card)
    reasons = ask_first(_CLOCK_REASONS, card)
    return GpuReading(
        index=index,
        uuid=ask("nvmlDeviceGetUUID", card),
        name=ask("nvmlDeviceGetName", card),
        memory_total=memory.total if memory else None,
        memory_used=memory.used if memory else None,
        memory_server=memory_held(card, pids),
        memory_free=memory.free if memory else None,
        load_percent=load.gpu if load else None,
        temperature=ask_first(_TEMPERATURE, card, pynvml.NVML_TEMPERATURE_GPU),
        watts=_watts(ask("nvmlDeviceGetPowerUsage", card)),
        watts_limit=_watts(ask("nvmlDeviceGetEnforcedPowerLimit", card)),
        throttled_by=None if reasons is None else throttle_reasons(reasons),
        lanes=ask("nvmlDeviceGetCurrPcieLinkWidth", card),
        most_lanes=ask("nvmlDeviceGetMaxPcieLinkWidth", card),
        pcie_in=_traffic(card, pynvml.NVML_PCIE_UTIL_RX_BYTES) if traffic else None,
        pcie_out=_traffic(card, pynvml.NVML_PCIE_UTIL_TX_BYTES) if traffic else None,
    )


def _traffic(card: Any, counter: int) -> int | None:
    kilobytes = ask("nvmlDeviceGetPcieThroughput", card, counter)
    return None if kilobytes is None else int(kilobytes) * 1024


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def throttle_reasons(bits: int) -> tuple[str, ...]:
    named = tuple(dict.fromkeys(reason for bit, reason in _THROTTLES.items() if bits & bit))
    return named or (("hardware protection",) if bits & _HARDWARE_SLOWDOWN else ())


def memory_held(card: Any, pids: Collection[int]) -> int | None:
    """The bytes that these processes hold on a card."""
    users = ask_first(_COMPUTING, card) if pids else None
    if users is None:
        return None
    held = [user.usedGpuMemory for user in users if user.pid in pids]
    if held:
        return None if None in held else int(sum(held))
    return 0 if _lists_everyone(card, users) else None


def memory_by_process() -> dict[str, dict[int, int]]:
    """By card's UUID and process id, the bytes that the driver tells of."""
    try:
        with nvml_session():
            cards = (card for card in card_handles() if card is not None)
            return {ask("nvmlDeviceGetUUID", card) or "": _by_process(card) for card in cards}
    except pynvml.NVMLError:
        return {}


def _by_process(card: Any) -> dict[int, int]:
    users = [*(ask_first(_DRAWING, card) or ()), *(ask_first(_COMPUTING, card) or ())]
    return {user.pid: user.usedGpuMemory or 0 for user in users}


def _lists_everyone(card: Any, computing: list[Any]) -> bool:
    """Whether a process that is not among these can be said to hold nothing."""
    if "microsoft" in platform.release().lower():
        return False  # on WSL2 the memory is Windows' to hand out, and the list may stay empty
    # In a container NVML gives the host's numbers, or leaves processes out.
    if not all(psutil.pid_exists(user.pid) for user in computing):
        return False
    listed = sum(_by_process(card).values())
    memory = ask_memory(card)
    return memory is None or memory.used - listed <= _DRIVERS_OWN
