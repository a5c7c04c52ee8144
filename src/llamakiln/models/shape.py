"""A model's header, reduced to the numbers that decide its memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamakiln.models.families import FAMILIES, Family, Window, guessed_family, rolls_back
from llamakiln.models.gguf import Header, Skipped, Tensor, bad_model
from llamakiln.models.model import Model, read_model, whole_header

MAX_LAYERS = 1024
_MAX_COUNT = (1 << 32) - 1
_F32 = 4
_INDEXED_RATIO = 4
"""DeepSeek 4 has an indexer in the layers that compress this many tokens into one."""
_GLM_SHARES_FROM = 1 << 20
"""The trained context that marks GLM 5.2, whose files may not list their indexers."""


@dataclass(frozen=True)
class SideCache:
    """What a layer keeps of the whole context besides its own keys and values, in one head."""

    key_length: int
    value_length: int = 0
    ratio: int = 1
    """How many tokens share a cell."""
    rotated: bool = False
    """Its keys are rotated even when they are not quantised."""


@dataclass(frozen=True)
class Indexer:
    """Sparse attention, which scores the whole context and attends to the best of it."""

    heads: int
    key_length: int
    ratio: int
    """How many tokens share a score."""


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    """Zero on a layer that keeps no keys and values of its own."""
    key_length: int
    value_length: int
    sliding: bool
    state_bytes: int
    """Recurrent state, for each slot."""
    side_caches: tuple[SideCache, ...] = ()
    """An indexer's keys, and keys that have been compressed."""

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.key_length

    @property
    def value_width(self) -> int:
        return self.kv_heads * self.value_length


@dataclass(frozen=True, eq=False)
class Shape:
    architecture: str
    covered: bool
    """Whether llama.cpp's rules for this architecture are known."""
    layers: tuple[Layer, ...]
    mtp_layers: int
    """How many of the last layers only predict further tokens."""
    trained_context: int
    window: int
    latent: bool
    """Multi-head latent attention, whose values are a part of its keys."""
    embedding: int
    vocabulary: int
    feed_forward: int
    """The widest that one token's activations get."""
    experts: int
    experts_used: int
    tensors: tuple[Tensor, ...]
    unknown_types: bool
    family: Family
    indexer: Indexer | None
    residuals: int
    """How many vectors of the embedding's width pass from one layer to the next."""
    layer_inputs: int
    """The width of Gemma's per-layer embeddings, for all the layers together."""
    lenders: tuple[tuple[int, int], ...]
    """Each layer that attends to another's cache, and that other layer."""
    taps: int
    """For a draft, how many of the main model's layers it reads."""

    @functools.cached_property
    def rolls_back(self) -> bool:
        return rolls_back(self.architecture)

    @property
    def encoder(self) -> bool:
        return self.family.encoder

    @property
    def compresses(self) -> bool:
        return self.family.indexer == "compressed"

    @functools.cached_property
    def kinds(self) -> dict[Layer, list[int]]:
        """Each distinct layer, with the places where it occurs. Most models have one or two."""
        places: dict[Layer, list[int]] = {}
        for index, layer in enumerate(self.layers):
            places.setdefault(layer, []).append(index)
        return places

    @property
    def trunk(self) -> int:
        return len(self.layers) - self.mtp_layers

    @property
    def offloadable(self) -> int:
        """What `-ngl` counts: every block, and the output layer."""
        return len(self.layers) + 1


