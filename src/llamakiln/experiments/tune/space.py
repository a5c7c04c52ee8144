"""The settings worth trying, one kind at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llamakiln.llamacpp.settings import arguments_in, as_written
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES
from llamakiln.profiles.profile import (
    EVERY_EXPERT,
    SETTINGS,
    Profile,
    effective,
    keeps_every_expert_on_cpu,
    spelled,
    value_of,
)

Knob = Literal["placement", "threads", "flash_attention", "experts", "ubatch", "split", "cache"]

SPEED_KEYS = (
    "gpu_layers",
    "tensor_split",
    "cpu_moe_layers",
    "flash_attention",
    "ubatch",
    "threads",
)
LOSSY_KEYS = ("cache_type_k", "cache_type_v")

_USUAL_BATCH, _USUAL_UBATCH = 2048, 512


@dataclass(frozen=True)
class Limits:
    """What the machine and the model allow."""

    cores: int
    physical_cores: int
    layers: int
    has_experts: bool = False
    room: tuple[int, ...] = ()
    """The free bytes of each device, in the split's order."""
    lossy: bool = False


def in_keys(profile: Profile, layers: int) -> Profile:
    """The same launch, with every setting that is tuned held by its key and nowhere else."""
    settled = effective(profile)
    if keeps_every_expert_on_cpu(settled) and layers:
        others = [one for one in arguments_in(settled.args) if one.flag not in EVERY_EXPERT.flags]
        settled = settled.replace(cpu_moe_layers=layers, args=as_written(others))
    gone = {setting.variable for setting in SETTINGS if setting.key in (*SPEED_KEYS, *LOSSY_KEYS)}
    gone |= {EVERY_EXPERT.variable} if layers else set()
    return settled.replace(env={k: v for k, v in settled.env.items() if k not in gone})


def with_defaults(profile: Profile) -> Profile:
    """What llama.cpp does by itself for the same model, context and caches."""
    return profile.replace(**{key: Profile.model_fields[key].default for key in SPEED_KEYS})


def knobs(limits: Limits) -> list[Knob]:
    """Those that usually matter most come first, since the time may run out."""
    on_devices: list[Knob] = ["placement", "experts", "split"] if limits.room else []
    usual: list[Knob] = ["flash_attention", "ubatch"]
    mostly_on_cpu = not limits.room or limits.has_experts
    rest: list[Knob] = ["threads", *usual] if mostly_on_cpu else [*usual, "threads"]
    lossy: list[Knob] = ["cache"] if limits.lossy else []
    return on_devices + rest + lossy


def variants(knob: Knob, profile: Profile, limits: Limits) -> Iterator[dict[str, Any]]:
    """Changes to the profile, likeliest first. Whether they fit is for the caller to check."""
    match knob:
        case "placement" if profile.gpu_layers != "all":
            yield {"gpu_layers": "all"}
        case "threads":
            counts = (limits.physical_cores, limits.physical_cores // 2, limits.cores)
            spare = (limits.physical_cores - 1,) if limits.physical_cores > 4 else ()
            yield from ({"threads": count} for count in (*counts, *spare) if count)
        case "flash_attention":
            yield {"flash_attention": "on"}
            if profile.cache_type_v in (None, *UNQUANTISED_CACHE_TYPES):
                yield {"flash_attention": "off"}
        case "ubatch":
            batch = value_of(profile, "-b", "--batch-size", variable="LLAMA_ARG_BATCH") or ""
            most = int(batch) if batch.isdecimal() else _USUAL_BATCH
            sizes = {512, 1024, 2048, 256} - {profile.ubatch or _USUAL_UBATCH}
            by_promise = sorted(sizes, key=lambda size: (size < _USUAL_UBATCH, size))
            yield from ({"ubatch": size} for size in by_promise if size <= most)
        case "experts" if limits.has_experts:
            fewer = range(profile.cpu_moe_layers or limits.layers + 1)
            yield from ({"gpu_layers": "all", "cpu_moe_layers": count or None} for count in fewer)
        case "split" if len(limits.room) > 1:
            yield from (
                {"tensor_split": split} for split in _splits(limits.room, limits.layers + 1)
            )
        case "cache":
            for kind in ("q8_0", "q4_0"):
                yield {"cache_type_k": kind, "cache_type_v": kind, "flash_attention": "on"}


def _splits(room: Sequence[int], layers: int) -> Iterator[tuple[int, ...]]:
    """By room, and then leaning on each device in turn, from all the way to a little."""
    fair = [one / sum(room) for one in room] if sum(room) else [1 / len(room)] * len(room)
    yield _in_layers(fair, layers)
    for lean in (1, 0.5, 0.25, 0.1):
        for favoured in range(len(room)):
            shares = [one * (1 - lean) + lean * (n == favoured) for n, one in enumerate(fair)]
            yield _in_layers(shares, layers)


def _in_layers(shares: Sequence[float], layers: int) -> tuple[int, ...]:
    edges = [round(sum(shares[:count]) * layers) for count in range(len(shares) + 1)]
    return tuple(edges[n + 1] - edges[n] for n in range(len(shares)))


def changes(before: Profile, after: Profile) -> dict[str, tuple[str, str]]:
    """By key, the value before and after, in words."""
    keys = (
        key for key in (*SPEED_KEYS, *LOSSY_KEYS) if getattr(before, key) != getattr(after, key)
    )
    return {key: (_in_words(getattr(before, key)), _in_words(getattr(after, key))) for key in keys}


def _in_words(value: object) -> str:
    return "default" if value in (None, ()) else spelled(value)
