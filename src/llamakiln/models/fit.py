"""The settings that were left open, the split among them, chosen against free memory."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from llamakiln.models.cache import context_by_layer
from llamakiln.models.estimate import Estimate
from llamakiln.models.memory import Load, estimate
from llamakiln.models.placement import Device, Hardware, offloaded_range, weights_of
from llamakiln.models.shape import Shape
from llamakiln.toolbox.text import GIB

_ATTEMPTS = 8
_SLACK = GIB
_EVENNESS = 0.02
"""How much an even fill counts against speed: just enough to decide between equal cards."""

Choice = Literal["context", "gpu_layers", "tensor_split", "cache_type", "cpu_moe_layers"]

SMALLEST_CONTEXT = 4096
_WORKING_CONTEXT = 8192
"""Kept when weights must leave the cards anyway, since a few more layers would not buy much."""
_CONTEXT_STEP = 1024


def fitting_split(load: Load, hardware: Hardware) -> tuple[int, ...] | None:
    """Layer counts that fit when every device may be used, or None if there are none."""
    return _settled(load, hardware, range(len(hardware.devices)), best=False)


def best_split(load: Load, hardware: Hardware) -> tuple[int, ...] | None:
    """Layer counts on as few devices as will do, with as much as possible on the fastest."""
    for chosen in _choices(hardware.devices):
        if counts := _settled(load, hardware, chosen, best=False):
            roomy = _settled(load, _with_slack(hardware), chosen, best=True)
            return roomy or _settled(load, hardware, chosen, best=True) or counts
    return None


def _with_slack(hardware: Hardware) -> Hardware:
    """The fastest card is not filled to the brim while another has room to spare."""
    devices = (replace(d, free=d.free and max(d.free - _SLACK, 0)) for d in hardware.devices)
    return replace(hardware, devices=tuple(devices))


def _choices(devices: Sequence[Device]) -> Iterator[list[int]]:
    usable = [index for index, device in enumerate(devices) if device.free]
    fastest = sorted(
        usable,
        key=lambda i: (
            -_speed(devices[i]),
            -(devices[i].free or 0),
        ),
    )
    roomiest = sorted(fastest, key=lambda i: -(devices[i].free or 0))
    yield from ([index] for index in fastest)
    for count in range(2, len(usable) + 1):
        yield from (sorted(order[:count]) for order in (fastest, roomiest))


def _layer_costs(load: Load) -> list[int]:
    """Weights and context of each offloaded layer, in order."""
    shape, setup = load.shape, load.setup
    weights = weights_of(shape, setup)
    context = [round(n * load.corrections.context) for n in context_by_layer(shape, setup)]
    beside = [*(context if setup.kv_offload else [0] * len(context)), weights.tied]
    return [weights.by_layer[i] + beside[i] for i in offloaded_range(len(shape.layers), setup)]


def _settled(
    load: Load, hardware: Hardware, chosen: Sequence[int], *, best: bool
) -> tuple[int, ...] | None:
    """Divide the layers, then ask the real estimate what else each device has to hold.

    Compute, a projector, a draft and overrides all depend on the split. A device that turns out
    too full is offered that much less next time, so every answer has passed the estimate.
    """
    devices = hardware.devices
    ends = [0, *itertools.accumulate(_layer_costs(load))]
    rooms = [
        max((device.free or 0) - load.reserve(device), 0) if index in chosen else 0
        for index, device in enumerate(devices)
    ]
    for _ in range(_ATTEMPTS + len(chosen)):
        counts = _fastest(ends, rooms, devices) if best else _filled(ends, rooms)
        if counts is None:
            return None
        outcome = estimate(load.having(tensor_split=counts), hardware)
        if not any(use.shortfall for use in outcome.devices):
            return counts
        rooms = _tightened(rooms, ends, counts, outcome)
    return None


def _tightened(
    rooms: list[int], ends: list[int], counts: Sequence[int], outcome: Estimate
) -> list[int]:
    cuts = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [
        min(room, ends[stop] - ends[start] - use.shortfall) if use.shortfall else room
        for room, (start, stop), use in zip(rooms, cuts, outcome.devices, strict=True)
    ]


def _reach(ends: list[int], start: int, room: int) -> int:
    """One past the last layer that a device can hold, counting from `start`."""
    return bisect.bisect_right(ends, ends[start] + room) - 1 if room > 0 else start


def _filled(ends: list[int], rooms: list[int]) -> tuple[int, ...] | None:
    """Each device in turn takes all that it can."""
    counts: list[int] = []
    for room in rooms:
        start = sum(counts)
        counts.append(_reach(ends, start, room) - start)
    return tuple(counts) if sum(counts) == len(ends) - 1 else None


def _fastest(
    ends: list[int], rooms: list[int], devices: Sequence[Device]
) -> tuple[int, ...] | None:
    """The division that takes least time to read, as generating a token has to."""
    plans: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for room, device in zip(rooms, devices, strict=True):
        extended: dict[int, tuple[float, tuple[int, ...]]] = {}
        for start, (time, counts) in plans.items():
            for stop in range(start, _reach(ends, start, room) + 1):
                held = ends[stop] - ends[start]
                total = time + held / _speed(device) * (1 + _EVENNESS * held / max(room, 1))
                if total < extended.get(stop, (math.inf,))[0]:
                    extended[stop] = (total, (*counts, stop - start))
        plans = extended
    return plans[len(ends) - 1][1] if len(ends) - 1 in plans else None


@dataclass(frozen=True)
class Fitted:
    load: Load
    """The nearest attempt, when nothing fits."""
    gave_up: tuple[str, ...]


def context_presets(shape: Shape) -> list[int]:
    """From 4k to the model's limit, doubling."""
    doubled = (SMALLEST_CONTEXT << power for power in range(20))
    return [*(size for size in doubled if size < shape.trained_context), shape.trained_context]


