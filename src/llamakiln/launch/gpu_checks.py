"""Whether the cards that a profile names are there, and whether the build has code for them."""

import re
from collections.abc import Sequence
from itertools import product

from llamakiln import diagnose
from llamakiln.cuda import releases
from llamakiln.findings import Finding, error, warning
from llamakiln.fitting.workload import cards_of
from llamakiln.machine.model import Gpu, Machine
from llamakiln.machine.order import VISIBLE_DEVICES, selected
from llamakiln.models.model import Model
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES
from llamakiln.profiles.profile import (
    Profile,
    asks_for_gpu,
    keeps_to_cpu,
    named_devices,
    split_mode,
    value_of,
)
from llamakiln.server.launch import Launch, process_environment
from llamakiln.store.abilities import Flags, flags_of
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.manifest import Build
from llamakiln.store.verdicts import judge_build
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import counted, listed

CPU_FALLBACK = ("no-gpu-visible", "driver-too-old", "driver-mismatch")
_DEVICE_SECONDS = 30
_FOR_THE_CPU = "To run on the CPU on purpose, set gpu_layers = 0."

_USUAL_PAIRS = ("f16-f16", "bf16-bf16", "q8_0-q8_0", "q4_0-q4_0", "f8_e4m3-f8_e4m3")
_MATCHING = "Use q8_0 or q4_0 for both K and V"


def used_cards(settled: Profile, build: Build, machine: Machine) -> list[Gpu]:
    if keeps_to_cpu(settled) or not build.has_cuda:
        return []
    cards, names = cards_of(settled, machine, build)[0], named_devices(settled)
    return [card for at, card in enumerate(cards) if names is None or f"CUDA{at}" in names]


def check_cards(settled: Profile, build: Build, machine: Machine) -> list[Finding]:
    if keeps_to_cpu(settled):
        return []
    if not build.has_cuda:
        return _without_cuda(settled, build)
    if absent := [uuid for uuid in settled.gpus if not selected(uuid, machine.gpus)]:
        present = listed(f"{gpu.uuid} ({gpu.short_name})" for gpu in machine.gpus) or "no card"
        message = f"This machine has no card {listed(absent, 'or')}."
        fix = "Choose the profile's cards again."
        return [error("no-gpu-visible", message, fix, f"It has {present}.")]
    seen = cards_of(settled, machine, build)[0]
    if not seen:
        return (
            [] if settled.rpc else [_no_card(settled, listed(p.message for p in machine.problems))]
        )
    used = {card.uuid for card in used_cards(settled, build, machine)}
    verdicts = (one.finding for one in judge_build(build, machine) if one.uuid in used)
    return [*filter(None, verdicts), *_counts(settled, len(seen)), *_left_on_cpu(settled, build)]


def _without_cuda(settled: Profile, build: Build) -> list[Finding]:
    if not asks_for_gpu(settled):
        return []
    grade = error if settled.gpus else warning
    message = f"Build {build.name} has no CUDA code, so this profile would run on the CPU."
    return [
        grade("no-cuda-code", message, f"Make a build that has: llamakiln build. {_FOR_THE_CPU}")
    ]


def _no_card(settled: Profile, evidence: str) -> Finding:
    grade = error if asks_for_gpu(settled) else warning
    message = "The server can use no card, so it would run on the CPU."
    return grade("no-gpu-visible", message, f"See why: llamakiln detect. {_FOR_THE_CPU}", evidence)


def _counts(settled: Profile, cards: int) -> list[Finding]:
    names = named_devices(settled)
    numbers = (re.fullmatch(r"CUDA(\d{1,3})", name) for name in names or ())
    if beyond := [number[0] for number in numbers if number and int(number[1]) >= cards]:
        message = f"--device names {listed(beyond)}, but the server sees {counted(cards, 'card')}."
        return [error("flag-invalid", message, "They are numbered from CUDA0.")]
    shares, devices = len(settled.tensor_split), len(names) if names else cards + len(settled.rpc)
    # A worker may offer several devices.
    if shares and (shares < devices or (shares > devices and not settled.rpc)):
        outcome = "The last shares are ignored" if shares > devices else "The rest get no layers"
        message = f"The split has {counted(shares, 'share')} for {counted(devices, 'device')}."
        return [warning("split-mismatch", f"{message} {outcome}.", "Give one share for each.")]
    return []


