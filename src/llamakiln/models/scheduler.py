"""Which device runs each part of a micro-batch, and what it has to copy to do so."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamakiln.models.placement import weights_of
from llamakiln.models.scratch import PIPELINE_COPIES, scratch_for
from llamakiln.models.setup import Setup
from llamakiln.models.shape import Shape

_F32 = 4
_LEAST_OFFLOADED = 32
"""The smallest batch for which CUDA finds it worth fetching a weight from the host."""


@dataclass(frozen=True)
class Run:
    """One of llama.cpp's contexts: the main model's, or a draft's. A place of None is the host."""

    shape: Shape
    setup: Setup
    places: list[int | None]
    """Of each layer and, last, of the output layer."""
    helper: int | None
    """The card that runs a prompt's batches through the weights that are on the host."""
    pipelined: bool
    """Copies between devices are queued, so their memory is never used for anything else."""
    mtp: bool = False
    """It runs the model's MTP blocks, not the rest."""

    @property
    def blocks(self) -> range:
        shape = self.shape
        return range(shape.trunk, len(shape.layers)) if self.mtp else range(shape.trunk)

    @property
    def cache_places(self) -> Sequence[int | None]:
        return self.places if self.setup.kv_offload else [None] * len(self.places)


class Cache(NamedTuple):
    place: int | None
    size: int
    borrowed: bool = False
    """It is another layer's."""


def compute_by_place(run: Run, caches: Sequence[Cache]) -> dict[int | None, int]:
    """The size of each compute buffer. `caches` has the one that each layer attends to."""
    scratch = scratch_for(run.shape, run.setup, pipelined=run.pipelined, mtp=run.mtp)
    sizes: dict[int | None, int] = {None: scratch.host}
    helping = _helping_bytes(run, scratch.feed_forward)
    if helping:
        sizes[run.helper] = scratch.carried + helping
    queued: dict[int | None, int] = {}
    for order, (where, layers) in enumerate(_layers_by_runner(run).items()):
        arriving = scratch.later if order else scratch.first
        copied = _copied_bytes(run, where, layers, caches, scratch.each_later_block if order else 0)
        feed_forward = max(scratch.feed_forward, helping if where == run.helper else 0)
        if run.pipelined:
            queued[where] = scratch.inputs + arriving + copied * PIPELINE_COPIES
            step = max(scratch.attention, feed_forward)
            sizes[where] = queued[where] + scratch.carried + step
        else:
            step = max(arriving + copied + scratch.attention, feed_forward)
            sizes[where] = scratch.inputs + scratch.carried + step
    where, logits = run.places[-1], scratch.carried + scratch.logits
    if where is None and run.helper is not None and scratch.outputs >= _LEAST_OFFLOADED:
        weights = weights_of(run.shape, run.setup)
        where, logits = run.helper, logits + weights.by_layer[-1] + weights.tied
    sizes[where] = max(sizes.get(where, 0), queued.get(where, 0) + logits)
    return sizes


def _layers_by_runner(run: Run) -> dict[int | None, list[int]]:
    layers: defaultdict[int | None, list[int]] = defaultdict(list)
    for layer in run.blocks:
        where = run.places[layer]
        layers[run.helper if where is None else where].append(layer)
    return layers


def _helping_bytes(run: Run, feed_forward: int) -> int:
    """The helper's feed-forward step, for which it fetches the host's weights one at a time."""
    if run.helper is None:
        return 0
    weights = weights_of(run.shape, run.setup)
    left_behind = (weights.largest[layer] for layer in run.blocks if run.places[layer] is None)
    largest = max((weights.largest_on_host, *left_behind))
    # The gap that one tensor leaves is often too small for the next.
    return largest + max(feed_forward, largest) if largest else 0


def _copied_bytes(
    run: Run, where: int | None, layers: list[int], caches: Sequence[Cache], each_block: int
) -> int:
    """What a device's layers need from elsewhere: above all, the whole of a cache.

    It makes every copy for a stretch of work before it starts on it. A stretch ends where it has
    to fetch a weight from the host, or to write to a cache there.
    """
    # Keys and values are copied apart, even latent ones, which are the same bytes.
    tensors_stored = 1 if run.shape.latent and not run.shape.compresses else 2
    # In these two cases, one layer's copies often miss the gap that the last one's left.
    tensors_in_turn = 3 if tensors_stored == 1 or not run.setup.kv_offload else 2
    fetches_weights = weights_of(run.shape, run.setup).largest_on_host > 0
    at_once = in_turn = 0
    for layer in layers:
        place, size, borrowed = caches[layer]
        tensor = 0 if place == where else size // tensors_stored
        if fetches_weights or run.places[layer] is None or (place is None and not borrowed):
            in_turn = max(in_turn, tensors_in_turn * tensor + each_block)
        else:
            at_once += 2 * tensor + each_block
    return at_once + in_turn


def handed_over(main: Run, draft: Run) -> int:
    """The hidden states of a whole batch, which wait beside the output layer for the draft."""
    vectors = main.shape.residuals if draft.mtp else draft.shape.taps
    tokens = min(max(main.setup.batch, main.setup.ubatch), main.setup.context)
    return tokens * vectors * main.shape.embedding * _F32