def fit(
    load: Load, hardware: Hardware, choose: frozenset[Choice], ceiling: int | None = None
) -> Fitted:
    """The best values for the settings in `choose`; the others are kept as `load` has them.

    `ceiling` is the largest context worth having, where that is less than the model's limit.
    """
    search = _Search(hardware, choose)
    limit = min(load.shape.trained_context, ceiling or load.shape.trained_context)
    ideal = search.ideal(load, limit)
    found = next(search.candidates(ideal), None)
    if found is None:
        return Fitted(search.arranged(search.starting(ideal, SMALLEST_CONTEXT)), ())
    chosen = search.arranged(search.grown(found, limit))
    return Fitted(chosen, tuple(_concessions(ideal, chosen, hardware)))


@dataclass(frozen=True)
class _Search:
    hardware: Hardware
    choose: frozenset[Choice]

    def ideal(self, load: Load, limit: int) -> Load:
        best: dict[Choice, dict[str, object]] = {
            "context": {"context": limit},
            "gpu_layers": {"gpu_layers": None},
            "tensor_split": {"tensor_split": ()},
            "cache_type": {"cache_type_k": "f16", "cache_type_v": "f16"},
            "cpu_moe_layers": {"cpu_moe_layers": 0},
        }
        return load.having(**{k: v for name in self.choose for k, v in best[name].items()})

    def splits(self, load: Load) -> bool:
        devices = self.hardware.devices
        return "tensor_split" in self.choose and bool(devices) and load.setup.gpu_layers != 0

    def fits_devices(self, load: Load) -> bool:
        if self.splits(load):
            return fitting_split(load, self.hardware) is not None
        return not any(use.shortfall for use in estimate(load, self.hardware).devices)

    def fits(self, load: Load) -> bool:
        return self.fits_devices(load) and not estimate(load, self.hardware).host.shortfall

    def arranged(self, load: Load) -> Load:
        if not self.splits(load):
            return load
        counts = best_split(load, self.hardware) or fitting_split(load, self.hardware)
        return load.having(tensor_split=counts or _by_free_memory(load, self.hardware))

    def starting(self, load: Load, context: int) -> Load:
        """With the least context that is worth giving anything else up for."""
        if "context" not in self.choose:
            return load
        return load.having(context=min(context, load.setup.context))

    def cached_as(self, load: Load, *kinds: str) -> list[Load]:
        """The load with each of these cache types that can be chosen for it."""
        if "cache_type" not in self.choose or not _can_quantise_cache(load):
            return []
        return [load.having(cache_type_k=kind, cache_type_v=kind) for kind in kinds]

    def candidates(self, ideal: Load) -> Iterator[Load]:
        """Loads that fit, those that give up least first."""
        least = self.starting(ideal, SMALLEST_CONTEXT)
        yield from filter(self.fits, (least, *self.cached_as(least, "q8_0")))
        working = self.starting(ideal, _WORKING_CONTEXT)
        yield from self.least_moved(working, "cpu_moe_layers")
        if "context" not in self.choose:  # at a short context, 4 bits would save next to nothing
            yield from filter(self.fits, self.cached_as(ideal, "q4_0"))
        for load in (working, least):
            yield from self.least_moved(load, "cpu_moe_layers")
            yield from self.least_moved(load, "gpu_layers")
        for load in self.cached_as(least, "q4_0"):
            moved = (self.moved(load, setting) for setting in ("cpu_moe_layers", "gpu_layers"))
            yield from filter(None, moved)

    def least_moved(self, load: Load, setting: Choice) -> list[Load]:
        """An 8-bit cache is worth having here only if it keeps more on the cards."""
        options = (self.moved(option, setting) for option in (load, *self.cached_as(load, "q8_0")))
        return sorted(
            filter(None, options),
            key=lambda option: (-_offloaded(option), option.setup.cpu_moe_layers),
        )

    def moved(self, load: Load, setting: Choice) -> Load | None:
        """With as few experts, or as few layers, on the host as will let the rest fit."""
        shape = load.shape
        if setting not in self.choose or not self.hardware.devices:
            return None
        if setting == "cpu_moe_layers":
            counts = range(1, shape.trunk + 1) if shape.experts else range(0)
        else:
            counts = range(shape.offloadable - 1, -1, -1)
            if shape.experts and "cpu_moe_layers" in self.choose:
                load = load.having(cpu_moe_layers=shape.trunk)
        first = bisect.bisect_left(
            counts, True, key=lambda count: self.fits_devices(load.having(**{setting: count}))
        )
        moved = load.having(**{setting: counts[first]}) if first < len(counts) else None
        return moved if moved and self.fits(moved) else None

    def grown(self, load: Load, limit: int) -> Load:
        """With the largest context that still fits."""
        if "context" not in self.choose:
            return load
        if self.fits(load.having(context=limit)):
            return load.having(context=limit)
        larger = range(load.setup.context + _CONTEXT_STEP, limit, _CONTEXT_STEP)
        fitting = bisect.bisect_left(
            larger, True, key=lambda context: not self.fits(load.having(context=context))
        )
        return load.having(context=larger[fitting - 1]) if fitting else load


