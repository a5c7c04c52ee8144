"""What a profile asks a server to hold: a model, and perhaps a projector and a draft."""

import os
import re
from dataclasses import replace
from pathlib import Path

from llamakiln.findings import BadInput, KilnError
from llamakiln.llamacpp.settings import arguments_in, last
from llamakiln.llamacpp.values import NO
from llamakiln.models.library import downloaded, with_projector
from llamakiln.models.memory import Draft, Load, Projector
from llamakiln.models.model import read_model, stamps
from llamakiln.models.placement import Device
from llamakiln.models.reports import HOST, place_name
from llamakiln.models.setup import (
    APRIL_2026,
    AUGUST_2025,
    MAX_SLOTS,
    NEWEST,
    Override,
    Rules,
    Setup,
)
from llamakiln.models.shape import MAX_LAYERS, Shape, read_shape
from llamakiln.models.tensor_types import CACHE_TYPES
from llamakiln.profiles.profile import (
    Profile,
    has_flag,
    keeps_every_expert_on_cpu,
    split_mode,
    value_of,
    values_of,
)
from llamakiln.store.abilities import Flags, flags_of
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed, suggestion

_AUTO_SLOTS = 4
_OLD_DEFAULT_CONTEXT = 4096
_ROLLING_BACK = ("draft-mtp", "draft-eagle3", "draft-dflash", "draft-dspark", "draft-lilicorr")

_UNMODELLED = ("--lora", "--lora-scaled", "--moe-cache-mib", "-otd", "--override-tensor-draft")
_DRAFT_REPOSITORY = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")

_rules: dict[object, Rules] = {}


def number_of(profile: Profile, *flags: str, variable: str = "") -> int | None:
    value = value_of(profile, *flags, variable=variable and f"LLAMA_ARG_{variable}") or ""
    return int(value) if re.fullmatch("[0-9]{1,9}", value) else None


def switch_of(
    profile: Profile, on: tuple[str, ...], off: tuple[str, ...], variable: str, default: bool
) -> bool:
    if given := last(arguments_in(profile.args), *on, *off):
        return given.flag in on
    if has_flag(profile, variable=f"LLAMA_ARG_NO_{variable}"):
        return False
    value = profile.env.get(f"LLAMA_ARG_{variable}")
    return default if value is None else value.lower() not in NO


def cache_type(name: str | None) -> str:
    if name and name not in CACHE_TYPES:
        fix = suggestion(name, CACHE_TYPES) or f"Use {listed(CACHE_TYPES, 'or')}."
        raise BadInput("kv-type-unsupported", f"There is no cache type {name}.", fix)
    return name or "f16"


def setup_of(profile: Profile, shape: Shape, rules: Rules) -> Setup:
    auto_slots = (profile.parallel or -1) < 0 and rules.fits_itself
    parallel = _AUTO_SLOTS if auto_slots else max(profile.parallel or 1, 1)
    if parallel > MAX_SLOTS:
        message = f"llama.cpp serves at most {MAX_SLOTS} slots, not {parallel:,}."
        raise BadInput("flag-invalid", message, "Use fewer slots.")
    context = profile.context
    if context is None and (per_slot := number_of(profile, "--kv-unified-per-slot")):
        context = per_slot * parallel
    if context is None and not rules.fits_itself:
        context = _OLD_DEFAULT_CONTEXT
    layers = profile.gpu_layers
    if layers is None and not rules.fits_itself:
        layers = 0
    values = cache_type(profile.cache_type_v)
    automatic = rules.fits_itself or CACHE_TYPES[values].quantised
    batch = number_of(profile, "-b", "--batch-size", variable="BATCH") or 2048
    every_expert = keeps_every_expert_on_cpu(profile)
    unified = ("-kvu", "--kv-unified"), ("-no-kvu", "--no-kv-unified"), "KV_UNIFIED"
    offload = ("-kvo", "--kv-offload"), ("-nkvo", "--no-kv-offload"), "KV_OFFLOAD"
    return Setup(
        context=context or shape.trained_context,
        parallel=parallel,
        unified=auto_slots or switch_of(profile, *unified, default=False),
        gpu_layers=layers if isinstance(layers, int) and layers >= 0 else None,
        tensor_split=profile.tensor_split,
        cache_type_k=cache_type(profile.cache_type_k),
        cache_type_v=values,
        cpu_moe_layers=len(shape.layers) if every_expert else profile.cpu_moe_layers or 0,
        overrides=tuple(o for o in overrides_of(profile) if _is_pattern(o.pattern)),
        flash_attention={"on": True, "off": False}.get(profile.flash_attention or "", automatic),
        ubatch=min(batch, 512 if profile.ubatch is None else profile.ubatch or batch),
        swa_full=has_flag(profile, "--swa-full", variable="LLAMA_ARG_SWA_FULL"),
        kv_offload=switch_of(profile, *offload, default=True),
        mtp="draft-mtp" in _speculation(profile) and shape.mtp_layers > 0,
        drafted=_drafted(profile),
        rules=rules,
    )


def overrides_of(profile: Profile) -> list[Override]:
    inherited = profile.env.get("LLAMA_ARG_OVERRIDE_TENSOR", "")
    given = ",".join([inherited, *values_of(profile, "-ot", "--override-tensor")])
    pairs = (pair.partition("=") for pair in given.split(",") if "=" in pair)
    places = ((pattern, place_name(buffer)) for pattern, _, buffer in pairs)
    overrides = [Override(pattern, None if place == HOST else place) for pattern, place in places]
    dense = min(number_of(profile, "-ncffn", "--n-cpu-ffn", variable="N_CPU_FFN") or 0, MAX_LAYERS)
    blocks = "|".join(map(str, range(dense)))
    return overrides + [Override(rf"blk\.({blocks})\.ffn_(up|down|gate)\.", None)] * bool(dense)


