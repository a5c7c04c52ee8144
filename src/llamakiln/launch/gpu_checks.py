"""Whether the cards that a profile names are there, and whether the build has code for them."""

import re
from collections.abc import Sequence
from itertools import product

from llamakiln import diagnose
from llamakiln.cuda import VISIBLE_DEVICES, releases
from llamakiln.diagnose.explain import CPU_FALLBACK
from llamakiln.findings import Finding, Fix, error, warning
from llamakiln.fitting.workload import gpus_seen, gpus_used
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import Flags
from llamakiln.llamacpp.settings import Settings
from llamakiln.llamacpp.translation import with_cache_types_of
from llamakiln.machine.model import Gpu, Machine
from llamakiln.machine.order import selected
from llamakiln.models.forks import IK
from llamakiln.models.model import Model
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES
from llamakiln.server.launch import Launch, process_environment
from llamakiln.store.abilities import rules_of
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import fork_of, lacking_types
from llamakiln.store.verdicts import judge_build
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import counted, listed

_DEVICE_SECONDS = 30

_USUAL_PAIRS = ("f16-f16", "bf16-bf16", "q8_0-q8_0", "q4_0-q4_0", "f8_e4m3-f8_e4m3")
_IKS_PAIRS = (
    *("f16-f16", "q8_0-q8_0", "q4_0-q4_0", "q8_0-q6_0", "q6_0-q5_0"),
    *("q8_0-iq4_nl", "iq4_nl-iq4_nl"),
)
_MATCHING = "Use q8_0 or q4_0 for both K and V"


def check_gpus(name: str, settings: Settings, build: Build, machine: Machine) -> list[Finding]:
    if settings.keeps_to_cpu:
        return []
    if not build.has_cuda:
        return _without_cuda(name, settings, build)
    if absent := [uuid for uuid in settings.gpus if not selected(uuid, machine.gpus)]:
        present = listed(f"{gpu.uuid} ({gpu.short_name})" for gpu in machine.gpus) or "no card"
        message = f"This machine has no card {listed(absent, 'or')}."
        fix = "Choose the profile's cards again."
        return [error("no-gpu-visible", message, fix, f"It has {present}.")]
    seen = gpus_seen(settings, machine, build).gpus
    if not seen:
        problems = listed(problem.message for problem in machine.problems)
        return [] if settings.workers else [_no_gpu(name, settings, problems)]
    used = {gpu.uuid for gpu in gpus_used(settings, machine, build)}
    verdicts = (one.finding for one in judge_build(build, machine) if one.uuid in used)
    return [
        *filter(None, verdicts),
        *_absent_devices(settings, len(seen)),
        *_left_on_cpu(name, settings, build),
    ]


def _or_on_the_cpu(name: str, first: Fix) -> Fix:
    return Fix.by("edit-profile", "Or run it on the CPU on purpose.", name, gpu_layers=0).after(
        first
    )


def _without_cuda(name: str, settings: Settings, build: Build) -> list[Finding]:
    if not settings.asks_for_gpu:
        return []
    grade = error if settings.gpus else warning
    message = f"Build {build.name} has no CUDA code, so this profile would run on the CPU."
    return [
        grade(
            "no-cuda-code", message, _or_on_the_cpu(name, Fix.by("build", "Make a build that has."))
        )
    ]


def _no_gpu(name: str, settings: Settings, evidence: str) -> Finding:
    grade = error if settings.asks_for_gpu else warning
    message = "The server can use no card, so it would run on the CPU."
    return grade(
        "no-gpu-visible", message, _or_on_the_cpu(name, Fix.by("detect", "See why.")), evidence
    )


def _absent_devices(settings: Settings, count: int) -> list[Finding]:
    numbers = (re.fullmatch(r"CUDA(\d{1,3})", name) for name in settings.devices or ())
    beyond = [number[0] for number in numbers if number and int(number[1]) >= count]
    seen = counted(count, "card")
    message = f"{options.DEVICES.flag} names {listed(beyond)}, but the server sees {seen}."
    return [error("flag-invalid", message, "They are numbered from CUDA0.")] if beyond else []


def _left_on_cpu(name: str, settings: Settings, build: Build) -> list[Finding]:
    if options.GPU_LAYERS in settings or rules_of(build).full_when_unset:
        return []
    message = f"Unless told otherwise, build {build.name} keeps every layer on the CPU."
    fix = Fix.by("edit-profile", "Put all its layers on the cards.", name, gpu_layers="all")
    return [warning("no-layers-offloaded", message, fix)]


