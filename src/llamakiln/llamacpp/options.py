"""llama.cpp's options, a row each. No other module spells a flag or one of its variables.

A row with a `key` is also a setting of profiles. With its field in `Profile`, that is all that
the file, the commands, the app's form and the estimates need.
"""

import difflib
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property, partial
from typing import Any, Generic, TypeVar

from llamakiln.llamacpp import values
from llamakiln.llamacpp.values import cache_type, layers, number_from, switch, text
from llamakiln.models.forks import IK, Fork

T = TypeVar("T")

VARIABLE_PREFIX = "LLAMA_ARG_"
KEY_VARIABLE = "LLAMA_API_KEY"
TOKEN_VARIABLE = "HF_TOKEN"
UNIFIED_MEMORY_VARIABLE = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"
CACHE_VARIABLE = "LLAMA_CACHE"
PROJECTOR_DEVICE_VARIABLE = "MTMD_BACKEND_DEVICE"


@dataclass(frozen=True, eq=False)
class Option(Generic[T]):
    spellings: str
    """Those of every generation. The first is the one that we write, before translation."""
    read: Callable[[Any], T | None]
    variable_names: str = ""
    """Without their prefix."""
    _: KW_ONLY
    off: str = ""
    """The spellings that turn a switch off."""
    key: str = ""
    label: str = ""
    help: str = ""
    """What to type."""
    about: str = ""
    """What it is, and when to change it."""
    steps: tuple[T | None, ...] = ()
    """What the app's arrows go through. None is "left to llama.cpp"."""
    default: T | None = None
    """What llama.cpp takes when it is not given, where every generation agrees."""
    needless: str = ""
    """The value that a build which lacks the option behaves as."""
    adds_up: bool = False
    """Every use counts. Of other options, the last use wins."""
    places_tensors: bool = False
    """A tensor obeys the first such option that matches it, so their order matters."""
    is_path: bool = False
    is_free_text: bool = False
    """Its value may start with a dash."""
    is_private: bool = False
    """A report leaves its value out."""
    fork: Fork | None = None
    """The one that has it, where upstream does not."""
    only_tunes: bool = False
    """It bears on speed or memory alone, so a build that lacks it can run without it."""

    @cached_property
    def on_flags(self) -> tuple[str, ...]:
        return tuple(self.spellings.split())

    @cached_property
    def off_flags(self) -> tuple[str, ...]:
        return tuple(self.off.split())

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(VARIABLE_PREFIX + name for name in self.variable_names.split())

    @property
    def flag(self) -> str:
        return self.on_flags[0]

    @property
    def long_flag(self) -> str:
        return next(flag for flag in self.on_flags if flag.startswith("--"))


_count, _count_or_auto = number_from(0), number_from(-1)
_CACHE_STEPS = ("q4_0", "q8_0", None)
_THREAD_STEPS = _SLOT_STEPS = (None, *range(1, 257))
_ASK = "The model's page names a good value, and a request can ask for its own."

# fmt: off
# A profile's keys, in the order that they reach the command line.
MODEL = Option(
    "-m --model", text, "MODEL", key="model", label="Model", is_path=True,
    help="A GGUF file.",
    about="The weights, as a GGUF file. A smaller quant of the same model takes less memory and "
    "generates faster, and loses some accuracy.")
REPOSITORY = Option(
    "-hf -hfr --hf-repo", text, "HF_REPO", key="hf", label="Repository",
    help="A Hugging Face repository as owner/name:QUANT, which the server downloads.")
PROJECTOR = Option(
    "--mmproj -mm", text, "MMPROJ", key="mmproj", label="Projector", is_path=True,
    help="The GGUF file that lets the model read pictures or sound.",
    about="The mmproj file that is published with a vision or audio model. Without it the model "
    "reads text alone. It takes memory on the first card.")
DRAFT_MODEL = Option(
    "-md --model-draft --spec-draft-model", text, "MODEL_DRAFT SPEC_DRAFT_MODEL",
    key="draft_model", label="Draft model", is_path=True,
    help="A small model that guesses tokens for the large one to check.",
    about="A small model that guesses several tokens, which the large one checks in one step. The"
    " answers are the same, and come faster when it guesses well, as on code.")
