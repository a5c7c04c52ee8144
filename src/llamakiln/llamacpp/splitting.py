"""A split in whole layers, as a fit writes it, for ik_llama.cpp, which divides in its own way.

It reads a split as shares of bytes, and takes CPU experts evenly from every card. Any other split
is left as it is, since it was probably worked out on that fork.
"""

import itertools
from dataclasses import replace

from llamakiln.findings import KilnError
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.loads import load_of
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.models.cache import context_by_layer
from llamakiln.models.memory import Load
from llamakiln.models.placement import EXPERTS, offloaded_range, weights_of
from llamakiln.models.setup import IK_LLAMA
from llamakiln.toolbox.text import MIB

_F32 = 4


def with_the_same_places(argument: Argument, settings: Settings) -> list[Argument] | None:
    if argument.option not in (options.TENSOR_SPLIT, options.CPU_MOE_LAYERS):
        return None
    if not (load := _split_by_layers(settings)):
        return None
    if argument.option is options.TENSOR_SPLIT:
        return [Argument.of(options.TENSOR_SPLIT, _shares_in_mib(load))]
    count = min(Settings((argument,))[options.CPU_MOE_LAYERS] or 0, len(load.shape.layers))
    pattern = rf"^blk\.({'|'.join(map(str, range(count)))}){EXPERTS}"
    return [Argument.of(options.TENSOR_OVERRIDE, f"{pattern}=CPU")] if count else None


def _split_by_layers(settings: Settings) -> Load | None:
    try:
        load = load_of(settings, files_of(settings), (), IK_LLAMA)
    except KilnError:
        return None
    counts, offloaded = load.setup.tensor_split, offloaded_range(len(load.shape.layers), load.setup)
    is_in_layers = sum(counts) == len(offloaded) and all(one.is_integer() for one in counts)
    return load if len(counts) > 1 and is_in_layers and settings.split_mode == "layer" else None


def _shares_in_mib(load: Load) -> tuple[int, ...]:
    """It weighs a layer with its cache and wherever its experts go, and gives each card scratch."""
    shape, setup = load.shape, replace(load.setup, overrides=(), cpu_moe_layers=0)
    weights = weights_of(shape, setup)
    scratch = _F32 * setup.ubatch * (2 * shape.feed_forward + 3 * shape.embedding)
    logits = max(_F32 * setup.ubatch * shape.vocabulary - scratch, 0)
    extras = [*context_by_layer(shape, setup), weights.tied + logits]
    sizes = [own + extra for own, extra in zip(weights.by_layer, extras, strict=True)]
    offloaded = (sizes[layer] for layer in offloaded_range(len(shape.layers), setup))
    totals = [sum(itertools.islice(offloaded, int(count))) for count in setup.tensor_split]
    return tuple(round((total + scratch) / MIB) for total in totals)
