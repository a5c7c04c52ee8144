"""Which of a Hugging Face repository's files llama.cpp takes. It goes by their names alone."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from llamakiln.models.model import shard_paths, stem_of

PROJECTOR = "mmproj"
DRAFTS = ("mtp-", "dspark-", "dflash-", "eagle3-")
"""What marks a file as a draft, in the order that llama.cpp prefers them."""

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?::[\w.-]+)?")
_TAG = re.compile(r"[\w.-]+")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NOT_MODELS = (PROJECTOR, "imatrix", *DRAFTS)
_QUANT = re.compile(r"(?i)(?<![^-.])(?:UD-)?(?:[IT]?Q\d|B?FP?\d|[MN][XV]FP\d)\w*(?![^-.])")


def is_repository(text: str) -> bool:
    """Whether this reads as owner/name or owner/name:QUANT, and not as a model's path."""
    return bool(_REPOSITORY.fullmatch(text)) and not text.lower().endswith(".gguf")


def shards_of(name: str) -> list[str]:
    return [str(path) for path in shard_paths(PurePosixPath(name))]


def models_among(names: Iterable[str]) -> list[str]:
    """Each by its only file, or its first shard."""
    return [
        name
        for name in names
        if shards_of(name)[0] == name
        and not any(word in name.rpartition("/")[2] for word in _NOT_MODELS)
    ]


def model_for(tag: str, models: Collection[str]) -> str | None:
    """The one that owner/name:TAG means."""
    for wanted in (tag,) if tag else _DEFAULT_TAGS:
        pattern = re.compile(rf"(^|[-./]){re.escape(wanted)}[.-]", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    return None if tag else next(iter(models), None)


def tag_of(model: str, models: Collection[str]) -> str | None:
    """The shortest tag that means this model and no earlier one. Not every file has one."""
    stem = stem_of(PurePosixPath(model))
    starts = [0, *(separator.end() for separator in re.finditer(r"[-.]", stem))]
    endings = [stem[start:] for start in reversed(starts)]
    if quants := list(_QUANT.finditer(stem)):
        quant = quants[-1]
        longer = [ending for ending in endings if len(ending) >= len(stem) - quant.start()]
        tags = [quant[0].upper(), *longer]
    else:
        tags = [stem]
    return next((t for t in tags if _TAG.fullmatch(t) and model_for(t, models) == model), None)


def companion_of(model: str, kind: str, names: Iterable[str], tag: str = "") -> str | None:
    """Its projector or draft: the nearest at or above it, then by that tag, then by bits."""
    bits = _bits(tag or _ending(model))

    def distance(name: str) -> tuple[int, bool, int]:
        has_the_tag = bool(tag) and f"-{tag}.".upper() in name.upper()
        return -name.count("/"), not has_the_tag, abs(_bits(_ending(name)) - bits)

    folders = PurePosixPath(model).parents
    above = (name for name in names if kind in name and PurePosixPath(name).parent in folders)
    return min(above, key=distance, default=None)


def _ending(name: str) -> str:
    found = re.search(r"[-.]([A-Za-z0-9_]+)$", stem_of(PurePosixPath(name)))
    return found[1] if found else ""


def _bits(tag: str) -> int:
    found = re.search(r"[0-9]{1,9}", tag)
    return int(found[0]) if found else 0
