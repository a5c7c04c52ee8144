import threading

import pynvml
import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.machine import detect as detection
from llamakiln.machine.detect import detect, detect_gpus
from support.machines import described_machine


def causes(machine):
    return [problem.cause for problem in machine.problems]


def test_cards_and_driver_are_read_through_nvml(nvml):
    nvml("two-cards")
    machine, paper = detect_gpus(), described_machine("two-cards")
    facts = {"index", "uuid", "name", "compute_capability", "memory_mib", "free_mib"}
    assert [gpu.model_dump(include=facts) for gpu in machine.gpus] == [
        gpu.model_dump(include=facts) for gpu in paper.gpus
    ]
    assert machine.driver == paper.driver


def test_unified_memory_is_unknown_not_zero(nvml):
    nvml("gb10")
    (gpu,) = detect_gpus().gpus
    assert (gpu.memory_mib, str(gpu.compute_capability)) == (None, "12.1")


@pytest.mark.parametrize("call", ["Name", "UUID", "PciInfo", "MemoryInfo", "MigMode"])
def test_a_field_that_fails_costs_no_card(nvml, call):
    nvml("two-cards").fail(call, pynvml.NVML_ERROR_UNKNOWN, card=0)
    assert [str(gpu.compute_capability) for gpu in detect_gpus().gpus] == ["12.0", "8.6"]


def test_a_lost_card_is_reported_and_the_other_is_kept(nvml):
    nvml("two-cards").lose(0)
    machine = detect_gpus()
    assert ([gpu.index for gpu in machine.gpus], causes(machine)) == ([1], ["gpu-lost"])


def test_a_mismatch_is_a_fault_not_a_machine_without_cards(nvml):
    nvml("driver-mismatch")
    machine = detect()
    assert causes(machine) == ["driver-mismatch"]
    assert not plan(machine, Choices()).ok


def test_a_card_that_hides_its_capability_is_no_reason_for_a_cpu_build(nvml):
    nvml("rtx5090").fail("CudaComputeCapability")
    proposed = plan(detect(), Choices())
    assert (proposed.ok, proposed.backend) == (False, "cuda")


def test_a_driver_that_hangs_is_given_up_on(nvml, monkeypatch):
    driver, before = nvml("two-cards"), set(threading.enumerate())
    driver.hang("Count")
    monkeypatch.setattr(detection, "NVML_SECONDS", 0.2)
    assert causes(detect_gpus()) == ["gpu-hang"]
    driver.heal()
    for abandoned in set(threading.enumerate()) - before:
        abandoned.join()  # or it would shut NVML down under the next test


def test_the_plain_version_call_serves_where_libcuda_is_absent(nvml):
    nvml("two-cards").fail("CudaDriverVersion_v2", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert str(detect_gpus().driver_cuda) == "13.2"


def test_mig_instances_stand_for_their_card(nvml):
    slices = [{"name": "MIG 1g.10gb", "uuid": f"MIG-{n}", "memory_mib": 9856} for n in (1, 2)]
    nvml("rtx5090").set(0, mig=slices)
    found = [(gpu.uuid, gpu.memory_mib, gpu.mig) for gpu in detect_gpus().gpus]
    assert found == [("MIG-1", 9856, True), ("MIG-2", 9856, True)]


@pytest.mark.parametrize(
    ("setting", "visible"),
    [
        ("1", [1]),
        ("1,0", [0, 1]),
        ("GPU-61e5", [1]),
        ("0,7,1", [0]),
        ("", []),
        ("-1", []),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_hides_cards(nvml, monkeypatch, setting, visible):
    nvml("two-cards")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    machine = detect_gpus()
    assert [gpu.index for gpu in machine.visible_gpus] == visible
    assert len(machine.gpus) == 2
    assert bool(machine.problems) == (len(visible) < 2)


def test_cudas_own_order_is_called_a_guess_when_cuda_cannot_be_asked(nvml, monkeypatch):
    nvml("pascal-and-blackwell")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    machine = detect_gpus()
    assert [str(gpu.compute_capability) for gpu in machine.visible_gpus] == ["12.0"]
    assert "guess" in machine.problems[0].message
