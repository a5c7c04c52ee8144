"""Feed-forward weights sent to the host, a layer or a part of one at a time.

A MoE spills its experts, and a dense model its feed-forward matrices. Either keeps its attention
and its cache on the card.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from llamakiln.models.placement import SPILL, Moves, loaded_tensors
from llamakiln.models.setup import Override, Setup
from llamakiln.models.shape import Shape
from llamakiln.models.work import Matrices, matrices_of, total

_WHOLE = "gate|up|gate_up|down"
_PORTIONS = (_WHOLE, "down", "gate|up|gate_up", "gate|down")


class Portion(NamedTuple):
    names: str
    """Of the feed-forward matrices, as a pattern's alternatives."""
    matrices: Matrices


def _ending(shape: Shape) -> str:
    return "_exps" if shape.experts else r"\."


@functools.lru_cache(maxsize=16)
def portions_by_layer(shape: Shape, moves: Moves) -> list[tuple[Portion, ...]]:
    """What each layer could spill, the smallest first and the whole of it last."""
    spillable = re.compile(rf"\.ffn_({_WHOLE}){_ending(shape)}")
    layers: list[list[tuple[str, Matrices]]] = [[] for _ in range(shape.offloadable)]
    for tensor, layer, override in loaded_tensors(shape, moves):
        if layer is not None and not override and (found := spillable.search(tensor.name)):
            layers[layer].append((found[1], matrices_of(tensor, shape)))
    return [_portions(tuple(tensors)) for tensors in layers]


@functools.lru_cache(maxsize=64)
def _portions(tensors: tuple[tuple[str, Matrices], ...]) -> tuple[Portion, ...]:
    by_size: dict[int, Portion] = {}
    for names in _PORTIONS:
        matrices = total(*(own for name, own in tensors if name in names.split("|")))
        by_size.setdefault(matrices.stored, Portion(names, matrices))
    return tuple(by_size[size] for size in sorted(by_size) if size)


def with_spill(shape: Shape, setup: Setup, spilled: Mapping[int, Portion]) -> Setup:
    """As far as it can be, this is said by a count of layers, and the rest by overrides."""
    whole = {layer for layer, portion in spilled.items() if portion.names == _WHOLE}
    count = 0
    if shape.experts and whole:
        portions = portions_by_layer(shape, Moves.of(setup))
        kept = (layer for layer in range(shape.trunk) if portions[layer] and layer not in whole)
        count = next(kept, shape.trunk) if min(whole) == _first_with(portions) else 0
        setup = replace(setup, cpu_moe_layers=count)
    fused = any("ffn_gate_up" in tensor.name for tensor in shape.tensors)
    overrides = []
    for names in _PORTIONS:
        layers = [str(at) for at in sorted(spilled) if at >= count and spilled[at].names == names]
        if layers:
            names = names if fused else names.replace("|gate_up", "")
            pattern = rf"^blk\.({'|'.join(layers)})\.ffn_({names}){_ending(shape)}"
            overrides.append(Override(pattern, None))
    return replace(setup, overrides=(*setup.overrides, *overrides))


def _first_with(portions: list[tuple[Portion, ...]]) -> int | None:
    return next((layer for layer, own in enumerate(portions) if own), None)


def is_spill(pattern: str) -> bool:
    """Whether an override's pattern is of the form that `with_spill` writes."""
    return bool(SPILL.fullmatch(pattern))
