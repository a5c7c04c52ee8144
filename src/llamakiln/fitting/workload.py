"""A profile on a machine with a build: the devices that it will see, and what it asks of them."""

import functools
import os
import re
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.findings import Finding, Fix, error, note, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.loads import load_of
from llamakiln.llamacpp.settings import Settings
from llamakiln.llamacpp.translation import with_cache_types_of
from llamakiln.machine.model import Gpu, Machine
from llamakiln.machine.order import Order, order_assumed, visible_to
from llamakiln.machine.read_rate import read_rate
from llamakiln.machine.specs import specs_of
from llamakiln.models.estimate import Estimate
from llamakiln.models.fit import Fitted
from llamakiln.models.memory import Load, estimate
from llamakiln.models.own_fit import OwnFit, as_llama_cpp_fits
from llamakiln.models.placement import Cpu, Device, Hardware
from llamakiln.models.reports import worker_buffer
from llamakiln.models.search import Choice
from llamakiln.store.abilities import flags_of, rules_of
from llamakiln.store.manifest import Build
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import MIB, counted, listed, size

_SYSTEM_KEEPS_MIB = 2048
"""Of a machine whose free memory is not known."""
_WORKER_SECONDS = 10

# For a machine file that does not say.
_FEW_CORES = 8
"""More than these are taken to be two threads for each physical core."""
_USUAL_GBS = 76.8
"""Two channels of DDR5-4800."""

