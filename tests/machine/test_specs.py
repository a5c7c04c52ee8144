import json
import mmap
import shutil
from pathlib import Path

import pytest

from llamakiln.machine import read_rate as rates
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import read_machine
from llamakiln.machine.specs import specs_of
from llamakiln.machine.system import probe_system
from support.machines import described_machine, machine_file

CARD = described_machine("two-cards").gpus[0]


def named(name, capability, **more):
    return specs_of(CARD.replace(name=name, compute_capability=capability, **more))


@pytest.mark.parametrize(
    ("name", "capability", "bandwidth", "cores", "link"),
    [
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "8.9", 672, 8448, 31.5),
        ("NVIDIA GeForce RTX 4070 Ti", "8.9", 504, 7680, 31.5),
        ("NVIDIA GeForce RTX 4060 Ti", "8.9", 288, 4352, 15.8),
        ("Quadro RTX 4000", "7.5", 416, 2304, 15.8),
        ("NVIDIA RTX 4000 Ada Generation", "8.9", 360, 6144, 31.5),
        ("NVIDIA RTX PRO 4000 Blackwell", "12.0", 672, 8960, 63),
        ("NVIDIA A100-SXM4-80GB", "8.0", 1940, 6912, 31.5),
        ("Tesla P40", "6.1", 347, 3840, 15.8),
    ],
)
def test_a_card_is_known_by_its_name(name, capability, bandwidth, cores, link):
    specs = named(name, capability)
    assert (specs.bandwidth_gbs, specs.cores, specs.pcie_gbs) == (bandwidth, cores, link)


def test_an_unlisted_card_is_judged_by_its_size_and_age():
    assert named("Future 48GB", "13.0", memory_mib=49152) > named("RTX 3090 Ti", "8.6")
    assert named("RTX 4090 Laptop GPU", "8.9").cores < named("RTX 4090", "8.9").cores / 2
    assert named("?", None, memory_mib=0).cores > 0


def test_the_machine_file_outranks_the_name(tmp_path):
    data = json.loads(machine_file("two-cards").read_text())
    data["gpus"][0] |= {"bandwidth_gbs": 5, "cores": 6, "boost_mhz": "7.5", "pcie_gbs": 8}
    data["gpus"][1] |= {"cores": "many", "pcie_gbs": 0, "boost_mhz": "nan"}
    (tmp_path / "m.json").write_text(json.dumps(data))
    given, foreign = map(specs_of, read_machine(tmp_path / "m.json").gpus)
    assert (given.bandwidth_gbs, given.cores, given.boost_mhz, given.pcie_gbs) == (5, 6, 7.5, 8)
    assert foreign == specs_of(described_machine("two-cards").gpus[1])


def test_the_driver_tells_the_cores_and_the_link_that_the_slot_gives(nvml):
    nvml("two-cards").set(1, cores=3000, pcie_generation=3, lanes=4, most_lanes=16)
    silent, told = detect_gpus().gpus
    assert (told.cores, told.pcie_gbs) == (3000, 3.9)
    assert "cores" not in silent.model_dump()


def test_threads_are_worth_having_on_whole_performance_cores(tmp_path, monkeypatch):
    for number in range(12):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{number}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number // 2 if number < 8 else number}\n")
    (tmp_path / "sys/devices/cpu_atom").mkdir()
    (tmp_path / "sys/devices/cpu_atom/cpus").write_text("8-10,11\n")
    for allowed, cores in ((range(12), 4), (range(3), 2), (range(9, 12), 3)):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, allowed=allowed: set(allowed))
        assert probe_system(tmp_path).physical_cores == cores


@pytest.mark.parametrize("busy", [False, True])
def test_the_read_rate_is_measured_once_and_kept_unless_the_machine_was_busy(monkeypatch, busy):
    rates._measured.cache_clear()
    monkeypatch.setattr(rates.psutil, "cpu_percent", lambda _: 100 if busy else 0)
    assert detect_gpus().system.memory_read_gbs is None
    measured = rates.read_rate(probe_system())
    monkeypatch.delattr(mmap, "mmap")
    assert rates.read_rate(probe_system()) == measured > 0
    assert detect_gpus().system.memory_read_gbs == (None if busy else measured)


def test_a_read_rate_of_the_first_format_opens():
    path = rates._path(probe_system())
    path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data" / "formats" / "read-rate-1.json", path)
    assert rates.read_rate(probe_system()) == 31.2
