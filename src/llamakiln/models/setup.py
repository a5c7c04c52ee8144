"""Everything besides the model that decides how much memory a server takes."""

from dataclasses import dataclass, field, replace

MAX_SLOTS = 256


@dataclass(frozen=True)
class Rules:
    """What has changed between generations of llama.cpp. The defaults are the newest's."""

    fits_itself: bool = True
    """It chooses whatever is left unset: slots, flash attention, context and layers."""
    output_first: bool = True
    """The output layer is the first that `-ngl` moves to a card, not the last."""
    pads_to_256: bool = True
    latent_values: bool = False
    """Latent attention stores its values a second time."""
    rotations: bool = True
    """A quantised cache keeps rotation matrices beside each layer."""
    lean_graphs: bool = True
    """Logits are reserved for each slot instead of for a whole micro-batch."""
    early_projection: bool = True
    """Gemma's per-layer projection sits with the first layer, not with the output."""
    # Measurements are stored under a hash of the repr, so later rules stay out of it.
    context_for_each_stream: bool = field(default=True, repr=False)
    """An unset context starts as the trained one for each stream, not for all together."""
    projector_on_first_device: bool = field(default=True, repr=False)
    """The projector goes on the first device named, not always on CUDA0."""
    zero_is_off: bool = field(default=True, repr=False)
    """One of CUDA's switches is off when its variable is 0, not only when that is unset."""
    indexers: bool = field(default=True, repr=False)
    """Sparse attention runs as such, with a cache for its indexer, not as dense attention."""
    full_when_unset: bool = field(default=True, repr=False)
    """Unset, it starts from the trained context, every layer on the cards, and flash attention."""
    keeps_prompts: bool = field(default=True, repr=False)
    """It has a prompt cache in system memory."""
    windows: bool = field(default=True, repr=False)
    """A sliding-window layer caches its window, not the whole context."""
    streams: bool = field(default=True, repr=False)
    """Each slot's share of the context is a cache of its own."""
    checked_on: tuple[str, ...] | None = field(default=None, repr=False)
    """For a fork: the architectures whose memory was compared with its own, on the CPU alone."""

    @property
    def is_fork(self) -> bool:
        return self.checked_on is not None


NEWEST = Rules()
APRIL_2026 = Rules(
    rotations=False,
    lean_graphs=False,
    early_projection=False,
    context_for_each_stream=False,
    projector_on_first_device=False,
    zero_is_off=False,
    indexers=False,
)
_UNFITTED = replace(APRIL_2026, fits_itself=False, output_first=False, pads_to_256=False)
AUGUST_2025 = replace(_UNFITTED, latent_values=True, full_when_unset=False, keeps_prompts=False)
FORKED_IN_2024 = replace(_UNFITTED, windows=False, streams=False, checked_on=())
IK_LLAMA = replace(
    FORKED_IN_2024,
    checked_on=("deepseek2", "gemma3", "gpt-oss", "llama", "muse-glimmer", "qwen3", "qwen3moe"),
)


@dataclass(frozen=True)
class Override:
    """Tensors whose names match go to one place, wherever their layer is."""

    pattern: str
    device: str | None
    """As llama.cpp names it, such as CUDA1. None is the host."""


@dataclass(frozen=True)
class Setup:
    context: int
    parallel: int = 1
    unified: bool = False
    """The slots share one cache, and each may use all of it."""
    gpu_layers: int | None = None
    """None is all of them."""
    tensor_split: tuple[float, ...] = ()
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    cpu_moe_layers: int = 0
    overrides: tuple[Override, ...] = ()
    """In the order of the command line. A tensor obeys the first that matches it."""
    overrides_before_moe: int = field(default=0, repr=False)
    """How many of them come before `cpu_moe_layers`, and so win over it."""
    flash_attention: bool = True
    ubatch: int = 512
    batch: int = field(default=2048, repr=False)
    swa_full: bool = False
    kv_offload: bool = True
    op_offload: bool = field(default=True, repr=False)
    """The first card runs a prompt's batches through the weights that are on the host."""
    copies_tied: bool = field(default=False, repr=False)
    """Embeddings that also serve as the output are held twice, even on the host."""
    mtp: bool = False
    """The model's own MTP blocks draft tokens."""
    drafted: int = 0
    """How many tokens may be drafted, and so have to be taken back, at once."""
    rules: Rules = NEWEST

    @property
    def streams(self) -> int:
        return 1 if self.unified or not self.rules.streams else self.parallel

    @property
    def padding(self) -> int:
        return 256 if self.rules.pads_to_256 or self.flash_attention else 32

    @property
    def cells(self) -> int:
        """The tokens that each stream of the cache holds."""
        if self.rules.pads_to_256:
            return round_up(round_up(self.context, 256) // self.streams, 256)
        return round_up(-(-self.context // self.streams), self.padding)

    def slot_context(self, trained: int) -> int:
        """The longest request that one slot takes."""
        if self.rules.fits_itself:
            return min(self.cells, trained)
        return self.cells * self.streams // self.parallel


def round_up(count: int, step: int) -> int:
    return count + -count % step
