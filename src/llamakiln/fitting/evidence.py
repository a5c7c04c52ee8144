"""Evidence outranks formulas: first a real launch, then the build's own llama-fit-params."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llamakiln import paths
from llamakiln.findings import note
from llamakiln.fitting.workload import Workload
from llamakiln.llamacpp import options
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import Argument, as_written
from llamakiln.models.estimate import Estimate, Use
from llamakiln.models.header_files import is_header_file
from llamakiln.models.memory import Corrections, doubts_about
from llamakiln.models.model import stamps
from llamakiln.models.placement import place, shares
from llamakiln.models.reports import amended, from_fit_params, lined_up
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import MIB
from llamakiln.values import Value

_KEPT = 20
_ROOM_TO_GROW = 384 * MIB
"""CUDA's pools fill only once requests arrive, after a launch has been measured."""
_AGREEMENT = 0.02

_SECONDS = 60

_WORTH_REFITTING = 0.02
_STEP_BACK = 1.05


class Measurement(Value):
    when: datetime
    settings: str
    """Equal for launches that allocate alike. Empty where llama.cpp chose some for itself."""
    predicted: tuple[Use, ...]
    """The main model on each device, then on the host; likewise `actual`."""
    actual: tuple[Use, ...]
    overheads: dict[str, int] = {}
    """By card UUID, what the process held beyond its buffers."""

    def ratio(self, part: str) -> float:
        """Actual over predicted, on the devices that were used, or else on the host."""
        count = len(self.actual) - 1 if any(use.total for use in self.actual[:-1]) else None
        actual, predicted = (
            sum(getattr(use, part) for use in uses[:count])
            for uses in (self.actual, self.predicted)
        )
        return actual / predicted if actual and predicted else 1.0


class _Measurements(Value):
    format: int = 1
    measurements: tuple[Measurement, ...] = ()


def _path(workload: Workload) -> Path:
    build = workload.build
    made = (build.name, build.manifest.created) if build else ()
    name = short_hash(workload.model, stamps(workload.model), *made)
    return paths.state_dir() / "measured" / f"{name}.json"


def _stored(workload: Workload) -> tuple[Measurement, ...]:
    return (try_read(_path(workload), _Measurements) or _Measurements()).measurements


def measurements_of(workload: Workload) -> tuple[Measurement, ...]:
    """Those of this model on this build, the latest first. They say nothing of another machine."""
    return () if workload.from_file else _stored(workload)


def settings_key(workload: Workload) -> str:
    load, devices = workload.load, workload.hardware.devices
    if workload.left_to_server:
        return ""
    places = place(len(load.shape.layers), load.setup, devices)
    names = [device.uuid or device.label for device in devices]
    order = [load.setup.overrides_before_moe] if load.setup.overrides_before_moe else []
    return short_hash(load.having(tensor_split=()).setup, load.doubts, places, names, *order)


def same_launch(workload: Workload, measurements: Sequence[Measurement]) -> Measurement | None:
    key = settings_key(workload) if measurements else ""
    places = len(workload.hardware.devices) + 1
    alike = (m for m in measurements if len(m.predicted) == len(m.actual) == places)
    return next((measurement for measurement in alike if key and measurement.settings == key), None)


def corrections_from(measurements: Sequence[Measurement], *, covered: bool) -> Corrections:
    """What earlier launches say about other settings."""
    reserves = {
        uuid: overhead + _ROOM_TO_GROW
        for measurement in reversed(measurements)
        for uuid, overhead in measurement.overheads.items()
    }
    known = [measurement for measurement in measurements if measurement.settings]
    if not known:
        return Corrections(reserves=reserves)
    context = known[0].ratio("context")
    return Corrections(
        context=1.0 if covered or abs(context - 1) < _AGREEMENT else context,
        # Scratch memory does not scale evenly, so one thrifty launch lowers it only so far.
        compute=min(max(known[0].ratio("compute"), 0.75), 4.0),
        reserves=reserves,
    )


def record(
    workload: Workload, reported: Sequence[Use], held: Mapping[str, int]
) -> Measurement | None:
    alone, whole = workload.estimate_alone(), workload.estimate()
    actual = lined_up(reported, alone)
    if not actual:
        return None
    overheads = {}
    for real, main, everything in zip(actual, alone.devices, whole.devices, strict=False):
        if real.uuid in held and real.uuid and held[real.uuid] >= real.total > 0:
            companions = everything.total - main.total
            overheads[real.uuid] = max(held[real.uuid] - real.total - companions, 0)
    measurement = Measurement(
        when=datetime.now(UTC),
        settings=settings_key(workload),
        predicted=(*alone.devices, alone.host),
        actual=actual,
        overheads=overheads,
    )
    others = [old for old in _stored(workload) if old.settings != measurement.settings]
    try_write(_path(workload), _Measurements(measurements=(measurement, *others[: _KEPT - 1])))
    return measurement