RPC = Option(
    "--rpc", values.workers, "RPC", key="rpc", label="RPC workers", adds_up=True,
    help="Workers as host:port, with commas between. RPC has no authentication.",
    about="Other machines that run llama.cpp's RPC worker, and take a share of the layers as if "
    "they were cards here. Anyone who can reach a worker can run code on it.")
CONTEXT = Option(
    "-c --ctx-size", _count, "CTX_SIZE", key="context", label="Context",
    steps=tuple(4096 << power for power in range(7)),
    help="Tokens for all slots together, such as 32k or 50000.",
    about="How many tokens the server can hold: prompts and answers together, divided among the "
    "slots. Its cache takes memory from the start, however little of it is used.")
PARALLEL = Option(
    "-np --parallel", _count_or_auto, "N_PARALLEL", key="parallel", label="Slots",
    steps=_SLOT_STEPS, help="How many requests are served at once. They divide the context.",
    about="A slot holds one conversation. Two slots answer two requests at once, and each has "
    "half of the context. One is best for one person; further requests wait their turn.")
GPU_LAYERS = Option(
    "-ngl --gpu-layers --n-gpu-layers", layers, "N_GPU_LAYERS", key="gpu_layers",
    label="GPU layers", help="A number of layers, or all.",
    about="How many of the model's layers lie on the cards. The processor computes the rest, many"
    " times more slowly, so all is best wherever it fits.")
TENSOR_SPLIT = Option(
    "-ts --tensor-split", values.shares, "TENSOR_SPLIT", key="tensor_split", label="Split",
    help="Each device's share of the layers, such as 3,2.",
    about="How the layers are divided among the cards. They work by turns, so a second card adds "
    "room and no speed: fill the fastest first.")
FLASH_ATTENTION = Option(
    "-fa --flash-attn", values.on_off_or_auto, "FLASH_ATTN", off="-no-fa --no-flash-attn",
    key="flash_attention", label="Flash attn", steps=("off", None, "on"),
    help="on, off or auto. A quantised V cache needs it.",
    about="A way to compute attention that is faster and takes far less memory at long contexts. "
    "Turn it off only to rule it out as the cause of a fault.")
CACHE_TYPE_K = Option(
    "-ctk --cache-type-k", cache_type, "CACHE_TYPE_K", key="cache_type_k", label="Cache",
    default="f16", steps=_CACHE_STEPS,
    help="One type, or one for keys and one for values: f16, q8_0, q4_0…",
    about="The KV cache is the model's memory of the context. q8_0 nearly halves it and is hard "
    "to tell from f16. q4_0 nearly halves it again, and long answers can suffer.")
CACHE_TYPE_V = Option(
    "-ctv --cache-type-v", cache_type, "CACHE_TYPE_V", key="cache_type_v", label="V cache",
    default="f16", steps=_CACHE_STEPS, help="The type of the cached values alone.")
CPU_MOE_LAYERS = Option(
    "--n-cpu-moe -ncmoe", _count, "N_CPU_MOE", key="cpu_moe_layers", label="CPU experts",
    adds_up=True, places_tensors=True,
    help="The experts of this many layers, counted from the first, stay in RAM.",
    about="A mixture-of-experts model uses few of its experts for each token, so keeping them in "
    "RAM is the cheapest way to fit one that is too large. Use as few as will fit.")
UBATCH = Option(
    "-ub --ubatch-size", _count, "UBATCH", key="ubatch", label="Micro-batch", default=512,
    steps=tuple(64 << power for power in range(8)),
    help="Tokens computed at once. More reads prompts faster and takes more memory.",
    about="How many tokens of a prompt the cards compute in one go. More reads long prompts "
    "faster, most of all with experts in RAM, and takes more memory. Generation is not "
    "affected.")
THREADS = Option(
    "-t --threads", _count_or_auto, "THREADS", key="threads", label="Threads",
    steps=_THREAD_STEPS, help="CPU threads for generating.",
    about="Processor threads, which matter only for what is not on the cards. More than the "
    "physical cores is slower.")
