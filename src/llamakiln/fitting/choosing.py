"""Fit for me: a profile's open settings, chosen for its machine and written into it."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.findings import BadInput, Finding, Fix, error, warning
from llamakiln.fitting import evidence
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.speed import Forecast, forecast_of
from llamakiln.fitting.spills import spill_argument, spills_in
from llamakiln.fitting.workload import Workload, usable_gpus, with_workers, workload_of
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Estimate, Use
from llamakiln.models.fit import Fitter, Preference
from llamakiln.models.placement import Hardware
from llamakiln.models.search import Choice, Placed
from llamakiln.models.speed import works_on_host
from llamakiln.profiles.profile import Profile
from llamakiln.store.abilities import rules_of
from llamakiln.store.manifest import Build
from llamakiln.store.verdicts import unserved_gpus
from llamakiln.toolbox.text import MIB, listed, size, suggestion
from llamakiln.values import Value

_REFITS = 3
_NAMES_A_DEVICE = ("CUDA", "RPC")
_NO_DEVICE = Argument.of(options.DEVICES, "none")

Kept = Literal[
    "context",
    "gpu_layers",
    "tensor_split",
    "cache_type",
    "cpu_moe_layers",
    "gpus",
    "ubatch",
    "threads",
]
"""What a fit can be told to leave as it is."""


class Fit(Value):
    prefer: Preference | None = None
    profile: Profile
    estimate: Estimate
    """With every card that was considered, even those that the profile then leaves out."""
    forecast: Forecast
    gave_up: tuple[str, ...]
    gave_up_briefly: tuple[str, ...]
    measurement: Measurement | None = None
    """This model's last launch, for comparison."""
    choices: tuple["Fit", ...] = ()
    """One for each preference, where the context was open."""
    argv: tuple[str, ...] = ()
    """The profile's arguments as a launch would say them to the build."""

    @property
    def concessions(self) -> list[Finding]:
        return [warning("gave-up-to-fit", f"To fit: {what}") for what in self.gave_up]


def given_settings(profile: Profile) -> set[Kept]:
    """The settings that a profile has a value for."""
    given: dict[Kept, object] = {
        "context": profile.value("context") is not None,
        "gpu_layers": profile.value("gpu_layers") not in (None, "auto"),
        "tensor_split": profile.value("tensor_split"),
        "cache_type": profile.value("cache_type_k") or profile.value("cache_type_v"),
        "cpu_moe_layers": profile.value("cpu_moe_layers") is not None or spills_in(profile),
        "gpus": profile.gpus,
        "ubatch": profile.value("ubatch") is not None,
        "threads": profile.value("threads") is not None,
    }
    return {setting for setting, is_given in given.items() if is_given}


def kept_in(profile: Profile, asked_for: Profile, *, afresh: bool, prefers: bool) -> set[Kept]:
    """`asked_for` holds only what was given for this fit, and `profile` that and all the rest."""
    kept = given_settings(asked_for if afresh else profile)
    return kept & {"cache_type", "threads"} | given_settings(asked_for) if prefers else kept


def kept_from(typed: Iterable[str]) -> set[Kept]:
    known: dict[str, Kept] = {name: name for name in get_args(Kept)}
    for name in set(typed) - known.keys():
        fix = suggestion(name, known) or f"Use {listed(known, 'or')}."
        raise BadInput("option-invalid", f"A fit does not choose {name!r}.", fix)
    return {known[name] for name in typed}


