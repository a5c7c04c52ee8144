"""Which of the CUDA backend's kernels a launch can reach, by its files' headers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llamakiln.cuda import kernels
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.loads import metadata_overrides
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import Settings
from llamakiln.models.model import read_model, whole_header, whole_number
from llamakiln.models.shape import Shape, read_shape
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES

# Any graph may multiply what it has computed, and attention falls back on an f16 cache.
ALWAYS = (kernels.matrices("F32"), kernels.matrices("F16"), kernels.cache("f16", "f16"))

# Projectors that attend only in their encoder. Others have further heads, of sizes in their code.
_PLAIN_PROJECTORS = """
    adapter cohere2v gemma3 gemma4a gemma4ua gemma4uv gemma4v glm4v idefics3 internvl janus_pro
    kimivl ldp ldpv2 lfm2 lightonocr llama4 mlp muse-glimmer phi4 pixtral qwen2.5o qwen2.5vl_merger
    qwen2a qwen2vl_merger qwen3vl_merger ultravox voxtral
    """
_DOWNLOADED_BY_THE_SERVER = (options.DRAFT_REPOSITORY, options.PROJECTOR_URL)


@dataclass
class Reach:
    certain: set[str] = field(default_factory=lambda: set(ALWAYS))
    possible: set[str] = field(default_factory=set)
    """Patterns, for what is not known."""
    doubts: list[str] = field(default_factory=list)

    def doubt(self, why: str, *patterns: str) -> None:
        self.doubts.append(why)
        self.possible.update(patterns)

    def add_tensors(self, path: Path) -> None:
        """All of them: even a layer on the CPU sends its large batches to a card."""
        self.certain.update(map(kernels.matrices, read_model(path).tensor_types))


def reach_of(settings: Settings) -> Reach:
    files, reach = files_of(settings), Reach()
    shape = read_shape(files.model, metadata_overrides(settings))
    _add_model(reach, files.model, shape)
    _add_cache(reach, settings, shape, options.CACHE_TYPE_K, options.CACHE_TYPE_V)
    if files.projector:
        _add_projector(reach, files.projector)
    for adapter in _adapters(settings):
        reach.certain.update(kernels.matrices(one.type) for one in whole_header(adapter).tensors)
    if files.draft:
        shape = read_shape(files.draft)
        _add_model(reach, files.draft, shape)
    _add_cache(reach, settings, shape, options.DRAFT_CACHE_TYPE_K, options.DRAFT_CACHE_TYPE_V)
    for option in _DOWNLOADED_BY_THE_SERVER:
        if option in settings:
            reach.doubt(f"The header of {settings[option]} has not been read.", *kernels.ANYTHING)
    return reach


def _add_model(reach: Reach, path: Path, shape: Shape) -> None:
    reach.add_tensors(path)
    sizes = {layer.key_length for layer in shape.layers if layer.heads}
    reach.certain.update(map(kernels.head_size, sizes))
    if not shape.covered:
        reach.doubt(f"How {shape.architecture} attends is not known.", kernels.ANY_HEAD_SIZE)


def _add_cache(
    reach: Reach, settings: Settings, shape: Shape, for_keys: Option[str], for_values: Option[str]
) -> None:
    keys, values = settings[for_keys] or "f16", settings[for_values] or "f16"
    reach.certain.add(kernels.cache(keys, values))
    # Without flash attention a cache is multiplied like weights. Quantised values force it on.
    if values in UNQUANTISED_CACHE_TYPES or shape.indexer or not shape.covered:
        reach.certain.update(map(kernels.matrices, (keys, values)))


def _add_projector(reach: Reach, path: Path) -> None:
    reach.add_tensors(path)
    header = whole_header(path)
    for part in ("clip.vision", "clip.audio"):
        if heads := whole_number(header, f"{part}.attention.head_count"):
            width = whole_number(header, f"{part}.embedding_length") or 0
            size = whole_number(header, f"{part}.attention.head_dim") or width // heads
            reach.certain.add(kernels.head_size(size))
    kinds = {str(kind) for key, kind in header.metadata.items() if key.endswith(".projector_type")}
    if not kinds or not kinds.issubset(_PLAIN_PROJECTORS.split()):
        reach.doubt(f"How the projector {path.name} attends is not known.", kernels.ANY_HEAD_SIZE)


def _adapters(settings: Settings) -> Iterator[Path]:
    for written in ",".join(settings.texts(options.LORA)).split(","):
        if written:
            yield settings.path(written)
    for scaled in ",".join(settings.texts(options.LORA_SCALED)).split(","):
        if scaled:
            yield settings.path(scaled.rpartition(":")[0] or scaled)