HOST = Option(
    "--host", text, "HOST", key="host", label="Listen on",
    help="127.0.0.1 serves this machine alone. For 0.0.0.0, set an API key too.",
    about="Who can reach the server. 127.0.0.1 is this machine alone, and 0.0.0.0 is anyone on "
    "its networks.")
PORT = Option(
    "--port", number_from(1, 65535), "PORT", key="port", label="Port", help="1 to 65535.",
    about="The last part of the server's address. Profiles that share a port take turns, so a "
    "client keeps its address when you swap models.")
API_KEY_FILE = Option(
    "--api-key-file", text, "API_KEY_FILE", key="api_key_file", label="API key", adds_up=True,
    is_path=True, help="A file with one key on each line.",
    about="A password that clients must send. It is kept in a file that only you can read.")
BATCH = Option(
    "-b --batch-size", _count, "BATCH", key="batch", label="Batch", default=2048,
    steps=tuple(256 << power for power in range(7)),
    help="Tokens of a prompt taken in at once. It is also the largest micro-batch.",
    about="How many tokens of a prompt are taken in before other slots get a turn. Raise it only "
    "to allow a larger micro-batch.")
ALIAS = Option(
    "--alias -a", text, "ALIAS", key="alias", label="Alias", adds_up=True, is_free_text=True,
    help="The model's name for clients, in place of its file's.",
    about="What the server calls the model, for a client that shows the name or asks for it.")
DRAFT_REPOSITORY = Option(
    "-hfd -hfrd --hf-repo-draft --spec-draft-hf", text, key="draft_hf", label="Draft",
    help="A draft model as owner/name:QUANT, which the server downloads.")
TEMPERATURE = Option(
    "--temp --temperature", values.real, "TEMPERATURE", key="temperature", label="Temperature",
    default=0.8, steps=tuple(tenth / 10 for tenth in range(21)), help="A number such as 0.7.",
    about=f"How freely tokens are chosen. 0 always takes the likeliest. {_ASK}")
TOP_K = Option(
    "--top-k", _count_or_auto, "TOP_K", key="top_k", label="Top-k", default=40,
    steps=(0, 10, 20, 40, 64, 100), help="A number of tokens. 0 turns it off.",
    about=f"Only this many of the likeliest tokens can be chosen. 0 is all of them. {_ASK}")
TOP_P = Option(
    "--top-p", values.real, "TOP_P", key="top_p", label="Top-p",
    steps=(0.8, 0.85, 0.9, None, 0.95, 1.0), help="From 0 to 1. 1 turns it off.",
    about=f"Only the likeliest tokens that add up to this probability can be chosen. {_ASK}")
MIN_P = Option(
    "--min-p", values.real, "MIN_P", key="min_p", label="Min-p",
    steps=(0.0, 0.01, None, 0.05, 0.1, 0.2), help="From 0 to 1. 0 turns it off.",
    about=f"Drops tokens that are less likely than this share of the likeliest. {_ASK}")
REPEAT_PENALTY = Option(
    "--repeat-penalty", values.real, "REPEAT_PENALTY", key="repeat_penalty", label="Repeat pen.",
    default=1.0, steps=(1.0, 1.05, 1.1, 1.15, 1.2, 1.3), help="1 turns it off.",
    about=f"Above 1, recent tokens are less likely to come again, which harms code. {_ASK}")
PRESENCE_PENALTY = Option(
    "--presence-penalty", values.real, "PRESENCE_PENALTY", key="presence_penalty",
    label="Presence pen.", default=0.0, steps=(0.0, 0.5, 1.0, 1.5, 2.0), help="0 turns it off.",
    about=f"A fixed cost for any token that has just been used, which ends loops. {_ASK}")
SAMPLING = (TEMPERATURE, TOP_K, TOP_P, MIN_P, REPEAT_PENALTY, PRESENCE_PENALTY)

