"""What llama.cpp's own --fit makes of the settings that were left unset.

Unlike our fit, it gives up context first, down to a floor, and only then moves any weights.
"""

from dataclasses import dataclass, replace

from llamakiln.models.fit import Choice, Fitted, fit
from llamakiln.models.memory import Load, estimate
from llamakiln.models.placement import Hardware


@dataclass(frozen=True)
class OwnFit:
    choices: frozenset[Choice]
    margins: tuple[int, ...]
    """The bytes that it leaves free on each device."""
    least_context: int
    """For each stream of the cache."""


def as_llama_cpp_fits(load: Load, hardware: Hardware, own: OwnFit) -> Fitted | None:
    """None where it changes nothing."""
    if not own.choices or any(device.free is None for device in hardware.devices):
        return None
    target = _with_margins(load, hardware, own.margins)
    shrunk = _with_less_context(load, target, own) if "context" in own.choices else load
    gave_up, placement = [], own.choices - {"context"}
    if shrunk != load:
        gave_up.append(f"The context shrinks to about {shrunk.setup.context:,} tokens.")
        if shrunk.setup.cells > own.least_context:  # that made room for all the weights
            placement &= {"tensor_split"}
    if placement and any(use.shortfall for use in estimate(shrunk, target).devices):
        moved = fit(shrunk, target, placement)
        return Fitted(moved.load, (*gave_up, *moved.gave_up))
    return Fitted(shrunk, tuple(gave_up)) if gave_up else None


def _with_margins(load: Load, hardware: Hardware, margins: tuple[int, ...]) -> Hardware:
    """Devices on which our estimate fits just when llama.cpp's target is met."""
    devices = []
    for device, margin in zip(hardware.devices, margins, strict=True):
        # A card has lost about its reserve by the time that llama.cpp asks how much is free.
        taken = margin if device.uuid else margin - load.reserve(device)
        devices.append(replace(device, free=max((device.free or 0) - taken, 0)))
    return replace(hardware, devices=tuple(devices))


def _with_less_context(load: Load, target: Hardware, own: OwnFit) -> Load:
    """It adds the devices up, and takes memory to grow in a straight line with the context."""
    setup, whole = load.setup, estimate(load, target).devices
    least = own.least_context * setup.streams
    room, most_needed = sum(use.free or 0 for use in whole), sum(use.total for use in whole)
    if most_needed <= room or setup.context <= least:
        return load
    if len(whole) > 1:  # for what whole layers, or whole experts, leave unused on each
        layer = sum(use.weights for use in whole) // load.shape.trunk
        room -= (len(whole) + 1) * layer // (6 if load.shape.experts else 2)
    least_needed = sum(use.total for use in estimate(load.having(context=least), target).devices)
    if room <= least_needed:
        return load.having(context=least)
    more = (setup.context - least) * (room - least_needed) // (most_needed - least_needed)
    context = least + more
    return load.having(context=max(context - context % (256 * setup.streams), least))