def _ask_fit_params(workload: Workload, predicted: Estimate) -> tuple[Use, ...] | None:
    """The main model's memory in each predicted place. None where the build cannot say."""
    build = workload.build
    program = build.program("llama-fit-params") if build else None
    if not build or not program or is_header_file(workload.model):
        return None
    env = build.environment(workload.settings.env)
    outcome = run(_command(program, workload), timeout=_SECONDS, env=env)
    return lined_up(from_fit_params(outcome.stdout), predicted) if outcome.ok else None


def _fit_params_mirrors_server(workload: Workload) -> bool:
    """It has no way to be told of a unified cache, or of drafting."""
    setup = workload.load.setup
    return not (setup.unified and setup.parallel > 1) and not (setup.mtp or setup.drafted)


def _command(program: Path, workload: Workload) -> list[str]:
    setup, devices = workload.load.setup, workload.hardware.devices
    overrides = [f"{one.pattern}={one.device or 'CPU'}" for one in setup.overrides]
    given: list[tuple[Option[Any], object]] = [
        (options.FIT_PRINT, "on"),
        (options.MODEL, workload.model),
        (options.RPC, ",".join(workload.settings.workers)),
        (options.DEVICES, ",".join(device.name for device in devices) or "none"),
        (options.CONTEXT, setup.context),
        (options.PARALLEL, setup.parallel),
        (options.GPU_LAYERS, "all" if setup.gpu_layers is None else setup.gpu_layers),
        (options.TENSOR_SPLIT, ",".join(f"{share:.9g}" for share in shares(setup, devices))),
        (options.FLASH_ATTENTION, "on" if setup.flash_attention else "off"),
        (options.CACHE_TYPE_K, setup.cache_type_k),
        (options.CACHE_TYPE_V, setup.cache_type_v),
        (options.BATCH, setup.ubatch),
        (options.UBATCH, setup.ubatch),
        (options.TENSOR_OVERRIDE, ",".join(overrides[: setup.overrides_before_moe])),
        (options.CPU_MOE_LAYERS, setup.cpu_moe_layers),
        (options.TENSOR_OVERRIDE, ",".join(overrides[setup.overrides_before_moe :])),
    ]
    words = as_written(Argument.of(option, value) for option, value in given if value != "")
    # Weights repacked for the CPU would be left out of its figure for the host.
    switches = [options.REPACK.off_flags[0]]
    if setup.swa_full:
        switches.append(options.SWA_FULL.flag)
    if not setup.kv_offload:
        switches.append(options.KV_OFFLOAD.off_flags[0])
    return [str(program), *words, *switches]


def corrected(workload: Workload) -> Workload:
    """With what this model's earlier launches have taught."""
    earlier, load = measurements_of(workload), workload.load
    corrections = corrections_from(earlier, covered=load.is_covered)
    return workload.holding(replace(load, corrections=corrections))


def best_estimate(workload: Workload, *, probe: bool) -> Estimate:
    load = workload.load
    launch = same_launch(workload, measurements_of(workload))
    if not launch and (load.is_covered or not probe):
        return workload.estimate()
    unscaled = replace(load, corrections=Corrections(reserves=load.corrections.reserves))
    whole, alone = workload.holding(unscaled).estimate(), workload.estimate_alone()
    predicted = (*alone.devices, alone.host)
    if launch:
        # A log gives the host's weights as the span of the file that is mapped, gaps included.
        actual = (*launch.actual[:-1], launch.actual[-1].replace(weights=alone.host.weights))
        outcome = amended(whole, predicted, actual, ("weights", "context", "compute"))
        return _with_main_model_known(workload, outcome).replace(basis="measured")
    if not (answer := _ask_fit_params(workload, alone)):
        return workload.estimate()
    # Its compute figures reserve logits for a whole batch, which a server does not.
    outcome = amended(whole, predicted, answer, ("weights", "context"))
    outcome = _with_main_model_known(workload, outcome).replace(basis="llama-fit-params")
    if _fit_params_mirrors_server(workload):
        return outcome
    message = "llama-fit-params cannot mirror a unified cache or drafting, so it is only close."
    remark = note("memory-inexact", message, "Set the number of slots, or launch once.")
    return outcome.replace(exact=False, remarks=(remark, *outcome.remarks))


def _with_main_model_known(workload: Workload, outcome: Estimate) -> Estimate:
    known = replace(workload.load, shape=replace(workload.load.shape, covered=True), unchecked="")
    doubts = doubts_about(known)
    return outcome.replace(exact=not doubts, remarks=(*doubts, *workload.remarks))


def recalibrated(workload: Workload, outcome: Estimate) -> Corrections | None:
    """Corrections to fit again with, where evidence has contradicted the formulas."""
    guess, corrections = workload.estimate(), workload.load.corrections
    real, guessed = (sum(u.context for u in (*e.devices, e.host)) for e in (outcome, guess))
    ratio = real / guessed if real and guessed else 1.0
    if abs(ratio - 1) > _WORTH_REFITTING:
        return replace(corrections, context=corrections.context * ratio)
    if guess.fits and not outcome.fits:
        return replace(corrections, context=corrections.context * _STEP_BACK)
    return None
