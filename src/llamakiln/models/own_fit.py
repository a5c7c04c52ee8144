"""What llama.cpp's own --fit makes of the settings that were left unset.

Unlike our fit, it gives up context first, down to a floor, and only then moves any weights.
"""

from dataclasses import dataclass, replace

from llamakiln.machine.specs import Specs
from llamakiln.models.fit import Concession, Fitted, Fitter
from llamakiln.models.memory import Load, estimate
from llamakiln.models.placement import Cpu, Hardware
from llamakiln.models.search import Choice, Placed

_ANY_CARD, _ANY_CPU = Specs(500, 5000, 2000, 16), Cpu(lambda: 40, 40, 8, 8)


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
        sentence = f"The context shrinks to about {shrunk.setup.context:,} tokens."
        gave_up.append(Concession("less context", sentence))
        if shrunk.setup.cells > own.least_context:  # that made room for all the weights
            placement &= {"tensor_split"}
    if placement and any(use.shortfall for use in estimate(shrunk, target).devices):
        moved = Fitter(shrunk, target, placement, depth=0).fit()
        shrunk, gave_up = moved.placed.load, [*gave_up, *moved.gave_up]
    return None if shrunk == load else Fitted(Placed(shrunk, hardware), tuple(gave_up))


def _with_margins(load: Load, hardware: Hardware, margins: tuple[int, ...]) -> Hardware:
    """Devices on which our estimate fits just when llama.cpp's target is met.

    It knows nothing of their speeds, so they are all alike.
    """
    devices = []
    for device, margin in zip(hardware.devices, margins, strict=True):
        # A card has lost about its reserve by the time that llama.cpp asks how much is free.
        lost = load.reserve(device) if device.uuid else 0
        alike = replace(device, uuid=None, specs=_ANY_CARD)
        free = (device.free or 0) - margin - lost + load.reserve(alike)
        devices.append(replace(alike, free=max(free, 0)))
    return Hardware(tuple(devices), hardware.host_memory, hardware.host_free, _ANY_CPU)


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
