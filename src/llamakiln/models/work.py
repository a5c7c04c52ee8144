"""What one token asks of a model's weights, layer by layer, and where those weights lie."""

import functools
import math
import operator
import re
from typing import NamedTuple

from llamakiln.models.gguf import Tensor
from llamakiln.models.placement import EXPERTS, Moves, loaded_tensors
from llamakiln.models.shape import Shape

WITH_ITS_LAYER = ""
"""In place of a device's name, for tensors that no override moves."""

_NARROW_BITS = 4
_EXPERTS = re.compile(EXPERTS)


class Matrices(NamedTuple):
    read: float = 0
    """The bytes that one token reads, which of the experts is only its share."""
    weights: float = 0
    narrow: float = 0
    """The weights in those bytes, and those among them of under four bits."""
    dense_bytes: int = 0
    dense_weights: int = 0
    expert_bytes: int = 0
    """Of all the experts, like `expert_weights`."""
    expert_weights: int = 0

    @property
    def stored(self) -> int:
        return self.dense_bytes + self.expert_bytes


def total(*parts: Matrices) -> Matrices:
    return functools.reduce(lambda a, b: Matrices(*map(operator.add, a, b)), parts, Matrices())


def without(whole: Matrices, part: Matrices) -> Matrices:
    return Matrices(*map(operator.sub, whole, part))


def matrices_of(tensor: Tensor, shape: Shape) -> Matrices:
    size, count = tensor.size, math.prod(tensor.shape)
    narrow = count if 8 * size < _NARROW_BITS * count else 0
    if not (shape.experts and _EXPERTS.search(tensor.name)):
        return Matrices(size, count, narrow, dense_bytes=size, dense_weights=count)
    share = min(shape.experts_used / shape.experts, 1)
    used = (size * share, count * share, narrow * share)
    return Matrices(*used, expert_bytes=size, expert_weights=count)


@functools.lru_cache(maxsize=16)
def _by_name(shape: Shape) -> dict[str, Matrices]:
    return {tensor.name: matrices_of(tensor, shape) for tensor in shape.tensors}


Parts = tuple[tuple[str | None, Matrices], ...]
"""One layer's weights, by the name of their device. None is the host."""


@functools.lru_cache(maxsize=32)
def parts_by_layer(shape: Shape, moves: Moves) -> list[Parts]:
    """The last is the output layer. Of the input's embeddings a token reads only one row."""
    by_name = _by_name(shape)
    layers: list[dict[str | None, list[Matrices]]] = [{} for _ in range(shape.offloadable)]
    for tensor, layer, override in loaded_tensors(shape, moves):
        if tensor.name == "token_embd.weight" and "output.weight" not in by_name:
            layer = len(shape.layers)
        if layer is not None:
            device = override.device if override else WITH_ITS_LAYER
            layers[layer].setdefault(device, []).append(by_name[tensor.name])
    return [tuple((device, _total(*own)) for device, own in parts.items()) for parts in layers]


_total = functools.lru_cache(maxsize=256)(total)  # most layers are alike
