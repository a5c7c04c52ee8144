"""Every toolkit with every compiler, put in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from llamakiln.builder.choices import Choices
from llamakiln.builder.installing import gcc_package, install, with_command
from llamakiln.builder.toolkit_fitness import Demand, ToolkitFitness
from llamakiln.cuda import releases
from llamakiln.findings import Finding, Fix, error, note
from llamakiln.machine.model import Compiler, System, Toolkit
from llamakiln.store.manifest import GLIBC_PATCH
from llamakiln.values import Version

_OLDEST = {"gcc": 8, "clang": 7}  # the first with C++17's <filesystem>
_FAULTS_OF_THE_TOOLKIT = ("toolkit-incomplete", "toolkit-mixed", "toolkit-not-found")

FailedPairs = Mapping[tuple[Path, Path], Finding]
"""Why a test compile failed, by the pair's nvcc and C++ compiler."""


def failure_of(toolkit: Toolkit, compiler: Compiler, failed: FailedPairs) -> Finding | None:
    """Where the toolkit was at fault, no other compiler would help."""
    with_any = (one for (nvcc, _), one in failed.items() if nvcc == toolkit.nvcc)
    its_own = (one for one in with_any if one.cause in _FAULTS_OF_THE_TOOLKIT)
    return failed.get((toolkit.nvcc, compiler.cxx)) or next(its_own, None)


def compiler_obstacle(
    compiler: Compiler, toolkit: Toolkit | None, system: System
) -> Finding | None:
    gcc_ceiling = toolkit.ceiling("gcc") if toolkit else None
    fix = install_fix(system, toolkit)
    if compiler.version.major < _OLDEST[compiler.family]:
        message = f"{compiler.label} is too old for llama.cpp's C++17."
        return error("host-compiler-incompatible", message, fix)
    if toolkit is None:
        return None
    ceiling = toolkit.ceiling(compiler.family)
    if ceiling and compiler.version.major > ceiling:
        message = f"{compiler.label} is too new for {toolkit.label}, which stops at {ceiling}."
        return error("host-compiler-too-new", message, fix)
    if gcc_ceiling and compiler.libstdcxx and compiler.libstdcxx > gcc_ceiling:
        message = (
            f"{compiler.label} uses GCC {compiler.libstdcxx}'s C++ library, "
            f"and {toolkit.label} stops at GCC {gcc_ceiling}."
        )
        return error("host-compiler-incompatible", message, fix)
    library = compiler.version.major if compiler.family == "gcc" else compiler.libstdcxx
    if library and releases.clashes_with_libstdcxx(toolkit.version, library):
        message = f"{toolkit.label} cannot read GCC {library}'s std_function.h."
        return error("host-compiler-incompatible", message, fix)
    return None


def install_fix(system: System, toolkit: Toolkit | None) -> Fix:
    major = toolkit.ceiling("gcc") if toolkit else None
    if toolkit and major and releases.clashes_with_libstdcxx(toolkit.version, major):
        major -= 1
    sentence = f"Install GCC {major} or older" if major else "Install GCC"
    return with_command(sentence, install(system, gcc_package(system, toolkit)))


def clashing_glibc(compiler: Compiler, toolkit: Toolkit, system: System) -> Version | None:
    """The version of the compiler's C headers, where they contradict the toolkit's."""
    glibc = compiler.glibc or system.glibc
    return glibc if glibc and releases.clashes_with_glibc(toolkit.version, glibc) else None


@dataclass(frozen=True)
class Pair:
    fitness: ToolkitFitness
    compiler: Compiler
    clash: Finding | None
    """Why this compiler does not work with this toolkit."""
    glibc_patched: Finding | None
    """Why the pair needs the glibc patch."""
    newer_than_driver: bool

    @property
    def obstacles(self) -> tuple[Finding, ...]:
        return (*self.fitness.obstacles, *filter(None, [self.clash]))

    @property
    def merit(self) -> tuple[object, ...]:
        """The greatest is proposed."""
        fitness = self.fitness
        return (
            -len(fitness.obstacles),
            not self.clash,
            not (self.clash and self.clash.cause.startswith("host-compiler")),
            # An old toolkit's PTX may happen to serve a new card, but never with its own kernels.
            not fitness.unsupported_gpus,
            all(verdict.runs for verdict in fitness.verdicts),
            not fitness.miscompiles,
            -(fitness.workarounds + bool(self.glibc_patched)),
            not self.newer_than_driver,
            fitness.toolkit.version,
            *compiler_merit(self.compiler),
            fitness.toolkit.on_path,
        )


def compiler_merit(compiler: Compiler) -> tuple[object, ...]:
    return compiler.default, compiler.family == "gcc", compiler.version


def ranked_pairs(
    toolkits: Iterable[ToolkitFitness],
    compilers: tuple[Compiler, ...],
    demand: Demand,
    choices: Choices,
    failed: FailedPairs,
) -> list[Pair]:
    pairs = [
        _pair(one, compiler, demand, choices, failed) for one in toolkits for compiler in compilers
    ]
    return sorted(pairs, key=lambda pair: pair.merit, reverse=True)


def _pair(
    fitness: ToolkitFitness,
    compiler: Compiler,
    demand: Demand,
    choices: Choices,
    failed: FailedPairs,
) -> Pair:
    toolkit, driver = fitness.toolkit, demand.targets.oldest_driver
    clash = compiler_obstacle(compiler, toolkit, demand.system)
    if "-allow-unsupported-compiler" in choices.options.get("CMAKE_CUDA_FLAGS", ""):
        clash = None  # the user knows, and the test compile decides
    patched = None
    if glibc := clashing_glibc(compiler, toolkit, demand.system):
        trap = f"glibc {glibc} declares sinpi and its kin unlike {toolkit.label} does"
        if GLIBC_PATCH in choices.without_patches:
            clash = clash or error("glibc-too-new", f"{trap}.", f"Select the patch {GLIBC_PATCH}.")
        else:
            patched = note("glibc-too-new", f"{trap}, so the patch {GLIBC_PATCH} is selected.")
    return Pair(
        fitness=fitness,
        compiler=compiler,
        clash=clash or failure_of(toolkit, compiler, failed),
        glibc_patched=patched,
        newer_than_driver=bool(driver and toolkit.version.release > driver.release),
    )