# Other places that a model can come from.
REPOSITORY_FILE = Option("-hff --hf-file", text, "HF_FILE")
OFFLINE = Option("--offline", switch, "OFFLINE")
MODEL_URL = Option("-mu --model-url", text, "MODEL_URL")
DOCKER_REPOSITORY = Option("-dr --docker-repo", text, "DOCKER_REPO")
MODELS_FOLDER = Option("--models-dir", text, "MODELS_DIR", is_path=True)
MODELS_PRESET = Option("--models-preset", text, "MODELS_PRESET", is_path=True)
MODELS_AT_ONCE = Option("--models-max", _count, "MODELS_MAX")

# Where tensors go.
TENSOR_OVERRIDE = Option(
    "-ot --override-tensor", text, "OVERRIDE_TENSOR", adds_up=True, places_tensors=True)
CPU_MOE = Option("-cmoe --cpu-moe", switch, "CPU_MOE", places_tensors=True)
CPU_FFN_LAYERS = Option(
    "-ncffn --n-cpu-ffn", _count, "N_CPU_FFN", adds_up=True, places_tensors=True)
DEVICES = Option("--device -dev", text, "DEVICE")
SPLIT_MODE = Option("--split-mode -sm", text, "SPLIT_MODE")
MAIN_GPU = Option("-mg --main-gpu", _count, "MAIN_GPU")
OWN_FIT = Option("-fit --fit", values.on_off_or_auto, "FIT", needless="off")
OWN_FIT_MARGINS: Option[tuple[float, ...]] = Option(
    "--fit-target -fitt --fit-margin", values.shares, "FIT_TARGET", default=(1024,))
OWN_FIT_CONTEXT = Option("--fit-ctx -fitc", _count, "FIT_CTX", default=4096, only_tunes=True)
OP_OFFLOAD = Option(
    "--op-offload", switch, off="--no-op-offload", default=True, needless="on", only_tunes=True)
MOE_CACHE = Option("--moe-cache-mib", _count, "MOE_CACHE_MIB")
METADATA_OVERRIDE = Option("--override-kv -okv", text, adds_up=True)

# The cache.
KV_UNIFIED = Option(
    "-kvu --kv-unified", switch, "KV_UNIFIED", off="-no-kvu --no-kv-unified", needless="off")
KV_PER_SLOT = Option("--kv-unified-per-slot", _count, "KV_UNIFIED_PER_SLOT")
KV_OFFLOAD = Option(
    "-kvo --kv-offload", switch, "KV_OFFLOAD", off="-nkvo --no-kv-offload", default=True,
    needless="on")
CONTEXT_SHIFT = Option("--context-shift", switch, off="--no-context-shift", needless="on")
SWA_FULL = Option("--swa-full", switch, "SWA_FULL", needless="on")
PROMPT_CACHE = Option("--cache-ram -cram", _count_or_auto, "CACHE_RAM", default=8192, needless="0")

# Loading.
LOAD_MODE = Option("--load-mode -lm", text, "LOAD_MODE")
MMAP = Option("--mmap", switch, off="--no-mmap", needless="on")
MLOCK = Option("--mlock", switch)
DIRECT_IO = Option("--direct-io -dio", switch, off="-ndio --no-direct-io", needless="off")
REPACK = Option("--repack", switch, off="--no-repack -nr", needless="on", only_tunes=True)

# The projector.
PROJECTOR_AUTO = Option(
    "--mmproj-auto", switch, off="--no-mmproj --no-mmproj-auto", default=True, needless="on")
PROJECTOR_OFFLOAD = Option(
    "--mmproj-offload", switch, "MMPROJ_OFFLOAD", off="--no-mmproj-offload", default=True,
    needless="on")
PROJECTOR_DEVICE = Option("-mmdev --mmproj-device", text)

