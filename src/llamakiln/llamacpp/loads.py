"""What a launch asks a server to hold: a model, and perhaps a projector and a draft."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llamakiln.findings import BadInput, KilnError
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import ModelFiles
from llamakiln.llamacpp.patterns import common_form
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.models.memory import Draft, Load, Projector
from llamakiln.models.model import read_model
from llamakiln.models.placement import EXPERTS, Device
from llamakiln.models.reports import HOST, place_name
from llamakiln.models.setup import MAX_SLOTS, Override, Rules, Setup
from llamakiln.models.shape import MAX_LAYERS, Shape, read_shape
from llamakiln.models.tensor_types import CACHE_TYPES
from llamakiln.toolbox.text import listed, suggestion

_AUTO_SLOTS = 4
_OLD_DEFAULT_CONTEXT = 4096
_MTP = "draft-mtp"
_ROLLING_BACK = (_MTP, "draft-eagle3", "draft-dflash", "draft-dspark", "draft-lilicorr")
_DENSE_FFN = r"\.ffn_(up|down|gate)\."
_UNMODELLED = (
    options.LORA,
    options.LORA_SCALED,
    options.MOE_CACHE,
    options.DRAFT_OVERRIDE,
    options.DRAFT_REPOSITORY,
)
_UNMODELLED_IN_FORKS = (options.OWN_FIT, options.SWA_COMPRESS, *options.CACHE_TYPES_BY_LAYER)
_USUAL_LATENT_MODE = 3


def load_of(
    settings: Settings, files: ModelFiles, devices: tuple[Device, ...], rules: Rules
) -> Load:
    """Only the main model has to be readable."""
    shape = read_shape(files.model, metadata_overrides(settings))
    draft_shape = projector = None
    with contextlib.suppress(KilnError):
        draft_shape = read_shape(files.draft) if files.draft else None
    speculation = _speculation(settings, draft_shape)
    setup = _setup(settings, shape, rules, speculation)
    doubts = _doubts(settings, setup, devices, latent=shape.latent, has_draft=bool(files.draft))
    try:
        projector = _projector(settings, files.projector, devices, rules)
    except KilnError:
        doubts.append("The projector cannot be read, so it is not counted.")
    if projector and projector.device not in (None, *(device.name for device in devices)):
        doubts.append(f"The projector goes on {projector.device}, whose memory is not checked.")
        projector = None
    draft = None
    if files.draft and not draft_shape:
        doubts.append("The draft model cannot be read, so it is not counted.")
    elif draft_shape or setup.mtp:
        draft = _draft(settings, setup, draft_shape, speculation)
    unchecked = _why_unchecked(shape, rules, devices)
    return Load(shape, setup, projector, draft, doubts=tuple(doubts), unchecked=unchecked)


def _why_unchecked(shape: Shape, rules: Rules, devices: tuple[Device, ...]) -> str:
    if rules.checked_on is None or not shape.covered:
        return ""
    if shape.architecture not in rules.checked_on:
        return f"The memory rules for {shape.architecture} have not been checked on this fork."
    return "How this fork divides a model between devices has not been checked." if devices else ""


def _speculation(settings: Settings, draft: Shape | None) -> str:
    """The kinds of drafting that were asked for, or else the one that llama.cpp infers."""
    if settings.speculation or not draft:
        return settings.speculation
    if draft.architecture == "dflash":
        return "draft-dflash"
    head = f"blk.{len(draft.layers) - 1}.nextn.eh_proj.weight"
    return _MTP if any(tensor.name == head for tensor in draft.tensors) else ""


def metadata_overrides(settings: Settings) -> tuple[tuple[str, int], ...]:
    given = ",".join(settings.texts(options.METADATA_OVERRIDE))
    return tuple((k, int(n)) for k, n in re.findall(r"([\w.-]+)=int:([0-9]{1,9})\b", given))


def _setup(settings: Settings, shape: Shape, rules: Rules, speculation: str) -> Setup:
    slots = settings[options.PARALLEL] or -1
    auto_slots = slots < 0 and rules.fits_itself
    parallel = _AUTO_SLOTS if auto_slots else max(slots, 1)
    if parallel > MAX_SLOTS:
        message = f"llama.cpp serves at most {MAX_SLOTS} slots, not {parallel:,}."
        raise BadInput("flag-invalid", message, "Use fewer slots.")
    values = _cache_type(settings[options.CACHE_TYPE_V])
    automatic = rules.full_when_unset or CACHE_TYPES[values].quantised
    attention = settings[options.FLASH_ATTENTION]
    batch = settings[options.BATCH] or options.BATCH.default or 0
    overrides, experts = _overrides(settings, len(shape.layers))
    rolls_back = any(kind in speculation for kind in _ROLLING_BACK)
    unified = auto_slots or bool(settings[options.KV_UNIFIED])
    for_each = rules.context_for_each_stream and settings[options.OWN_FIT] != "off" and not unified
    whole_context = shape.trained_context * (parallel if for_each else 1)
    return Setup(
        context=_context(settings, parallel, rules) or whole_context,
        parallel=parallel,
        unified=unified,
        gpu_layers=_layers(settings[options.GPU_LAYERS], rules),
        tensor_split=settings[options.TENSOR_SPLIT] or (),
        cache_type_k=_cache_type(settings[options.CACHE_TYPE_K]),
        cache_type_v=values,
        cpu_moe_layers=experts.layers,
        overrides=overrides,
        overrides_before_moe=experts.overrides_before,
        flash_attention=attention == "on" or (attention != "off" and automatic),
        ubatch=min(batch, settings.or_default(options.UBATCH) or batch),
        batch=batch,
        swa_full=bool(settings[options.SWA_FULL]) or not rules.windows,
        kv_offload=settings.or_default(options.KV_OFFLOAD),
        op_offload=settings.or_default(options.OP_OFFLOAD),
        copies_tied=rules.is_fork and not _is_mapped(settings),
        mtp=_MTP in speculation and shape.mtp_layers > 0,
        drafted=settings.or_default(options.DRAFT_MOST) if rolls_back else 0,
        rules=rules,
    )


def _is_mapped(settings: Settings) -> bool:
    unmapped = settings[options.LOAD_MODE] in ("none", "mlock") or settings[options.MMAP] is False
    return not unmapped and not settings[options.RUN_TIME_REPACK]


def _context(settings: Settings, parallel: int, rules: Rules) -> int | None:
    if (given := settings[options.CONTEXT]) is not None:
        return given
    if per_slot := settings[options.KV_PER_SLOT]:
        return per_slot * parallel
    return None if rules.full_when_unset else _OLD_DEFAULT_CONTEXT


def _layers(given: int | str | None, rules: Rules) -> int | None:
    """None is all of them."""
    if given is None and not rules.full_when_unset:
        return 0
    return given if isinstance(given, int) and given >= 0 else None


def _cache_type(name: str | None) -> str:
    if name and name not in CACHE_TYPES:
        fix = suggestion(name, CACHE_TYPES) or f"Use {listed(CACHE_TYPES, 'or')}."
        raise BadInput("kv-type-unsupported", f"There is no cache type {name}.", fix)
    return name or "f16"


class _ExpertsOnCpu(NamedTuple):
    layers: int = 0
    overrides_before: int = 0


def _overrides(settings: Settings, layers: int) -> tuple[tuple[Override, ...], _ExpertsOnCpu]:
    """In llama.cpp's order. The widest count of experts on the CPU is kept apart, for fitting."""
    overrides: list[Override] = []
    experts = None
    for argument in settings.in_order:
        if argument.option is options.TENSOR_OVERRIDE:
            overrides += filter(None, map(_readable, _written_in(argument.value)))
        elif argument.option is options.CPU_FFN_LAYERS:
            overrides += _first_layers(_layers_named(argument, layers), _DENSE_FFN)
        elif argument.option in (options.CPU_MOE_LAYERS, options.CPU_MOE):
            count = _layers_named(argument, layers)
            if experts and count <= experts.layers:
                continue
            if experts:
                at = experts.overrides_before
                overrides[at:at] = _first_layers(experts.layers, EXPERTS)
            experts = _ExpertsOnCpu(count, len(overrides))
    return tuple(overrides), experts or _ExpertsOnCpu()


