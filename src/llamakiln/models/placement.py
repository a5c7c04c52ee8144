"""The devices of a server, and llama.cpp's rules for which of them holds each tensor."""

import bisect
import functools
import re
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from llamakiln.models.setup import Override, Rules, Setup
from llamakiln.models.shape import Shape

_LARGEST_SHARE = 1e30

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
_EXPERTS = re.compile(EXPERTS)
_INPUT = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
_FIRST_LAYER = ("token_embd_norm.", "rope_")
_PROJECTION = ("per_layer_model_proj.", "per_layer_proj_norm.")


@dataclass(frozen=True)
class Device:
    name: str
    """As the server will call it: CUDA0, RPC1."""
    label: str
    uuid: str | None = None
    memory: int | None = None
    """In bytes, like `free`. None where it is not known."""
    free: int | None = None
    speed: float = 1.0
    """Memory bandwidth, which only has to rank the devices."""
    shares_host: bool = False
    """Unified memory: whatever the host takes, this device loses."""
    buffer: str | None = None
    """What a tensor override calls it, where that is not its name."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.buffer) if self.buffer else (self.name,)


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Device, ...]
    """In the split's order."""
    host_memory: int
    host_free: int


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def offloaded_range(layers: int, setup: Setup) -> range:
    """The layers that are not on the host, where index `layers` is the output layer."""
    count = layers + 1 if setup.gpu_layers is None else min(setup.gpu_layers, layers + 1)
    start = max(layers + setup.rules.output_first - count, 0)
    return range(start, start + count)


def shares(setup: Setup, devices: Sequence[Device]) -> tuple[float, ...]:
    """One share for each device. Without a split, llama.cpp goes by free memory."""
    padded = (*setup.tensor_split, *[0.0] * len(devices))[: len(devices)]
    given = tuple(_float32(min(share, _LARGEST_SHARE)) for share in padded)
    if any(given):
        return given
    free = tuple(float(device.free or 0) for device in devices)
    is_known = all(device.free is not None for device in devices) and any(free)
    return free if is_known else (1.0,) * len(devices)


def place(layers: int, setup: Setup, devices: Sequence[Device]) -> list[int | None]:
    """The index of the device of each layer and, last, of the output layer. None is the host."""
    places: list[int | None] = [None] * (layers + 1)
    if not devices:
        return places
    # llama.cpp works in single precision, which decides a layer that falls on a boundary.
    sums = [0.0]
    for share in shares(setup, devices):
        sums.append(_float32(sums[-1] + _float32(share)))
    bounds = [_float32(value / sums[-1]) for value in sums[1:]]
    offloaded = offloaded_range(layers, setup)
    for position, layer in enumerate(offloaded):
        places[layer] = bisect.bisect_right(bounds, _float32(position / len(offloaded)))
    return places


@dataclass(frozen=True)
class Weights:
    by_layer: tuple[int, ...]
    """Bytes that go wherever their layer does. The last entry is the output layer."""
    pinned: dict[str | None, int]
    """Bytes by device name, wherever their layer is. None is the host."""
    tied: int
    """The embeddings' size, where a card with the output layer needs a copy of them."""
    largest: tuple[int, ...]
    """Each block's largest tensor."""
    largest_on_host: int
    """The largest tensor that was sent to the host from a block."""


def weights_of(shape: Shape, setup: Setup) -> Weights:
    earlier = setup.overrides[: setup.overrides_before_moe]
    return _weights(shape, setup.overrides, earlier, setup.cpu_moe_layers, setup.mtp, setup.rules)


@functools.lru_cache(maxsize=64)
def _weights(
    shape: Shape,
    overrides: tuple[Override, ...],
    before_moe: tuple[Override, ...],
    cpu_moe_layers: int,
    mtp: bool,
    rules: Rules,
) -> Weights:
    output = len(shape.layers)
    by_layer, largest = [0] * (output + 1), [0] * (output + 1)
    pinned: Counter[str | None] = Counter()
    largest_on_host = 0
    for layer, expert, override, size in _sorted_tensors(shape, overrides, rules):
        if layer is not None and shape.trunk <= layer < output and not mtp:
            continue
        if expert and layer is not None and layer < cpu_moe_layers and override not in before_moe:
            override = Override(EXPERTS, None)
        if layer is None or override:
            device = override.device if override else None
            pinned[device] += size
            if layer is not None and layer < output and device is None:
                largest_on_host = max(largest_on_host, size)
        else:
            by_layer[layer] += size
            largest[layer] = max(largest[layer], size)
    tied = _tied(shape, overrides)
    return Weights(tuple(by_layer), dict(pinned), tied, tuple(largest[:-1]), largest_on_host)


@functools.lru_cache(maxsize=16)
def _sorted_tensors(
    shape: Shape, overrides: tuple[Override, ...], rules: Rules
) -> list[tuple[int | None, bool, Override | None, int]]:
    """For each tensor: its layer, whether it holds experts, its override and its size."""
    facts = []
    for tensor in shape.tensors:
        layer = _layer_of(tensor.name, len(shape.layers), rules)
        is_expert = bool(_EXPERTS.search(tensor.name))
        facts.append((layer, is_expert, _override_of(tensor.name, overrides), tensor.size))
    return facts


def _layer_of(name: str, output: int, rules: Rules) -> int | None:
    """None for the input, which llama.cpp always reads on the host."""
    if block := _BLOCK.match(name):
        return min(int(block[1]), output)
    if name.startswith(_INPUT):
        return None
    early = name.startswith(_FIRST_LAYER) or (
        rules.early_projection and name.startswith(_PROJECTION)
    )
    return 0 if early else output


def _override_of(name: str, overrides: tuple[Override, ...]) -> Override | None:
    return next((override for override in overrides if re.search(override.pattern, name)), None)


def _tied(shape: Shape, overrides: tuple[Override, ...]) -> int:
    sizes = {tensor.name: tensor.size for tensor in shape.tensors}
    # An override sends both uses of the embeddings to one place, where they are stored once.
    if shape.encoder or "output.weight" in sizes or _override_of("token_embd.weight", overrides):
        return 0
    return sizes.get("token_embd.weight", 0)
