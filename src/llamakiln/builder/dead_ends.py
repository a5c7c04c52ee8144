"""When nothing that is here will do: why not, what to fetch, and else what to install."""

from collections.abc import Sequence

from llamakiln.builder.choices import Choices, chosen_compilers, toolkits_named
from llamakiln.builder.conda import subdir_of
from llamakiln.builder.downloads import Download, fetchable_compilers, fetchable_toolkits
from llamakiln.builder.installing import from_nvidia, gcc_package, install, toolkit_package
from llamakiln.builder.pairs import FailedPairs, Pair, compiler_obstacle, install_fix, ranked_pairs
from llamakiln.builder.toolkit_fitness import Demand, ToolkitFitness, weigh_toolkit
from llamakiln.cuda import releases
from llamakiln.findings import Finding, Fix, error
from llamakiln.machine.fetched import is_fetched
from llamakiln.machine.model import Compiler, Machine, Toolkit
from llamakiln.toolbox.text import listed


def downloads_that_work(
    machine: Machine, choices: Choices, demand: Demand, failed: FailedPairs
) -> list[Download]:
    """The best first. The rest are for a channel that turns out to lack it."""
    if not subdir_of(machine.system.arch):
        return []
    have = {one.version.release for one in machine.toolkits if _is_ours_and_sound(one)}
    new_toolkits = [one for one in fetchable_toolkits() if one.version.release not in have]
    new_compilers = [] if choices.host_compiler else _new_compilers(machine)
    toolkits = (*machine.toolkits, *new_toolkits)
    if choices.toolkit:
        toolkits = toolkits_named(toolkits, choices.toolkit)
    compilers = (*chosen_compilers(machine, choices.host_compiler), *new_compilers)
    weighed = (weigh_toolkit(toolkit, demand) for toolkit in toolkits)
    ranked: dict[Download, tuple[object, ...]] = {}
    for pair in ranked_pairs(filter(_serves, weighed), compilers, demand, choices, failed):
        toolkit, compiler = pair.fitness.toolkit, pair.compiler
        download = Download(
            toolkit=toolkit.version if toolkit in new_toolkits else None,
            gcc=compiler.version.major if compiler in new_compilers else None,
        )
        if download.has_compilers and not pair.obstacles:
            ranked.setdefault(download, _merit(pair, download))
    return sorted(ranked, key=ranked.__getitem__, reverse=True)


def compilers_to_download(machine: Machine) -> list[Download]:
    """For a CPU build."""
    majors = [one.version.major for one in _new_compilers(machine)]
    return [Download(gcc=major) for major in reversed(majors) if subdir_of(machine.system.arch)]


def _is_ours_and_sound(toolkit: Toolkit) -> bool:
    """If that one fails, another copy would fail too."""
    sound = toolkit.version >= releases.first_sound(toolkit.version.release)
    return is_fetched(toolkit.nvcc) and sound and not toolkit.missing and not toolkit.problem


def _new_compilers(machine: Machine) -> list[Compiler]:
    have = {one.version.major for one in machine.compilers if is_fetched(one.cxx)}
    return [one for one in fetchable_compilers() if one.version.major not in have]


def _serves(fitness: ToolkitFitness) -> bool:
    runs = all(verdict.runs for verdict in fitness.verdicts)
    return runs and not fitness.obstacles and not fitness.miscompiles


def _merit(pair: Pair, download: Download) -> tuple[object, ...]:
    """The fewest and smallest parts, and among those the planner's own order."""
    fitness = pair.fitness
    return (
        not fitness.unsupported_gpus,
        fitness.toolkit.version.major >= 12,  # llama.cpp's fastest kernels need it
        not download.toolkit,
        not download.gcc,
        -(fitness.workarounds + bool(pair.glibc_patched)),
        download.is_proven,
        not pair.newer_than_driver,
        # Of those newer than the driver, the nearest to it.
        [-part if pair.newer_than_driver else part for part in fitness.toolkit.version.parts],
    )


def why_nothing_works(
    weighed: Sequence[ToolkitFitness],
    pairs: Sequence[Pair],
    compilers: Sequence[Compiler],
    demand: Demand,
) -> list[Finding]:
    """A missing part is smaller than a compiler, which is smaller than a toolkit or a driver."""
    repairs = []
    for fitness in sorted(weighed, key=lambda one: one.toolkit.version, reverse=True):
        if {found.cause for found in fitness.obstacles} <= {"toolkit-incomplete", "toolkit-mixed"}:
            own_pairs = [pair for pair in pairs if pair.fitness is fitness]
            repairs.append(_repairs(fitness, own_pairs, demand))
    if repairs:
        return min(repairs, key=lambda steps: (len(steps), steps[0].cause != "toolkit-incomplete"))
    fix = _new_toolkit(demand, compilers)
    if not weighed:
        return [error("toolkit-not-found", "No CUDA toolkit was found.", fix)]
    newest = max(weighed, key=lambda one: (not one.unsupported_gpus, one.toolkit.version))
    return [newest.obstacles[0].replace(fix=fix)]


def _repairs(fitness: ToolkitFitness, pairs: Sequence[Pair], demand: Demand) -> list[Finding]:
    if not pairs:
        fix = install_fix(demand.system, fitness.toolkit)
        return [*fitness.obstacles, error("compiler-not-found", "No C++ compiler was found.", fix)]
    return list(pairs[0].obstacles)


def _new_toolkit(demand: Demand, compilers: Sequence[Compiler]) -> Fix | str:
    system, driver = demand.system, demand.targets.oldest_driver
    imagined = [
        weigh_toolkit(Toolkit(version=release.version, nvcc="nvcc"), demand)
        for release in releases.RELEASES
    ]
    usable = [one for one in imagined if not one.obstacles and not one.unsupported_gpus]

    def packages(toolkit: Toolkit) -> list[str]:
        has_compiler = any(not compiler_obstacle(one, toolkit, system) for one in compilers)
        own = toolkit_package(system, toolkit.version)
        # Arch's toolkit brings its own compiler.
        return [own] if has_compiler or own == "cuda" else [own, gcc_package(system, toolkit)]

    def merit(one: ToolkitFitness) -> tuple[object, ...]:
        version, needed = one.toolkit.version, packages(one.toolkit)
        newer = bool(driver and version > driver)
        order = [-part if newer else part for part in version.parts]
        return not one.miscompiles, all(needed), -len(needed), not newer, order

    if usable:
        toolkit = max(usable, key=merit).toolkit
        needed = packages(toolkit)
        gcc = f"GCC {toolkit.ceiling('gcc')} or older, and " if needed[1:] else ""
        what = "CUDA" if needed == ["cuda"] else toolkit.label
        return from_nvidia(system, f"Install {gcc}{what}", install(system, *needed))
    for one in imagined:
        if [found.cause for found in one.obstacles] == ["driver-too-old"]:
            return f"Upgrade the driver to one for {one.toolkit.label}."
    wanted = [entry.target for entry in demand.asked] or demand.targets.capabilities
    if len(wanted) == 1:
        return f"No CUDA release up to {releases.NEWEST.version} builds for {wanted[0]}."
    return (
        f"No single CUDA release builds for {listed(wanted)}. Choose fewer cards or architectures."
    )
