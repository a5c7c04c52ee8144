"""Which cards CUDA_VISIBLE_DEVICES leaves to a program."""

import sys
from collections.abc import Mapping, Sequence

from llamakiln.cuda.architectures import Capability
from llamakiln.findings import note, warning
from llamakiln.machine.gpus import GpuProbe
from llamakiln.machine.model import Gpu
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import listed

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"

# In a process of its own, because CUDA reads the variable once and cannot be unloaded.
_LIST_CUDA_ORDER = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_char * 16)()
if cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    for ordinal in range(count.value):
        cuda.cuDeviceGetUuid(raw, ordinal)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


def selected(setting: str, cuda_order: Sequence[Gpu]) -> list[Gpu]:
    """The cards that a value of the variable names. The first invalid entry ends the list."""
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if entry.isascii() and entry.isdecimal():
            matches = list(cuda_order[int(entry) : int(entry) + 1])
        else:
            matches = [gpu for gpu in cuda_order if gpu.uuid.startswith(entry)]
        if len(matches) != 1 or not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        chosen += matches
    return chosen


def with_visibility(cards: GpuProbe, environ: Mapping[str, str]) -> GpuProbe:
    setting = environ.get(VISIBLE_DEVICES)
    if setting is None or not cards.gpus:
        return cards
    order, certain = _cuda_order(cards.gpus, setting, environ)
    visible = selected(setting, order)
    hidden = [gpu.label for gpu in cards.gpus if gpu not in visible]
    if not hidden:
        return cards
    message = f"{VISIBLE_DEVICES}={setting!r} hides {listed(hidden)}."
    if not visible:
        finding = warning("no-gpu-visible", message, f"Run: unset {VISIBLE_DEVICES}")
    elif certain:
        finding = note("gpu-hidden", message)
    else:
        message += " That is a guess: CUDA numbers unlike cards by their speed."
        finding = warning("gpu-hidden", message, "Name the cards in it by UUID.")
    gpus = tuple(gpu.replace(visible=gpu in visible) for gpu in cards.gpus)
    return GpuProbe(cards.driver, gpus, (*cards.problems, finding))


def _cuda_order(
    gpus: Sequence[Gpu], setting: str, environ: Mapping[str, str]
) -> tuple[Sequence[Gpu], bool]:
    """The cards as CUDA numbers them, and whether that is certain."""
    by_bus = sorted(gpus, key=lambda gpu: (gpu.pci_bus_id or "", gpu.index))
    numbered = any(entry.strip().isdecimal() for entry in setting.split(","))
    alike = len({gpu.name for gpu in gpus}) == 1
    if not numbered or alike or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return by_bus, True
    unrestricted = {name: value for name, value in environ.items() if name != VISIBLE_DEVICES}
    answer = run([sys.executable, "-ISc", _LIST_CUDA_ORDER], timeout=3, env=unrestricted)
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    if sorted(answer.stdout.split()) == sorted(by_uuid):
        return [by_uuid[uuid] for uuid in answer.stdout.split()], True
    fastest = max(by_bus, key=lambda gpu: gpu.compute_capability or Capability(0, 0))
    return [fastest, *(gpu for gpu in by_bus if gpu is not fastest)], False
