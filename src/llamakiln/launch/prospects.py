"""How a model would run here, in the profile that would be proposed for it."""

from dataclasses import dataclass
from pathlib import Path

from llamakiln.findings import BadInput, Finding, KilnError, warning
from llamakiln.fitting.choosing import Fit, Fitting
from llamakiln.fitting.holders import machine_alone
from llamakiln.launch.editing import PROPOSED
from llamakiln.machine.model import Machine
from llamakiln.models.forecast import Speed
from llamakiln.models.forks import building
from llamakiln.models.model import Model, read_model, whole_header, whole_number
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import get_starter
from llamakiln.store.choosing import fork_build_for, newer_than
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import knows_architecture

_POOLS_EMBEDDINGS = (1, 2, 3)  # llama.cpp's numbers for mean, first and last


@dataclass(frozen=True)
class Prospect:
    model: Model | None = None
    fit: Fit | None = None
    known_to_build: bool | None = None
    problem: Finding | None = None
    """Why there is no fit."""
    fork_build: Build | None = None
    """For a fork's quant, the build that would serve it."""

    @property
    def fits(self) -> bool:
        return bool(self.fit and self.fit.estimate.fits)

    @property
    def context(self) -> int:
        return self.fit.estimate.context if self.fit else 0

    @property
    def speed(self) -> Speed | None:
        return self.fit.forecast.speed(at_depth=False) if self.fit else None

    @property
    def uses_cpu(self) -> bool:
        """For any of its layers. The input embeddings are always there."""
        estimate = self.fit and self.fit.estimate
        return bool(estimate and (estimate.host.layers or estimate.moved_to_host))

    @property
    def needs(self) -> str:
        """The fork that it cannot do without, where no build here has its types of tensor."""
        if self.model and self.model.fork and not self.fork_build:
            return self.model.fork.name
        return "a fork" if self.model and self.model.has_unknown_types else ""


@dataclass(frozen=True)
class Conditions:
    """Holds the machine still, so that a table's rows can be compared."""

    machine: Machine
    build: Build | None
    context: str | None = None
    """As it was typed. Without one, the balanced choice."""
    set_aside: tuple[str, ...] = ()
    """Running profiles, whose memory counts as free."""

    def prospect(self, path: Path, projector: Path | None = None) -> Prospect:
        model = known = fork_build = None
        try:
            model = read_model(path)
            fork_build = fork_build_for(model, self.build)
            build = fork_build or self.build
            known = knows_architecture(build, model.architecture) if build else None
            profile = starting_profile(model).changed(model=str(path))
            profile = profile.changed(mmproj=str(projector)) if projector else profile
            profile = profile.changed(context=self.context) if self.context else profile
            fit = Fitting(profile, self.machine, build, probe=False).fit("balanced")
        except KilnError as failure:
            return Prospect(model, None, known, failure.finding, fork_build)
        return Prospect(model, fit, known, fork_build=fork_build)

    def doubt_about(self, prospect: Prospect) -> Finding | None:
        model, build = prospect.model, prospect.fork_build or self.build
        if model and model.fork and not prospect.fork_build:
            message = f"This quant needs {model.fork.name}."
            return warning("model-quant-unknown", message, building(model.fork))
        if not (build and model and prospect.known_to_build is False):
            return None
        message = f"Build {build.name} does not know {model.architecture}."
        return warning("model-arch-unknown", message, newer_than(build))


def starter_for(model: Model) -> str | None:
    """The starter that suits it better than a chat's settings do."""
    pooling = whole_number(whole_header(model.path), f"{model.architecture}.pooling_type")
    return "embeddings" if pooling in _POOLS_EMBEDDINGS else None


def starting_profile(model: Model) -> Profile:
    if not (starter := starter_for(model)):
        return PROPOSED
    profile = get_starter(starter).profile
    return profile.changed(context=min(filter(None, (profile.context, model.trained_context))))


def conditions_for(
    described: Machine | None, build: Build | None, context: str | None = None
) -> Conditions:
    """A new model will take the place of those that are running."""
    if context is not None and PROPOSED.changed(context=context).context is None:
        raise BadInput("option-invalid", "That is not a context.", "Give a number, such as 32k.")
    machine, running = machine_alone(described)
    return Conditions(machine, build, context, running)