def _left_on_cpu(settled: Profile, build: Build) -> list[Finding]:
    flag = flags_of(build).get("-ngl")
    given = settled.gpu_layers is not None or value_of(settled, "-ngl") is not None
    if given or flag is None or "auto" in flag.description:
        return []
    message = f"Unless told otherwise, build {build.name} keeps every layer on the CPU."
    return [warning("no-layers-offloaded", message, 'Set gpu_layers = "all".')]


def check_cuda_starts(settled: Profile, launch: Launch) -> list[Finding]:
    """Ask the build itself, in the server's own environment. NVML may see cards that it cannot."""
    env = {k: v for k, v in process_environment(launch).items() if not k.startswith("LLAMA_ARG_")}
    answer = run([launch.program, "--list-devices"], timeout=_DEVICE_SECONDS, env=env)
    if "Available devices" not in answer.stdout or re.search(r"(?m)^\s+CUDA\d", answer.stdout):
        return []
    causes = [one for one in diagnose.explain_text(answer.output) if one.cause in CPU_FALLBACK]
    hidden = f"{VISIBLE_DEVICES}={env[VISIBLE_DEVICES]}" if VISIBLE_DEVICES in env else ""
    fallback = _no_card(settled, causes[0].evidence if causes else hidden)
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
            fix = "Rebuild with another toolkit (llamakiln build --toolkit), or use another quant."
            findings.append(error("toolkit-miscompiles", message, fix))
    return findings


def check_kernels(settled: Profile, build: Build, flags: Flags, *, on_cards: bool) -> list[Finding]:
    keys, values = settled.cache_type_k or "f16", settled.cache_type_v or "f16"
    findings = []
    if values not in UNQUANTISED_CACHE_TYPES and settled.flash_attention == "off":
        message = f"A {values} V cache needs flash attention, which this profile turns off."
        findings.append(error("kv-type-unsupported", message, "Turn it on, or use f16 for V."))
    if not on_cards:
        return findings
    split = flags.get("-sm")
    if split_mode(settled) == "row" and split and "tensor" in split.choices:
        message = f"Build {build.name} can no longer split by row on CUDA."
        findings.append(error("flag-invalid", message, "Use --split-mode layer or tensor."))
    switch = flags.get("-fa")
    # An early build's is a bare switch: off unless asked for, and fatal without kernels.
    early = switch is not None and switch.arity == 0
    unasked = early and settled.flash_attention != "on" and values in UNQUANTISED_CACHE_TYPES
    if settled.flash_attention != "off" and not unasked:
        findings += _attention_kernels(f"{keys}-{values}", build, fatal=early)
    return findings


def _attention_kernels(pair: str, build: Build, *, fatal: bool) -> list[Finding]:
    options = build.manifest.cmake_values
    listing = options.get("GGML_CUDA_FA_QUANTS", "").lower().replace(",", ";")
    everything = listing == "all" or is_on(options.get("GGML_CUDA_FA_ALL_QUANTS"))
    compiled = ["f16-f16", *listing.split(";")] if listing else _USUAL_PAIRS
    if not is_on(options.get("GGML_CUDA_FA", "ON")):
        lacks, fix = "flash attention kernels", "Rebuild without GGML_CUDA_FA=OFF."
    elif "iq4_nl" in pair:
        lacks, fix = "flash attention kernel for iq4_nl", f"{_MATCHING}."
    elif everything or pair.replace("f32", "f16") in compiled:
        return []
    else:
        option = (
            f'GGML_CUDA_FA_QUANTS="{listing};{pair}"' if listing else "GGML_CUDA_FA_ALL_QUANTS=ON"
        )
        lacks = f"flash attention kernel for K and V as {pair}"
        fix = f"{_MATCHING}, or rebuild with: llamakiln build -D {option}"
    if not options:
        message = f"Unless it was made with extra kernels, build {build.name} has no {lacks}."
        return [warning("kv-type-unsupported", message, fix)]
    outcome = "it would abort" if fatal else "attention will be slow"
    message = f"Build {build.name} has no {lacks}, so {outcome}."
    return [(error if fatal else warning)("kv-type-unsupported", message, fix)]
