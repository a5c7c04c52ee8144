"""Saying what a build is to serve, and adding to a tailored build what it lacks."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from llamakiln.advice.builds import build_and_advise
from llamakiln.builder.choices import Choices
from llamakiln.builder.fetching import Consent
from llamakiln.builder.progress import Listener, ignore
from llamakiln.cuda import kernels
from llamakiln.findings import BadInput, Fix, KilnError
from llamakiln.launch.ahead import read_ahead
from llamakiln.launch.fit import profile_or_model
from llamakiln.llamacpp import options
from llamakiln.llamacpp.kernels import Reach, reach_of
from llamakiln.machine.model import Machine
from llamakiln.models.library import with_projector
from llamakiln.models.model import read_model
from llamakiln.models.repository import is_repository
from llamakiln.profiles.groups import Servable, is_group, load_servable, profiles_in
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import edit_profile, group_names, list_profiles, profile_names
from llamakiln.store import builds
from llamakiln.store.manifest import Build, Tailoring
from llamakiln.toolbox.documents import write_document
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
    return _tailoring_of(*_named(typed))


def _named(typed: str) -> tuple[str, Servable]:
    """With a name that finds it again from any folder."""
    if is_group(typed):
        return typed, load_servable(typed)
    name, profile = profile_or_model(typed)
    path = profile.settings.file(options.MODEL)
    if name or not path:
        return typed, profile
    if not typed or not path.exists():
        fix = suggestion(typed, [*profile_names(), *group_names()])
        usual = Fix.by("list-profiles", "Name a GGUF file, or one of your profiles.")
        raise BadInput(
            "model-file-missing", f"There is no profile or model {typed!r}.", fix or usual
        )
    if not profile.value("mmproj") and (projector := with_projector(read_model(path)).projector):
        profile = profile.changed(mmproj=str(projector))  # as a new profile would have it
    return str(path), profile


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
            if _still_exists(name):  # what it needed may still be needed
                found.append(before.replace(names=(name,)))
    return choices.replace(tailoring=_joined(found or [before]))


def _still_exists(name: str) -> bool:
    if Path(name).is_absolute():
        return Path(name).exists()
    return is_repository(name) or name in (*profile_names(), *group_names())


def addition_for(
    typed: str, build: str | None = None, edited: Profile | None = None
) -> tuple[Build, Choices | None]:
    """The build that this would use, and how to make it again with what it lacks, if anything."""
    name, servable = (typed, edited) if edited else _named(typed)
    old, needed = builds.get_build(build or servable.build), _tailoring_of(name, servable)
    if not kernels.among(old.manifest.kernels_left_out, needed.kernels):
        return old, None
    revision = old.manifest.revision
    is_in_git = not (revision.local_changes or revision.archive_sha256)
    choices = Choices.like_build(old, revision.commit if is_in_git else None)
    return old, choices.replace(tailoring=_joined([choices.tailoring, needed]))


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
    if not new.manifest.has_source_of(old.manifest):
        return new
    if new.manifest.recipe and old.manifest.recipe:  # an upgrade is to follow the same branch
        recipe = new.manifest.recipe.replace(source=old.manifest.recipe.source)
        new = new.replace(manifest=new.manifest.replace(recipe=recipe))
        write_document(new.path / builds.MANIFEST, new.manifest)
    if builds.current_name() == old.name:
        builds.use_build(new.name)
    for profile_name, profile in list_profiles()[0].items():
        if profile.build == old.name:
            edit_profile(profile_name, {"build": new.name})
    return new
