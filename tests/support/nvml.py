"""Cards for the real pynvml binding to find: a stand-in driver library, steered from a test.

    driver = nvml("two-cards")               # the fixture: this process and its children see it
    driver.set(0, utilisation=97, processes={pid: 9000})
    driver.fail("PowerUsage", card=1)        # NOT_SUPPORTED, unless another code is given
    driver.xid(0, 43)

A call is named as in NVML, less its `nvmlDeviceGet`, `nvmlSystemGet` or `nvml`. Every change
reaches processes that are already running.
"""

import ctypes
import dataclasses
import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pynvml

from support.lab import program
from support.machines import machine_file
from support.once import made_once

LIBRARY = "libnvidia-ml.so.1"
_MIB = 2**20
_HANG = -1
_SYSTEM = 0
_UNKNOWN_BYTES = 2**64 - 1


@dataclass
class Card:
    """None is a value that the card does not report."""

    name: str
    uuid: str
    compute_capability: str
    memory_mib: int | None
    free_mib: int | None = None
    reserved_mib: int = 0
    bus_width: int | None = 192
    memory_clock_mhz: int | None = 7501
    cores: int | None = None
    pcie_generation: int | None = None
    lanes: int | None = None
    most_lanes: int | None = None
    traffic_kib: tuple[int, int] | None = None
    """Received and sent, each second."""
    utilisation: int | None = 0
    temperature: int | None = 40
    power_w: float | None = 15
    power_limit_w: float | None = 180
    energy_j: float | None = 0
    throttle_reasons: int | None = 0
    processes: dict[int, int | None] = field(default_factory=dict)
    """MiB held, by process id."""
    drawing: dict[int, int | None] = field(default_factory=dict)
    """Likewise for graphics, such as a desktop's."""
    mig: list[dict] | None = None
    """MIG instances, each with a name, a uuid and memory_mib. [] is MIG on, with none made."""

    def answers(self):
        return {
            "Handle": "",
            "RegisterEvents": "",
            "Name": self.name,
            "UUID": self.uuid,
            "CudaComputeCapability": self.compute_capability,
            "MemoryBusWidth": self.bus_width,
            "MaxClockInfo": self.memory_clock_mhz,
            "NumGpuCores": self.cores,
            "MaxPcieLinkGeneration": self.pcie_generation,
            "CurrPcieLinkWidth": self.lanes,
            "MaxPcieLinkWidth": self.most_lanes,
            "PcieThroughput": self.traffic_kib and "{} {}".format(*self.traffic_kib),
            "UtilizationRates": None if self.mig is not None else self.utilisation,
            "Temperature": self.temperature,
            "TemperatureV": self.temperature,
            "PowerUsage": _thousandths(self.power_w),
            "EnforcedPowerLimit": _thousandths(self.power_limit_w),
            "PowerManagementLimit": _thousandths(self.power_limit_w),
            "TotalEnergyConsumption": _thousandths(self.energy_j),
            "CurrentClocksEventReasons": self.throttle_reasons,
            "CurrentClocksThrottleReasons": self.throttle_reasons,
            "ComputeRunningProcesses": _held(self.processes),
            "GraphicsRunningProcesses": _held(self.drawing),
            "MigMode": None if self.mig is None else "1 1",
            "MaxMigDeviceCount": 0 if self.mig is None else 7,
            **self._memory(),
        }

    def _memory(self):
        if self.memory_mib is None:
            return {"MemoryInfo": None, "MemoryInfo_v2": None}
        total, reserved = self.memory_mib * _MIB, self.reserved_mib * _MIB
        free = total - reserved if self.free_mib is None else self.free_mib * _MIB
        return {
            "MemoryInfo": f"{total} {free} {total - free}",
            "MemoryInfo_v2": f"{total} {reserved} {free} {total - free - reserved}",
        }


def _held(processes):
    return " ".join(
        f"{pid} {_UNKNOWN_BYTES if mib is None else mib * _MIB}" for pid, mib in processes.items()
    )


def _thousandths(value):
    return None if value is None else round(value * 1000)


