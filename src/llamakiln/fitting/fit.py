"""A profile's memory: estimated, fitted to the machine, and checked against real launches."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.findings import BadInput, Finding, Fix, KilnError, note, warning
from llamakiln.fitting import evidence
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.workload import Workload, usable_gpus, with_workers, workload_of
from llamakiln.llamacpp import options
from llamakiln.machine.model import Machine
from llamakiln.models import reports
from llamakiln.models.estimate import Estimate
from llamakiln.models.fit import Choice, context_presets, fit, fitting_split
from llamakiln.models.memory import estimate
from llamakiln.models.setup import Setup
from llamakiln.profiles.profile import Profile
from llamakiln.store.abilities import rules_of
from llamakiln.store.manifest import Build
from llamakiln.store.verdicts import unserved_gpus
from llamakiln.toolbox.text import listed, suggestion
from llamakiln.values import Value

_REFITS = 3
_NAMES_A_DEVICE = ("CUDA", "RPC")

Kept = Choice | Literal["gpus"]
"""What a fit can be told to leave as it is."""


class Fit(Value):
    profile: Profile
    estimate: Estimate
    """With every card that was considered, even those that the profile then leaves out."""
    gave_up: tuple[str, ...]
    measurement: Measurement | None = None
    """This model's last launch, for comparison."""
    argv: tuple[str, ...] = ()
    """The profile's arguments as a launch would say them to the build."""

    @property
    def concessions(self) -> list[Finding]:
        return [warning("gave-up-to-fit", f"To fit: {what}") for what in self.gave_up]


class Preset(Value):
    context: int
    slot_context: int
    fits: bool
    """With the profile's other settings as they are."""
    fits_resplit: bool
    """With the layers divided otherwise between the same devices."""


def _workload(profile: Profile, machine: Machine, build: Build | None, probe: bool) -> Workload:
    machine = with_workers(machine, profile.settings, build) if probe else machine
    return evidence.corrected(workload_of(profile.settings, machine, build))


def estimate_profile(
    profile: Profile, machine: Machine, build: Build | None, *, probe: bool = True
) -> Estimate:
    """Without `probe` no program is run, once the build's flags have been read."""
    probe = probe and not machine.from_file
    workload = _workload(profile, machine, build, probe)
    likely = workload.as_the_server_fits()
    if not likely:
        return evidence.best_estimate(workload, probe=probe)
    outcome = workload.holding(likely.load).estimate()
    remark = note(
        "left-to-llama-cpp",
        "llama.cpp will shrink the unset settings to fit. These are about what it will choose.",
        Fix.by("fit", "To know beforehand, have them chosen to fit."),
        " ".join(likely.gave_up),
    )
    return outcome.replace(exact=False, remarks=(remark, *outcome.remarks))


def presets_for(profile: Profile, machine: Machine, build: Build | None) -> list[Preset]:
    workload = _workload(profile, machine, build, probe=False)
    presets, hardware = [], workload.hardware
    for context in context_presets(workload.load.shape):
        load = workload.load.having(context=context)
        outcome = estimate(load, hardware)
        may_help = len(hardware.devices) > 1 and not outcome.host.shortfall
        presets.append(
            Preset(
                context=context,
                slot_context=outcome.slot_context,
                fits=outcome.fits,
                fits_resplit=outcome.fits or (may_help and bool(fitting_split(load, hardware))),
            )
        )
    return presets


def given_settings(profile: Profile) -> set[Kept]:
    """The settings that a profile has a value for."""
    given: dict[Kept, object] = {
        "context": profile.value("context") is not None,
        "gpu_layers": profile.value("gpu_layers") not in (None, "auto"),
        "tensor_split": profile.value("tensor_split"),
        "cache_type": profile.value("cache_type_k") or profile.value("cache_type_v"),
        "cpu_moe_layers": profile.value("cpu_moe_layers") is not None,
        "gpus": profile.gpus,
    }
    return {setting for setting, is_given in given.items() if is_given}


def kept_from(typed: Iterable[str]) -> set[Kept]:
    names: tuple[Kept, ...] = (*get_args(Choice), "gpus")
    known = {str(name): name for name in names}
    for name in set(typed) - known.keys():
        fix = suggestion(name, known) or f"Use {listed(known, 'or')}."
        raise BadInput("option-invalid", f"A fit does not choose {name!r}.", fix)
    return {known[name] for name in typed}


