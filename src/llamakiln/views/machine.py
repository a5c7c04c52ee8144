"""A machine in words, for whichever view shows it."""

from llamakiln.cuda import releases
from llamakiln.findings import Finding, errors_in, note, warning, worst_first
from llamakiln.machine.model import Compiler, Gpu, Machine, Toolkit, parts_in_words
from llamakiln.toolbox.text import MIB, counted, size

GPU_HEADERS = ("GPU", "Name", "Capability", "Memory", "UUID")
TOOLKIT_HEADERS = ("Version", "nvcc", "Cards", "Up to", "Notes")
COMPILER_HEADERS = ("Compiler", "C++", "Notes")


def system_line(machine: Machine) -> str:
    system = machine.system
    parts = (
        system.os,
        "WSL2" if system.wsl else "",
        system.cpu or system.arch,
        counted(system.cores, "core"),
        size(system.memory_mib * MIB),
        f"glibc {system.glibc}" if system.glibc else "",
    )
    return " · ".join(filter(None, parts))


def driver_line(machine: Machine) -> str:
    if not machine.driver:
        return "No working NVIDIA driver"
    cuda = f"up to CUDA {machine.driver.cuda}" if machine.driver.cuda else "CUDA version unknown"
    return f"Driver {machine.driver.version}, {cuda}"


def gpu_row(gpu: Gpu) -> tuple[str, ...]:
    if gpu.memory_mib is None:
        memory = "shared or unknown"
    elif gpu.free_mib is None:
        memory = size(gpu.memory_mib * MIB)
    else:
        memory = f"{gpu.free_mib / 1024:.1f} of {gpu.memory_mib / 1024:.1f} GiB free"
    name = gpu.short_name + ("" if gpu.visible else " (hidden)")
    return str(gpu.index), name, str(gpu.compute_capability or "unknown"), memory, gpu.uuid


def toolkit_row(toolkit: Toolkit) -> tuple[str, ...]:
    capabilities = sorted(target.capability for target in toolkit.known_targets or ())
    gcc, clang = toolkit.ceiling("gcc"), toolkit.ceiling("clang")
    notes = (
        "on PATH" if toolkit.on_path else "",
        "unusable" if toolkit.problem else "",
        f"lacks {parts_in_words(toolkit.missing)}" if toolkit.missing else "",
    )
    return (
        str(toolkit.version),
        str(toolkit.nvcc),
        f"{capabilities[0]} to {capabilities[-1]}" if capabilities else "unknown",
        f"GCC {gcc or '?'}, Clang {clang or '?'}",
        "; ".join(filter(None, notes)),
    )


def compiler_row(compiler: Compiler, machine: Machine) -> tuple[str, ...]:
    own_headers = compiler.glibc and compiler.glibc != machine.system.glibc
    notes = (
        "the system's default" if compiler.default else "",
        f"its own glibc {compiler.glibc} headers" if own_headers else "",
    )
    return compiler.label, str(compiler.cxx), "; ".join(filter(None, notes))


def remarks(machine: Machine) -> tuple[Finding, ...]:
    """What was met while probing, and what stands out before any recipe is chosen."""
    found = [*machine.problems]
    found += [one.problem.as_warning() for one in machine.toolkits if one.problem]
    if machine.driver_cuda and machine.driver_cuda.release > releases.NEWEST.version:
        message = f"CUDA {machine.driver_cuda} is newer than llamakiln's tables."
        found.append(note("release-unknown", message, "It is assumed to run older code."))
    found += [
        warning("no-gpu-visible", f"{gpu.label} does not tell its compute capability.")
        for gpu in machine.visible_gpus
        if gpu.compute_capability is None
    ]
    return worst_first(found)


def no_gpus_line(machine: Machine) -> str:
    if errors_in(machine.problems):
        return "The cards cannot be read."
    return "No NVIDIA card was found." if machine.driver else "No NVIDIA card or driver was found."
