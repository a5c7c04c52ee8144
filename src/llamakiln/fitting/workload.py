"""A profile on a machine with a build: the devices that it will see, and what it asks of them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from llamakiln.findings import Finding, note, warning
from llamakiln.fitting.loads import load_of, model_path, rules_of
from llamakiln.llamacpp.values import NO
from llamakiln.machine.model import Gpu, Machine
from llamakiln.machine.order import VISIBLE_DEVICES, selected
from llamakiln.models.bandwidth import bandwidth
from llamakiln.models.estimate import Estimate
from llamakiln.models.fit import Choice
from llamakiln.models.memory import Load, estimate
from llamakiln.models.placement import Device, Hardware
from llamakiln.models.reports import worker_buffer
from llamakiln.profiles.profile import Profile, effective, named_devices, split_mode, value_of
from llamakiln.store.manifest import Build
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import MIB, counted, listed

_SYSTEM_KEEPS_MIB = 2048
"""Of a machine whose free memory is not known."""
_WORKER_SECONDS = 10
_LISTED_WORKER = re.compile(r"^\s*RPC\S*: (.+) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)

_Offer = tuple[tuple[int | None, int | None], ...]
_UNKNOWN: _Offer = ((None, None),)
_answered: dict[str, _Offer] = {}
"""By address, the memory and free memory of each device that a worker last offered."""


def usable_cards(machine: Machine, build: Build | None) -> tuple[Gpu, ...]:
    """On paper, a build lends only its generation's rules."""
    return machine.gpus if machine.from_file or not build or build.has_cuda else ()


def _cuda_order(gpus: Sequence[Gpu], profile: Profile) -> tuple[list[Gpu], bool]:
    """The cards as CUDA numbers them, and whether that is certain."""
    by_bus = sorted(gpus, key=lambda gpu: (gpu.pci_bus_id or "", gpu.index))
    order = profile.env.get("CUDA_DEVICE_ORDER") or os.environ.get("CUDA_DEVICE_ORDER")
    if order == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) < 2:
        return by_bus, True
    return sorted(by_bus, key=lambda gpu: -bandwidth(gpu)), False


def cards_of(
    profile: Profile, machine: Machine, build: Build | None
) -> tuple[list[Gpu], list[Finding]]:
    order, certain = _cuda_order(usable_cards(machine, build), profile)
    inherited = None if machine.from_file else os.environ.get(VISIBLE_DEVICES)
    setting = ",".join(profile.gpus) or profile.env.get(VISIBLE_DEVICES, inherited)
    visible = [gpu for gpu in order if gpu.visible]
    cards = visible if setting is None else selected(setting, order)
    # Detection has asked CUDA which cards the shell's numbers mean, and `order` is only a guess.
    hidden_by_shell = setting == inherited and not certain and len(visible) < len(order)
    if hidden_by_shell and not all(gpu.visible for gpu in cards):
        cards = visible
    if certain or not cards or (setting or "").startswith(("GPU-", "MIG-")):
        return cards, []
    message = f"CUDA numbers unlike cards by speed; {order[0].short_name} is taken to be its first."
    return cards, [note("card-order-assumed", message, "Name the cards in gpus to be sure.")]


def ask_workers(profile: Profile, build: Build) -> None:
    """Learn the memory of the profile's workers, through the build that will use them."""
    for address in profile.rpc:
        outcome = run(
            [build.server, "--rpc", address, "--list-devices"],
            timeout=_WORKER_SECONDS,
            env=build.environment({VISIBLE_DEVICES: ""}),
        )
        rows = _LISTED_WORKER.findall(outcome.stdout)
        _answered[address] = tuple((int(all_) * MIB, int(free) * MIB) for _, all_, free in rows)


def _workers(profile: Profile) -> list[Device]:
    offered = [
        (address, worker_buffer(address, within), memory)
        for address in profile.rpc
        for within, memory in enumerate(_answered.get(address) or _UNKNOWN)
    ]
    return [
        Device(f"RPC{index}", address, memory=memory, free=free, buffer=buffer)
        for index, (address, buffer, (memory, free)) in enumerate(offered)
    ]


