"""Fitting a profile to the machine."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from llamakiln.findings import BadInput, Finding, KilnError, Refused, error
from llamakiln.fitting.choosing import Fit, Fitting, Kept, given_settings
from llamakiln.fitting.holders import machine_alone, machine_to_fit, other_programs
from llamakiln.fitting.memory import last_measured
from llamakiln.fitting.overrides import check_overrides
from llamakiln.fitting.workload import gpus_seen, hardware_of, usable_gpus, with_workers
from llamakiln.hub.listing import names_a_repository
from llamakiln.launch.ahead import profile_for, read_ahead
from llamakiln.launch.speed_checks import check_speed
from llamakiln.llamacpp.files import downloaded_model, files_of
from llamakiln.llamacpp.settings import as_written
from llamakiln.llamacpp.translation import for_the_newest
from llamakiln.llamacpp.values import number_from
from llamakiln.machine.model import Machine
from llamakiln.machine.order import cuda_order, order_assumed, possible_orders
from llamakiln.models.fit import Preference
from llamakiln.models.header_files import is_header_file
from llamakiln.models.repository import is_repository
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import load_profile, profile_names
from llamakiln.server.preparing import arguments_for
from llamakiln.server.servers import port_for
from llamakiln.store.builds import build_if_any
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import counted, listed, without_credentials

PREFERENCES: dict[Preference, str] = {
    "speed": "fastest",
    "balanced": "balanced",
    "context": "longest",
}
_THE_CACHE: tuple[Kept, ...] = ("cache_type",)


class FitChoice(NamedTuple):
    title: str
    fit: Fit


def profile_or_model(typed: str) -> tuple[str | None, Profile]:
    """A saved profile with its name, or else a bare model. A file of that name wins."""
    path = user_path(typed)
    if not path.is_file() and typed in profile_names():
        return typed, load_profile(typed)
    bare = Profile().changed(model=str(path))
    if path.exists() or not names_a_repository(typed):
        return None, bare
    try:
        remote = profile_for(typed)
        if not downloaded_model(remote.settings):
            # A mistyped path is not for the hub to hear.
            if is_repository(typed) and ":" not in typed and path.parent.is_dir():
                return None, bare
            read_ahead(remote)
            return None, remote
    except KilnError as failure:
        shown = without_credentials(typed)
        message = f"{shown} is not a file on this machine, and the hub did not give its header."
        raise BadInput.of([error("model-file-missing", message), *failure.findings]) from None
    model, projector, _ = files_of(remote.settings)
    here = projector and not is_header_file(projector)
    return None, Profile().changed(model=str(model), mmproj=str(projector) if here else None)


def read_ahead_to_fit(profile: Profile) -> None:
    try:
        read_ahead(profile)
    except KilnError as failure:
        message = f"{profile.value('hf')} has not been downloaded, and its header was not read."
        raise BadInput.of([error("model-not-downloaded", message), *failure.findings]) from None


def fit_choices(name: str, profile: Profile, described: Machine | None = None) -> list[FitChoice]:
    """The fits that make sense for a profile, the usual one first. Those that agree are one.

    A cache type and pinned cards stay, except in a choice that says otherwise.
    """
    choices = []
    if context := profile.value("context"):
        same = fit_now(name, profile, ("context", "cache_type"), described)
        choices.append(FitChoice(f"best for {context:,} tokens", same))
    balanced = fit_now(name, profile, _THE_CACHE, described, "balanced")
    usual_first = sorted(balanced.choices or [balanced], key=lambda fit: fit.prefer != "balanced")
    choices += [FitChoice(PREFERENCES[fit.prefer or "balanced"], fit) for fit in usual_first]
    others: dict[str, tuple[Profile, tuple[Kept, ...]]] = {}
    if profile.gpus and profile.pin_gpus:
        others["on any card"] = (profile.changed(pin_gpus=False), _THE_CACHE)
    if "cache_type" in given_settings(profile):
        others["with any cache"] = (profile, ())
    for how, (freed, keep) in others.items():
        fit = fit_now(name, freed, keep, described, "balanced", with_choices=False)
        if fit.estimate != balanced.estimate:
            choices.append(FitChoice(f"balanced, {how}", fit))
    if running := [one for one in machine_alone(described)[1] if one != name]:
        fit = fit_now(name, profile, _THE_CACHE, described, "balanced", beside=True)
        port = port_for(profile.settings, beside=True, own=name)
        fit = fit.replace(profile=fit.profile.changed(port=port))
        if fit.profile != balanced.profile:
            choices.append(FitChoice(f"balanced, beside {listed(running)}", fit))
    fitting = [choice for choice in choices if choice.fit.estimate.fits]
    if not fitting:
        raise Refused.of(balanced.estimate.findings)
    return merged(fitting)


def merged(choices: Sequence[FitChoice]) -> list[FitChoice]:
    titles: dict[str, list[str]] = {}
    fits = {}
    for title, fit in choices:
        titles.setdefault(repr(fit.profile), []).append(title)
        fits[repr(fit.profile)] = fit
    return [FitChoice(listed(titles[key]), fits[key]) for key in fits]


def fit_now(
    name: str | None,
    profile: Profile,
    keep: Collection[Kept],
    described: Machine | None = None,
    prefer: Preference | None = None,
    depth: int | None = None,
    *,
    with_choices: bool = True,
    beside: bool = False,
) -> Fit:
    """Choose what is not in `keep`. Without a name, the profile stands for a bare model.

    With `beside`, our running servers keep their memory.
    """
    read_ahead_to_fit(profile)
    build = build_if_any(profile.build)
    machine, remarks = machine_to_fit(name, described, beside=beside)
    machine = with_workers(machine, profile.settings, build)
    asked = profile if name else _for_a_bare_model(profile, machine, build)

    def fitting_on(ordered: Machine) -> Fitting:
        return Fitting(asked, ordered, build, keep, depth, tunes=prefer is not None)

    fitting = fitting_on(machine)
    fit = fitting.fit(prefer)
    is_open = "context" not in set(keep) & given_settings(asked)
    if with_choices and is_open and fit.estimate.fits:
        fit = fit.replace(choices=[fitting.fit(one) for one in PREFERENCES])
    if not fit.estimate.fits and gpus_seen(fit.profile.settings, machine, build).guessed:
        fit = _in_another_order(fit, machine, lambda ordered: fitting_on(ordered).fit(prefer))
    if name and {"gpu_layers", "tensor_split", "cpu_moe_layers", "ubatch"} & set(keep):
        remarks += check_speed(name, fit.profile, machine, build)
    if fit.gave_up or not fit.estimate.fits:
        remarks += other_programs(machine, [use.uuid for use in fit.estimate.devices])
    return with_command(fit, machine, build, remarks)


def with_command(
    fit: Fit, machine: Machine, build: Build | None, remarks: Sequence[Finding] = ()
) -> Fit:
    settings = fit.profile.settings
    arguments, faults = arguments_for(settings, build) if build else (for_the_newest(settings), [])
    faults += check_overrides(settings, hardware_of(settings, machine, build)[0].devices)
    # They do not change whether it fits, but the command would not run as it is shown.
    cautions = [one.as_warning() for one in faults if one.severity != "note"]
    return fit.replace(
        estimate=fit.estimate.replace(remarks=(*cautions, *remarks, *fit.estimate.remarks)),
        measurement=last_measured(fit.profile, machine, build),
        argv=as_written(arguments),
    )


def _for_a_bare_model(profile: Profile, machine: Machine, build: Build | None) -> Profile:
    """One slot unless more are asked for, and a split that counts the machine's cards in order."""
    profile = profile.changed(parallel=profile.value("parallel") or 1)
    uuids = profile.gpus or [gpu.uuid for gpu in usable_gpus(machine, build) if gpu.visible]
    shares, count = profile.value("tensor_split"), len(profile.settings.workers) + len(uuids)
    if len(shares) > max(count, 1):
        message = f"The split has {len(shares)} shares for {counted(count, 'card')}."
        raise BadInput("split-too-long", message, "Give one share for each card.")
    return profile.changed(gpus=uuids) if shares else profile


def _in_another_order(guess: Fit, machine: Machine, fit_on: Callable[[Machine], Fit]) -> Fit:
    """A guess at how CUDA numbers the cards is no reason to say that a profile cannot fit."""
    for ordered in possible_orders(machine):
        other = fit_on(ordered)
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


def depth_from(typed: str | None) -> int | None:
    try:
        return number_from(0)(typed)
    except ValueError as failure:
        message = f"That is not a depth: {failure}."
        raise BadInput("option-invalid", message, "Give a number of tokens, such as 16k.") from None