def check_cuda_starts(settings: Settings, launch: Launch) -> list[Finding]:
    """Ask the build itself, in the server's own environment. NVML may see cards that it cannot."""
    variables = process_environment(launch.replace(secret_env_file=None)).items()
    env = {name: value for name, value in variables if not name.startswith(options.VARIABLE_PREFIX)}
    answer = run([launch.program, options.LIST_DEVICES.flag], timeout=_DEVICE_SECONDS, env=env)
    if "Available devices" not in answer.stdout or re.search(r"(?m)^\s+CUDA\d", answer.stdout):
        return []
    causes = [one for one in diagnose.explain_text(answer.output) if one.cause in CPU_FALLBACK]
    hidden = f"{VISIBLE_DEVICES}={env[VISIBLE_DEVICES]}" if VISIBLE_DEVICES in env else ""
    fallback = _no_gpu(launch.profile, settings, causes[0].evidence if causes else hidden)
    return [fallback.replace(cause=causes[0].cause, fix=causes[0].fix) if causes else fallback]


def check_miscompiles(build: Build, cards: Sequence[Gpu], models: Sequence[Model]) -> list[Finding]:
    toolkit = build.manifest.toolkit
    findings = []
    for card, model in product(cards, models):
        types = [kind for kind in releases.MISCOMPILED_TYPES if kind in model.tensor_types]
        capability = card.compute_capability
        if toolkit and types and capability and releases.miscompiles(toolkit.version, capability):
            message = (
                f"nvcc {toolkit.version}, which made build {build.name}, miscompiles "
                f"{listed(types)} for {card.label}. {model.path.name} would give garbage."
            )
            fix = Fix.by(
                "build", "Use another quant, or rebuild with another toolkit.", toolkit="VERSION"
            )
            findings.append(error("toolkit-miscompiles", message, fix))
    return findings


def check_kernels(
    settings: Settings, build: Build, flags: Flags, *, on_gpus: bool
) -> list[Finding]:
    settings = with_cache_types_of(flags, settings)
    keys = settings.or_default(options.CACHE_TYPE_K)
    values = settings.or_default(options.CACHE_TYPE_V)
    attention, findings = settings[options.FLASH_ATTENTION], []
    if values not in UNQUANTISED_CACHE_TYPES and attention == "off":
        message = f"A {values} V cache needs flash attention, which this profile turns off."
        findings.append(error("kv-type-unsupported", message, "Turn it on, or use f16 for V."))
    # A help that lists the cache types has been held against them already.
    if flags.by_hand and (lacking := lacking_types(build, (keys, values))):
        message = f"Build {build.name} has no cache type {lacking[0]}."
        findings.append(error("kv-type-unsupported", message, f"{_MATCHING}."))
    if values == "q8_KV":
        message = "q8_KV is a type for K alone, and the server aborts with it for V."
        findings.append(error("kv-type-unsupported", message, "Use q8_0 for V."))
    if not on_gpus:
        return findings
    split = flags.of(options.SPLIT_MODE)
    if settings.split_mode == "row" and split and "tensor" in split.choices:
        message = f"Build {build.name} can no longer split by row on CUDA."
        findings.append(error("flag-invalid", message, f"Use {options.SPLIT_MODE.flag} layer."))
    switch = flags.of(options.FLASH_ATTENTION)
    # An early build's is a bare switch: off unless asked for, and fatal without kernels.
    early = switch is not None and switch.arity == 0
    unasked = early and attention != "on" and values in UNQUANTISED_CACHE_TYPES
    if attention != "off" and not unasked:
        pair = f"{keys}-{values}"
        is_compiled = fork_of(build) is IK and pair in _IKS_PAIRS
        findings += [] if is_compiled else _attention_kernels(pair, build, fatal=early)
    return findings


def _attention_kernels(pair: str, build: Build, *, fatal: bool) -> list[Finding]:
    values = build.manifest.cmake_values
    listing = values.get("GGML_CUDA_FA_QUANTS", "").lower().replace(",", ";")
    everything = listing == "all" or is_on(values.get("GGML_CUDA_FA_ALL_QUANTS"))
    compiled = ["f16-f16", *listing.split(";")] if listing else _USUAL_PAIRS
    if not is_on(values.get("GGML_CUDA_FA", "ON")):
        lacks, fix = "flash attention kernels", Fix.by("build", "Rebuild without GGML_CUDA_FA=OFF.")
    elif "iq4_nl" in pair:
        lacks, fix = "flash attention kernel for iq4_nl", Fix(text=f"{_MATCHING}.")
    elif everything or pair.replace("f32", "f16") in compiled:
        return []
    else:
        define = (
            f"GGML_CUDA_FA_QUANTS={listing};{pair}" if listing else "GGML_CUDA_FA_ALL_QUANTS=ON"
        )
        lacks = f"flash attention kernel for K and V as {pair}"
        fix = Fix.by("build", f"{_MATCHING}, or rebuild with that kernel.", define=define)
    if not values:
        message = f"Unless it was made with extra kernels, build {build.name} has no {lacks}."
        return [warning("kv-type-unsupported", message, fix)]
    outcome = "it would abort" if fatal else "attention will be slow"
    message = f"Build {build.name} has no {lacks}, so {outcome}."
    return [(error if fatal else warning)("kv-type-unsupported", message, fix)]