# Drafting.
SPECULATION = Option("--spec-type", text, "SPEC_TYPE", adds_up=True, needless="none")
DRAFT_MOST = Option("--spec-draft-n-max --draft-max --draft --draft-n", _count, default=3)
DRAFT_FEWEST = Option("--spec-draft-n-min --draft-min --draft-n-min", _count)
DRAFT_CONFIDENCE = Option("--draft-p-min --spec-draft-p-min", text)
DRAFT_LAYERS = Option("-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", layers)
DRAFT_DEVICES = Option("--device-draft -devd --spec-draft-device", text)
DRAFT_CACHE_TYPE_K = Option("--cache-type-k-draft -ctkd --spec-draft-type-k", cache_type)
DRAFT_CACHE_TYPE_V = Option("--cache-type-v-draft -ctvd --spec-draft-type-v", cache_type)
DRAFT_OVERRIDE = Option("--override-tensor-draft -otd --spec-draft-override-tensor", text)

# Adapters.
LORA = Option("--lora", text, adds_up=True, is_path=True)
LORA_SCALED = Option("--lora-scaled", text)
CONTROL_VECTOR_SCALED = Option("--control-vector-scaled", text)

# Serving.
API_KEY = Option("--api-key", text, adds_up=True, is_free_text=True, is_private=True)
TOKEN = Option("-hft --hf-token", text, is_free_text=True, is_private=True)
CONNECT_CODE = Option("--connect-code", text, is_private=True)
EMBEDDINGS = Option("--embedding --embeddings", switch, "EMBEDDINGS")
API_PREFIX = Option("--api-prefix", text, "API_PREFIX")
PROJECTOR_URL = Option("--mmproj-url -mmu", text)
WEB_UI = Option("--webui --ui", values.switch_or_name, off="--no-webui --no-ui", needless="on")
WEB_UI_CONFIG = Option("--webui-config --ui-config", text)
WEB_UI_CONFIG_FILE = Option("--webui-config-file --ui-config-file", text)
SSL_KEY_FILE = Option("--ssl-key-file", text, "SSL_KEY_FILE", is_path=True)
SSL_CERT_FILE = Option("--ssl-cert-file", text, is_path=True)
METRICS = Option("--metrics", switch, "ENDPOINT_METRICS")
SLOTS_ENDPOINT = Option("--slots", switch, "ENDPOINT_SLOTS", off="--no-slots", needless="on")
REUSE_PORT = Option("--reuse-port", switch)
SLEEP_SECONDS = Option("--sleep-idle-seconds", _count_or_auto, "SLEEP_IDLE_SECONDS")
LOG_FILE = Option("--log-file", text, "LOG_FILE")
LOG_OFF = Option("--log-disable", switch)
LOG_ON = Option("--log-enable", switch)
LOG_COLOURS = Option("--log-colors", values.on_off_or_auto)
JINJA = Option("--jinja", switch, off="--no-jinja", needless="off")
PROMPT = Option("-p --prompt", text, is_private=True)
SYSTEM_PROMPT = Option("-sys --system-prompt", text, is_private=True)
CPU_MASK = Option("--cpu-mask -C", text)
DEFRAG_THRESHOLD = Option("-dt --defrag-thold", text)

# Those of ik_llama.cpp.
_ik: Callable[..., Option[Any]] = partial(Option, fork=IK)
_ik_tuning = partial(_ik, only_tunes=True)
LATENT_ATTENTION = _ik_tuning("-mla --mla-use", _count)
RUN_TIME_REPACK = _ik_tuning("-rtr --run-time-repack", switch)
SWA_COMPRESS = _ik_tuning("--swa-compress", switch)
CACHE_TYPES_BY_LAYER = (
    _ik("-ctk-first --cache-type-k-first", text), _ik("-ctk-last --cache-type-k-last", text),
    _ik("-ctv-first --cache-type-v-first", text), _ik("-ctv-last --cache-type-v-last", text))
