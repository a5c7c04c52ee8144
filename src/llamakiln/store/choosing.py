"""Choosing a build, as the current one or for a model, with what speaks against it."""

from llamakiln.findings import Finding, Fix, error
from llamakiln.machine.detect import detect_gpus
from llamakiln.models.forks import Fork, building
from llamakiln.models.model import Model
from llamakiln.store import builds
from llamakiln.store.manifest import UPSTREAM, Build
from llamakiln.store.model_support import can_load, fork_of, knows_architecture, lacking_types
from llamakiln.store.results import RESULTS, failures_here
from llamakiln.store.verdicts import unserved_gpus
from llamakiln.toolbox.text import listed


def objections_to(name: str | None) -> list[Finding]:
    """To ask about first. None is the build that a rollback would go to."""
    name = name or builds.previous_name()
    if not name or builds.existing_name(name) == builds.current_name():
        return []
    return _against(builds.get_build(name))


def make_current(name: str | None) -> tuple[Build, list[Finding]]:
    """That build, or with None the one before, and what speaks against it."""
    build = builds.use_build(name) if name else builds.rollback()
    return build, _against(build)


def _against(build: Build) -> list[Finding]:
    if not build.has_cuda and not (build.path / RESULTS).exists():
        return []  # without waking the cards, which can take seconds
    machine = detect_gpus()
    unserved = [gpu.finding for gpu in unserved_gpus(build, machine) if gpu.finding]
    return [*unserved, *failures_here(build, machine)]


def build_that_loads(model: Model, like: Build) -> Build | None:
    """The newest that has every type of its tensors, and CUDA code if `like` has."""
    able = (one for one in builds.list_builds()[0] if one.has_cuda or not like.has_cuda)
    return next((one for one in able if fork_of(one) is model.fork and can_load(one, model)), None)


def fork_build_for(model: Model, build: Build | None) -> Build | None:
    """For a fork's quant: this build, or else a stored one, if it has those types of tensor."""
    if not model.fork or not build:
        return None
    return build_that_loads(model, build) if lacking_types(build, model.tensor_types) else build


def why_unloadable(model: Model, build: Build) -> Finding | None:
    if model.is_projector:
        message = f"{model.path} is a projector, not a model."
        return error("model-file-bad", message, "Name it in mmproj, and its model in model.")
    if types := lacking_types(build, model.tensor_types):
        lacks = f"build {build.name} cannot load the {listed(types)} tensors of {model.stem}."
        needs = model.fork.name if model.fork and not fork_of(build) else "another build"
        fix = _other_build(model, build)
        return error("model-quant-unknown", f"This quant needs {needs}: {lacks}", fix)
    if knows_architecture(build, model.architecture) is False:
        message = (
            f"Build {build.name} does not know {model.architecture}, "
            f"the architecture of {model.stem}."
        )
        return error("model-arch-unknown", message, newer_than(build, model=model.path))
    return None


def way_to(fork: Fork) -> Fix:
    """For a profile that needs it: the newest stored build of it, or else a new one."""
    stored = next((one for one in builds.list_builds()[0] if fork_of(one) is fork), None)
    return _giving(stored) if stored else building(fork)


def _giving(build: Build) -> Fix:
    return Fix.by("edit-profile", f"Give the profile build {build.name}.", build=build.name)


def _other_build(model: Model, build: Build) -> Fix:
    if other := build_that_loads(model, build):
        return _giving(other)
    if fork_of(build) is model.fork:
        return newer_than(build)
    if model.fork:
        return building(model.fork)
    return Fix.by("build", "Build upstream's llama.cpp.", source=UPSTREAM)


def newer_than(build: Build, **details: object) -> Fix:
    which = {} if build.name == builds.current_name() else {"build": build.name}
    return Fix.by("upgrade", "Make a newer build.", **details, **which)