class _Keys:
    """One architecture's metadata, where a count may be given once or for each layer."""

    def __init__(self, path: Path, architecture: str, metadata: dict[str, Any]) -> None:
        self.architecture = architecture
        self._path, self._prefix = path, f"{architecture}."
        own = (key for key in metadata if key.startswith(self._prefix))
        self.values = {key.removeprefix(self._prefix): metadata[key] for key in own}
        self.layers = self.number("block_count")
        if "block_count" not in self.values:
            message = f"{path} names no layers, so it is not a language model."
            raise bad_model(message, "Check that this is the file you meant.")
        if not 0 < self.layers <= MAX_LAYERS:
            message = f"{path} claims {self.layers:,} layers; a model has 1 to {MAX_LAYERS:,}."
            raise bad_model(message)

    def _checked(self, key: str, value: Any) -> int:
        if not isinstance(value, int) or not 0 <= value <= _MAX_COUNT:
            raise bad_model(f"{self._path} is damaged: {self._prefix}{key} is not a count.")
        return value

    def number(self, key: str, default: int = 0) -> int:
        return self._checked(key, self.values.get(key, default))

    def each(self, key: str, default: Sequence[int] = ()) -> list[int]:
        value = self.values.get(key, tuple(default))
        given = value if isinstance(value, tuple) else (value,) * self.layers
        padded = (*given, *[0] * self.layers)[: self.layers]
        return [self._checked(key, item) for item in padded]


def read_shape(path: Path, overrides: tuple[tuple[str, int], ...] = ()) -> Shape:
    """`overrides` are metadata values set on the command line."""
    model = read_model(path)
    if model.is_projector:
        fix = "Name the model that it belongs to, and give this file as the projector."
        raise bad_model(f"{path} is a projector, not a model.", fix)
    if not model.parameters:
        raise bad_model(f"{path} holds no weights.", "Check that this is the file you meant.")
    return _shape(model, whole_header(path), overrides)


@functools.lru_cache(maxsize=16)
def _shape(model: Model, header: Header, overrides: tuple[tuple[str, int], ...]) -> Shape:
    architecture = model.architecture
    keys = _Keys(model.path, architecture, header.metadata | dict(overrides))
    family = FAMILIES.get(architecture) or guessed_family(set(keys.values))
    mtp_layers = _mtp_layers(keys, family, header)
    trunk = keys.layers - mtp_layers
    window = _window_size(keys, family.window, trunk)
    experts_used = max(keys.each("expert_used_count"))
    dense_width = max(keys.each("feed_forward_length"))
    expert_width = max(keys.each("expert_feed_forward_length")) or dense_width
    sliding = _sliding(keys, family, trunk, window)
    lenders = _lenders(keys, family, sliding)
    tapped = keys.values.get("target_layers")
    return Shape(
        architecture=architecture,
        covered=architecture in FAMILIES,
        layers=_layers(keys, family, trunk, sliding, lenders),
        mtp_layers=mtp_layers,
        trained_context=keys.number("context_length") or 4096,
        window=window + _sees_its_anchor(architecture, keys),
        latent=bool(keys.number("attention.key_length_mla")) or family.indexer == "compressed",
        embedding=keys.number("embedding_length"),
        vocabulary=_vocabulary(header, keys),
        feed_forward=max(dense_width, expert_width * experts_used, keys.number("ssm.inner_size")),
        experts=keys.number("expert_count"),
        experts_used=experts_used,
        tensors=header.tensors,
        unknown_types=model.has_unknown_types,
        family=family,
        indexer=_indexer(keys, family),
        residuals=_residuals(keys),
        layer_inputs=keys.number("embedding_length_per_layer_input") * keys.layers,
        lenders=tuple(lenders.items()),
        taps=len(tapped) if isinstance(tapped, tuple) else 0,
    )


def _mtp_layers(keys: _Keys, family: Family, header: Header) -> int:
    if family.borrows_cache:  # it calls all its layers MTP blocks, but always loads them
        return 0
    claimed = min(keys.number("nextn_predict_layers"), keys.layers)
    if family.indexer == "compressed":  # files converted without the block still claim it
        first = f"blk.{keys.layers - claimed}.nextn.eh_proj.weight"
        return claimed if any(tensor.name == first for tensor in header.tensors) else 0
    return claimed


def _sees_its_anchor(architecture: str, keys: _Keys) -> bool:
    """Some DFlash drafts widen their window by the token that a block of drafts starts from."""
    if architecture != "dflash":
        return False
    if keys.number("hyper_connection.count"):
        return bool(keys.number("hyper_connection.single_pass"))
    return "attention.kv_lora_rank" in keys.values


