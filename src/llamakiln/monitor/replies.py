"""A server's replies as values. Only numbers and names are kept: prompt text never gets past here.

A reply of the wrong shape gives None, and so does any single field that makes no sense.
"""

import re
from dataclasses import dataclass
from typing import Any

from llamakiln.toolbox.text import plain

MOST_SLOTS = 1024
MOST_MODELS = 1024
_LARGEST = 10**15
_METRIC = re.compile(r"^llamacpp:(\w+)(?:\{[^}\n]*\})? +(\d+(?:\.\d+)?(?:e[+-]?\d+)?)\r?$", re.M)


@dataclass(frozen=True)
class SlotReply:
    id: int
    busy: bool
    task: int | None = None
    context: int | None = None
    decoded: int | None = None
    """On older servers, the previous request's count until this one's prompt is read."""
    has_next: bool = True
    processed: int | None = None
    """Prompt tokens computed so far. Only the newest servers give this and the next two."""
    cached: int | None = None
    held: int | None = None


@dataclass(frozen=True)
class Counters:
    generated: float
    generation_seconds: float
    prompt: float
    prompt_seconds: float
    processing: int | None = None
    deferred: int | None = None
    lets_sleep: bool = False
    """From a generation in which asking for them does not count as work."""


@dataclass(frozen=True)
class Props:
    router: bool = False
    sleeping: bool | None = None
    """None from a server too old to sleep."""
    slots: int | None = None
    context: int | None = None
    model: str | None = None


@dataclass(frozen=True)
class RouterModel:
    name: str
    status: str
    args: tuple[str, ...] = ()


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < _LARGEST else None


def _name(value: Any) -> str | None:
    return " ".join(plain(value[:500]).split()) if isinstance(value, str) else None


def parse_slots(reply: Any) -> tuple[SlotReply, ...] | None:
    if not isinstance(reply, list) or len(reply) > MOST_SLOTS:
        return None
    slots = {}
    for entry in reply:
        number, busy = _count(_at(entry, "id")), _at(entry, "is_processing")
        if number is None or not isinstance(busy, bool):
            return None
        token = entry.get("next_token")
        token = token[0] if isinstance(token, list) and token else token
        slots[number] = SlotReply(
            id=number,
            busy=busy,
            task=_count(entry.get("id_task")),
            context=_count(entry.get("n_ctx")),
            decoded=_count(_at(token, "n_decoded")),
            has_next=_at(token, "has_next_token") is not False,
            processed=_count(entry.get("n_prompt_tokens_processed")),
            cached=_count(entry.get("n_prompt_tokens_cache")),
            held=_count(entry.get("n_prompt_tokens")),
        )
    return tuple(slots.values())


def parse_metrics(text: str) -> Counters | None:
    numbers = ((name, float(number)) for name, number in _METRIC.findall(text))
    found = {name: number for name, number in numbers if number < _LARGEST}
    whole = {name: int(number) for name, number in found.items()}
    try:
        return Counters(
            generated=found["tokens_predicted_total"],
            generation_seconds=found["tokens_predicted_seconds_total"],
            prompt=found["prompt_tokens_total"],
            prompt_seconds=found["prompt_seconds_total"],
            processing=whole.get("requests_processing"),
            deferred=whole.get("requests_deferred"),
            lets_sleep="prompt_tokens_cached_total" in found,
        )
    except KeyError:
        return None


def parse_props(reply: Any) -> Props | None:
    if not isinstance(_at(reply, "default_generation_settings"), dict):
        return None
    sleeping, slots = reply.get("is_sleeping"), _count(reply.get("total_slots"))
    model = _name(reply.get("model_alias")) or _name(reply.get("model_path")) or ""
    return Props(
        router=reply.get("role") == "router",
        sleeping=sleeping if isinstance(sleeping, bool) else None,
        slots=slots if slots is not None and slots <= MOST_SLOTS else None,
        context=_count(_at(reply, "default_generation_settings", "n_ctx")),
        model=model.rpartition("/")[2].removesuffix(".gguf") or None,
    )


def parse_router_models(reply: Any) -> tuple[RouterModel, ...] | None:
    entries = _at(reply, "data")
    if not isinstance(entries, list):
        return None
    models = []
    for entry in entries[:MOST_MODELS]:
        name, status = _at(entry, "id"), _name(_at(entry, "status", "value"))
        args = _at(entry, "status", "args")
        if isinstance(name, str) and name.isprintable() and status:
            words = tuple(map(str, args)) if isinstance(args, list) else ()
            models.append(RouterModel(name, status, words))
    return tuple(models)


def parse_progress(event: Any) -> float | None:
    """How far loading has come, from an event of /models/sse."""
    value = _at(event, "data", "progress", "value")
    return float(value) if type(value) in (int, float) and 0 <= value <= 1 else None
