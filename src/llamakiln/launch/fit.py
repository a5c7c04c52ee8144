"""Fitting a profile to the machine."""

from collections.abc import Collection
from typing import NamedTuple

from llamakiln.findings import BadInput
from llamakiln.fitting.fit import Fit, Kept, fit_profile, given_settings, last_measured
from llamakiln.fitting.overrides import check_overrides
from llamakiln.fitting.workload import (
    gpus_seen,
    hardware_of,
    machine_for,
    usable_gpus,
    with_workers,
)
from llamakiln.llamacpp.settings import as_written
from llamakiln.llamacpp.translation import for_the_newest
from llamakiln.machine.model import Machine
from llamakiln.machine.order import cuda_order, order_assumed, possible_orders
from llamakiln.profiles.profile import Profile
from llamakiln.server.preparing import arguments_for
from llamakiln.store.builds import build_if_any
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import counted


class FitGoal(NamedTuple):
    title: str
    keep: frozenset[Kept]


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
    settings = fit.profile.settings
    arguments, faults = arguments_for(settings, build) if build else (for_the_newest(settings), [])
    faults += check_overrides(settings, hardware_of(settings, machine, build)[0].devices)
    # They do not change whether it fits, but the command would not run as it is shown.
    cautions = [one.as_warning() for one in faults if one.severity != "note"]
    return fit.replace(
        estimate=fit.estimate.replace(remarks=(*cautions, *fit.estimate.remarks)),
        measurement=last_measured(fit.profile, machine, build),
        argv=as_written(arguments),
    )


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