class Fitting:
    """Chooses every setting that is not in `keep`. A kept one without a value is chosen too.

    `depth` is how full a slot is taken to be. The micro-batch and the threads are chosen along with
    the layers, or else only where `tunes` says so.
    """

    def __init__(
        self,
        profile: Profile,
        machine: Machine,
        build: Build | None,
        keep: Collection[Kept] = ("context", "cache_type"),
        depth: int | None = None,
        *,
        tunes: bool = False,
        probe: bool = True,
    ) -> None:
        self._build, self._depth, self._probe = build, depth, probe and not machine.from_file
        self._machine = with_workers(machine, profile.settings, build)
        kept = set(keep) & given_settings(profile)
        if profile.gpus and profile.pin_gpus:
            kept.add("gpus")
        if profile.settings[options.CPU_MOE]:
            kept.add("cpu_moe_layers")
        if "gpu_layers" in kept and not tunes:
            kept |= {"ubatch", "threads"}
        if profile.settings[options.EMBEDDINGS]:  # each text has to fit in one micro-batch
            kept.add("ubatch")
        profile = self._with_cards_back(profile, kept)
        if "tensor_split" in kept or _numbers_gpus(profile):
            kept.add("gpus")
        self._kept = frozenset(kept)
        self._blank = self._cleared(profile)
        self._start = evidence.corrected(workload_of(self._blank.settings, self._machine, build))

    def fit(self, prefer: Preference | None = None) -> Fit:
        for _ in range(_REFITS):
            fitted = self._fitter.fit(prefer)
            profile, workload = self._written(fitted.placed)
            outcome = evidence.best_estimate(workload, probe=self._probe)
            if not (better := evidence.recalibrated(workload, outcome)):
                break
            self._start = self._start.holding(replace(self._start.load, corrections=better))
            del self._fitter
        shares_host = any(device.shares_host for device in workload.hardware.devices)
        lacks_memory = outcome.host.shortfall or (shares_host and not outcome.fits)
        if lacks_memory and "gpu_layers" not in self._kept:
            outcome = _too_large(outcome, workload, shares_host=shares_host)
        return Fit(
            prefer=prefer,
            profile=profile,
            estimate=self._with_idle_cards(_with_margin_checked(outcome, self._margins)),
            forecast=forecast_of(workload, self._depth),
            gave_up=tuple(one.sentence for one in fitted.gave_up),
            gave_up_briefly=tuple(one.brief for one in fitted.gave_up),
        )

    def runners_up(self) -> list[Profile]:
        """The few best placements for the context and the cache that were kept, fastest first."""
        return [self._written(placed)[0] for placed in self._fitter.runners_up()]

    def _with_cards_back(self, profile: Profile, kept: Collection[Kept]) -> Profile:
        """Those that an earlier fit left out, where the kept settings leave a use for them."""
        wants_no_layers = "gpu_layers" in kept and profile.value("gpu_layers") == 0
        is_ours = profile.gpus or not profile.pin_gpus  # a user who wants no card names none
        if is_ours and not wants_no_layers:
            profile = profile.without([_NO_DEVICE])
        shares, named = profile.value("tensor_split"), (*profile.settings.workers, *profile.gpus)
        if "tensor_split" in kept and not profile.pin_gpus and len(shares) > len(named):
            return profile.changed(gpus=_candidate_gpus(self._machine, self._build))
        return profile

    def _cleared(self, profile: Profile) -> Profile:
        """With every card that may be chosen, and nothing left of what is to be chosen again."""
        kept = self._kept
        if "gpus" not in kept:
            profile = profile.changed(gpus=_candidate_gpus(self._machine, self._build))
            profile = profile.changed(pin_gpus=not profile.gpus)
        if not rules_of(self._build).full_when_unset and not profile.value("flash_attention"):
            profile = profile.changed(flash_attention="on")
        if "cpu_moe_layers" not in kept:  # one use of it, in the place where the choice will stand
            profile = profile.without(spills_in(profile)).changed(cpu_moe_layers=0)
        if "tensor_split" not in kept:
            profile = profile.changed(tensor_split=())
        return profile.changed(**dict.fromkeys({"ubatch", "threads"} - kept))

    @functools.cached_property
    def _choose(self) -> frozenset[Choice]:
        choose = {one for one in get_args(Choice) if one not in self._kept}
        if "gpu_layers" in self._kept or spills_in(self._blank):
            choose.remove("cpu_ffn")
        if self._blank.settings.workers or not self._blank.gpus:  # workers always come first
            choose -= {"gpus", "no_gpus"}
        if "gpu_layers" in self._kept or _numbers_gpus(self._blank):
            choose.discard("no_gpus")
        if self._start.load.shape.encoder:
            choose.discard("ubatch")
        return frozenset(choose)

    @functools.cached_property
    def _margins(self) -> dict[str, int]:
        """By device, the bytes to leave free beyond the reserve."""
        settings, devices = self._blank.settings, self._start.hardware.devices
        own = self._start.own_fit_margins if options.OWN_FIT_MARGINS in settings else ()
        least = (self._blank.margin_mib or 0) * MIB
        padded = (*own, *[0] * len(devices))
        return {d.uuid or d.name: max(m, least) for d, m in zip(devices, padded, strict=False)}

    @functools.cached_property
    def _fitter(self) -> Fitter:
        hardware = self._start.hardware
        devices = tuple(
            replace(one, free=one.free and max(one.free - self._margins[one.uuid or one.name], 0))
            for one in hardware.devices
        )
        room: Hardware = replace(hardware, devices=devices)
        batch = self._blank.value("batch")
        return Fitter(self._start.load, room, self._choose, self._depth, largest_ubatch=batch)

    def _written(self, placed: Placed) -> tuple[Profile, Workload]:
        profile = self._blank.changed(**self._edits(placed))
        if ours := placed.load.setup.overrides[len(self._start.load.setup.overrides) :]:
            profile = profile.adding(spill_argument(ours))
        if self._start.hardware.devices and not placed.hardware.devices:
            profile = profile.adding(_NO_DEVICE)
        workload = workload_of(profile.settings, self._machine, self._build)
        corrections = self._start.load.corrections
        return profile, workload.holding(replace(workload.load, corrections=corrections))

    def _edits(self, placed: Placed) -> dict[str, Any]:
        setup, hardware = placed.load.setup, placed.hardware
        quantised = setup.cache_type_k if setup.cache_type_k != "f16" else None
        all_layers = "all" if hardware.devices else None
        ubatch = {"ubatch": None if setup.ubatch <= (options.UBATCH.default or 0) else setup.ubatch}
        if setup.ubatch > self._blank.settings.or_default(options.BATCH):
            ubatch["batch"] = setup.ubatch
        several = len(hardware.devices) > 1
        values: dict[Choice, dict[str, Any]] = {
            "context": {"context": setup.context},
            "gpu_layers": {
                "gpu_layers": all_layers if setup.gpu_layers is None else setup.gpu_layers
            },
            "tensor_split": {"tensor_split": setup.tensor_split if several else ()},
            "cache_type": {"cache_type_k": quantised, "cache_type_v": quantised},
            "cpu_moe_layers": {"cpu_moe_layers": setup.cpu_moe_layers or None},
            "gpus": {"gpus": [device.uuid for device in hardware.devices] or self._blank.gpus},
            "ubatch": ubatch,
        }
        edits = {k: v for choice in self._choose for k, v in values.get(choice, {}).items()}
        if "threads" not in self._kept and works_on_host(placed.load.shape, setup, hardware):
            edits["threads"] = hardware.cpu.cores
        return edits

    def _with_idle_cards(self, outcome: Estimate) -> Estimate:
        """They keep their places, and those in use take the others in the order that was chosen."""
        if "gpus" not in self._choose:
            return outcome
        in_use, uuids = iter(outcome.devices), {use.uuid for use in outcome.devices}
        uses = []
        for device in self._start.hardware.devices:
            idle = Use(
                name="",
                label=device.label,
                uuid=device.uuid,
                memory=device.memory,
                free=device.free,
            )
            uses.append((next(in_use) if device.uuid in uuids else idle).replace(name=device.name))
        return outcome.replace(devices=uses, tensor_split=[use.layers for use in uses])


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