def _layers_named(argument: Argument, layers: int) -> int:
    alone = Settings((argument,))
    if alone[options.CPU_MOE]:
        return layers
    return alone[options.CPU_MOE_LAYERS] or alone[options.CPU_FFN_LAYERS] or 0


def _first_layers(count: int, tensors: str) -> list[Override]:
    blocks = "|".join(map(str, range(min(count, MAX_LAYERS))))
    return [Override(rf"blk\.({blocks}){tensors}", None)] if count else []


def _written_in(listing: str) -> Iterator[Override]:
    for pair in listing.split(","):
        pattern, equals, buffer = pair.partition("=")
        place = place_name(buffer)
        if equals:
            yield Override(pattern, None if place == HOST else place)


def _readable(override: Override) -> Override | None:
    with contextlib.suppress(ValueError):
        return replace(override, pattern=common_form(override.pattern))
    return None


def _projector(
    settings: Settings, path: Path | None, devices: tuple[Device, ...], rules: Rules
) -> Projector | None:
    if not path or not settings.or_default(options.PROJECTOR_AUTO):
        return None
    return Projector(read_model(path).size_bytes, _projector_device(settings, devices, rules))


def _projector_device(settings: Settings, devices: tuple[Device, ...], rules: Rules) -> str | None:
    """None is the host."""
    if not settings.or_default(options.PROJECTOR_OFFLOAD):
        return None
    named = settings[options.PROJECTOR_DEVICE] or settings.env.get(
        options.PROJECTOR_DEVICE_VARIABLE
    )
    if not named and settings.devices and rules.projector_on_first_device:
        named = settings.devices[0]
    if named:
        return None if named in ("none", "CPU") else named
    return "CUDA0" if any(device.uuid for device in devices) else None


