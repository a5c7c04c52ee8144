"""A profile's speed: forecast from the formulas, and corrected by its model's earlier runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from llamakiln import paths
from llamakiln.fitting.workload import Workload
from llamakiln.llamacpp import options
from llamakiln.models import forecast
from llamakiln.models.fit import working_depth
from llamakiln.models.forecast import Curve, Speed, Timing, rate_from
from llamakiln.models.header_files import is_header_file
from llamakiln.models.model import stamps
from llamakiln.models.placement import place
from llamakiln.models.speed import seconds_for, works_on_host
from llamakiln.server.supervisor.timings import TimingOrders
from llamakiln.toolbox.documents import try_read
from llamakiln.toolbox.files import short_hash
from llamakiln.values import Value

_CURVE_DEPTHS = (0, 1024, 4096, 16_384, 65_536)
_SETTINGS_KEPT = 8


class Forecast(Value):
    speeds: tuple[Speed, ...] = ()
    """With an empty cache, and then with a deeper one."""
    why_not: str = ""
    """Why there are none."""
    is_for_upstream: bool = False
    """The build is a fork, on which the formulas have not been checked."""

    def speed(self, *, at_depth: bool) -> Speed | None:
        return self.speeds[-1 if at_depth else 0] if self.speeds else None


class _Timings(Value):
    """As the supervisor writes them: a depth and a rate for each request, the latest first."""

    format: int = 1
    forecast: Curve
    generation: tuple[tuple[int, float], ...] = ()
    prompt: tuple[tuple[int, float], ...] = ()


def why_no_forecast(workload: Workload) -> str:
    settings, load, devices = workload.settings, workload.load, workload.hardware.devices
    drafts = options.DRAFT_MODEL in settings or options.DRAFT_REPOSITORY in settings
    if drafts or set(settings.speculation.split(",")) - {"", "none"}:
        return "What speculation gains or loses depends on the text."
    if any(not device.specs for device in devices):
        return "An RPC worker does not tell its speed, nor its network's."
    if settings.split_mode not in ("layer", "none") and len(devices) > 1:
        split = f"{options.SPLIT_MODE.flag} {settings.split_mode}"
        return f"What {split} gains or loses depends on the link between the cards."
    if options.MOE_CACHE in settings:
        return "What a cache of experts gains depends on the text."
    if load.shape.encoder or settings[options.EMBEDDINGS]:
        return "It embeds texts, and generates none."
    if not any(tensor.name.startswith("blk.") for tensor in load.shape.tensors):
        return "Its file holds no layers that are known."
    if workload.may_spill and not workload.estimate().fits:
        return "Unified memory moves whatever overflows the card, at a cost that is not known."
    return ""


def forecast_of(workload: Workload, depth: int | None = None) -> Forecast:
    """Without a depth, the second speed is for a slot that is as full as it usually is."""
    if reason := why_no_forecast(workload):
        return Forecast(why_not=reason)
    deep = working_depth(workload.load) if depth is None else min(depth, _slot(workload))
    speeds = _curve(workload, {0, deep}, corrected=True).speeds
    is_fork = workload.load.setup.rules.is_fork
    is_untried = all(one.generation_basis == "formulas" for one in speeds)
    return Forecast(speeds=speeds, is_for_upstream=is_fork and is_untried)


def expected_of(workload: Workload) -> Curve | None:
    """What a running server is held against."""
    return (
        None if why_no_forecast(workload) else _curve(workload, _depths(workload), corrected=True)
    )


def timing_orders(workload: Workload) -> TimingOrders | None:
    """Where a launch's timings go, and the forecast that they will be compared with."""
    if why_no_forecast(workload) or is_header_file(workload.model):
        return None
    plain = _curve(workload, _depths(workload), corrected=False)
    setup = workload.load.setup
    return TimingOrders(
        path=str(_path(workload)),
        forecast=plain.model_dump(mode="json"),
        shortest_prompt=min(setup.ubatch, _slot(workload) // 2),
        files_kept=_SETTINGS_KEPT,
    )


def _slot(workload: Workload) -> int:
    return workload.load.setup.slot_context(workload.load.shape.trained_context)


def _depths(workload: Workload) -> set[int]:
    return {min(depth, _slot(workload)) for depth in (*_CURVE_DEPTHS, _slot(workload))}


def _curve(workload: Workload, depths: set[int], *, corrected: bool) -> Curve:
    shape, setup, hardware = workload.load.shape, workload.load.setup, workload.hardware
    on_host = works_on_host(shape, setup, hardware)
    runs = list(_runs_like(workload, on_host)) if corrected and not workload.from_file else []
    spread = forecast.WITH_THE_CPU if on_host else forecast.ON_CARDS
    speeds = []
    for depth in sorted(depths):
        seconds = seconds_for(shape, setup, hardware, depth)
        generation = rate_from(1 / seconds.generation, spread, _timings(runs, "generation"))
        prompt = rate_from(1 / seconds.prompt, forecast.PROMPTS, _timings(runs, "prompt"))
        speed = Speed(
            depth=depth,
            generation_tps=generation.tps,
            prompt_tps=prompt.tps,
            generation_range=generation.range,
            prompt_range=prompt.range,
            generation_basis=generation.basis,
            prompt_basis=prompt.basis,
        )
        speeds.append(speed)
    return Curve(speeds=tuple(speeds), on_host=on_host)


def _path(workload: Workload) -> Path:
    """A folder for each model and build. The context has no bearing on speed, only the depth."""
    build, load, hardware = workload.build, workload.load, workload.hardware
    made = (build.name, build.manifest.created) if build else ()
    folder = short_hash(workload.model, stamps(workload.model), *made)
    places = place(len(load.shape.layers), load.setup, hardware.devices)
    names = [device.uuid for device in hardware.devices]
    setup = replace(load.setup, context=0, tensor_split=(), gpu_layers=None)
    name = short_hash(setup, places, names, hardware.cpu.useful_threads, setup.op_offload)
    return paths.state_dir() / "timings" / folder / f"{name}.json"


def _runs_like(workload: Workload, on_host: bool) -> Iterator[tuple[_Timings, bool]]:
    """Each with whether its settings are the same. A run on the cards says nothing of the CPU."""
    own = _path(workload)
    for path in sorted(own.parent.glob("*.json")):
        stored = try_read(path, _Timings)
        if stored and stored.forecast.speeds and stored.forecast.on_host == on_host:
            yield stored, path == own


def _timings(
    runs: list[tuple[_Timings, bool]], kind: Literal["generation", "prompt"]
) -> list[Timing]:
    return [
        Timing(tps, getattr(run.forecast.at(depth), f"{kind}_tps"), same_settings)
        for run, same_settings in runs
        for depth, tps in getattr(run, kind)
        if tps > 0
    ]