def _residuals(keys: _Keys) -> int:
    if block := keys.number("attn_res.block_size"):  # Kimi K3 keeps each block's output
        return 1 + keys.layers // block
    return keys.number("hyper_connection.count") or keys.number("altup.num_inputs") or 1


def _indexer(keys: _Keys, family: Family) -> Indexer | None:
    if family.indexer == "none":
        return None
    ratio = keys.number("attention.indexer.kpool") or 1
    return Indexer(
        heads=keys.number("attention.indexer.head_count"),
        key_length=keys.number("attention.indexer.key_length"),
        ratio=_INDEXED_RATIO if family.indexer == "compressed" else ratio,
    )


def _indexed_layers(keys: _Keys, family: Family, trunk: int) -> list[bool]:
    """Which layers have an indexer of their own."""
    usual = [1] * keys.layers
    if family.indexer == "blocks":
        dense = keys.number("leading_dense_block_count")
        usual = [int(index >= dense) for index in range(keys.layers)]
    elif keys.architecture == "glm-dsa" and keys.number("context_length") >= _GLM_SHARES_FROM:
        usual = [int(index < 2 or index % 4 == 2) for index in range(keys.layers)]
    listed = usual if family.indexer == "each" else keys.each("attention.indexer.types", usual)
    in_mtp_blocks = family.indexer == "pooled"
    return [bool(flag) if index < trunk else in_mtp_blocks for index, flag in enumerate(listed)]


def _indexer_cache(keys: _Keys, family: Family, value_length: int) -> SideCache:
    length = keys.number("attention.indexer.key_length")
    if family.indexer == "pooled":  # a key, its gate, and the key of its pool
        return SideCache(3 * length)
    if family.indexer == "blocks":  # room for values comes with the cache, and is never used
        return SideCache(length, value_length)
    return SideCache(length, rotated=True)


def _compressing(layer: Layer, ratio: int, index_length: int) -> Layer:
    """A layer of DeepSeek 4, which keeps what has left its window at one cell for `ratio` tokens.

    The tokens that have yet to fill a cell wait in a state, as a value and a score each.
    """
    caches = [SideCache(layer.key_length, ratio=ratio)]
    waiting = ratio * layer.key_length
    if ratio == _INDEXED_RATIO:  # its cells overlap, which takes twice the rows at twice the width
        caches.append(SideCache(index_length, ratio=ratio, rotated=True))
        waiting = 4 * ratio * (layer.key_length + index_length)
    return replace(layer, side_caches=tuple(caches), state_bytes=2 * _F32 * waiting)


def _with_side_caches(
    keys: _Keys, family: Family, trunk: int, layers: tuple[Layer, ...]
) -> tuple[Layer, ...]:
    if family.indexer == "none":
        return layers
    changed = list(layers)
    if family.indexer == "compressed":
        length = keys.number("attention.indexer.key_length")
        for index, ratio in enumerate(keys.each("attention.compress_ratios")[:trunk]):
            if ratio:
                changed[index] = _compressing(layers[index], ratio, length)
        return tuple(changed)
    for index, is_indexed in enumerate(_indexed_layers(keys, family, trunk)):
        if is_indexed and not layers[index].state_bytes:
            cache = _indexer_cache(keys, family, layers[index].value_length)
            changed[index] = replace(layers[index], side_caches=(cache,))
    return tuple(changed)


def _vocabulary(header: Header, keys: _Keys) -> int:
    for tensor in header.tensors:
        if tensor.name == "token_embd.weight" and tensor.shape:
            return tensor.shape[-1]
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return tokens.count if isinstance(tokens, Skipped) else keys.number("vocab_size")


def _window_size(keys: _Keys, window: Window | None, trunk: int) -> int:
    if not window or window.only_with_layers not in (None, trunk):
        return 0
    stated = keys.number("attention.sliding_window", window.default)
    return (window.fixed or stated) if stated else 0