_IKS_OTHERS = (
    _ik_tuning("-amb --attention-max-batch", _count),
    _ik_tuning("-fmoe --fused-moe", switch, off="-no-fmoe --no-fused-moe"),
    _ik_tuning("-no-fug --no-fused-up-gate", switch),
    _ik_tuning("-no-mmad --no-fused-mul-multiadd", switch),
    _ik_tuning("-gr --graph-reuse", switch, off="-no-gr --no-graph-reuse"),
    _ik_tuning("-ooae --offload-only-active-experts", switch,
               off="-no-ooae --no-offload-only-active-experts"),
    _ik_tuning("-op --offload-policy", text),
    _ik_tuning("-ger --grouped-expert-routing", switch),
    _ik_tuning("-mqkv --merge-qkv", switch),
    _ik_tuning("-muge --merge-up-gate-experts", switch),
    _ik_tuning("-khad --k-cache-hadamard", switch),
    _ik_tuning("-vhad --v-cache-hadamard", switch),
    _ik_tuning("-smgs --split-mode-graph-scheduling", switch),
    _ik_tuning("-sas --scheduler-async", switch),
    _ik_tuning("-smf16 --split-mode-f16", switch, off="-smf32 --split-mode-f32"),
    _ik_tuning("-grt --graph-reduce-type", text),
    _ik_tuning("--max-gpu", _count),
    _ik_tuning("-cuda --cuda-params", text),
    _ik_tuning("-mea --max-extra-alloc", _count),
    _ik_tuning("-wgt --worst-graph-tokens", _count),
    _ik_tuning("-thp --transparent-huge-pages", switch),
    _ik_tuning("-wb --warmup-batch", switch),
    _ik_tuning("--defer-experts", switch),
    _ik_tuning("--prefetch-experts", switch),
    _ik_tuning("--spec-autotune", switch),
    _ik_tuning("--prefetch-experts-threads", _count),
    _ik_tuning("-gap --graph-attn-precision", text),
    _ik_tuning("-gfm --gpu-fit-margin", text),
    _ik_tuning("-crs --cache-ram-similarity", text),
    _ik_tuning("-cram-n-min --cache-ram-n-min", _count),
    _ik_tuning("-ctx-ckpt-i --ctx-checkpoints-interval", text),
    _ik_tuning("-ctx-ckpt-t --ctx-checkpoints-tolerance", text),
    _ik_tuning("-ctx-ckpt-e --ctx-checkpoints-eviction", text),
    _ik_tuning("-fidx --fused-indexer-topk", switch),
    _ik_tuning("-rcache --rope-cache", switch),
    _ik_tuning("-tm --threads-mtmd", text),
    _ik_tuning("--spec-ckpt-mode --recurrent-ckpt-mode", text),
    _ik("-ser --smart-expert-reduction", text),
    _ik("-dsa --dsa", switch),
    _ik("-ictk --indexer-cache-type-k", text),
)

# Questions, which a program answers instead of serving.
HELP = Option("--help -h", switch)
VERSION = Option("--version", switch)
LIST_DEVICES = Option("--list-devices", switch)
FIT_PRINT = Option("--fit-print", text)
QUESTIONS = (
    HELP, VERSION, LIST_DEVICES, Option("--cache-list", switch),
    Option("--completion-bash", switch))

# Those that are only translated, checked or kept private.
_OTHERS: tuple[Option[Any], ...] = (
    Option("--control-vector", text, adds_up=True, is_path=True),
    Option("--ctx-size-draft -cd", _count, only_tunes=True),
    Option("--cache-reuse", _count, only_tunes=True),
    Option("--no-host", switch, only_tunes=True),
    Option("--prio", text, only_tunes=True),
    Option("--prio-batch", text, only_tunes=True),
    Option("--poll", text, only_tunes=True),
    Option("--poll-batch", text, only_tunes=True),
    Option("--spec-default", switch, only_tunes=True),
    Option("-lv --log-verbosity --verbosity", text),
    Option("--threads-draft --spec-draft-threads", text),
    Option("--threads-batch-draft --spec-draft-threads-batch", text),
    Option("--cpu-moe-draft --spec-draft-cpu-moe", switch),
    Option("--n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe", text),
    Option("--swa-checkpoints --ctx-checkpoints -ctxcp -ctx-ckpt", text),
    Option("--webui-mcp-proxy --ui-mcp-proxy", switch),
    Option("--typical --typical-p", text),
    Option("--warmup", switch, off="--no-warmup", needless="on"),
    Option("--perf", switch, off="--no-perf", needless="on"),
    Option("--cache-prompt", switch, off="--no-cache-prompt", needless="on"),
    Option("--prefill-assistant", switch, off="--no-prefill-assistant", needless="on"),
    Option("--log-prefix", switch, off="--no-log-prefix", needless="off"),
    Option("--log-timestamps", switch, off="--no-log-timestamps", needless="off"),
    Option("-cb --cont-batching", switch, off="-nocb --no-cont-batching"),
    Option("--props", switch),
    Option("--reasoning -rea", values.on_off_or_auto, needless="auto"),
    Option("--chat-template-file", text, is_path=True),
    Option("--grammar-file", text, is_path=True),
    Option("--json-schema-file", text, is_path=True),
    Option("--cors-credentials", switch, off="--no-cors-credentials"),  # no secret, for its name
    Option("--slot-save-path", text, is_path=True),
    Option("-r --reverse-prompt", text, is_free_text=True, is_private=True),
    Option("--in-prefix", text, is_private=True),
    Option("--in-suffix", text, is_private=True),
    Option("--chat-template-kwargs", text, is_private=True),
    Option("--reasoning-budget-message", text, is_private=True),
)
# fmt: on

