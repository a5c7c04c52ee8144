"""The devices of a server, and llama.cpp's rules for which of them holds each tensor."""

import bisect
import functools
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamakiln.machine.specs import Specs
from llamakiln.models.gguf import Tensor
from llamakiln.models.setup import Override, Rules, Setup
from llamakiln.models.shape import Shape

_LARGEST_SHARE = 1e30

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"

SPILL = re.compile(r"\^blk\\\.\(([0-9|]+)\)(\\\.ffn_\([a-z_|]+\)(?:_exps|\\\.))")
"""Matches the patterns that a fit writes: their blocks, and then their matrices."""

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
_INPUT = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.", "mask_embd.")
_FIRST_LAYER = ("token_embd_norm.", "rope_", "nextn.pre_projection.")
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
    specs: Specs | None = None
    """None for an RPC worker, which does not say what it is."""
    shares_host: bool = False
    """Unified memory: whatever the host takes, this device loses."""
    buffer: str | None = None
    """What a tensor override calls it, where that is not its name."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.buffer) if self.buffer else (self.name,)


@dataclass(frozen=True)
class Cpu:
    read_gbs: Callable[[], float | None]
    """Asked only when something is read from system memory, since it may have to be measured."""
    nominal_gbs: float
    cores: int
    """Those worth a thread each."""
    logical_cores: int
    threads: int | None = None
    """None leaves it to llama.cpp."""

    @property
    def useful_threads(self) -> float:
        """Threads work in step, so any that have to share a core hold up all the others."""
        threads = self.threads or self.cores
        return min(threads, self.cores) * min(self.logical_cores / threads, 1)


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Device, ...]
    """In the split's order."""
    host_memory: int
    host_free: int
    cpu: Cpu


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


class Placed(NamedTuple):
    tensor: Tensor
    layer: int | None
    """None for the input, which llama.cpp always reads on the host."""
    override: Override | None


class Moves(NamedTuple):
    """The part of a setup that takes tensors away from their layers, or leaves them unloaded."""

    overrides: tuple[Override, ...]
    before_moe: int
    cpu_moe_layers: int
    mtp: bool
    rules: Rules

    @classmethod
    def of(cls, setup: Setup) -> "Moves":
        before_moe, layers = setup.overrides_before_moe, setup.cpu_moe_layers
        return cls(setup.overrides, before_moe, layers, setup.mtp, setup.rules)


def loaded_tensors(shape: Shape, moves: Moves) -> Iterator[Placed]:
    moved = _moved(shape, moves)
    for tensor, layer in _loaded(shape, moves.mtp, moves.rules):
        yield Placed(tensor, layer, moved.get(tensor.name))


def _moved(shape: Shape, moves: Moves) -> dict[str, Override]:
    """By a tensor's name, the first override that matches it."""
    earlier, to_the_host = moves.overrides[: moves.before_moe], Override(EXPERTS, None)
    moved: dict[str, Override] = {}
    for override in reversed(moves.overrides):
        moved |= dict.fromkeys(_matched(shape, override.pattern), override)
    if moves.cpu_moe_layers:
        experts = _matched(shape, EXPERTS)
        for tensor, layer in _loaded(shape, moves.mtp, moves.rules):
            is_counted = (
                tensor.name in experts and layer is not None and layer < moves.cpu_moe_layers
            )
            if is_counted and moved.get(tensor.name) not in earlier:
                moved[tensor.name] = to_the_host
    return moved


@functools.lru_cache(maxsize=64)
def _matched(shape: Shape, pattern: str) -> frozenset[str]:
    if spill := SPILL.fullmatch(pattern):  # a search tries too many of these to compile each
        blocks, in_any_block = set(spill[1].split("|")), _matched(shape, rf"^blk\.\d+{spill[2]}")
        return frozenset(name for name in in_any_block if name.split(".")[1] in blocks)
    return frozenset(filter(re.compile(pattern).search, (tensor.name for tensor in shape.tensors)))


@functools.lru_cache(maxsize=16)
def _loaded(shape: Shape, mtp: bool, rules: Rules) -> list[tuple[Tensor, int | None]]:
    """Each with its layer."""
    unused = range(0) if mtp else range(shape.trunk, len(shape.layers))
    layers = (_layer_of(tensor.name, len(shape.layers), rules) for tensor in shape.tensors)
    return [pair for pair in zip(shape.tensors, layers, strict=True) if pair[1] not in unused]


def weights_of(shape: Shape, setup: Setup) -> Weights:
    return _weights(shape, Moves.of(setup))


@functools.lru_cache(maxsize=64)
def _weights(shape: Shape, moves: Moves) -> Weights:
    output = len(shape.layers)
    by_layer, largest = [0] * (output + 1), [0] * (output + 1)
    pinned: Counter[str | None] = Counter()
    largest_on_host, moved = 0, _moved(shape, moves)
    for (name, _, _, size), layer in _loaded(shape, moves.mtp, moves.rules):  # a search's hot loop
        if layer is None or name in moved:
            device = moved[name].device if name in moved else None
            pinned[device] += size
            if layer is not None and layer < output and device is None and size > largest_on_host:
                largest_on_host = size
        else:
            by_layer[layer] += size
            if size > largest[layer]:
                largest[layer] = size
    tied = _tied(shape, moves.overrides)
    return Weights(tuple(by_layer), dict(pinned), tied, tuple(largest[:-1]), largest_on_host)


def _layer_of(name: str, output: int, rules: Rules) -> int | None:
    if block := _BLOCK.match(name):
        return min(int(block[1]), output)
    if name.startswith(_INPUT):
        return None
    early = name.startswith(_FIRST_LAYER) or (
        rules.early_projection and name.startswith(_PROJECTION)
    )
    return 0 if early else output


def _tied(shape: Shape, overrides: tuple[Override, ...]) -> int:
    # An override sends both uses of the embeddings to one place, where they are stored once.
    is_moved = any("token_embd.weight" in _matched(shape, one.pattern) for one in overrides)
    return 0 if is_moved else _shared_embeddings(shape)


@functools.lru_cache(maxsize=16)
def _shared_embeddings(shape: Shape) -> int:
    sizes = {tensor.name: tensor.size for tensor in shape.tensors}
    is_tied = shape.family.ties_output and "output.weight" not in sizes
    return sizes.get("token_embd.weight", 0) if is_tied else 0
