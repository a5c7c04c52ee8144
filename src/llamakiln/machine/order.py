"""How CUDA numbers the cards, and which of them CUDA_VISIBLE_DEVICES leaves to a program."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llamakiln import paths
from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.cuda.architectures import Capability
from llamakiln.findings import Finding, errors_in, note, warning
from llamakiln.machine.gpus import GpuProbe
from llamakiln.machine.model import Gpu, Machine
from llamakiln.machine.specs import specs_of
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import listed
from llamakiln.values import Value

_DEVICE_ORDER = "CUDA_DEVICE_ORDER"
_ASKING_SECONDS = 10
_MOST_ORDERS = 120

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


class Order(NamedTuple):
    gpus: list[Gpu]
    guessed: bool


class _Answer(Value):
    format: int = 1
    uuids: tuple[str, ...]


def cuda_order(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> Order:
    """The cards as CUDA numbers them. It puts unlike cards fastest first, by a rule of its own."""
    by_bus = sorted(gpus, key=lambda gpu: (gpu.pci_bus_id or "", gpu.index))
    if environ.get(_DEVICE_ORDER) == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) < 2:
        return Order(by_bus, guessed=False)
    if all(gpu.cuda_index is not None for gpu in gpus):
        return Order(sorted(gpus, key=lambda gpu: gpu.cuda_index or 0), guessed=False)
    return Order(sorted(by_bus, key=_likely_speed, reverse=True), guessed=True)


def _likely_speed(gpu: Gpu) -> tuple[float, Capability]:
    return specs_of(gpu).bandwidth_gbs, gpu.compute_capability or Capability(0, 0)


def visible_to(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> Order:
    """The cards that a program with this environment sees, from its CUDA0 on."""
    order = cuda_order(gpus, environ)
    setting = environ.get(VISIBLE_DEVICES)
    if setting is None:
        return order
    numbered = any(entry.strip().isdecimal() for entry in setting.split(","))
    return Order(selected(setting, order.gpus), order.guessed and numbered)


def possible_orders(machine: Machine) -> Iterator[Machine]:
    """The machine in each order that CUDA might have, where CUDA has not said."""
    order = cuda_order(machine.gpus, {})
    if not order.guessed:
        return
    # Rotations come first, so that every card leads even where there are too many to try.
    rotations = (order.gpus[at:] + order.gpus[:at] for at in range(len(order.gpus)))
    every = itertools.chain(rotations, itertools.permutations(order.gpus))
    for gpus in itertools.islice(every, 1, _MOST_ORDERS):
        yield machine.replace(gpus=_numbered(machine.gpus, [gpu.uuid for gpu in gpus]))


def whatever_the_order(
    machine: Machine, check: Callable[[Machine], Sequence[Finding]]
) -> list[Finding]:
    """A check's findings. Errors that another order of the cards would avoid are only warnings."""
    findings = list(check(machine))
    if not errors_in(findings) or all(errors_in(check(one)) for one in possible_orders(machine)):
        return findings
    return [*(finding.as_warning() for finding in findings), order_assumed(machine)]


def order_assumed(machine: Machine) -> Finding:
    first = cuda_order(machine.gpus, {}).gpus[0].short_name
    message = f"CUDA could not be asked how it numbers the cards; {first} is taken to be its first."
    return note("card-order-assumed", message, "Name the cards in gpus to be sure.")


def as_cuda_sees(probe: GpuProbe, environ: Mapping[str, str]) -> GpuProbe:
    """With each card's number in CUDA, and whether this environment hides it."""
    gpus = probe.gpus
    if cuda_order(gpus, {}).guessed and (uuids := _ask_cuda(probe, environ)):
        gpus = _numbered(gpus, uuids)
    seen = visible_to(gpus, environ)
    hidden = [gpu.label for gpu in gpus if gpu not in seen.gpus]
    if not hidden:
        return probe._replace(gpus=gpus)
    message = f"{VISIBLE_DEVICES}={environ[VISIBLE_DEVICES]!r} hides {listed(hidden)}."
    if not seen.gpus:
        finding = warning("no-gpu-visible", message, f"Run: unset {VISIBLE_DEVICES}")
    elif seen.guessed:
        message += " That is a guess: CUDA numbers unlike cards by their speed."
        finding = warning("gpu-hidden", message, "Name the cards in it by UUID.")
    else:
        finding = note("gpu-hidden", message)
    gpus = tuple(gpu.replace(visible=gpu in seen.gpus) for gpu in gpus)
    return GpuProbe(probe.driver, gpus, (*probe.problems, finding))


def _numbered(gpus: Sequence[Gpu], uuids: Sequence[str]) -> tuple[Gpu, ...]:
    return tuple(gpu.replace(cuda_index=uuids.index(gpu.uuid)) for gpu in gpus)


def _ask_cuda(probe: GpuProbe, environ: Mapping[str, str]) -> tuple[str, ...] | None:
    """Once for each driver and set of cards, because starting CUDA can take seconds."""
    present = sorted((gpu.uuid, gpu.pci_bus_id) for gpu in probe.gpus)
    cache = paths.cache_dir() / "cuda-order" / f"{short_hash(probe.driver, present)}.json"
    known = try_read(cache, _Answer)
    if known:
        uuids = known.uuids
    else:
        plain_environ = {
            k: v for k, v in environ.items() if k not in (VISIBLE_DEVICES, _DEVICE_ORDER)
        }
        command = [sys.executable, "-ISc", _LIST_CUDA_ORDER]
        uuids = tuple(run(command, timeout=_ASKING_SECONDS, env=plain_environ).stdout.split())
    if sorted(uuids) != [uuid for uuid, _ in present]:
        return None
    if not known:
        try_write(cache, _Answer(uuids=uuids))
    return uuids