_NAMED = [row for row in globals().values() if isinstance(row, Option)]
_LISTED = (*CACHE_TYPES_BY_LAYER, *_IKS_OTHERS, *QUESTIONS, *_OTHERS)
OPTIONS: tuple[Option[Any], ...] = tuple(dict.fromkeys([*_NAMED, *_LISTED]))
BY_FLAG = {flag: option for option in OPTIONS for flag in (*option.on_flags, *option.off_flags)}
BY_KEY = {option.key: option for option in OPTIONS if option.key}

_SHORT_NAMES = """a b c e j l m n r s t v C Cb Cr Crb bs cb cd cmoe cmoed cpent cram ctk ctkd ctv
    ctvd ctxcp dev devd dio dr dt fa fitc fitt hf hfd hff hfr hfrd hft jf kvo kvu lm lv md mg mm
    mmdev mmu mu ncffn ncmoe ncmoed ndio ngl ngld nkvo no-kvu nocb np nr ot otd rea sm sp sps tb
    tbd td to ts ub"""
SHORT_NAMES = frozenset(_SHORT_NAMES.split())
"""A router preset writes flags without their dashes. These take a single one."""


def is_bundle(flag: str) -> bool:
    """One like --gpt-oss-20b-default, which names a model and overwrites what came before it."""
    return bool(re.fullmatch(r"--(fim|embd|gpt-oss|vision)-.*(default|spec)", flag))


def is_for_a_draft(flag: str) -> bool:
    option = BY_FLAG.get(flag)
    spellings = option.on_flags if option else (flag,)
    return any("draft" in one or one.startswith("--spec-") for one in spellings)


def spellings_of(flag: str, speculation: str = "") -> tuple[str, ...]:
    """The same flag in other generations. Each kind of n-gram drafting came to have its own."""
    if flag.startswith("--spec-ngram-") and speculation.startswith("ngram-"):
        own = flag.replace("ngram", speculation).replace("mod-size-n", "mod-n-match")
        shared = flag.replace(speculation, "ngram").replace("n-match", "size-n")
        return own, shared, shared.replace("--spec-ngram-n-", "--draft-")
    option = BY_FLAG.get(flag)
    if option is None:
        return ()
    if speculation == "ngram-mod" and option in (DRAFT_MOST, DRAFT_FEWEST):
        return option.flag.replace("draft", "ngram-mod"), *option.on_flags
    return option.off_flags if flag in option.off_flags else option.on_flags


@cache
def meant_by(flag: str) -> Option[Any] | None:
    """Its option, or the secret's that it misspells: as typed, --apikey's value would be shown."""
    if flag in BY_FLAG:
        return BY_FLAG[flag]
    near = {option.long_flag.replace("-", ""): option for option in (API_KEY, TOKEN, API_KEY_FILE)}
    found = difflib.get_close_matches(re.sub("[-_]", "", flag.lower()), near, n=1, cutoff=0.8)
    return near[found[0]] if found and near[found[0]] is not API_KEY_FILE else None
