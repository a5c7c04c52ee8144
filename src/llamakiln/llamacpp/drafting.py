"""Speculation in two dialects: upstream's kinds and flags, and ik_llama.cpp's KIND:key=value."""

import re
from collections.abc import Sequence
from typing import Any

from llamakiln.findings import KilnError
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import Flags
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.llamacpp.values import kinds_of_draft
from llamakiln.models.model import whole_header

ORDINARY_DRAFT = "draft-simple"
_HEADS = {"dflash": "draft-dflash", "eagle": "draft-eagle3", "assistant": "draft-mtp"}
"""From a word in a draft's architecture to its kind."""

_KEYS: dict[Option[Any], str] = {
    options.DRAFT_MOST: "n_max",
    options.DRAFT_FEWEST: "n_min",
    options.DRAFT_CONFIDENCE: "p_min",
}
_NGRAM_KEYS = {"size-n": "ngram_size_n", "size-m": "ngram_size_m", "min-hits": "ngram_min_hits"}
_MOD_KEYS = {"n-match": "ngram_size_n", "n-max": "n_max", "n-min": "n_min"}
_NGRAM_FLAG = re.compile(rf"--spec-(ngram[\w-]*?)-({'|'.join({**_NGRAM_KEYS, **_MOD_KEYS})})")


def kind_of_draft(settings: Settings) -> str:
    """What its draft model's file is, where no kind is named."""
    draft = settings.file(options.DRAFT_MODEL)
    if not draft or options.SPECULATION in settings:
        return ""
    try:
        header = whole_header(draft)
    except KilnError:
        return ""  # the checks before launch report it
    architecture = str(header.metadata.get("general.architecture"))
    is_mtp = any(".nextn." in tensor.name for tensor in header.tensors)
    heads = (kind for word, kind in _HEADS.items() if word in architecture)
    return next(heads, "draft-mtp" if is_mtp else ORDINARY_DRAFT)


def has_kinds_of_draft(flags: Flags) -> bool:
    flag = flags.of(options.SPECULATION)
    return flag is not None and ORDINARY_DRAFT in flag.hint


def takes_stages(flags: Flags) -> bool:
    flag = flags.of(options.SPECULATION)
    return flag is not None and "k=v" in flag.hint


def stage_as_flags(argument: Argument) -> list[Argument] | None:
    """None where it is in upstream's words already, or has a key that they cannot say."""
    kind = ",".join(kinds_of_draft(argument.value))
    if argument.option is not options.SPECULATION or argument.values in ((), (kind,)):
        return None
    pairs = [pair.partition("=") for pair in argument.value.partition(":")[2].split(",") if pair]
    flags = _flags_for(kind)
    if any(key not in flags for key, _, _ in pairs):
        return None
    settings = (Argument(flags[key], (value,)) for key, _, value in pairs)
    return [Argument(argument.flag, (kind,)), *settings]


def _flags_for(kind: str) -> dict[str, str]:
    """By the key of a stage."""
    own = _MOD_KEYS if kind == "ngram-mod" else _NGRAM_KEYS if kind.startswith("ngram") else {}
    shared = {key: option.flag for option, key in _KEYS.items()}
    return shared | {key: f"--spec-{kind}-{ending}" for ending, key in own.items()}


def as_stages(settings: Settings) -> tuple[list[Argument], list[Argument]]:
    """The arguments that have to go, and the stages that say the same."""
    named = [one for one in settings.arguments if one.option is options.SPECULATION]
    tuning = [one for one in settings.arguments if _setting(one)]
    stages = [stage for one in named for stage in _stages_in(one.value)]
    stages = stages or list(filter(None, [kind_of_draft(settings)]))
    # Its chain has to begin with the stage that needs no model.
    in_order = sorted(stages, key=lambda stage: kinds_of_draft(stage)[0].startswith("draft"))
    new = [Argument.of(options.SPECULATION, _stage(one, tuning, stages)) for one in in_order]
    is_same = not tuning and [one.words for one in new] == [one.words for one in named]
    return ([], []) if is_same else ([*named, *tuning], new)


def _stages_in(value: str) -> list[str]:
    return [value] if ":" in value else value.split(",")


def _setting(argument: Argument) -> tuple[str, str] | None:
    """The start of the kinds that one of upstream's flags is for, and its key in a stage."""
    if argument.option in _KEYS:
        return "draft", _KEYS[argument.option]
    found = _NGRAM_FLAG.fullmatch(argument.flag)
    return (found[1], (_NGRAM_KEYS | _MOD_KEYS)[found[2]]) if found else None


def _stage(stage: str, tuning: Sequence[Argument], stages: Sequence[str]) -> str:
    kind, pairs = kinds_of_draft(stage)[0], [stage.partition(":")[2]]
    for argument in tuning:
        whose, key = _setting(argument) or ("", "")
        if kind.startswith(whose) or (whose == "draft" and len(stages) == 1):
            pairs.append(f"{key}={argument.value}")
    name = "draft" if kind == ORDINARY_DRAFT else kind.removeprefix("draft-")
    return ":".join(filter(None, [name, ",".join(filter(None, pairs))]))