def _is_pattern(text: str) -> bool:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError):
        return False
    return "[:" not in text  # C++ has POSIX classes, which Python would misread


def _speculation(profile: Profile) -> str:
    return ",".join(
        [profile.env.get("LLAMA_ARG_SPEC_TYPE", ""), *values_of(profile, "--spec-type")]
    )


def _drafted(profile: Profile) -> int:
    if not any(kind in _speculation(profile) for kind in _ROLLING_BACK):
        return 0
    longest = number_of(profile, "--spec-draft-n-max", "--draft-max", "--draft", "--draft-n")
    return 3 if longest is None else longest


def rules_of(build: Build | None) -> Rules:
    """The generation that a build's flags place it in."""
    if not build:
        return NEWEST
    # Remembered, because the bars ask at every key and a list of flags is slow to read.
    server = (build.server, stamps(build.server))
    if server not in _rules:
        _rules[server] = _generation(flags_of(build))
    return _rules[server]


def _generation(flags: Flags) -> Rules:
    if not flags.flags or flags.accepts("--load-mode"):
        return NEWEST
    return APRIL_2026 if flags.accepts("--fit") else AUGUST_2025


def model_path(profile: Profile) -> Path:
    if profile.model:
        return profile.path(profile.model)
    if path := downloaded(profile.hf or "", os.environ | profile.env):
        return path
    raise BadInput(
        "model-not-downloaded",
        f"{profile.hf or 'The model'} has not been downloaded, so its memory is not known yet.",
        "Launch it once: the server downloads it.",
    )


def _metadata(profile: Profile) -> tuple[tuple[str, int], ...]:
    given = ",".join(values_of(profile, "--override-kv"))
    return tuple((k, int(n)) for k, n in re.findall(r"([\w.-]+)=int:([0-9]{1,9})\b", given))


def _projector(profile: Profile, devices: tuple[Device, ...]) -> Projector | None:
    path = profile.path(profile.mmproj) if profile.mmproj else None
    if not path and not profile.model:  # a repository's own projector is loaded unasked
        path = with_projector(read_model(model_path(profile))).projector
    if not path or has_flag(profile, "--no-mmproj", "--no-mmproj-auto"):
        return None
    switch = ("--mmproj-offload",), ("--no-mmproj-offload",), "MMPROJ_OFFLOAD"
    first_card = next((d.name for d in sorted(devices, key=lambda d: d.name) if d.uuid), None)
    device = value_of(profile, "-mmdev", "--mmproj-device") or first_card
    weights = read_model(path).size_bytes
    return Projector(weights, device if switch_of(profile, *switch, default=True) else None)


def _draft(profile: Profile, main: Setup) -> Draft | None:
    layers = number_of(
        profile, "-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl"
    )
    keys = value_of(profile, "-ctkd", "--cache-type-k-draft", "--spec-draft-type-k")
    values = value_of(profile, "-ctvd", "--cache-type-v-draft", "--spec-draft-type-v")
    setup = replace(
        main,
        gpu_layers=layers if layers is not None or main.rules.fits_itself else 0,
        cache_type_k=cache_type(keys),
        cache_type_v=cache_type(values),
        cpu_moe_layers=0,
        overrides=(),
        mtp=False,
        drafted=0,
    )
    if not profile.draft_model:
        return Draft(None, setup) if main.mtp else None
    named = value_of(profile, "-devd", "--device-draft", "--spec-draft-device")
    devices = tuple(named.split(",")) if named else None
    shape = read_shape(profile.path(profile.draft_model))
    return Draft(shape, replace(setup, mtp=shape.mtp_layers > 0), devices)


def _doubts(profile: Profile, setup: Setup, devices: tuple[Device, ...]) -> list[str]:
    unmodelled = [flag for flag in (*_UNMODELLED, *_DRAFT_REPOSITORY) if values_of(profile, flag)]
    if split_mode(profile) not in ("layer", "none") and len(devices) > 1:
        unmodelled.append(f"--split-mode {split_mode(profile)}")
    if profile.draft_model and not setup.rules.lean_graphs:
        unmodelled.append("this older build's way of sizing a draft")
    names = {None, *(name for device in devices for name in device.names)}
    unmodelled += [
        f"-ot {override.pattern}"
        for override in overrides_of(profile)
        if override not in setup.overrides or override.device not in names
    ]
    return [f"The effect of {listed(unmodelled)} is not counted."] if unmodelled else []


def load_of(profile: Profile, devices: tuple[Device, ...], rules: Rules) -> Load:
    """`profile` is an effective one. Only the main model has to be readable."""
    shape = read_shape(model_path(profile), _metadata(profile))
    setup = setup_of(profile, shape, rules)
    doubts = _doubts(profile, setup, devices)
    projector = draft = None
    try:
        projector = _projector(profile, devices)
    except KilnError:
        doubts.append("The projector cannot be read, so it is not counted.")
    try:
        draft = _draft(profile, setup)
    except KilnError:
        doubts.append("The draft model cannot be read, so it is not counted.")
    return Load(shape, setup, projector, draft, doubts=tuple(doubts))
