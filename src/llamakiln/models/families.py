"""What llama.cpp knows of each architecture that a model's header does not say."""

from dataclasses import dataclass
from typing import Literal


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
    """It keeps no cache and gives no logits."""
    ties_output: bool = True
    """Where the file has no output tensor, the embeddings are loaded again in its place."""
    indexer: Literal["none", "each", "shared", "pooled", "blocks", "compressed"] = "none"
    """How it picks the tokens to attend to: in each layer, in some layers for those that follow,
    by pools of tokens, by blocks for each group of heads, or in a compressed copy of the cache."""
    borrows_cache: bool = False
    """A draft that attends to the main model's cache."""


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
    Family(recurrent="headless"): "bailingmoe3 granitehybrid jamba kimi-k3 kimi-linear lfm2moe",
    Family(Window(), recurrent="headless"): "lfm2",
    Family(recurrent="bare"): "nemotron_h nemotron_h_moe",
    Family(recurrent="interval"): "clover_moe qwen35 qwen35moe qwen3next",
    Family(recurrent="beside"): "falcon-h1",
    Family(indexer="each"): "deepseek32",
    Family(indexer="shared"): "glm-dsa mistral-large4",
    Family(indexer="pooled", recurrent="headless"): "glm5-next",
    Family(indexer="blocks"): "minimax-m3",
    Family(Window(), indexer="compressed"): "deepseek4",
    Family(ties_output=False): "eagle3",
    Family(Window(), ties_output=False): "dflash",
    Family(Window(), borrows_cache=True): "gemma4-assistant",
    Family(encoder=True): "gemma-embedding",
    Family(encoder=True, ties_output=False): """
        bert eurobert jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert nomic-bert-moe
        """,
}

FAMILIES = {name: family for family, names in _GROUPS.items() for name in names.split()}

_KEEP_ONE_STATE = """
    arwkv7 falcon-h1 granitehybrid jamba kimi-linear mamba mamba2 qwen3next rwkv6 rwkv6qwen2 rwkv7
    """


def rolls_back(architecture: str) -> bool:
    """Whether it keeps a recurrent state for each drafted token, to return to."""
    return architecture not in _KEEP_ONE_STATE.split()


def guessed_family(keys: set[str]) -> Family:
    """The likeliest reading of an unlisted architecture's keys, erring towards more memory."""
    window = Window() if "attention.sliding_window_pattern" in keys else None
    if keys & {"attention.recurrent_layers", "full_attention_interval"}:
        return Family(window, recurrent="interval")
    if keys & {"ssm.state_size", "ssm.conv_kernel", "shortconv.l_cache", "wkv.head_size"}:
        return Family(window, recurrent="beside")
    return Family(window)
