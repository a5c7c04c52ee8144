"""A model's header, reduced to the numbers that decide its memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llamakiln.models.gguf import Header, Skipped, Tensor, bad_model
from llamakiln.models.model import read_model, whole_header
from llamakiln.models.tensor_types import TYPE_NAMES

MAX_LAYERS = 1024
_MAX_COUNT = (1 << 32) - 1


@dataclass(frozen=True)
class Window:
    """Which layers attend to a sliding window, and so keep a short cache."""

    period: int = 0
    """One layer in this many sees everything, unless the file says otherwise. 0: none does."""
    full_first: bool = False
    """That layer opens each period instead of closing it."""
    default: int = 0
    """The window's size where the file gives none."""
    fixed: int = 0
    """Its size whatever size the file gives, other than zero."""
    only_with_layers: int | None = None


@dataclass(frozen=True)
class Family:
    window: Window | None = None
    recurrent: Literal["none", "all", "headless", "bare", "interval", "beside"] = "none"
    """Which layers keep a state: those without KV heads, those without a feed-forward part too,
    all but each `full_attention_interval`-th, or every layer beside its attention."""
    cached_layers: int | None = None
    """Later layers reuse the caches of these."""
    encoder: bool = False
    """It keeps no cache and has no output layer."""


_GROUPS = {
    Family(): """
        apertus arcee arctic baichuan bailingmoe bailingmoe2 bloom chameleon chatglm codeshell
        command-r dbrx deci deepseek deepseek2 dots1 ernie4_5 ernie4_5-moe exaone falcon gemma glm4
        glm4moe gpt2 gptneox granite granitemoe grok grovemoe hunyuan-dense hunyuan-moe hunyuan_vl
        hy_v3 internlm2 jais jais2 llama maincoder minicpm minicpm3 minimax-m2 mistral3 mistral4 mpt
        nemotron olmo olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plm qwen
        qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe refact seed_oss smollm3 stablelm
        starcoder starcoder2 xverse
        """,
    Family(Window()): """
        beam domynedge flint gemma4 granite_swa kolibri1 maion-coder maple mimo2 muse-spark spark2_5
        step35
        """,
    Family(Window(2)): "gpt-oss",
    Family(Window(2, default=4096)): "gemma2",
    Family(Window(4)): "afmoe cohere2 exaone-moe mellum muse-glimmer olmo2",
    Family(Window(4, full_first=True)): "cohere2moe laguna",
    Family(Window(4, full_first=True, fixed=4096)): "smallthinker",
    Family(Window(4, default=8192, fixed=8192)): "llama4",
    Family(Window(4, default=4096, only_with_layers=64)): "exaone4",
    Family(Window(5), cached_layers=20): "gemma3n",
    Family(Window(6)): "gemma3",
    Family(Window(8)): "plamo3",
    Family(recurrent="all"): "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7",
    Family(recurrent="headless"): "bailingmoe3 granitehybrid jamba kimi-linear lfm2moe",
    Family(Window(), recurrent="headless"): "lfm2",
    Family(recurrent="bare"): "nemotron_h nemotron_h_moe",
    Family(recurrent="interval"): "clover_moe qwen35 qwen35moe qwen3next",
    Family(recurrent="beside"): "falcon-h1",
    Family(encoder=True): """
        bert eurobert jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert nomic-bert-moe
        """,
}

FAMILIES = {name: family for family, names in _GROUPS.items() for name in names.split()}


def guessed_family(keys: set[str]) -> Family:
    """The likeliest reading of an unlisted architecture's keys, erring towards more memory."""
    window = Window() if "attention.sliding_window_pattern" in keys else None
    if keys & {"attention.recurrent_layers", "full_attention_interval"}:
        return Family(window, recurrent="interval")
    if keys & {"ssm.state_size", "ssm.conv_kernel", "shortconv.l_cache", "wkv.head_size"}:
        return Family(window, recurrent="beside")
    return Family(window)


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
    encoder: bool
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
        self._path, self._prefix = path, f"{architecture}."
        own = (key for key in metadata if key.startswith(self._prefix))
        self.values = {key.removeprefix(self._prefix): metadata[key] for key in own}
        self.layers = self.number("block_count")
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
    return _shape(path, model.architecture, whole_header(path), overrides)


@functools.lru_cache(maxsize=16)
def _shape(
    path: Path, architecture: str, header: Header, overrides: tuple[tuple[str, int], ...]
) -> Shape:
    keys = _Keys(path, architecture, header.metadata | dict(overrides))
    family = FAMILIES.get(architecture) or guessed_family(set(keys.values))
    mtp_layers = min(keys.number("nextn_predict_layers"), keys.layers)
    trunk = keys.layers - mtp_layers
    window = _window_size(keys, family.window, trunk)
    experts_used = max(keys.each("expert_used_count"))
    dense_width = max(keys.each("feed_forward_length"))
    expert_width = max(keys.each("expert_feed_forward_length")) or dense_width
    return Shape(
        architecture=architecture,
        covered=architecture in FAMILIES,
        encoder=family.encoder,
        layers=_layers(keys, family, trunk, _sliding(keys, family.window, trunk, window)),
        mtp_layers=mtp_layers,
        trained_context=keys.number("context_length") or 4096,
        window=window,
        latent=bool(keys.number("attention.key_length_mla")),
        embedding=keys.number("embedding_length"),
        vocabulary=_vocabulary(header, keys),
        feed_forward=max(dense_width, expert_width * experts_used, keys.number("ssm.inner_size")),
        experts=keys.number("expert_count"),
        experts_used=experts_used,
        tensors=header.tensors,
        unknown_types=not {t.type for t in header.tensors} <= TYPE_NAMES,
    )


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


def _sliding(keys: _Keys, window: Window | None, trunk: int, size: int) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if not window or not size:
        return [False] * keys.layers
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


def _layers(keys: _Keys, family: Family, trunk: int, sliding: list[bool]) -> tuple[Layer, ...]:
    heads = keys.each("attention.head_count")
    kv_heads = keys.each("attention.head_count_kv", heads)
    widths = keys.each("feed_forward_length")
    recurrent = _recurrent(keys, family, kv_heads, widths)
    cached = family.cached_layers or keys.layers - keys.number("attention.shared_kv_layers")
    state_bytes = 4 * _state_values(keys, heads[0]) if any(recurrent) else 0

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
                kv_heads=kv_heads[index] if attends and index < cached else 0,
                key_length=length("key", index),
                value_length=length("value", index),
                sliding=sliding[index],
                state_bytes=state_bytes if stateful else 0,
            )
        )
    return tuple(layers)
