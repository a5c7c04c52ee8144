"""An option's value as people write it: "32k", "3/2", "ALL". A wrong one is a ValueError."""

import contextlib
import math
import re
import shlex
from collections.abc import Callable
from typing import Any, Literal

from llamakiln.models.tensor_types import CACHE_TYPES
from llamakiln.toolbox.text import suggestion

YES = ("on", "true", "yes", "enabled", "1")
NO = ("off", "false", "no", "disabled", "0")

_COUNT = re.compile(r"([-+]?[0-9]{1,12}(?:\.[0-9]{1,6})?) ?([km]?)")
_MEMORY = re.compile(r"([0-9]{1,6}(?:[.,][0-9]{1,2}(?= ?[mg]))?) ?(?:([mg])(?:i?b)?)?")
_GROUPED = re.compile(r"[0-9]{1,3}(?:[,_ '\u00a0\u202f][0-9]{3})+")
_FLAG_WITH_VALUE = re.compile(r"--?[A-Za-z][\w.-]*[ \t]+\S")
_UUID = re.compile(r"(GPU|MIG)-(\w[\w/-]*)", re.IGNORECASE)
_WORKER = re.compile(r"[\w.-]+:([0-9]{1,5})")
_DRAFTS_IN_FULL = {kind: f"draft-{kind}" for kind in ("mtp", "dflash", "dspark", "eagle3")}
_DRAFTS_IN_FULL["draft"] = "draft-simple"


def _count(value: Any) -> Any:
    """A whole number. k is 1024, as in a context of 32k."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    typed = value.strip().lower()
    if _GROUPED.fullmatch(typed):
        typed = re.sub(r"\D", "", typed)
    if not typed:
        return None
    match = _COUNT.fullmatch(typed)
    number = float(match[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20}[match[2]] if match else 0.5
    # 8.000 may mean eight, or eight thousand.
    if not number.is_integer() or re.search(r"\.[0-9]{3}$", typed):
        raise ValueError(f"{value!r} is not a whole number such as 4096 or 32k")
    return int(number)


def number_from(lowest: int, highest: int = (1 << 31) - 1) -> Callable[[Any], int | None]:
    def read(value: Any) -> int | None:
        number = _count(value)
        if number is None:
            return None
        is_whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
        if not is_whole or not lowest <= number <= highest:
            raise ValueError(f"{value!r} is not a whole number from {lowest} to {highest:,}")
        return int(number)

    return read


def mebibytes(value: Any) -> int | None:
    """2048, 2G or 1.5 GiB. A fraction needs its unit, since it can hardly mean MiB."""
    if value in (None, ""):
        return None
    if not (match := _MEMORY.fullmatch(str(value).strip().lower())):
        raise ValueError(f"{value!r} is not a size such as 2G, or 512 for MiB")
    return round(float(match[1].replace(",", ".")) * (1024 if match[2] == "g" else 1))


def layers(value: Any) -> int | Literal["all", "auto"] | None:
    match str(value).strip().lower():
        case "all":
            return "all"
        case "auto":
            return "auto"
    try:
        return number_from(-2)(value)
    except ValueError:
        raise ValueError(f'{value!r} is not a number of layers, "all" or "auto"') from None


def on_off_or_auto(value: Any) -> Literal["on", "off", "auto"] | None:
    word = str(value).strip().lower()
    if value is None or not word:
        return None
    if word in YES:
        return "on"
    if word in NO:
        return "off"
    if word in ("auto", "-1"):
        return "auto"
    raise ValueError(f'{value!r} is not "on", "off" or "auto"')


def switch(value: Any) -> bool:
    return str(value).lower() not in NO


def switch_or_name(value: Any) -> bool:
    """Where a fork takes the name of a kind, and has one for none."""
    return value != "none" and switch(value)


def kinds_of_draft(value: str) -> list[str]:
    """As upstream names them. ik_llama.cpp writes draft-mtp as mtp, or as mtp:n_max=1."""
    kinds = value.partition(":")[0].replace("_", "-").split(",")
    return [_DRAFTS_IN_FULL.get(kind, kind) for kind in kinds]


def real(value: Any) -> float | None:
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(str(value))):
            return number
    raise ValueError(f"{value!r} is not a number such as 0.7")


def text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | float):  # a build named 8679
        raise ValueError(f"{value!r} is not text")
    return _without_nul(str(value)).strip() or None


def cache_type(value: Any) -> str | None:
    """Builds differ in the types they have, so only the spelling is checked here."""
    word = (text(value) or "").lower()
    if word and not re.fullmatch(r"[a-z][a-z0-9_]*", word):
        raise ValueError(f"{value!r} is not a cache type. {suggestion(word, CACHE_TYPES)}".strip())
    return next((name for name in CACHE_TYPES if name.lower() == word), word) or None


def _items(value: Any, separators: str) -> list[Any]:
    if isinstance(value, str):
        return [item for item in re.split(f"[{separators}\\s]+", value.strip("[] ")) if item]
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def shares(value: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(float(item) for item in _items(value, ",/:;"))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f'{value!r} is not a split such as [3, 2] or "3/2"') from None
    if not all(math.isfinite(number) and number >= 0 for number in numbers):
        raise ValueError("each share must be zero or more")
    return numbers


def uuids(value: Any) -> tuple[str, ...]:
    found = []
    for item in _items(value, ",;"):
        if not (match := _UUID.fullmatch(str(item).strip())):
            raise ValueError(
                f"{item!r} is not a card's UUID, such as GPU-5b1e…. Numbers are not used, because "
                "nvidia-smi and CUDA count differently; nvidia-smi -L lists the UUIDs"
            )
        found.append(f"{match[1].upper()}-{match[2]}")
    if len({uuid.lower() for uuid in found}) < len(found):
        raise ValueError("a card is named twice")
    return tuple(found)


def workers(value: Any) -> tuple[str, ...]:
    found = tuple(str(item).strip() for item in _items(value, ",;"))
    for worker in found:
        if not (match := _WORKER.fullmatch(worker)) or not 0 < int(match[1]) < 1 << 16:
            raise ValueError(f"{worker!r} is not a worker's address, such as 192.168.1.20:50052")
    return found


def words(value: Any) -> Any:
    """Arguments: a list, or one string as a shell would split it."""
    if isinstance(value, str):
        return tuple(shlex.split(_without_nul(value).replace(" \\\n", " ")))
    if not isinstance(value, list | tuple):
        return value
    return tuple(_word(item) for item in value)


def is_flag_with_value(item: Any) -> bool:
    return isinstance(item, str) and bool(_FLAG_WITH_VALUE.match(item))


def spread(items: list[Any]) -> list[Any]:
    """In a hand-written list, an item such as "--temp 1.0" stands for two arguments."""
    found: list[Any] = []
    for item in items:
        found += shlex.split(item) if is_flag_with_value(item) else [item]
    return found


def variables(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for name in value:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise ValueError(f"{name!r} cannot be the name of a variable")
    # llama.cpp reads most switches with atoi, for which "true" is off.
    return {
        name: _word(int(setting) if isinstance(setting, bool) else setting)
        for name, setting in value.items()
    }


def _word(item: Any) -> str:
    if isinstance(item, bool):
        return str(item).lower()
    if not isinstance(item, str | int | float):
        raise ValueError(f"{item!r} is not text or a number")
    return _without_nul(str(item))


def _without_nul(value: str) -> str:
    if re.search(r"[\0\ud800-\udfff]", value):
        raise ValueError("it holds a NUL, or bytes that are not UTF-8")
    return value


def spelled(value: object) -> str:
    """A value as llama-server takes it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(map(spelled, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
