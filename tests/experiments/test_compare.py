import threading

import pytest

from llamakiln.experiments import records
from llamakiln.experiments.compare import CompareOrders, compare
from llamakiln.experiments.experiment import Status, Watcher
from llamakiln.findings import Cancelled, Refused
from llamakiln.machine.detect import detect_gpus
from llamakiln.server import servers
from support.builds import stored
from support.failing import saved_profile
from support.machines import MACHINES
from support.upstream import answer, quick_request, said


def test_the_table_tells_a_tie_from_a_slowdown_and_a_crash(tmp_path):
    saved_profile(tmp_path)
    for name, fault in (("sound", "none"), ("slow", "slow"), ("dies", "crash")):
        stored(name, fault)
    quick = ("--repeats", 2, "--request", quick_request(tmp_path))
    rows = said("compare", "sound", "sound", "slow", "dies", *quick).splitlines()[2:6]
    assert "200 ±0" in rows[0]
    assert rows[1].endswith("tie")
    assert rows[2].endswith("gen -75%")
    assert rows[3].split()[:3] == ["dies", "✗", "crash"]


def test_the_matrix_grows_across_drivers_and_outlives_its_builds(tmp_path, nvml):
    saved_profile(tmp_path)
    stored("sound")
    versions = set()
    for machine in ("rtx5090", "two-cards", "two-cards"):
        nvml(MACHINES / f"{machine}.json")
        versions.add(detect_gpus().driver.version)
        answer("compare", "--repeats", 1, "--request", quick_request(tmp_path))
    said("builds", "remove", "sound")
    assert sorted(cell["driver"] for cell in answer("compare", "--matrix")["cells"]) == sorted(
        versions
    )
    section = said("report", "chat").partition("### Comparison")[2]
    assert all(version in section for version in versions)
    assert "private" not in section


def test_a_cancel_brings_the_server_back_and_keeps_what_was_measured(tmp_path, capsys):
    saved_profile(tmp_path)
    stored("sound")
    answer("run", "chat", "--detach")
    orders, cancel, loads = CompareOrders(repeats=2, stop_running=True), threading.Event(), []

    def watch(event):
        if isinstance(event, Status) and event.detail == "Loading the model":
            loads.append(servers.list_servers())
            with pytest.raises(Refused, match="Another"):
                compare(orders, detect_gpus(), Watcher())
            if len(loads) == 2:
                cancel.set()

    with pytest.raises(Cancelled):
        compare(orders, detect_gpus(), Watcher(watch, cancel))
    assert loads == [[], []]
    assert [one.state for one in servers.list_servers()] == ["ready"]
    assert records.unfinished() == {"compare": "Compare sound"}
    assert answer("compare", "--resume")["cells"][0]["result"]["trials"] == 2
    assert "Resuming, with 1 trial" in capsys.readouterr().err
    assert answer("compare", "--resume", status=2)["findings"][0]["cause"] == "nothing-to-resume"
