"""A model, a setup and some devices, added up as llama.cpp would allocate them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llamakiln.findings import Finding, note
from llamakiln.models.cache import context_by_layer
from llamakiln.models.estimate import Estimate, Use
from llamakiln.models.placement import Device, Hardware, offloaded_range, place, weights_of
from llamakiln.models.scratch import scratch_for
from llamakiln.models.setup import Setup
from llamakiln.models.shape import Shape
from llamakiln.toolbox.text import MIB

_CUDA_BYTES, _BYTES_PER_THREAD = 48 * MIB, 3 * 1024
_POOL_BYTES = 2
"""For each value of a micro-batch's widest activations, which CUDA converts in its own pool."""
_WORKER_RESERVE = 768 * MIB
HOST_RESERVE = 512 * MIB
PROJECTOR_COMPUTE = 512 * MIB
"""Encoding an image. It varies with the projector and the image, until a launch measures it."""

_Ledger = defaultdict[int | None, Counter[str]]


@dataclass(frozen=True)
class Projector:
    weights: int
    device: str | None
    """None is the host."""
    follows: bool = False
    """Unused cards will be hidden from the server, so it lands on the first that is used."""


@dataclass(frozen=True)
class Draft:
    shape: Shape | None
    """None for the main model's own MTP blocks."""
    setup: Setup
    """Its context, slots and split follow the main model's."""
    devices: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Corrections:
    """What evidence has shown the formulas to miss."""

    context: float = 1.0
    compute: float = 1.0
    reserves: dict[str, int] = field(default_factory=dict)
    """By card UUID."""


@dataclass(frozen=True)
class Load:
    """Everything that one server holds."""

    shape: Shape
    setup: Setup
    projector: Projector | None = None
    draft: Draft | None = None
    corrections: Corrections = field(default_factory=Corrections)
    doubts: tuple[str, ...] = ()
    """Settings whose effect on weights or context is not modelled, each as a sentence."""

    def having(self, **settings: Any) -> Self:
        return replace(self, setup=replace(self.setup, **settings))

    def alone(self) -> Self:
        """The main model, uncorrected: the part that llama.cpp's own reports cover."""
        return replace(self, projector=None, draft=None, corrections=Corrections())

    def reserve(self, device: Device) -> int:
        """Kept clear on a device in use: CUDA's context and pools, and a margin for compute."""
        if device.uuid in self.corrections.reserves:
            return self.corrections.reserves[device.uuid]
        if not device.specs:
            return _WORKER_RESERVE
        widest = max(self.shape.feed_forward, self.shape.experts_used * self.shape.embedding)
        pool = min(self.setup.ubatch, self.setup.context) * widest * _POOL_BYTES
        return _CUDA_BYTES + _BYTES_PER_THREAD * device.specs.threads + pool


def estimate(load: Load, hardware: Hardware) -> Estimate:
    shape, setup, devices = load.shape, load.setup, hardware.devices
    ledger = _ledger(load, devices)
    doubts = doubts_about(load)
    host = Use(
        name="Host",
        label="system memory",
        **_corrected(ledger[None], load.corrections),
        overhead=HOST_RESERVE,
        memory=hardware.host_memory,
        free=hardware.host_free,
    )
    offloads = bool(devices and offloaded_range(len(shape.layers), setup))
    unless_set = "all" if offloads else 0
    return Estimate(
        exact=not doubts,
        context=setup.context,
        slot_context=setup.slot_context(shape.trained_context),
        parallel=setup.parallel,
        unified=setup.unified,
        gpu_layers=unless_set if setup.gpu_layers is None else setup.gpu_layers,
        tensor_split=tuple(int(s) if s == int(s) else s for s in setup.tensor_split),
        cpu_moe_layers=setup.cpu_moe_layers,
        cache_type_k=setup.cache_type_k,
        cache_type_v=setup.cache_type_v,
        devices=tuple(_use(load, device, ledger[i], host) for i, device in enumerate(devices)),
        host=host,
        remarks=doubts,
    )


def _corrected(parts: Counter[str], corrections: Corrections) -> dict[str, Any]:
    return {
        "layers": parts["layers"],
        "weights": parts["weights"],
        "context": round(parts["context"] * corrections.context),
        "compute": round(parts["compute"] * corrections.compute),
    }


