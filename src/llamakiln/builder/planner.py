"""From a machine and the user's choices to a recipe, with the reasons. It runs nothing."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from llamakiln.builder.choices import (
    Choices,
    chosen_compilers,
    ignored_options,
    no_such_toolkit,
    programs_for,
    toolkits_named,
    travel_warnings,
    unknown_programs,
)
from llamakiln.builder.cmake import cmake_arguments
from llamakiln.builder.cost import FOR_A_USUAL_MODEL, in_round_words, job_count, seconds_to_compile
from llamakiln.builder.dead_ends import (
    compilers_to_download,
    downloads_that_work,
    why_nothing_works,
)
from llamakiln.builder.downloads import Download
from llamakiln.builder.helpers import about_helpers, with_helpers, with_offer
from llamakiln.builder.linking import about_libraries, libraries_for
from llamakiln.builder.pairs import (
    FailedPairs,
    Pair,
    compiler_merit,
    compiler_obstacle,
    install_fix,
    ranked_pairs,
)
from llamakiln.builder.source import default_source
from llamakiln.builder.targets import BuildTargets, TargetGpu, targets_of
from llamakiln.builder.toolkit_fitness import Demand, ToolkitFitness, weigh_toolkit
from llamakiln.builder.tree import Tree
from llamakiln.cuda import architectures, kernels
from llamakiln.cuda.architectures import Architecture, Capability
from llamakiln.cuda.compatibility import Verdict, native_target
from llamakiln.findings import Finding, Fix, Refused, error, errors_in, note, warning, worst_first
from llamakiln.machine.model import Compiler, Machine, Toolkit
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.manifest import GLIBC_PATCH, Backend, Recipe
from llamakiln.toolbox.text import listed
from llamakiln.values import Value, Version

_NO_FAILURES: FailedPairs = MappingProxyType({})
_UPSTREAM_TODAY = Tree()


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
    downloads: tuple[Download, ...] = ()
    """What would mend it or make it whole: the one on offer, then others that would do."""
    seconds_in_full: float | None = None
    """About how long compiling every kernel takes, with nothing cached."""
    seconds_tailored: float | None = None
    """As it is tailored, or else for one usual model."""

    @property
    def seconds(self) -> float | None:
        is_tailored = self.recipe and self.recipe.tailoring
        return self.seconds_tailored if is_tailored else self.seconds_in_full

    @property
    def ok(self) -> bool:
        return self.recipe is not None and not errors_in(self.findings)

    @property
    def needs_download(self) -> bool:
        """As opposed to one that only brings helpers, without which a build still works."""
        return bool(self.downloads) and (self.downloads[0].has_compilers or not self.ok)

    @property
    def headline(self) -> str:
        if not self.ok or self.recipe is None:
            return self.findings[0].message
        compiler = self.recipe.host_compiler.label if self.recipe.host_compiler else ""
        if self.recipe.toolkit is None:
            return f"A CPU build with {compiler}"
        cards = dict.fromkeys(card.name for card in self.cards if card.runs)
        targets = cards or [f"sm_{entry.target}" for entry in self.recipe.architectures]
        return f"{self.recipe.toolkit.label} with {compiler}, for {listed(targets)}"

    @property
    def outlook(self) -> str:
        if self.seconds is None:
            return ""
        takes = f"With nothing cached, compiling takes {in_round_words(self.seconds)}"
        if self.seconds_in_full and self.seconds_in_full > self.seconds:
            return f"{takes}. With every kernel, {in_round_words(self.seconds_in_full)}."
        return f"{takes}."

    @property
    def passed_over(self) -> list[str]:
        """One reason for each other toolkit, and for each compiler that the chosen one refuses."""
        chosen = self.recipe.toolkit.nvcc if self.recipe and self.recipe.toolkit else None
        reasons: dict[object, str] = {}
        for one in self.rejected:
            reasons.setdefault(one.host_compiler if one.nvcc == chosen else one.nvcc, one.message)
        said = {finding.message for finding in self.findings}
        return [reason for reason in dict.fromkeys(reasons.values()) if reason not in said]

    def timed(self, tree: Tree, jobs: int) -> Self:
        if self.recipe is None:
            return self
        tailoring = self.recipe.tailoring
        in_full, tailored = (
            seconds_to_compile(self.recipe.replace(tailoring=one), tree, jobs)
            for one in (None, tailoring or FOR_A_USUAL_MODEL)
        )
        return self.replace(seconds_in_full=in_full, seconds_tailored=tailored)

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
            "fetch": self.downloads[0].as_json() if self.needs_download else None,
            "estimated_seconds": self.seconds and round(self.seconds),
            "estimated_seconds_in_full": self.seconds_in_full and round(self.seconds_in_full),
            "tailoring": recipe.tailoring,
        }


def _as_in_machine_file(entry: Value | None) -> dict[str, Any] | None:
    """With no more keys than it came with, so that a script can find it there."""
    return entry.model_dump(mode="json", exclude_unset=True) if entry else None


def plan(
    machine: Machine,
    choices: Choices,
    tree: Tree = _UPSTREAM_TODAY,
    failed: FailedPairs = _NO_FAILURES,
) -> Plan:
    """A refusal is a plan that is not ok. Only choices that make no sense raise BadInput."""
    choices = choices.with_options_folded()
    wants_cuda = (
        choices.architectures or choices.toolkit or is_on(choices.options.get("GGML_CUDA", ""))
    )
    try:
        targets = targets_of(machine, choices)
        if choices.cpu or not (targets.cards or wants_cuda or errors_in(targets.faults)):
            proposed = _plan_for_cpu(machine, choices, targets, tree)
        else:
            proposed = _plan_for_cuda(machine, choices, targets, tree, failed)
    except Refused as refusal:
        return Plan(backend="cpu" if choices.cpu else "cuda", findings=refusal.findings)
    about_tools = proposed.findings
    if proposed.recipe:
        proposed = _completed(proposed, proposed.recipe, machine, choices, tree)
    return _with_offer(proposed, about_tools, machine, choices, tree)


def _completed(
    proposed: Plan, recipe: Recipe, machine: Machine, choices: Choices, tree: Tree
) -> Plan:
    recipe = recipe.replace(libraries=libraries_for(recipe, machine, tree))
    findings = (
        *proposed.findings,
        *ignored_options(recipe, tree),
        *unknown_programs(recipe, tree),
        *travel_warnings(recipe, machine, choices.machines),
        *about_libraries(recipe, machine, tree, len(proposed.cards)),
        *_about_tailoring(recipe, choices),
    )
    return proposed.replace(
        recipe=recipe,
        findings=map(Finding.as_warning, findings) if choices.force else findings,
        cmake_args=cmake_arguments(recipe, tree),
    ).timed(tree, job_count(machine.system, recipe.backend))


def _about_tailoring(recipe: Recipe, choices: Choices) -> Iterator[Finding]:
    if recipe.tailoring:
        for doubt in recipe.tailoring.doubts:
            yield note("built-in-full", f"{doubt} All that it might need is kept.")
        yield note("tailoring-untried", kernels.UNTRIED)
    elif choices.tailoring:
        yield note("built-in-full", "A CPU build has no kernels to leave out, so it is whole.")


def _with_offer(
    proposed: Plan, about_tools: Sequence[Finding], machine: Machine, choices: Choices, tree: Tree
) -> Plan:
    if not proposed.ok and not proposed.downloads:  # nothing that can be fetched would help
        return proposed.replace(findings=worst_first(proposed.findings))
    recipe = proposed.recipe or _recipe(proposed.backend, choices, tree)
    recipe = recipe.replace(libraries=libraries_for(recipe, machine, tree))
    downloads = with_helpers(proposed.downloads, recipe, machine, tree)
    findings = worst_first((*proposed.findings, *about_helpers(recipe, machine)))
    offering = with_offer(findings, about_tools, downloads, choices)
    return proposed.replace(downloads=downloads, findings=offering)


def _recipe(backend: Backend, choices: Choices, tree: Tree) -> Recipe:
    return Recipe(
        source=choices.source or default_source(),
        backend=backend,
        patches=tuple(dict.fromkeys(choices.patches)),
        programs=programs_for(choices, tree),
        options=choices.options,
        tailoring=choices.tailoring if backend == "cuda" else None,
    )


def _plan_for_cpu(machine: Machine, choices: Choices, targets: BuildTargets, tree: Tree) -> Plan:
    compilers = chosen_compilers(machine, choices.host_compiler)
    if not compilers:
        missing = error(
            "compiler-not-found", "No C++ compiler was found.", install_fix(machine.system, None)
        )
        return Plan(backend="cpu", findings=[missing], downloads=compilers_to_download(machine))
    obstacles = {one: compiler_obstacle(one, None, machine.system) for one in compilers}
    compiler = max(compilers, key=lambda one: (not obstacles[one], *compiler_merit(one)))
    findings = list(filter(None, [obstacles[compiler]]))
    if not choices.cpu:
        why = "No NVIDIA card was found, so this is a CPU build."
        fix = Fix.by("retry", "To build for a card elsewhere, name its architecture.", arch="120")
        findings += [*targets.faults, note("no-gpu-visible", why, fix)]
    recipe = _recipe("cpu", choices, tree)
    too_old = obstacles[compiler] and not choices.host_compiler and not choices.force
    return Plan(
        backend="cpu",
        recipe=recipe.replace(host_compiler=compiler, cpu_flags=targets.cpu_flags),
        findings=findings,
        downloads=compilers_to_download(machine) if too_old else (),
    )


def _plan_for_cuda(
    machine: Machine, choices: Choices, targets: BuildTargets, tree: Tree, failed: FailedPairs
) -> Plan:
    if not targets.cards and not choices.architectures and errors_in(targets.faults):
        cpu = note(
            "cpu-build-possible",
            "A CPU build is possible meanwhile.",
            Fix.by("build", "Make one.", cpu=""),
        )
        return Plan(backend="cuda", findings=worst_first((*targets.faults, cpu)))
    asked: tuple[Architecture, ...] = ()
    if choices.architectures is not None or not targets.cards:
        typed = "native" if choices.architectures is None else choices.architectures
        asked = architectures.parse_architectures(typed, targets.capabilities)
        asked = architectures.as_llama_cpp_builds(asked) if tree.rewrites_blackwell else asked
    demand = Demand(machine.system, targets, tree, asked, choices.options, choices.compress)
    proposed = _with_what_is_here(machine, choices, demand, failed)
    miscompiles = any(finding.cause == "toolkit-miscompiles" for finding in proposed.findings)
    if proposed.ok and (choices.toolkit or not miscompiles):
        return proposed
    if proposed.recipe and choices.force:
        return proposed
    # Where the arch list is at fault and installed tools would do, the findings say so already.
    mendable = any("arch" in finding.fix.known_details for finding in errors_in(proposed.findings))
    downloads = [] if mendable else downloads_that_work(machine, choices, demand, failed)
    return proposed.replace(downloads=downloads)


def _with_what_is_here(
    machine: Machine, choices: Choices, demand: Demand, failed: FailedPairs
) -> Plan:
    targets, toolkits = demand.targets, machine.toolkits
    if choices.toolkit and not (toolkits := toolkits_named(toolkits, choices.toolkit)):
        return Plan(backend="cuda", findings=[no_such_toolkit(machine, choices.toolkit)])
    weighed = [weigh_toolkit(toolkit, demand) for toolkit in machine.toolkits]
    pairs = ranked_pairs(weighed, machine.compilers, demand, choices, failed)
    compilers = chosen_compilers(machine, choices.host_compiler)
    allowed = [
        one for one in pairs if one.fitness.toolkit in toolkits and one.compiler in compilers
    ]
    best = allowed[0] if allowed else None
    insisted = choices.toolkit or choices.host_compiler or choices.force
    if best is None or (best.obstacles and not (insisted and best.fitness.architectures)):
        if best and insisted:
            findings = list(best.obstacles)
        else:
            findings = why_nothing_works(weighed, pairs, machine.compilers, demand)
        return Plan(backend="cuda", findings=findings, rejected=_rejections(weighed, pairs, None))
    fitness = best.fitness
    recipe = _recipe("cuda", choices, demand.tree)
    needed = [GLIBC_PATCH] if best.glibc_patched else []
    return Plan(
        backend="cuda",
        recipe=recipe.replace(
            toolkit=fitness.toolkit,
            host_compiler=best.compiler,
            architectures=fitness.architectures,
            patches=tuple(dict.fromkeys((*recipe.patches, *needed))),
            options=fitness.options,
            compress=fitness.compress,
            cpu_flags=targets.cpu_flags,
        ),
        cards=map(GpuOutlook.of, targets.cards, fitness.verdicts),
        findings=_about_pair(best, pairs, targets, machine),
        rejected=_rejections(weighed, pairs, best),
    )


def _about_pair(
    pair: Pair, pairs: Sequence[Pair], targets: BuildTargets, machine: Machine
) -> Iterator[Finding]:
    fitness = pair.fitness
    working = next((other for other in pairs if not other.obstacles), None)
    for obstacle in pair.obstacles:
        if working:
            advice = f"{_names(working)} would work, and are installed."
            tools = {"toolkit": working.fitness.toolkit.nvcc, "host_compiler": working.compiler.cxx}
            obstacle = obstacle.replace(fix=Fix.by("retry", advice, **tools))
        yield obstacle
    if not fitness.obstacles:
        native = ";".join(f"{native_target(card)}-real" for card in targets.capabilities)
        for card, verdict in zip(targets.cards, fitness.verdicts, strict=True):
            if not verdict.runs:
                message = f"This recipe would not run on {card.label}."
                advice = f"Leave out the arch list, or use {native}."
                fix: Fix | str = Fix.by("retry", advice, arch=native)
                if verdict.cause == "driver-too-old" or fitness.unsupported_gpus:
                    fix = verdict.fix
                yield error(verdict.cause or "no-kernel-image", message, fix, verdict.reason)
            elif verdict.verdict == "jit":
                message = f"{card.label} would run it by JIT."
                fix = Fix.by("retry", verdict.fix, arch=native)
                yield warning("runs-by-jit", message, fix, verdict.reason)
    yield from map(Finding.as_warning, targets.faults)
    yield from fitness.cautions
    yield from filter(None, [pair.glibc_patched, _shadow(fitness.toolkit, machine.toolkits)])
    if not targets.cards:
        yield note("no-gpu-visible", "No card is here to check the arch list against.")
    elif any(card.driver_cuda is None for card in targets.cards):
        toolkit = fitness.toolkit
        message = "The driver is not known, so only the cards were considered."
        fix = f"Check that nvidia-smi shows CUDA {toolkit.version.major}.0 or newer."
        yield warning("driver-unknown", message, fix)


def _names(pair: Pair) -> str:
    return f"{pair.fitness.toolkit.label} and {pair.compiler.label}"


def _shadow(chosen: Toolkit, toolkits: Iterable[Toolkit]) -> Finding | None:
    other = next((one for one in toolkits if one.on_path and one != chosen), None)
    if other is None:
        return None
    same = other.version == chosen.version
    differs = (
        f"another copy of {other.version}" if same else f"{other.version}, not {chosen.version}"
    )
    return note(
        "toolkit-shadowed",
        f"The nvcc on PATH ({other.nvcc}) is {differs}.",
        "llamakiln names its own choice, but a build by hand would take that one.",
    )


def _rejections(
    weighed: Iterable[ToolkitFitness], pairs: Sequence[Pair], best: Pair | None
) -> Iterator[Rejection]:
    for fitness in weighed:
        own = [pair for pair in pairs if pair.fitness is fitness]
        if best is None or best.fitness is not fitness:
            miscompile = [one for one in fitness.cautions if one.cause == "toolkit-miscompiles"]
            for reason in fitness.obstacles or fitness.unsupported_gpus or miscompile:
                yield _rejection(reason, fitness.toolkit, None)
        for pair in own:
            if pair.clash and pair is not best:
                yield _rejection(pair.clash, fitness.toolkit, pair.compiler)


def _rejection(reason: Finding, toolkit: Toolkit, compiler: Compiler | None) -> Rejection:
    cxx: Path | None = compiler.cxx if compiler else None
    return Rejection(**dict(reason), toolkit=toolkit.version, nvcc=toolkit.nvcc, host_compiler=cxx)
