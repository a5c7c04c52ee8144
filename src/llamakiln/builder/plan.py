"""The planner's answer."""

from pathlib import Path
from typing import Any, Self

from llamakiln.builder.targets import TargetGpu
from llamakiln.cuda.architectures import Capability
from llamakiln.cuda.compatibility import Verdict
from llamakiln.findings import Finding, errors_in
from llamakiln.store.manifest import Backend, Recipe
from llamakiln.toolbox.text import listed
from llamakiln.values import Value, Version


class GpuOutlook(Verdict):
    """How a recipe would run on one card."""

    index: int
    name: str
    compute_capability: Capability
    machine: str | None = None

    @classmethod
    def of(cls, card: TargetGpu, verdict: Verdict) -> Self:
        return cls(
            **dict(verdict),
            index=card.gpu.index,
            name=card.gpu.short_name,
            compute_capability=card.capability,
            machine=card.machine,
        )

    @property
    def summary(self) -> str:
        how = {"native": f"native {self.image}", "jit": f"by JIT from {self.image}"}
        name = f"{self.machine}: {self.name}" if self.machine else self.name
        return f"{name}  {self.compute_capability}  {how.get(self.verdict, 'would not run')}"


class Rejection(Finding):
    """Why a toolkit was passed over, or a compiler with that toolkit."""

    toolkit: Version
    nvcc: Path
    host_compiler: Path | None = None


class Plan(Value):
    backend: Backend
    recipe: Recipe | None = None
    """None when there is nothing to propose."""
    cmake_args: tuple[str, ...] = ()
    cards: tuple[GpuOutlook, ...] = ()
    findings: tuple[Finding, ...] = ()
    rejected: tuple[Rejection, ...] = ()

    @property
    def ok(self) -> bool:
        return self.recipe is not None and not errors_in(self.findings)

    @property
    def headline(self) -> str:
        if not self.ok or self.recipe is None:
            return self.findings[0].message
        compiler = self.recipe.host_compiler.label if self.recipe.host_compiler else ""
        if self.recipe.toolkit is None:
            return f"A CPU build with {compiler}"
        targets = listed(entry.target for entry in self.recipe.architectures)
        return f"{self.recipe.toolkit.label} with {compiler}, for {targets}"

    @property
    def passed_over(self) -> list[str]:
        """One reason for each other toolkit, and for each compiler that the chosen one refuses."""
        chosen = self.recipe.toolkit.nvcc if self.recipe and self.recipe.toolkit else None
        reasons: dict[object, str] = {}
        for one in self.rejected:
            reasons.setdefault(one.host_compiler if one.nvcc == chosen else one.nvcc, one.message)
        said = {finding.message for finding in self.findings}
        return [reason for reason in dict.fromkeys(reasons.values()) if reason not in said]

    def as_json(self) -> dict[str, Any]:
        recipe = self.recipe or Recipe(backend=self.backend, programs=())
        return {
            "ok": self.ok,
            "backend": self.backend,
            "source": recipe.source.public if self.recipe else None,
            "toolkit": _as_in_machine_file(recipe.toolkit),
            "host_compiler": _as_in_machine_file(recipe.host_compiler),
            "architectures": [str(entry) for entry in recipe.architectures],
            "cmake_args": self.cmake_args,
            "patches": recipe.patches,
            "programs": recipe.programs,
            "gpus": self.cards,
            "findings": self.findings,
            "rejected": self.rejected,
        }


def _as_in_machine_file(entry: Value | None) -> dict[str, Any] | None:
    """With no more keys than it came with, so that a script can find it there."""
    return entry.model_dump(mode="json", exclude_unset=True) if entry else None
