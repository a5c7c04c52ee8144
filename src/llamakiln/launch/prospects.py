"""How a model would run here, in the profile that would be proposed for it."""

from dataclasses import dataclass
from pathlib import Path

from llamakiln.findings import BadInput, Finding, Fix, KilnError, warning
from llamakiln.fitting.choosing import Fit, Fitting
from llamakiln.fitting.workload import machine_alone
from llamakiln.launch.editing import PROPOSED
from llamakiln.machine.model import Machine
from llamakiln.models.forecast import Speed
from llamakiln.models.model import Model, read_model
from llamakiln.models.tensor_types import TYPE_NAMES
from llamakiln.store.abilities import knows_architecture
from llamakiln.store.manifest import Build


@dataclass(frozen=True)
class Prospect:
    model: Model | None = None
    fit: Fit | None = None
    known_to_build: bool | None = None
    problem: Finding | None = None
    """Why there is no fit."""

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
    def has_foreign_types(self) -> bool:
        """Of a fork, or of a llama.cpp that is newer than our tables."""
        return bool(self.model and set(self.model.tensor_types) - TYPE_NAMES)


@dataclass(frozen=True)
class Judge:
    """Holds the machine still, so that a table's rows can be compared."""

    machine: Machine
    build: Build | None
    context: str | None = None
    """As it was typed. Without one, the balanced choice."""
    set_aside: tuple[str, ...] = ()
    """Running profiles, whose memory counts as free."""

    def prospect(self, path: Path, projector: Path | None = None) -> Prospect:
        model = known = None
        try:
            model = read_model(path)
            known = knows_architecture(self.build, model.architecture) if self.build else None
            profile = PROPOSED.changed(
                model=str(path), mmproj=projector and str(projector), context=self.context
            )
            fit = Fitting(profile, self.machine, self.build, probe=False).fit("balanced")
        except KilnError as failure:
            return Prospect(model, None, known, failure.finding)
        return Prospect(model, fit, known)

    def doubt_about(self, prospect: Prospect) -> Finding | None:
        if not (self.build and prospect.model and prospect.known_to_build is False):
            return None
        message = f"Build {self.build.name} does not know {prospect.model.architecture}."
        return warning("model-arch-unknown", message, Fix.by("upgrade", "Make a newer build."))


def judge_for(described: Machine | None, build: Build | None, context: str | None = None) -> Judge:
    """A new model will take the place of those that are running."""
    if context is not None and PROPOSED.changed(context=context).context is None:
        raise BadInput("option-invalid", "That is not a context.", "Give a number, such as 32k.")
    machine, running = machine_alone(described)
    return Judge(machine, build, context, running)