def fit_profile(
    profile: Profile,
    machine: Machine,
    build: Build | None,
    keep: Collection[Kept] = ("context", "cache_type"),
    ceiling: int | None = None,
) -> Fit:
    """Choose every setting that is not in `keep`.

    A kept setting without a value is chosen too. `ceiling` is the most context worth having.
    """
    kept = set(keep) & given_settings(profile)
    if profile.settings[options.CPU_MOE]:
        kept.add("cpu_moe_layers")
    choose = frozenset(setting for setting in get_args(Choice) if setting not in kept)
    picks_gpus = not kept & {"gpus", "tensor_split"} and not _numbers_gpus(profile)
    if picks_gpus:
        profile = profile.changed(gpus=_candidate_gpus(machine, build))
    if not rules_of(build).fits_itself and not profile.value("flash_attention"):
        profile = profile.changed(flash_attention="on")
    if "cpu_moe_layers" in choose:  # one use of it, in the place where the choice will stand
        profile = profile.changed(cpu_moe_layers=0)
    if "tensor_split" in choose:
        profile = profile.changed(tensor_split=())
    probe = not machine.from_file
    workload = _workload(profile, machine, build, probe)
    if picks_gpus and (projector := workload.load.projector):
        workload = workload.holding(
            replace(workload.load, projector=replace(projector, follows=True))
        )
    for _ in range(_REFITS):
        fitted = fit(workload.load, workload.hardware, choose, ceiling)
        result = _with_choices(profile, fitted.load.setup, choose)
        chosen = replace(workload, load=fitted.load, settings=result.settings)
        outcome = evidence.best_estimate(chosen, probe=probe)
        if not (better := evidence.recalibrated(chosen, outcome)):
            break
        workload = workload.holding(replace(workload.load, corrections=better))
    if picks_gpus:
        result = _on_used_gpus(result, outcome)
    return Fit(profile=result, estimate=outcome, gave_up=fitted.gave_up)


def _numbers_gpus(profile: Profile) -> bool:
    """Whether hiding a card would change what the profile's own words refer to."""
    settings = profile.settings
    numbered = any(name in word for word in profile.args for name in _NAMES_A_DEVICE)
    visible = not profile.gpus and VISIBLE_DEVICES in profile.env
    main = settings.split_mode == "none" or options.MAIN_GPU in settings
    return bool(numbered or visible or main or settings.devices)


def _candidate_gpus(machine: Machine, build: Build | None) -> tuple[str, ...]:
    cards = [gpu.uuid for gpu in usable_gpus(machine, build) if gpu.visible]
    failing = {card.uuid for card in unserved_gpus(build, machine)} if build else set()
    return tuple(uuid for uuid in cards if uuid not in failing) or tuple(cards)


def _with_choices(profile: Profile, setup: Setup, choose: Collection[Choice]) -> Profile:
    quantised = setup.cache_type_k if setup.cache_type_k != "f16" else None
    values: dict[Choice, dict[str, Any]] = {
        "context": {"context": setup.context},
        "gpu_layers": {"gpu_layers": "all" if setup.gpu_layers is None else setup.gpu_layers},
        "tensor_split": {"tensor_split": setup.tensor_split},
        "cache_type": {"cache_type_k": quantised, "cache_type_v": quantised},
        "cpu_moe_layers": {"cpu_moe_layers": setup.cpu_moe_layers or None},
    }
    return profile.changed(**{k: v for setting in choose for k, v in values[setting].items()})


def _on_used_gpus(profile: Profile, outcome: Estimate) -> Profile:
    """A card that the server can see costs a CUDA context, even with nothing on it."""
    if not outcome.devices:
        return profile.changed(gpu_layers=None) if profile.gpu_layers == "all" else profile
    used = [use for use in outcome.devices if use.total or not use.uuid]
    if not any(use.uuid for use in used):
        return profile
    split = [use.layers for use in used] if len(used) > 1 else []
    return profile.changed(gpus=[use.uuid for use in used if use.uuid], tensor_split=split)


def record_measured(
    profile: Profile,
    machine: Machine,
    build: Build | None,
    log_text: str,
    held: Mapping[str, int] | None = None,
    reported: Mapping[str, Any] | None = None,
) -> Measurement | None:
    """Keep what a ready server allocated. None where it did not say, or said something else.

    `machine` is as it was before the launch, `held` the process's bytes on each card by UUID,
    and `reported` the `memory` object from /models/sse.
    """
    uses = reports.from_event(reported or {}) or reports.from_log(log_text)
    try:
        return evidence.record(workload_of(profile.settings, machine, build), uses, held or {})
    except (KilnError, OSError):
        return None


def last_measured(profile: Profile, machine: Machine, build: Build | None) -> Measurement | None:
    """The launch with these very settings, or else this model's latest on this build."""
    workload = workload_of(profile.settings, machine, build)
    measurements = evidence.measurements_of(workload)
    return evidence.same_launch(workload, measurements) or next(iter(measurements), None)
