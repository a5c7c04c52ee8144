"""The compute buffers: what a micro-batch needs on its way through the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamakiln.models.cache import cell_bytes, side_cells, streams_of, window_cells
from llamakiln.models.setup import Setup
from llamakiln.models.shape import Layer, Shape

_F32, _F16 = 4, 2
PIPELINE_COPIES = 4
"""With several devices that hold everything, this many micro-batches are under way at once."""


@dataclass(frozen=True)
class Scratch:
    """The parts of a buffer. Attention, feed-forward and logits take turns in the same memory."""

    inputs: int
    """On any device that runs a block: the hidden states that arrive, and the masks."""
    first: int
    """What the first such device adds to that."""
    later: int
    """What each of the others adds."""
    each_later_block: int
    """What each block on one of the others copies from the first."""
    carried: int
    """What passes from one step to the next."""
    attention: int
    feed_forward: int
    outputs: int
    """How many tokens get logits."""
    logits: int
    host: int
    """On the host, when it only prepares the inputs."""


def scratch_for(shape: Shape, setup: Setup, *, pipelined: bool, mtp: bool = False) -> Scratch:
    """`pipelined`: inputs are queued for each device. `mtp`: for the MTP blocks, not the rest."""
    tokens = min(setup.ubatch, setup.context)
    copies = PIPELINE_COPIES if pipelined else 1
    layers = [kind for kind, at in shape.kinds.items() if not mtp or at[-1] >= shape.trunk]
    index = _index(shape, setup, layers, tokens)
    hidden = tokens * shape.embedding * _F32
    residuals = hidden * shape.residuals
    # A block reads a slice of these, but copying a slice copies all that it spans.
    by_layer = tokens * shape.layer_inputs * _F32
    masked = tokens * _masked_cells(shape, setup, layers)
    masks = masked * (_F16 if setup.flash_attention else _F32) + index.masks
    # Older builds write the masks in 32 bits, and the first device converts them for the others.
    written = masks if setup.rules.lean_graphs else masked * _F32
    converting = (written - masks) * copies + masks if written > masks else 0
    # A queue has a place for each kind of input: tokens, embeddings, and a mixture of them.
    spare = hidden * copies if pipelined else 0
    outputs = setup.parallel * (1 + setup.drafted) if setup.rules.lean_graphs else tokens
    outputs = 0 if shape.encoder else min(outputs, tokens)
    return Scratch(
        inputs=(residuals + masks) * copies + spare,
        first=converting + spare + by_layer * copies,
        later=index.handed_on * copies,
        each_later_block=index.each_block + by_layer,
        carried=hidden + 2 * (residuals + by_layer),
        attention=_attention_bytes(shape, setup, layers, tokens) + index.scores,
        feed_forward=max(3 * tokens * shape.feed_forward * _F32, 2 * shape.experts_used * hidden),
        outputs=outputs,
        logits=outputs * shape.vocabulary * _F32,
        host=(2 * hidden + written) * copies + 2 * hidden + by_layer,
    )


def _masked_cells(shape: Shape, setup: Setup, layers: Sequence[Layer]) -> int:
    """There is a mask for each size of cache."""
    if shape.encoder:
        return 2 * min(setup.ubatch, setup.context)
    if shape.family.indexer == "pooled":  # the indexer makes the only mask
        return 0
    kinds = {layer.sliding for layer in layers if layer.kv_heads}
    return sum(window_cells(shape, setup) if sliding else setup.cells for sliding in kinds)


def _attention_bytes(shape: Shape, setup: Setup, layers: Sequence[Layer], tokens: int) -> int:
    largest = 0
    for layer in (layer for layer in layers if layer.kv_heads):
        cells = window_cells(shape, setup) if layer.sliding else setup.cells
        streams = streams_of(shape, setup)
        needed = 3 * tokens * layer.heads * layer.key_length * _F32
        if shape.compresses and layer.side_caches:  # the window is joined to the compressed keys
            cells += side_cells(layer.side_caches[0], setup)
            needed += cells * (streams * cell_bytes(setup, layer.key_width, 0) + tokens * _F16)
        if shape.encoder or not setup.flash_attention:  # every token's score against every cell
            needed += (tokens if shape.encoder else cells) * tokens * layer.heads * _F32
        else:  # CUDA's kernels for long batches read a 16-bit copy of any other cache
            keys = layer.key_width * (setup.cache_type_k != "f16")
            values = layer.value_width * (setup.cache_type_v != "f16" and not shape.latent)
            needed += cells * streams * (keys + values) * _F16
        largest = max(largest, needed)
    return largest


class _Index(NamedTuple):
    """What sparse attention adds."""

    masks: int = 0
    scores: int = 0
    """Those of the whole context, with the mask that is made from the best of them."""
    each_block: int = 0
    """What each block takes anew from the first device."""
    handed_on: int = 0
    """A mask that layers without an indexer take from an earlier one."""


def _index(shape: Shape, setup: Setup, layers: Sequence[Layer], tokens: int) -> _Index:
    indexer = shape.indexer
    if not indexer or not setup.rules.indexers or not any(kind.side_caches for kind in layers):
        return _Index()
    pairs, mask = setup.cells * tokens, _F16 if setup.flash_attention else _F32
    scored = pairs // indexer.ratio
    match shape.family.indexer:
        case "compressed":
            return _Index(scored * (_F16 + mask), scored * (_F32 + mask))
        case "pooled":  # the pools of all the slots are scored together
            scored *= setup.parallel
            is_shared = any(kind.kv_heads and not kind.side_caches for kind in layers)
            picked = pairs * mask
            return _Index(scored * _F16, scored * _F32 + picked, handed_on=picked * is_shared)
        case "blocks":
            if not setup.flash_attention or setup.streams < setup.parallel:
                return _Index()  # it falls back on dense attention
            # Each head's mask is made and then transposed, a stream at a time.
            by_head = 2 * indexer.heads * pairs * _F32 // setup.streams
            keys = setup.cells * indexer.key_length * _F32
            return _Index(pairs * _F32, pairs * _F32 + by_head + keys, pairs * _F32)
        case _:  # its mask has 16 bits, and serves attention too where that is what it needs
            return _Index(0 if mask == _F16 else pairs * _F16, pairs * (_F32 + mask))
