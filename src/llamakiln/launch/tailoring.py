"""Saying what a build is to serve, and adding to a tailored build what it lacks."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from llamakiln.advice.builds import build_and_advise
from llamakiln.builder.choices import Choices
from llamakiln.builder.fetching import Consent
from llamakiln.builder.progress import Listener, ignore
from llamakiln.cuda import kernels
from llamakiln.findings import BadInput, Fix, KilnError, Refused
from llamakiln.launch.ahead import read_ahead
from llamakiln.launch.fit import profile_or_model
from llamakiln.llamacpp import options
from llamakiln.llamacpp.kernels import Reach, reach_of
from llamakiln.machine.model import Machine
from llamakiln.models.library import with_projector
from llamakiln.models.model import read_model
from llamakiln.profiles.groups import Servable, is_group, load_servable, profiles_in
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import edit_profile, group_names, list_profiles, profile_names
from llamakiln.store import builds
from llamakiln.store.manifest import Build, Tailoring
from llamakiln.toolbox.text import suggestion

_CHOSEN_BY_FITS = ("q8_0", "q4_0")
"""Cache types. Each costs seconds to compile, and spares a build when a profile is refitted."""


def tailored(choices: Choices, typed: Sequence[str] | None, *, in_full: bool = False) -> Choices:
    """For these profiles, groups and models, as well as for any that it is for already."""
    if in_full and typed:
        message = "A build cannot have every kernel, and only those for some models."
        raise BadInput("option-invalid", message, "Ask for one or the other.")
    if in_full:
        return choices.replace(tailoring=None)
    if not typed:
        return choices
    return choices.replace(tailoring=_joined([choices.tailoring, *map(tailoring_for, typed)]))


def tailoring_for(typed: str) -> Tailoring:
    if is_group(typed):
        return _tailoring_of(typed, load_servable(typed))
    name, profile = profile_or_model(typed)
    path = profile.settings.file(options.MODEL)
    if name or not path:
        return _tailoring_of(typed, profile)
    if not path.exists():
        fix = suggestion(typed, [*profile_names(), *group_names()])
        usual = Fix.by("list-profiles", "Name a GGUF file, or one of your profiles.")
        raise BadInput("model-file-missing", f"There is no profile or model {typed}.", fix or usual)
    if not profile.value("mmproj") and (projector := with_projector(read_model(path)).projector):
        profile = profile.changed(mmproj=str(projector))  # as a new profile would have it
    return _tailoring_of(str(path), profile)


def _tailoring_of(name: str, servable: Servable) -> Tailoring:
    reaches: list[Reach] = []
    for profile in profiles_in(name, servable).values():
        read_ahead(profile)
        reaches += (reach_of(one.settings) for one in (profile, *_refitted(profile)))
    return Tailoring(
        names=(name,),
        kernels=kernels.in_order(k for one in reaches for k in (*one.certain, *one.possible)),
        doubts=tuple(dict.fromkeys(doubt for one in reaches for doubt in one.doubts)),
    )


def _refitted(profile: Profile) -> list[Profile]:
    return [profile.changed(cache_type_k=kind, cache_type_v=kind) for kind in _CHOSEN_BY_FITS]


def _joined(tailorings: Iterable[Tailoring | None]) -> Tailoring:
    given = list(filter(None, tailorings))
    return Tailoring(
        names=tuple(dict.fromkeys(name for one in given for name in one.names)),
        kernels=kernels.in_order(name for one in given for name in one.kernels),
        doubts=tuple(dict.fromkeys(doubt for one in given for doubt in one.doubts)),
    )


def tailored_anew(choices: Choices, also: Iterable[str]) -> Choices:
    """Any tailoring, for what its profiles are today. Those that are gone are dropped."""
    if not (before := choices.tailoring):
        return choices
    found = []
    for name in dict.fromkeys((*before.names, *also)):
        try:
            found.append(tailoring_for(name))
        except KilnError:
            is_gone = "/" not in name or (Path(name).is_absolute() and not Path(name).exists())
            if name in (*profile_names(), *group_names()) or not is_gone:
                found.append(before.replace(names=(name,)))  # what it needed may still be needed
    return choices.replace(tailoring=_joined(found or [before]))


def choices_to_add(name: str, servable: Servable, build: Build) -> Choices:
    """That very build again, with the kernels that this can reach."""
    needed = _tailoring_of(name, servable)
    if not kernels.among(build.manifest.kernels_left_out, needed.kernels):
        message = f"Build {build.name} has every kernel that {name} can reach."
        raise Refused("nothing-to-add", message)
    choices = Choices.like_build(build)
    return choices.replace(tailoring=_joined([choices.tailoring, needed]))


def build_in_place_of(
    old: Build,
    machine: Machine,
    choices: Choices,
    *,
    name: str | None = None,
    jobs: int | None = None,
    listener: Listener = ignore,
    cancel: threading.Event | None = None,
    consent: Consent | None = None,
) -> Build:
    """Whatever used the old build moves to the new one, unless the source has moved on since."""
    new = build_and_advise(
        machine, choices, name=name, jobs=jobs, listener=listener, cancel=cancel, consent=consent
    )
    if has_same_code(old, new):
        if builds.current_name() == old.name:
            builds.use_build(new.name)
        for profile_name, profile in list_profiles()[0].items():
            if profile.build == old.name:
                edit_profile(profile_name, {"build": new.name})
    return new


def has_same_code(old: Build, new: Build) -> bool:
    return old.manifest.revision == new.manifest.revision
