"""What an experiment tries: the profiles, and one recipe carried from commit to commit."""

from collections.abc import Sequence
from pathlib import Path

from llamakiln.builder import history
from llamakiln.builder.choices import Choices
from llamakiln.builder.git import Repository
from llamakiln.cuda import kernels
from llamakiln.experiments.experiment import ExperimentListener
from llamakiln.findings import BadInput, KilnError, Refused, errors_in, warning
from llamakiln.llamacpp.files import downloaded_model
from llamakiln.machine.model import Machine
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.groups import LoadedGroup, Servable, is_group, load_servable, profiles_in
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.server.router import router_limits
from llamakiln.store import builds
from llamakiln.store.manifest import Build


def model_of(profile: Profile) -> Model | None:
    """None for one that we cannot read, but a server may. Raises where the file is missing."""
    try:
        return read_model(path) if (path := downloaded_model(profile.settings)) else None
    except BadInput as failure:
        if failure.finding.cause == "model-file-missing" and profile.value("model"):
            raise
        return None


def models_of(name: str, servable: Servable) -> list[Model]:
    return list(filter(None, map(model_of, profiles_in(name, servable).values())))


def triable(name: str) -> Servable:
    """A group that only llama-swap can serve must not bar every upgrade."""
    servable = load_servable(name)
    models_of(name, servable)
    if isinstance(servable, LoadedGroup):
        limits = router_limits(name, servable, builds.readable_build(servable.build))
        if errors_in(limits):
            raise Refused.of(limits)
    return servable


def chosen_profiles(
    named: Sequence[str], tell: ExperimentListener, build: str | None
) -> dict[str, Servable]:
    """Those named, or else every profile and group that can run and has that build, if any."""
    if named:
        return {name: triable(name) for name in named}
    found = {}
    for name in (*profile_names(), *group_names()):
        try:
            found[name] = triable(name)
        except KilnError as failure:
            why, kind = failure.finding, "group" if is_group(name) else "profile"
            tell(warning(why.cause, f"The {kind} {name} is left out. {why.message}"))
    return {name: one for name, one in found.items() if build in (None, one.build)}


def choices_like(build: Build | None) -> Choices:
    """Its recipe, or the planner's own where there is none to follow."""
    return Choices.like_build(build) if build and build.manifest.recipe else Choices()


def builds_behind(choices: Choices, *named: Build | None) -> list[Build]:
    """Those named, and any whose own copy of a diff the recipe applies."""
    folders = {folder for patch in choices.patches for folder in Path(patch).parents}
    lenders = [build for build in builds.list_builds()[0] if build.path in folders]
    return [*filter(None, named), *lenders]


def backends(choices: Choices, machine: Machine) -> frozenset[str]:
    choices = choices.with_options_folded()
    has_cards = bool(choices.architectures or choices.machines or machine.gpus)
    return history.backends_of(choices, cuda=has_cards and not choices.cpu)


def at_commit(choices: Choices, repository: Repository, commit: str) -> Choices:
    """Without the patches that its history has already."""
    needed = [one for one in choices.patches if not history.absorbs(repository, commit, one)]
    return choices.replace(patches=needed)


def stored_build(choices: Choices, commit: str) -> Build | None:
    """One in the store that is what building this commit would give."""
    for build in builds.list_builds()[0]:
        revision = build.manifest.revision
        same_source = revision.commit and commit.startswith(revision.commit)
        if not same_source or revision.local_changes or not build.manifest.recipe:
            continue
        wanted = choices.tailoring.kernels if choices.tailoring else ("*",)
        lacks_one = kernels.among(build.manifest.kernels_left_out, wanted)
        if not lacks_one and _essence(Choices.like_build(build)) == _essence(choices):
            return build
    return None


def _essence(choices: Choices) -> Choices:
    # Each build keeps its own copy of a diff, named for its content.
    kept = builds.builds_dir()
    patches = [Path(one).name if kept in Path(one).parents else one for one in choices.patches]
    return choices.replace(source=None, patches=patches, without_patches=(), tailoring=None)
