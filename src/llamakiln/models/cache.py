"""What each layer keeps of a conversation: keys and values, or a recurrent state."""

from llamakiln.models.setup import Setup, round_up
from llamakiln.models.shape import Layer, Shape, SideCache
from llamakiln.models.tensor_types import CACHE_TYPES

_SMALLEST_ROTATION = 64


def streams_of(shape: Shape, setup: Setup) -> int:
    """Slots cannot share a compressed cache, so a unified one is as long again for each."""
    return setup.parallel if shape.compresses else setup.streams


def window_cells(shape: Shape, setup: Setup) -> int:
    """The tokens that each stream holds in a sliding-window layer."""
    return _window_cells(shape, setup, streams_of(shape, setup))


def _window_cells(shape: Shape, setup: Setup, streams: int) -> int:
    if setup.swa_full:
        return setup.cells
    windows = shape.window * (setup.parallel // streams)
    return min(setup.cells, round_up(windows + min(setup.ubatch, setup.context), setup.padding))


def side_cells(cache: SideCache, setup: Setup) -> int:
    return round_up(-(-setup.cells // cache.ratio), setup.padding)


def context_by_layer(shape: Shape, setup: Setup, *, mtp: bool = False) -> list[int]:
    """Bytes for each block. MTP blocks are cached apart from the rest, and only when drafting."""
    counts = [0] * len(shape.layers)
    cached = range(shape.trunk, len(counts)) if mtp else _main_cache(shape)
    for layer, places in shape.kinds.items():
        count = _layer_bytes(shape, setup, layer, mtp)
        for index in filter(cached.__contains__, places):
            counts[index] = count
    return counts


def _main_cache(shape: Shape) -> range:
    if shape.encoder or shape.family.borrows_cache:
        return range(0)
    # DeepSeek 4 sets a window aside for its MTP block here too, which is never used.
    return range(len(shape.layers) if shape.compresses else shape.trunk)


def _layer_bytes(shape: Shape, setup: Setup, layer: Layer, mtp: bool) -> int:
    count = layer.state_bytes * setup.parallel * (1 + setup.drafted * shape.rolls_back)
    is_ordinary = mtp and shape.compresses  # that block gets the usual cache, values and all
    streams = setup.streams if is_ordinary else streams_of(shape, setup)
    if setup.rules.indexers:
        count += sum(_side_bytes(cache, setup, streams) for cache in layer.side_caches)
    if not layer.kv_heads:
        return count
    if shape.latent and not (setup.rules.latent_values or is_ordinary):
        value_width = 0
    elif setup.flash_attention:
        value_width = layer.value_width
    else:  # transposed values need the same width in every layer
        value_width = max(other.value_width for other in shape.kinds)
    cells = _window_cells(shape, setup, streams) if layer.sliding else setup.cells
    count += cells * streams * cell_bytes(setup, layer.key_width, value_width, layer.kv_heads)
    return count + rotation_bytes(setup, layer.key_length, layer.value_length if value_width else 0)


def _side_bytes(cache: SideCache, setup: Setup, streams: int) -> int:
    lengths = cache.key_length, cache.value_length
    stored = side_cells(cache, setup) * streams * cell_bytes(setup, *lengths)
    return stored + rotation_bytes(setup, *lengths, always=cache.rotated)


def cell_bytes(setup: Setup, key_width: int, value_width: int, heads: int = 1) -> int:
    keys, values = CACHE_TYPES[setup.cache_type_k], CACHE_TYPES[setup.cache_type_v]
    return keys.size(key_width, heads) + values.size(value_width, heads)


def rotation_bytes(
    setup: Setup, key_length: int, value_length: int, *, always: bool = False
) -> int:
    """The matrices that turn a layer's keys and values before they are quantised."""
    if not setup.rules.rotations:
        return 0
    sides = []
    rotates_keys = CACHE_TYPES[setup.cache_type_k].quantised and not key_length % _SMALLEST_ROTATION
    if rotates_keys or always:
        largest_power_of_two = key_length & -key_length
        sides.append(max(largest_power_of_two, _SMALLEST_ROTATION))
    rotates_values = value_length and value_length % _SMALLEST_ROTATION == 0
    if CACHE_TYPES[setup.cache_type_v].quantised and rotates_values:
        sides.append(_SMALLEST_ROTATION)
    return sum(4 * side * side for side in sides)
