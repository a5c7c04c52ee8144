"""The groups of kernels that a tailored build may leave out, under the names that users read."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from llamakiln.toolbox.text import listed

UNTRIED = "Tailored builds have not yet been run on a card."


def matrices(tensor_type: str) -> str:
    return f"{tensor_type.upper()} matrices"


def head_size(size: int | str) -> str:
    return f"head size {size}"


def cache(keys: str, values: str) -> str:
    """Attention reads an f32 cache as f16."""
    pair = dict.fromkeys(kind.lower().replace("f32", "f16") for kind in (keys, values))
    return f"{'-'.join(pair)} cache"


ANY_MATRICES, ANY_HEAD_SIZE, _ANY_CACHE = matrices("*"), head_size("*"), cache("*", "*")
ANYTHING = (ANY_MATRICES, ANY_HEAD_SIZE)

# Compiled into a tailored build, which is how its binaries come to say what they hold.
BUILT, NOT_BUILT = "kernel built: {}.", "kernel not built: {}."


def named_in(constants: bytes, sentence: str) -> set[str]:
    lead = sentence.partition("{")[0].encode()
    return {name.decode() for name in re.findall(lead + rb"([\w -]{1,60})\.", constants)}


def among(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, one) for one in patterns)]


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Head size 64 comes before 128."""
    return tuple(sorted(set(names), key=lambda name: re.sub(r"\d+$", _padded, name)))


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(4)


def in_words(names: Collection[str]) -> str:
    """As in "Q4_K and Q6_K matrices; head size 128"."""
    kinds = {
        ANY_MATRICES: "matrices of every type",
        ANY_HEAD_SIZE: "every head size",
        _ANY_CACHE: "every cache",
    }
    phrases = []
    for pattern, every in kinds.items():
        before, after = pattern.split("*")
        own = in_order(among(names, [pattern]))
        values = listed(name.removeprefix(before).removesuffix(after) for name in own)
        if own:
            phrases.append(every if pattern in own else f"{before}{values}{after}")
    return "; ".join(phrases)