def _draft(settings: Settings, main: Setup, shape: Shape | None, speculation: str) -> Draft:
    """Without a shape, it is the main model's own MTP blocks."""
    setup = replace(
        main,
        gpu_layers=_layers(settings[options.DRAFT_LAYERS], main.rules),
        cache_type_k=_cache_type(settings[options.DRAFT_CACHE_TYPE_K]),
        cache_type_v=_cache_type(settings[options.DRAFT_CACHE_TYPE_V]),
        cpu_moe_layers=0,
        overrides=(),
        mtp=bool(shape and shape.mtp_layers) and _MTP in speculation,
        drafted=0,
    )
    named = settings[options.DRAFT_DEVICES]
    return Draft(shape, setup, tuple(named.split(",")) if named and shape else None)


def _unmodelled_in_forks(settings: Settings, *, latent: bool) -> Iterator[str]:
    for one in settings.in_order:
        if one.option in _UNMODELLED_IN_FORKS and one.text != "off":
            yield one.flag
    if _MTP in settings.speculation:
        yield "drafting by MTP"
    if latent and settings[options.LATENT_ATTENTION] not in (None, _USUAL_LATENT_MODE):
        yield options.LATENT_ATTENTION.flag
    if latent and settings[options.FLASH_ATTENTION] == "off":
        yield f"{options.FLASH_ATTENTION.flag} off"


def _doubts(
    settings: Settings, setup: Setup, devices: tuple[Device, ...], *, latent: bool, has_draft: bool
) -> list[str]:
    unmodelled = [one.flag for one in settings.in_order if one.option in _UNMODELLED]
    if settings.split_mode not in ("layer", "none") and len(devices) > 1:
        unmodelled.append(f"{options.SPLIT_MODE.flag} {settings.split_mode}")
    if setup.rules.is_fork:
        unmodelled += _unmodelled_in_forks(settings, latent=latent)
    if has_draft and not setup.rules.lean_graphs:
        whose = "fork" if setup.rules.is_fork else "older build"
        unmodelled.append(f"this {whose}'s way of sizing a draft")
    has_own_file = any(kind in settings.speculation for kind in _ROLLING_BACK if kind != _MTP)
    if has_own_file and options.REPOSITORY in settings and not has_draft:
        unmodelled.append("the repository's own draft")
    names = {None, *(name for device in devices for name in device.names)}
    for override in _written_in(",".join(settings.texts(options.TENSOR_OVERRIDE))):
        if not _readable(override) or override.device not in names:
            unmodelled.append(f"{options.TENSOR_OVERRIDE.flag} {override.pattern}")
    return (
        [f"The effect of {listed(dict.fromkeys(unmodelled))} is not counted."] if unmodelled else []
    )
