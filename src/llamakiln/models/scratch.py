"""The compute buffers: what a micro-batch needs on its way through the model."""

from dataclasses import dataclass

from llamakiln.models.cache import window_cells
from llamakiln.models.setup import Setup
from llamakiln.models.shape import Shape

_F32, _F16 = 4, 2
_PIPELINE_COPIES = 4


@dataclass(frozen=True)
class Scratch:
    blocks: int
    """On any device that holds a block."""
    output: int
    """What the output layer adds to that."""
    host: int
    """On the host, when it only prepares the inputs."""


def scratch_for(shape: Shape, setup: Setup, *, pipelined: bool) -> Scratch:
    """`pipelined`: several cards hold everything, so inputs are queued for each of them."""
    tokens = min(setup.ubatch, setup.context)
    hidden = tokens * shape.embedding * _F32
    inputs = (hidden + _mask_bytes(shape, setup, tokens)) * (_PIPELINE_COPIES if pipelined else 1)
    routed = 2 * shape.experts_used * hidden
    feed_forward = max(3 * tokens * shape.feed_forward * _F32, routed)
    work = 3 * hidden + max(feed_forward, _attention_bytes(shape, setup, tokens))
    outputs = setup.parallel * (1 + setup.drafted) if setup.rules.lean_graphs else tokens
    logits = 0 if shape.encoder else hidden + min(outputs, tokens) * shape.vocabulary * _F32
    return Scratch(blocks=inputs + work, output=max(logits - work, 0), host=inputs + hidden)


def _mask_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    kinds = {layer.sliding for layer in shape.kinds if layer.kv_heads}
    cells = sum(window_cells(shape, setup) if sliding else setup.cells for sliding in kinds)
    if not setup.flash_attention:
        return cells * tokens * _F32
    return cells * tokens * (_F16 if setup.rules.lean_graphs else _F32 + _F16)


def _attention_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    largest = 0
    for layer in (layer for layer in shape.kinds if layer.kv_heads):
        cells = window_cells(shape, setup) if layer.sliding else setup.cells
        needed = 3 * tokens * layer.heads * layer.key_length * _F32
        if shape.encoder or not setup.flash_attention:  # every token's score against every cell
            needed += (tokens if shape.encoder else cells) * tokens * layer.heads * _F32
        else:  # CUDA's kernels for long batches read a 16-bit copy of any other cache
            keys = layer.key_width * (setup.cache_type_k != "f16")
            values = layer.value_width * (setup.cache_type_v != "f16" and not shape.latent)
            needed += cells * setup.streams * (keys + values) * _F16
        largest = max(largest, needed)
    return largest
