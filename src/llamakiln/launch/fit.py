"""Fitting a profile to the machine, and all that can be said of it before it is launched."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from llamakiln.findings import BadInput, Finding, KilnError, note, worst_first
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.fit import (
    Fit,
    Kept,
    Preset,
    estimate_profile,
    fit_profile,
    given_settings,
    last_measured,
    presets_for,
)
from llamakiln.fitting.loads import model_path
from llamakiln.fitting.workload import gpus_seen, machine_for, usable_gpus, with_workers
from llamakiln.launch.run import check_launch
from llamakiln.machine.model import Machine
from llamakiln.machine.order import cuda_order, order_assumed, possible_orders
from llamakiln.models.estimate import Estimate
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.store.builds import build_if_any, readable_build
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import counted


class FitGoal(NamedTuple):
    title: str
    keep: frozenset[Kept]


@dataclass(frozen=True)
class Outlook:
    build: Build | None = None
    model: Model | None = None
    estimate: Estimate | None = None
    presets: tuple[Preset, ...] = ()
    measurement: Measurement | None = None
    problem: Finding | None = None
    """Why there is no estimate."""


@dataclass(frozen=True)
class Preview:
    outlook: Outlook
    findings: tuple[Finding, ...]
    command: str
    machine: Machine
    """As it was found, for the quick estimates that follow each edit."""


def fit_goals(profile: Profile, machine: Machine) -> list[FitGoal]:
    """The fits that make sense for a profile, the usual one first. A chosen cache type stays."""
    goals = [FitGoal("The largest context", frozenset({"cache_type"}))]
    if context := profile.value("context"):
        keep: frozenset[Kept] = frozenset({"context", "cache_type"})
        goals.insert(0, FitGoal(f"The best split for {context:,} tokens", keep))
    if profile.gpus and len(profile.gpus) < len(machine.visible_gpus):
        goals += [
            FitGoal(f"{title}, on its present cards", keep | {"gpus"}) for title, keep in goals
        ]
    if "cache_type" in given_settings(profile):
        goals.append(FitGoal("The largest context, choosing the cache type too", frozenset()))
    return goals


def fit_now(
    name: str | None, profile: Profile, keep: Collection[Kept], described: Machine | None = None
) -> Fit:
    """Choose what is not in `keep`. Without a name, the profile stands for a bare model."""
    build = build_if_any(profile.build)
    machine = with_workers(machine_for(name, described), profile.settings, build)
    asked = profile if name else _for_a_bare_model(profile, machine, build)
    fit = fit_profile(asked, machine, build, keep)
    if not fit.estimate.fits and gpus_seen(fit.profile.settings, machine, build).guessed:
        fit = _in_another_order(fit, asked, machine, build, keep)
    return fit.replace(measurement=last_measured(fit.profile, machine, build))


def _for_a_bare_model(profile: Profile, machine: Machine, build: Build | None) -> Profile:
    """One slot unless more are asked for, and a split that counts the machine's cards in order."""
    profile = profile.changed(parallel=profile.value("parallel") or 1)
    uuids = [gpu.uuid for gpu in usable_gpus(machine, build) if gpu.visible]
    shares, count = profile.value("tensor_split"), len(profile.settings.workers) + len(uuids)
    if len(shares) > max(count, 1):
        message = f"The split has {len(shares)} shares for {counted(count, 'card')}."
        raise BadInput("split-too-long", message, "Give one share for each card.")
    return profile.changed(gpus=uuids) if shares else profile


def _in_another_order(
    guess: Fit, profile: Profile, machine: Machine, build: Build | None, keep: Collection[Kept]
) -> Fit:
    """A guess at how CUDA numbers the cards is no reason to say that a profile cannot fit."""
    for ordered in possible_orders(machine):
        other = fit_profile(profile, ordered, build, keep)
        if other.estimate.fits:
            order = ", ".join(gpu.short_name for gpu in cuda_order(ordered.gpus, {}).gpus)
            message = f"CUDA could not be asked how it numbers the cards. It fits as: {order}."
            doubt = order_assumed(machine).replace(severity="warning", message=message)
            # A machine file is always answered in one order, so that its answers can be compared.
            fit = guess if machine.from_file else other
            remarks = [one for one in fit.estimate.remarks if one.cause != doubt.cause]
            return fit.replace(
                estimate=fit.estimate.replace(exact=False, remarks=(doubt, *remarks))
            )
    return guess


def outlook_of(profile: Profile, machine: Machine, *, probe: bool) -> Outlook:
    """As much as can be known. With no usable build, the newest llama.cpp's rules apply."""
    build = readable_build(profile.build)
    outlook = Outlook(build)
    try:
        outlook = replace(outlook, model=read_model(model_path(profile.settings)))
        return replace(
            outlook,
            estimate=estimate_profile(profile, machine, build, probe=probe),
            presets=tuple(presets_for(profile, machine, build)),
            measurement=last_measured(profile, machine, build),
        )
    except KilnError as failure:
        return replace(outlook, problem=failure.finding)


def preview(name: str, profile: Profile, described: Machine | None) -> Preview:
    """Its memory, its checks and its command, or as much of them as can be had."""
    machine = machine_for(name, described)
    machine = with_workers(machine, profile.settings, readable_build(profile.build))
    outlook = outlook_of(profile, machine, probe=True)
    memory = outlook.estimate.findings if outlook.estimate else filter(None, [outlook.problem])
    command = profile.settings.command
    if machine.from_file:
        message = f"{machine.name} is known only from its machine file: only memory is checked."
        findings = [*memory, note("on-paper", message)]
    else:
        try:
            checked = check_launch(name, profile, machine=machine)
            findings, command = list(checked.findings), checked.launch.command
        except KilnError as failure:
            findings = [*failure.findings, *memory]
    return Preview(outlook, worst_first(findings), command, machine)