def _with_margin_checked(outcome: Estimate, margins: dict[str, int]) -> Estimate:
    remarks = []
    for use in outcome.devices:
        margin, left = margins.get(use.uuid or use.name, 0), (use.free or 0) - use.total
        if use.total and use.free is not None and 0 <= left < margin:
            message = f"{use.label} is {size(margin - left)} short of its margin of {size(margin)}."
            fix = Fix.by("fit", "Lower the context, or have every setting chosen again.", refit="")
            remarks.append(warning("margin-not-kept", message, fix))
    return outcome.replace(remarks=(*remarks, *outcome.remarks))


def _too_large(outcome: Estimate, workload: Workload, *, shares_host: bool) -> Estimate:
    shortfalls = [use.shortfall for use in (*outcome.devices, outcome.host)]
    missing = max(shortfalls) if shares_host else sum(shortfalls)
    now = sum(tensor.size for tensor in workload.load.shape.tensors)
    message = f"With {outcome.context:,} tokens of context, it lacks {size(missing)} of memory."
    if now - missing > now // 8:  # no quant is smaller than that against another
        most = size(now - missing)
        fix = f"A file of this model up to about {most} would fit. This one is {size(now)}."
    else:
        fix = "No file of this model is small enough. Lower the context, or take a smaller model."
    return outcome.replace(too_large=error("model-too-large", message, fix))