_CONNECT_SECONDS = 3
_LISTED_WORKER = re.compile(r"^\s*RPC\S*: (.+) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)


def usable_gpus(machine: Machine, build: Build | None) -> tuple[Gpu, ...]:
    """For a machine file, a build lends only its generation's rules."""
    return machine.gpus if machine.from_file or not build or build.has_cuda else ()


def gpus_seen(settings: Settings, machine: Machine, build: Build | None) -> Order:
    """The cards that the server will see, from its CUDA0 on."""
    gpus = usable_gpus(machine, build)
    environ = {**({} if machine.from_file else os.environ), **settings.env}
    seen = visible_to(gpus, environ)
    if VISIBLE_DEVICES in environ:
        return seen
    return seen._replace(gpus=[gpu for gpu in seen.gpus if gpu.visible])


def gpus_used(settings: Settings, machine: Machine, build: Build | None) -> list[Gpu]:
    """Those of them that it will put something on."""
    if settings.keeps_to_cpu or (build and not build.has_cuda):
        return []
    seen, names = gpus_seen(settings, machine, build).gpus, settings.devices
    return [gpu for at, gpu in enumerate(seen) if names is None or f"CUDA{at}" in names]


def worker_fault(address: str) -> Finding | None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as failure:
        message = f"The RPC worker at {address} does not answer."
        fix = "Start ggml-rpc-server there, or remove it from the profile's rpc."
        return error("rpc-worker-failed", message, fix, str(failure))
    return None


def with_workers(machine: Machine, settings: Settings, build: Build | None) -> Machine:
    """The machine with the memory of these RPC workers, asked through the build that uses them."""
    if machine.from_file or not build:
        return machine
    for address in settings.workers:
        if address in machine.workers:
            continue
        rows = []
        if not worker_fault(address):
            command = [str(build.server), options.RPC.flag, address, options.LIST_DEVICES.flag]
            env = build.environment({VISIBLE_DEVICES: ""})
            rows = _LISTED_WORKER.findall(run(command, timeout=_WORKER_SECONDS, env=env).stdout)
        devices = [(int(total) * MIB, int(free) * MIB) for _, total, free in rows]
        machine = machine.replace(workers=machine.workers | {address: devices})
    return machine


def _workers(settings: Settings, machine: Machine) -> list[Device]:
    devices: list[Device] = []
    for address in settings.workers:
        for within, (memory, free) in enumerate(machine.workers.get(address) or [(None, None)]):
            name, buffer = f"RPC{len(devices)}", worker_buffer(address, within)
            devices.append(Device(name, address, memory=memory, free=free, buffer=buffer))
    return devices


def hardware_of(
    settings: Settings, machine: Machine, build: Build | None
) -> tuple[Hardware, list[Finding]]:
    system = machine.system
    spare = max(system.memory_mib - _SYSTEM_KEEPS_MIB, system.memory_mib // 2)
    memory = system.memory_mib * MIB
    free = (spare if system.free_mib is None else system.free_mib) * MIB
    seen = gpus_seen(settings, machine, build)
    cards = [_device(gpu, f"CUDA{at}", memory, free) for at, gpu in enumerate(seen.gpus)]
    chosen = _chosen(settings, [*_workers(settings, machine), *cards])
    remarks = [order_assumed(machine)] if seen.guessed and seen.gpus else []
    if silent := [device.label for device in chosen if device.free is None]:
        message = f"The free memory of {listed(silent)} is not known, so it is not checked."
        remarks.append(warning("worker-memory-unknown", message, "Start the workers first."))
    if machine.visible_gpus and not usable_gpus(machine, build) and build:
        message = f"Build {build.name} has no CUDA code, so the cards are left out."
        remarks.append(note("build-without-cuda", message, Fix.by("build", "Make one that has.")))
    remarks += split_mismatch(settings, len(chosen))
    return Hardware(tuple(chosen), memory, free, _cpu(settings, machine)), remarks


def _cpu(settings: Settings, machine: Machine) -> Cpu:
    system, threads = machine.system, settings[options.THREADS]
    in_pairs = system.arch == "x86_64" and system.cores > _FEW_CORES
    cores = system.physical_cores or (system.cores // 2 if in_pairs else system.cores)
    shared = [specs_of(gpu).bandwidth_gbs for gpu in machine.gpus if gpu.memory_mib is None]
    nominal = system.memory_bandwidth_gbs or max(shared, default=_USUAL_GBS)

    @functools.cache
    def read_gbs() -> float | None:
        return system.memory_read_gbs or (None if machine.from_file else read_rate(system))

    if threads is not None and threads < 1:  # llama.cpp then takes every one
        threads = system.cores
    return Cpu(read_gbs, nominal, cores, system.cores, threads)


def _device(gpu: Gpu, name: str, host_memory: int, host_free: int) -> Device:
    device = Device(name, f"GPU {gpu.index} ({gpu.short_name})", gpu.uuid, specs=specs_of(gpu))
    if gpu.memory_mib is None:
        return replace(device, memory=host_memory, free=host_free, shares_host=True)
    free_mib = gpu.memory_mib if gpu.free_mib is None else gpu.free_mib
    return replace(device, memory=gpu.memory_mib * MIB, free=free_mib * MIB)


def _chosen(settings: Settings, devices: list[Device]) -> list[Device]:
    if (names := settings.devices) is not None:
        by_name = {device.name: device for device in devices}
        devices = [by_name[name] for name in dict.fromkeys(names) if name in by_name]
    if settings.split_mode != "none":
        return devices
    main = settings[options.MAIN_GPU] or 0
    return devices[main : main + 1]


def split_mismatch(settings: Settings, devices: int) -> list[Finding]:
    shares = settings[options.TENSOR_SPLIT] or ()
    if not shares or not devices or len(shares) == devices or settings.split_mode == "none":
        return []
    counts = f"The split has {counted(len(shares), 'share')} for {counted(devices, 'device')}."
    fix = "Give one share for each."
    if len(shares) > devices:
        return [warning("split-too-long", f"{counts} The last shares are ignored.", fix)]
    return [warning("split-mismatch", f"{counts} The rest get no layers.", fix)]


@dataclass(frozen=True)
class Workload:
    settings: Settings
    build: Build | None
    model: Path
    """Its file, or before its download a header file."""
    load: Load
    hardware: Hardware
    remarks: tuple[Finding, ...]
    from_file: bool

    def holding(self, load: Load) -> Self:
        return replace(self, load=load)

    def estimate(self) -> Estimate:
        outcome = estimate(self.load, self.hardware)
        remarks = (*outcome.remarks, *self.remarks, *self._prompt_cache_remarks(outcome))
        return outcome.replace(may_spill=self.may_spill, remarks=remarks)

    def _prompt_cache_remarks(self, outcome: Estimate) -> list[Finding]:
        """It starts empty and grows with use, so it never stops a launch."""
        option, left = options.PROMPT_CACHE, (outcome.host.free or 0) - outcome.host.total
        has_one = self.load.setup.rules.keeps_prompts and not self.load.shape.encoder
        mib = self.settings.or_default(option)
        if not has_one or left < 0 or 0 <= mib * MIB <= left:
            return []
        limit = "without limit" if mib < 0 else f"to {size(mib * MIB)}"
        message = (
            f"The server's prompt cache may grow {limit}, "
            f"and only {size(left)} of system memory is left for it."
        )
        fix = f"Add {option.flag} {left // 2 // MIB} to the arguments."
        return [warning("prompt-cache-too-large", message, fix)]

    def estimate_alone(self) -> Estimate:
        return estimate(self.load.alone(), self.hardware)

    @property
    def left_to_server(self) -> frozenset[Choice]:
        """What llama.cpp will choose by itself at launch, should the defaults not fit."""
        settings, setup, devices = self.settings, self.load.setup, self.hardware.devices
        is_off = settings[options.OWN_FIT] == "off" or settings.split_mode == "tensor"
        if not setup.rules.fits_itself or is_off or not devices:
            return frozenset()
        choices: set[Choice] = set()
        if settings[options.CONTEXT] is None:
            choices.add("context")
        split_given = any(setup.tensor_split) and len(devices) > 1
        by_row = settings.split_mode == "row" and len(devices) > 1
        placed = split_given or by_row or setup.overrides or setup.cpu_moe_layers
        if settings[options.GPU_LAYERS] in (None, "auto", -1) and not placed:
            choices |= {"gpu_layers", "tensor_split", "cpu_moe_layers"}
        return frozenset(choices)

    @property
    def own_fit_margins(self) -> tuple[int, ...]:
        """The bytes that llama.cpp's own fit leaves free on each device."""
        given = self.settings.or_default(options.OWN_FIT_MARGINS)
        usual = given if len(given) == 1 else options.OWN_FIT_MARGINS.default or ()
        count = len(self.hardware.devices)
        return tuple(int(mib) * MIB for mib in (*given, *usual * count)[:count])

    def as_the_server_fits(self) -> Fitted | None:
        """None where it will take the settings as they are."""
        settings, hardware, margins = self.settings, self.hardware, self.own_fit_margins
        if self.may_spill:  # it then takes each card to be as roomy as the host
            roomy = (replace(one, free=hardware.host_free) for one in hardware.devices)
            hardware = replace(hardware, devices=tuple(roomy))
        own = OwnFit(self.left_to_server, margins, settings.or_default(options.OWN_FIT_CONTEXT))
        return as_llama_cpp_fits(self.load, hardware, own)

    @property
    def may_spill(self) -> bool:
        environment = {**({} if self.from_file else os.environ), **self.settings.env}
        value = environment.get(options.UNIFIED_MEMORY_VARIABLE)
        if value is None:
            return False
        return bool(re.match(r"\s*[-+]?0*[1-9]", value)) or not self.load.setup.rules.zero_is_off


def workload_of(settings: Settings, machine: Machine, build: Build | None) -> Workload:
    files = files_of(settings)
    hardware, remarks = hardware_of(settings, machine, build)
    typed = with_cache_types_of(flags_of(build), settings) if build else settings
    load = load_of(typed, files, hardware.devices, rules_of(build))
    return Workload(settings, build, files.model, load, hardware, tuple(remarks), machine.from_file)