def _offloaded(load: Load) -> int:
    return len(offloaded_range(len(load.shape.layers), load.setup))


def _can_quantise_cache(load: Load) -> bool:
    """It takes flash attention, and heads that are a whole number of 32-value blocks."""
    cached = [layer for layer in load.shape.layers if layer.kv_heads]
    whole = all(layer.key_length % 32 == layer.value_length % 32 == 0 for layer in cached)
    return load.setup.flash_attention and bool(cached) and whole


def _by_free_memory(load: Load, hardware: Hardware) -> tuple[int, ...]:
    unsplit = estimate(load.having(tensor_split=()), hardware)
    return tuple(use.layers for use in unsplit.devices)


def _concessions(ideal: Load, chosen: Load, hardware: Hardware) -> Iterator[str]:
    before, after, shape = ideal.setup, chosen.setup, ideal.shape
    if after.cache_type_k != before.cache_type_k:
        cost = "little" if after.cache_type_k == "q8_0" else "some"
        yield f"The cache is {after.cache_type_k} instead of f16, which costs {cost} accuracy."
    if after.cpu_moe_layers != before.cpu_moe_layers:
        yield (
            f"The experts of {after.cpu_moe_layers} of {shape.trunk} layers stay on the CPU, "
            "which is slower."
        )
    if after.gpu_layers != before.gpu_layers:
        where = "the cards" if len(hardware.devices) > 1 else "the card"
        yield (
            f"Only {after.gpu_layers} of {shape.offloadable} layers are on {where}, "
            "which is much slower."
        )


def _speed(device: Device) -> float:
    return device.specs.bandwidth_gbs if device.specs else 1