def _sliding(keys: _Keys, family: Family, trunk: int, size: int) -> list[bool]:
    key, window = "attention.sliding_window_pattern", family.window
    if not window or not size:
        return [False] * keys.layers
    if family.indexer == "compressed":
        return [True] * keys.layers
    if isinstance(keys.values.get(key), tuple):
        return [bool(flag) for flag in keys.each(key)]
    period = keys.number(key, window.period)
    full = 0 if window.full_first else period - 1
    return [i < trunk and (not period or i % period != full) for i in range(keys.layers)]


def _recurrent(keys: _Keys, family: Family, kv_heads: list[int], widths: list[int]) -> list[bool]:
    match family.recurrent:
        case "none":
            return [False] * keys.layers
        case "all" | "beside":
            return [True] * keys.layers
        case "headless":
            return [not heads for heads in kv_heads]
        case "bare":
            return [not heads and not width for heads, width in zip(kv_heads, widths, strict=True)]
        case "interval":
            interval = keys.number("full_attention_interval") or 4
            usual = [int((i + 1) % interval != 0) for i in range(keys.layers)]
            return [bool(flag) for flag in keys.each("attention.recurrent_layers", usual)]


def _state_values(keys: _Keys, heads: int) -> int:
    embedding = keys.number("embedding_length")
    if head_size := keys.number("wkv.head_size"):  # RWKV
        return embedding * (keys.number("token_shift_count", 2) + head_size)
    if kernel := keys.number("shortconv.l_cache"):  # LFM2
        return embedding * (kernel - 1)
    history = max(keys.number("ssm.conv_kernel") - 1, 0)
    if head_size := keys.number("kda.head_dim"):  # Kimi's delta attention
        return heads * head_size * (3 * (history or 3) + head_size)
    inner, state = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    return history * (inner + 2 * keys.number("ssm.group_count") * state) + state * inner


def _lenders(keys: _Keys, family: Family, sliding: list[bool]) -> dict[int, int]:
    if family.borrows_cache:  # its lenders are in another model
        return {}
    sources = keys.each("attention.kv_source_map", range(keys.layers))
    cached = family.cached_layers or keys.layers - keys.number("attention.shared_kv_layers")
    last_of_its_kind = {slides: index for index, slides in enumerate(sliding[: max(cached, 0)])}
    for index in range(max(cached, 0), keys.layers):
        sources[index] = last_of_its_kind.get(sliding[index], 0)
    return {index: source for index, source in enumerate(sources) if source < index}


def _layers(
    keys: _Keys, family: Family, trunk: int, sliding: list[bool], lenders: dict[int, int]
) -> tuple[Layer, ...]:
    heads = keys.each("attention.head_count")
    kv_heads = keys.each("attention.head_count_kv", heads)
    widths = keys.each("feed_forward_length")
    recurrent = _recurrent(keys, family, kv_heads, widths)
    state_bytes = _F32 * _state_values(keys, heads[0]) if any(recurrent) else 0

    def length(kind: str, index: int) -> int:
        usual = keys.number("embedding_length") // (heads[0] or max(heads) or 1)
        full = keys.number(f"attention.{kind}_length", usual)
        return keys.number(f"attention.{kind}_length_swa", full) if sliding[index] else full

    layers = []
    for index in range(keys.layers):
        stateful = recurrent[index] and index < trunk
        feeds_forward_only = family.recurrent == "bare" and index < trunk and widths[index] > 0
        attends = (not stateful or family.recurrent == "beside") and not feeds_forward_only
        layers.append(
            Layer(
                heads=heads[index],
                kv_heads=kv_heads[index] if attends and index not in lenders else 0,
                key_length=length("key", index),
                value_length=length("value", index),
                sliding=sliding[index],
                state_bytes=state_bytes if stateful else 0,
            )
        )
    return _with_side_caches(keys, family, trunk, tuple(layers))
