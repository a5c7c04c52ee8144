"""A model, a setup and some devices, added up as llama.cpp would allocate them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llamakiln.findings import Finding, note
from llamakiln.models.cache import context_by_layer, rotation_bytes
from llamakiln.models.estimate import Estimate, Use
from llamakiln.models.placement import Device, Hardware, offloaded_range, place, weights_of
from llamakiln.models.scheduler import Cache, Run, compute_by_place, handed_over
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


@dataclass(frozen=True)
class Draft:
    shape: Shape | None
    """None for the main model's own MTP blocks."""
    setup: Setup
    """Its context, slots, micro-batch and split follow the main model's. With `mtp`, the file's
    MTP blocks draft in place of the rest of it."""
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
    unchecked: str = ""
    """Why the formulas may not hold for this build, until a launch has shown its figures."""

    @property
    def is_covered(self) -> bool:
        return self.shape.covered and not self.unchecked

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
        moved_to_host=_moved_to_host(shape, setup),
        remarks=doubts,
    )


def _moved_to_host(shape: Shape, setup: Setup) -> int:
    unmoved = replace(setup, overrides=(), cpu_moe_layers=0)
    before, after = (weights_of(shape, one).pinned.get(None, 0) for one in (unmoved, setup))
    return max(after - before, 0)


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
    if load.unchecked:
        unknown, fix = [load.unchecked, *unknown], "One real launch gives the true figures."
    if load.shape.unknown_types:
        unknown.append("Some tensors are of a type that is not known, and are sized by the file.")
    return tuple(note("memory-inexact", doubt, fix) for doubt in (*unknown, *load.doubts))


def _ledger(load: Load, devices: tuple[Device, ...]) -> _Ledger:
    ledger: _Ledger = defaultdict(Counter)
    indexes = {name: index for index, device in enumerate(devices) for name in device.names}
    main = _run(load.shape, load.setup, devices, indexes)
    _add_weights(ledger, main, indexes)
    _add_buffers(ledger, main, main)
    for where, count in Counter(main.places).items():
        ledger[where]["layers"] += count
    if draft := load.draft:
        setup = _following(draft, load.setup)
        if draft.shape:
            own = tuple(d for d in devices if draft.devices is None or d.name in draft.devices)
            run = replace(_run(draft.shape, setup, own, indexes), mtp=setup.mtp)
            _add_weights(ledger, run, indexes)
        else:
            run = replace(main, setup=setup, mtp=True)
        _add_buffers(ledger, run, main)
        ledger[main.places[-1]]["compute"] += handed_over(main, run)
    if projector := load.projector:
        home = indexes.get(projector.device or "")
        ledger[home].update(weights=projector.weights, compute=PROJECTOR_COMPUTE)
    return ledger


def _following(draft: Draft, main: Setup) -> Setup:
    if not draft.shape:
        keys, values = draft.setup.cache_type_k, draft.setup.cache_type_v
        return replace(main, cache_type_k=keys, cache_type_v=values, drafted=0)
    setup = replace(
        draft.setup,
        context=main.cells * main.streams,
        parallel=main.parallel,
        unified=main.unified,
        ubatch=main.ubatch,
        tensor_split=main.tensor_split,
    )
    if draft.shape.family.borrows_cache:
        return replace(setup, cache_type_k=main.cache_type_k, cache_type_v=main.cache_type_v)
    return setup


def _run(shape: Shape, setup: Setup, devices: tuple[Device, ...], indexes: dict[str, int]) -> Run:
    own = place(len(shape.layers), setup, devices)
    places = [None if where is None else indexes[devices[where].name] for where in own]
    cards = (indexes[device.name] for device in devices if device.specs)
    helper = next(cards, None) if setup.op_offload else None
    # A device without a share is enough for llama.cpp to queue the inputs.
    return Run(shape, setup, places, helper, len(devices) > 1 and _is_whole(setup, places))


def _is_whole(setup: Setup, places: list[int | None]) -> bool:
    return None not in places and setup.kv_offload and not (setup.overrides or setup.cpu_moe_layers)


def _add_weights(ledger: _Ledger, run: Run, indexes: dict[str, int]) -> None:
    weights = weights_of(run.shape, run.setup)
    for where, count in zip(run.places, weights.by_layer, strict=True):
        ledger[where]["weights"] += count
    for name, count in weights.pinned.items():
        ledger[indexes.get(name or "")]["weights"] += count
    if run.places[-1] is not None or run.setup.copies_tied:
        ledger[run.places[-1]]["weights"] += weights.tied


def _add_buffers(ledger: _Ledger, run: Run, main: Run) -> None:
    """Its caches and its compute buffers. `main` is whose caches a draft may borrow."""
    shape = run.shape
    sizes = context_by_layer(shape, run.setup, mtp=run.mtp)
    caches = [Cache(*cache) for cache in zip(run.cache_places, sizes, strict=False)]
    held: Counter[int | None] = Counter()
    for where, size, _ in caches:
        held[where] += size
    for layer, lender in shape.lenders:
        caches[layer] = caches[lender]._replace(borrowed=True)
    if shape.family.borrows_cache:
        main_sizes = context_by_layer(main.shape, main.setup)
        for layer, lender in _lenders_in(main.shape, shape):
            where, kind = main.cache_places[lender], main.shape.layers[lender]
            caches[layer] = Cache(where, main_sizes[lender], borrowed=True)
            held[where] += rotation_bytes(main.setup, kind.key_length, kind.value_length)
    for where, size in held.items():
        ledger[where]["context"] += size
    for where, size in compute_by_place(run, caches).items():
        ledger[where]["compute"] += size


def _lenders_in(main: Shape, draft: Shape) -> list[tuple[int, int]]:
    """Each of the draft's layers attends to the main model's last cache of the same kind."""
    last = {layer.sliding: index for index, layer in enumerate(main.layers) if layer.kv_heads}
    kinds = [layer.sliding for layer in draft.layers]
    return [(index, last[kind]) for index, kind in enumerate(kinds) if kind in last]
