"""The cards and their driver, from NVML. A fault costs one field or one card, never the rest."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from llamakiln.cuda.architectures import Capability
from llamakiln.cuda.releases import version_from_number
from llamakiln.findings import Finding, error, warning
from llamakiln.machine.model import Driver, Gpu
from llamakiln.machine.nvml import ask, ask_first, call, nvml_session
from llamakiln.machine.specs import link_gbs, specs_of
from llamakiln.toolbox.text import MIB

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class GpuProbe(NamedTuple):
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    problems: tuple[Finding, ...] = ()


def probe_gpus() -> GpuProbe:
    gpus: list[Gpu] = []
    problems: list[Finding] = []
    try:
        with nvml_session():
            driver = _driver()
            for index in range(call("nvmlDeviceGetCount")):
                try:
                    gpus += _cards_at(index)
                except pynvml.NVMLError as failure:
                    problems.append(_card_fault(index, failure))
    except pynvml.NVMLError as failure:
        return GpuProbe(problems=_driver_fault(failure))
    return GpuProbe(driver, tuple(gpus), tuple(problems))


def _driver() -> Driver:
    number = ask_first(("nvmlSystemGetCudaDriverVersion_v2", "nvmlSystemGetCudaDriverVersion"))
    return Driver(
        version=ask("nvmlSystemGetDriverVersion") or "unknown",
        cuda=version_from_number(number) if number else None,
    )


def _cards_at(index: int) -> list[Gpu]:
    """The card, or its MIG instances, which are what CUDA would see."""
    handle = call("nvmlDeviceGetHandleByIndex", index)
    capability = _unless_lost("nvmlDeviceGetCudaComputeCapability", handle)
    pci = ask("nvmlDeviceGetPciInfo", handle)
    card = Gpu(
        index=index,
        compute_capability=Capability(*capability) if capability and capability[0] else None,
        pci_bus_id=pci.busId if pci else None,
        bandwidth_gbs=_bandwidth(handle),
        cores=ask("nvmlDeviceGetNumGpuCores", handle) or None,
        pcie_gbs=_link(handle),
        **_identity(handle, index),
    )
    return [_instance(card, one) for one in _mig_handles(handle)] or [card]


def _instance(card: Gpu, handle: Any) -> Gpu:
    """It has about the same share of the card's bandwidth and cores as of its memory."""
    instance = card.replace(mig=True, **_identity(handle, card.index))
    if not (instance.memory_mib and card.memory_mib):
        return instance
    share, whole = instance.memory_mib / card.memory_mib, specs_of(card)
    return instance.replace(
        bandwidth_gbs=round(whole.bandwidth_gbs * share), cores=math.ceil(whole.cores * share)
    )


def _unless_lost(function: str, handle: Any) -> Any | None:
    try:
        return call(function, handle)
    except (pynvml.NVMLError, UnicodeDecodeError) as failure:
        if getattr(failure, "value", None) == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _identity(handle: Any, index: int) -> dict[str, Any]:
    memory = _unless_lost("nvmlDeviceGetMemoryInfo", handle)
    return {
        "uuid": _unless_lost("nvmlDeviceGetUUID", handle) or f"unknown-{index}",
        "name": _unless_lost("nvmlDeviceGetName", handle) or "Unnamed NVIDIA card",
        "memory_mib": memory.total // MIB if memory else None,
        "free_mib": memory.free // MIB if memory else None,
    }


def _bandwidth(handle: Any) -> float | None:
    bits = ask("nvmlDeviceGetMemoryBusWidth", handle)
    megahertz = ask("nvmlDeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_MEM)
    transfers_per_cycle = 2
    return round(bits / 8 * megahertz * transfers_per_cycle / 1000) if bits and megahertz else None


def _link(handle: Any) -> float | None:
    """An idle link drops to a lower generation, and a card in a narrow slot claims every lane."""
    generation = ask("nvmlDeviceGetMaxPcieLinkGeneration", handle)
    lanes = ask("nvmlDeviceGetCurrPcieLinkWidth", handle)
    return link_gbs(generation, lanes) if generation and lanes else None


def _mig_handles(handle: Any) -> Iterator[Any]:
    mode = ask("nvmlDeviceGetMigMode", handle)
    if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        for slot in range(ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
            instance = ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
            if instance is not None:
                yield instance


def _card_fault(index: int, failure: pynvml.NVMLError) -> Finding:
    if failure.value == pynvml.NVML_ERROR_GPU_IS_LOST:
        fix = "Reboot. If it happens again, check the card's power cables, slot and cooling."
        return error("gpu-lost", f"GPU {index} has fallen off the bus.", fix, f"NVML: {failure}")
    fix = "See what nvidia-smi says about it."
    return warning("no-gpu-visible", f"GPU {index} cannot be read.", fix, f"NVML: {failure}")


def _driver_fault(failure: pynvml.NVMLError) -> tuple[Finding, ...]:
    evidence = f"NVML: {failure}"
    if failure.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        message = "The NVIDIA driver's library and its loaded kernel module differ in version."
        fix = "Reboot: the driver was probably upgraded since this machine started."
        return (error("driver-mismatch", message, fix, evidence),)
    if failure.value == pynvml.NVML_ERROR_GPU_IS_LOST:
        return (error("gpu-lost", "A card has fallen off the bus.", "Reboot.", evidence),)
    absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    if failure.value not in absent:
        message = "The NVIDIA driver is installed but does not answer."
        return (error("no-gpu-visible", message, "See what nvidia-smi says.", evidence),)
    if _card_on_the_bus():
        fix = "Install or load NVIDIA's driver. In a container, start it with --gpus all."
        message = "There is an NVIDIA card here, but no driver for it is running."
        return (warning("no-gpu-visible", message, fix, evidence),)
    return ()


def _card_on_the_bus() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