def _use(load: Load, device: Device, parts: Counter[str], host: Use) -> Use:
    return Use(
        name=device.name,
        label=device.label,
        uuid=device.uuid,
        **_corrected(parts, load.corrections),
        overhead=load.reserve(device) if parts.total() else 0,
        memory=device.memory,
        free=max((device.free or 0) - host.total, 0) if device.shares_host else device.free,
    )


def doubts_about(load: Load) -> tuple[Finding, ...]:
    fix = "A build with llama-fit-params, or one real launch, gives the true figures."
    shapes = (load.shape, load.draft.shape if load.draft else None)
    unknown = [
        f"The memory rules for the {shape.architecture} architecture are not known."
        for shape in shapes
        if shape and not shape.covered
    ]
    if load.shape.unknown_types:
        unknown.append("Some tensors are of a type that is not known, and are sized by the file.")
    if load.draft and load.draft.shape and load.draft.shape.mtp_layers:
        unknown.append("A draft with MTP blocks is counted as an ordinary draft.")
    return tuple(note("memory-inexact", doubt, fix) for doubt in (*unknown, *load.doubts))


def _ledger(load: Load, devices: tuple[Device, ...]) -> _Ledger:
    ledger: _Ledger = defaultdict(Counter)
    indexes = {name: index for index, device in enumerate(devices) for name in device.names}
    places = _add_model(ledger, load.shape, load.setup, devices, indexes)
    for where in places:
        ledger[where]["layers"] += 1
    if draft := load.draft:
        main = load.setup
        setup = replace(
            draft.setup, context=main.cells * main.streams, tensor_split=main.tensor_split
        )
        if draft.shape:
            own = tuple(d for d in devices if draft.devices is None or d.name in draft.devices)
            _add_model(ledger, draft.shape, setup, own, indexes)
        else:
            _add_mtp(ledger, load.shape, setup, places)
    if projector := load.projector:
        home = indexes.get(projector.device or "")
        if projector.follows and home is not None:
            home = min((i for i in places if i is not None and i >= home), default=home)
        ledger[home].update(weights=projector.weights, compute=PROJECTOR_COMPUTE)
    return ledger


def _add_mtp(ledger: _Ledger, shape: Shape, setup: Setup, places: list[int | None]) -> None:
    for where, count in zip(places, context_by_layer(shape, setup, mtp=True), strict=False):
        ledger[where if setup.kv_offload else None]["context"] += count
    for where in set(places[shape.trunk :]):
        ledger[where]["compute"] += scratch_for(shape, setup, pipelined=False).blocks


def _add_model(
    ledger: _Ledger,
    shape: Shape,
    setup: Setup,
    devices: tuple[Device, ...],
    indexes: dict[str, int],
) -> list[int | None]:
    """Enter one model's weights, context and compute. Gives the place of each layer."""
    places = [
        None if where is None else indexes[devices[where].name]
        for where in place(len(shape.layers), setup, devices)
    ]
    weights = weights_of(shape, setup)
    for where, count in zip(places, weights.by_layer, strict=True):
        ledger[where]["weights"] += count
    for name, count in weights.pinned.items():
        ledger[indexes.get(name or "")]["weights"] += count
    if places[-1] is not None:
        ledger[places[-1]]["weights"] += weights.tied
    for where, count in zip(places, context_by_layer(shape, setup), strict=False):
        ledger[where if setup.kv_offload else None]["context"] += count

    scratch = scratch_for(shape, setup, pipelined=is_pipelined(setup, places))
    for where in set(places):
        ledger[where]["compute"] += scratch.blocks
    ledger[places[-1]]["compute"] += scratch.output
    if None not in places:
        ledger[None]["compute"] += scratch.host
    if cards := sorted(where for where in set(places) if where is not None):
        ledger[cards[0]]["compute"] += streamed_bytes(shape, setup)
    return places


def is_pipelined(setup: Setup, places: list[int | None]) -> bool:
    whole = None not in places and setup.kv_offload
    return whole and len(set(places)) > 1 and not (setup.overrides or setup.cpu_moe_layers)


def streamed_bytes(shape: Shape, setup: Setup) -> int:
    """For a long prompt, the first card borrows the host's weights one tensor at a time."""
    weights = weights_of(shape, setup)
    left_behind = weights.largest[: offloaded_range(len(shape.layers), setup).start]
    return max((weights.largest_on_host, *left_behind))