def hardware_of(
    profile: Profile, machine: Machine, build: Build | None
) -> tuple[Hardware, list[Finding]]:
    system = machine.system
    spare = max(system.memory_mib - _SYSTEM_KEEPS_MIB, system.memory_mib // 2)
    memory = system.memory_mib * MIB
    free = (spare if system.free_mib is None else system.free_mib) * MIB
    cards, remarks = cards_of(profile, machine, build)
    devices = _workers(profile)
    for index, gpu in enumerate(cards):
        own = None if gpu.memory_mib is None else gpu.memory_mib * MIB
        own_free = own if gpu.free_mib is None else gpu.free_mib * MIB
        devices.append(
            Device(
                name=f"CUDA{index}",
                label=f"GPU {gpu.index} ({gpu.short_name})",
                uuid=gpu.uuid,
                memory=memory if own is None else own,
                free=free if own is None else own_free,
                speed=bandwidth(gpu),
                shares_host=own is None,
            )
        )
    chosen = _chosen(profile, devices)
    if silent := [device.label for device in chosen if device.free is None]:
        message = f"The free memory of {listed(silent)} is not known, so it is not checked."
        remarks.append(warning("worker-memory-unknown", message, "Start the workers first."))
    if machine.visible_gpus and not usable_cards(machine, build) and build:
        message = f"Build {build.name} has no CUDA code, so the cards are left out."
        remarks.append(note("build-without-cuda", message, "Make one that has: llamakiln build"))
    return Hardware(tuple(chosen), memory, free), remarks


def _chosen(profile: Profile, devices: list[Device]) -> list[Device]:
    if (names := named_devices(profile)) is not None:
        by_name = {device.name: device for device in devices}
        devices = [by_name[name] for name in dict.fromkeys(names) if name in by_name]
    if split_mode(profile) != "none":
        return devices
    main = value_of(profile, "-mg", "--main-gpu", variable="LLAMA_ARG_MAIN_GPU") or "0"
    return [device for index, device in enumerate(devices) if str(index) == main]


@dataclass(frozen=True)
class Workload:
    profile: Profile
    """With every key holding what the server will use."""
    build: Build | None
    model: Path
    load: Load
    hardware: Hardware
    remarks: tuple[Finding, ...]
    from_file: bool

    def holding(self, load: Load) -> Self:
        return replace(self, load=load)

    def estimate(self) -> Estimate:
        outcome = estimate(self.load, self.hardware)
        return outcome.replace(remarks=(*outcome.remarks, *self.remarks))

    def estimate_alone(self) -> Estimate:
        return estimate(self.load.alone(), self.hardware)

    @property
    def left_to_server(self) -> frozenset[Choice]:
        """What llama.cpp will choose by itself at launch, should the defaults not fit."""
        profile, setup = self.profile, self.load.setup
        own_fit = value_of(profile, "-fit", "--fit", variable="LLAMA_ARG_FIT") or "on"
        if not setup.rules.fits_itself or own_fit in NO or not self.hardware.devices:
            return frozenset()
        settings: set[Choice] = {"context"} if profile.context is None else set()
        split_given = any(setup.tensor_split) and len(self.hardware.devices) > 1
        placed = split_given or setup.overrides or setup.cpu_moe_layers
        if profile.gpu_layers in (None, "auto", -1) and not placed:
            settings |= {"gpu_layers", "tensor_split", "cpu_moe_layers"}
        return frozenset(settings)


def workload_of(
    profile: Profile, machine: Machine, build: Build | None, *, probe: bool
) -> Workload:
    """With `probe`, the profile's RPC workers are asked for their memory."""
    settled = effective(profile)
    model = model_path(settled)
    if probe and build:
        ask_workers(settled, build)
    hardware, remarks = hardware_of(settled, machine, build)
    count = len(hardware.devices)
    if count and any(settled.tensor_split[count:]):
        message = (
            f"The split has {len(settled.tensor_split)} shares for {counted(count, 'device')}."
        )
        remarks.append(warning("split-too-long", message, "llama.cpp ignores the last ones."))
    load = load_of(settled, hardware.devices, rules_of(build))
    return Workload(settled, build, model, load, hardware, tuple(remarks), machine.from_file)