class Driver:
    """A copy of the library in `folder`, and the answers that it gives."""

    def __init__(self, folder):
        self.folder = folder
        self._xids = []
        shutil.copy(_compiled(), folder / LIBRARY)
        self.load("no-gpu")

    @property
    def env(self):
        """What a process needs in its environment to find this library first."""
        folders = [str(self.folder), os.environ.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}

    def install(self, monkeypatch):
        monkeypatch.setenv("LD_LIBRARY_PATH", self.env["LD_LIBRARY_PATH"])
        # The loader read that variable at start-up, so this process loads the library by path.
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self.folder / LIBRARY)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def load(self, machine):
        """Take the cards and the driver of a machine file: a sample's name, a path or a dict."""
        if not isinstance(machine, dict):
            path = machine_file(machine) if isinstance(machine, str) else machine
            machine = json.loads(path.read_text())
        known = {each.name for each in dataclasses.fields(Card)}
        self.cards = [
            Card(**{key: gpu[key] for key in known & set(gpu)}) for gpu in machine["gpus"]
        ]
        self._driver = machine["driver"]
        self._failures = {}
        if any(each["cause"] == "driver-mismatch" for each in machine.get("problems", ())):
            self._failures["Init", None] = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        elif self._driver is None:
            self._failures["Init", None] = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        self._write()

    def set(self, card, **values):
        """Change fields of one Card."""
        self.cards[card] = dataclasses.replace(self.cards[card], **values)
        self._write()

    def fail(self, call, code=pynvml.NVML_ERROR_NOT_SUPPORTED, card=None):
        """Make a call ("*" for all) return an error, on one card or everywhere."""
        if call not in {"*", *(name for name, _ in self._answers())}:
            raise ValueError(f"The stand-in has no call named {call}")
        self._failures[call, card] = code
        self._write()

    def hang(self, call, card=None):
        """Make a call block until `heal`."""
        self.fail(call, _HANG, card)

    def lose(self, card):
        """The card falls off the bus."""
        self.fail("*", pynvml.NVML_ERROR_GPU_IS_LOST, card)

    def heal(self):
        self._failures.clear()
        self._write()

    def xid(self, card, number):
        self._xids.append(f"{card + 1} {number}")
        self._write()

    def _answers(self):
        driver = self._driver or {}
        major, minor = (driver.get("cuda") or "0.0").split(".")[:2]
        cuda = int(major) * 1000 + int(minor) * 10 or None
        system = {
            "Init": "",
            "DriverVersion": driver.get("version"),
            "CudaDriverVersion": cuda,
            "CudaDriverVersion_v2": cuda,
            "Count": len(self.cards),
            "EventSetCreate": len(self._xids),
            "EventSetWait": "",
        }
        answers = {(call, _SYSTEM): values for call, values in system.items()}
        for handle, card in self._devices():
            own = {"Index": handle % 1000 - 1, "PciInfo": handle % 1000, **card.answers()}
            answers |= {(call, handle): values for call, values in own.items()}
            answers[card.uuid, _SYSTEM] = handle
        return answers

    def _devices(self):
        for handle, card in enumerate(self.cards, 1):
            yield handle, card
            for place, instance in enumerate(card.mig or (), 1):
                values = {"mig": None, "free_mib": None, "utilisation": None, **instance}
                yield handle + 1000 * place, dataclasses.replace(card, **values)

    def _status(self, call, handle, values):
        card = None if handle == _SYSTEM else handle % 1000 - 1
        for (name, place), code in self._failures.items():
            if name in ("*", call, call.removesuffix("_v2")) and place in (None, card):
                return code
        return pynvml.NVML_ERROR_NOT_SUPPORTED if values is None else pynvml.NVML_SUCCESS

    def _write(self):
        lines = [
            f"{call}@{handle} {self._status(call, handle, values)} {values}\n"
            for (call, handle), values in self._answers().items()
        ]
        lines += [f"Xid@{place} 0 {xid}\n" for place, xid in enumerate(self._xids)]
        draft = self.folder / "answers.draft"
        draft.write_text("".join(lines), errors="surrogateescape")
        draft.replace(self.folder / "answers")


def _compiled():
    source = Path(__file__).with_name("nvml_stand_in.c")

    def compile_into(folder):
        # No soname: once loaded, it must not answer a later request for the library by name.
        command = [program("gcc"), "-shared", "-fPIC", "-o", folder / LIBRARY, source, "-ldl"]
        subprocess.run(command, check=True)

    return made_once("nvml", [source], compile_into) / LIBRARY
