"""Everything about this machine, probed side by side."""

import os
import platform
import shutil
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from llamakiln.findings import BadInput, Finding, Fix, KilnError, error
from llamakiln.machine import places
from llamakiln.machine.compilers import compiler_candidates, probe_compiler
from llamakiln.machine.fetched import OPENSSL_ALONE, find_program, toolchain_folders
from llamakiln.machine.gpus import GpuProbe, probe_gpus
from llamakiln.machine.libraries import find_libraries
from llamakiln.machine.model import Compiler, Machine, Toolkit, read_machine
from llamakiln.machine.order import as_cuda_sees
from llamakiln.machine.read_rate import known_read_rate
from llamakiln.machine.system import probe_system
from llamakiln.machine.toolkits import each_once, probe_toolkit
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.preferences import load_preferences, update_preferences, with_folder

# Without the persistence daemon, NVML takes a second or two to wake each card.
NVML_SECONDS = 20.0


def machine_from(path: Path | None, *, gpus_only: bool = False) -> Machine:
    """The machine in a machine file, or else this one."""
    if path:
        return read_machine(path)
    return detect_gpus() if gpus_only else detect()


def detect_gpus() -> Machine:
    """This machine without its toolkits and compilers, which only a build needs."""
    return _with_gpus(_start_probing_gpus())


def detect() -> Machine:
    cards = _start_probing_gpus()
    added, unreadable = _added_folders()
    fetched = toolchain_folders()
    added += fetched
    path_nvcc = shutil.which("nvcc")
    probes: list[Future[Toolkit | Compiler | Finding | None]] = []
    for nvcc in places.nvcc_candidates(os.environ, added):
        on_path = bool(path_nvcc and nvcc.samefile(path_nvcc))
        probes.append(in_background(partial(probe_toolkit, nvcc, on_path=on_path)))
    for compiler in compiler_candidates(places.compiler_folders(os.environ, added)):
        probes.append(in_background(partial(probe_compiler, compiler)))
    machine = _with_gpus(cards)
    answers = [*(probe.result() for probe in probes), *unreadable]
    compilers = [one for one in answers if isinstance(one, Compiler)]
    compilers.sort(key=lambda one: (one.default, one.family, one.version), reverse=True)
    toolkits = each_once(one for one in answers if isinstance(one, Toolkit))
    prefixes = [one.runtime_dir.parent for one in compilers if one.runtime_dir]
    prefixes += [one.root for one in toolkits if one.root and one.layout != "debian"]
    return machine.replace(
        toolkits=toolkits,
        compilers=compilers,
        ccache=find_program("ccache"),
        has_git=bool(find_program("git")),
        libraries=find_libraries((*prefixes, *(folder / OPENSSL_ALONE for folder in fetched))),
        problems=(*machine.problems, *(one for one in answers if isinstance(one, Finding))),
    )


def remember_folder(typed: Path | str) -> None:
    """Look in this folder too, from now on."""
    folder = user_path(typed)
    if not places.nvccs_in(folder) and not compiler_candidates([folder, folder / "bin"]):
        fix = "Name a toolkit's own folder, the one that holds bin/nvcc."
        raise BadInput("toolkit-not-found", f"{folder} holds no toolkit or compiler.", fix)
    update_preferences(lambda old: {"toolkit_folders": with_folder(old.toolkit_folders, folder)})


def _added_folders() -> tuple[list[Path], list[Finding]]:
    try:
        return [user_path(folder) for folder in load_preferences().toolkit_folders], []
    except KilnError as failure:
        return [], [failure.finding.as_warning()]


def _start_probing_gpus() -> Future[GpuProbe]:
    return in_background(lambda: as_cuda_sees(probe_gpus(), os.environ))


def _with_gpus(probe: Future[GpuProbe]) -> Machine:
    system = probe_system()
    system = system.replace(memory_read_gbs=known_read_rate(system))
    try:
        cards = probe.result(NVML_SECONDS)
    except TimeoutError:
        message = f"The NVIDIA driver did not answer within {NVML_SECONDS:g} s."
        fix = Fix.by("explain-kernel-log", "Reboot, or look for an Xid in the kernel log.")
        cards = GpuProbe(problems=(error("gpu-hang", message, fix),))
    return Machine(name=platform.node(), system=system, **cards._asdict())
