"""What each layer keeps of a conversation: keys and values, or a recurrent state."""

from llamakiln.models.setup import Setup, round_up
from llamakiln.models.shape import Layer, Shape
from llamakiln.models.tensor_types import CACHE_TYPES

_SMALLEST_ROTATION = 64


def window_cells(shape: Shape, setup: Setup) -> int:
    """The tokens that each stream holds in a sliding-window layer."""
    if setup.swa_full:
        return setup.cells
    windows = shape.window * (setup.parallel if setup.unified else 1)
    return min(setup.cells, round_up(windows + min(setup.ubatch, setup.context), setup.padding))


def context_by_layer(shape: Shape, setup: Setup, *, mtp: bool = False) -> list[int]:
    """Bytes for each block. MTP blocks are cached apart from the rest, and only when drafting."""
    counts = [0] * len(shape.layers)
    cached = range(shape.trunk, len(counts)) if mtp else range(0 if shape.encoder else shape.trunk)
    for layer, places in shape.kinds.items():
        count = _layer_bytes(shape, setup, layer)
        for index in filter(cached.__contains__, places):
            counts[index] = count
    return counts


def _layer_bytes(shape: Shape, setup: Setup, layer: Layer) -> int:
    state = layer.state_bytes * setup.parallel * (1 + setup.drafted)
    if not layer.kv_heads:
        return state
    keys, values = CACHE_TYPES[setup.cache_type_k], CACHE_TYPES[setup.cache_type_v]
    if shape.latent and not setup.rules.latent_values:
        value_width = 0
    elif setup.flash_attention:
        value_width = layer.value_width
    else:  # transposed values need the same width in every layer
        value_width = max(other.value_width for other in shape.kinds)
    cells = window_cells(shape, setup) if layer.sliding else setup.cells
    cache = cells * setup.streams * (keys.size(layer.key_width) + values.size(value_width))
    return state + cache + (_rotation_bytes(setup, layer, value_width) * setup.rules.rotations)


def _rotation_bytes(setup: Setup, layer: Layer, value_width: int) -> int:
    sides = []
    if CACHE_TYPES[setup.cache_type_k].quantised and layer.key_length % _SMALLEST_ROTATION == 0:
        sides.append(layer.key_length & -layer.key_length)  # the largest power of two in it
    rotates_values = value_width and layer.value_length % _SMALLEST_ROTATION == 0
    if CACHE_TYPES[setup.cache_type_v].quantised and rotates_values:
        sides.append(_SMALLEST_ROTATION)
    return sum(4 * side * side for side in sides)
