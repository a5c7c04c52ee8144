"""Work under way keeps its builds, also at the moments when nothing runs from them."""

import subprocess
import sys
import threading

import pytest

from llamakiln.experiments.bisect.commits import bisect_choices
from llamakiln.experiments.bisect.judging import BisectOrders
from llamakiln.experiments.bisect.procedure import bisect
from llamakiln.experiments.compare import CompareOrders, compare
from llamakiln.experiments.experiment import Status, Watcher
from llamakiln.experiments.tune.procedure import TuneOrders, tune
from llamakiln.experiments.upgrade import UpgradeOrders, upgrade, upgrade_choices
from llamakiln.findings import BadInput, Cancelled, Refused
from llamakiln.housekeeping.removing import plan_pruning, prune, remove, running_users
from llamakiln.machine.detect import detect, detect_gpus
from llamakiln.store import builds
from llamakiln.store.archive import export_build
from llamakiln.verify.verification import verify
from support.building import build
from support.builds import stored
from support.cli import call
from support.failing import saved_profile
from support.upstream import CODE, upstream


def refusals():
    """By build, why even force does not remove it. Any other is removed."""
    found = {}
    for name in builds.build_names():
        try:
            remove(name, force=True)
        except Refused as refusal:
            found[name] = refusal.finding.message.partition(" is in use by ")[2]
    return found


def refusals_during(experiment, orders):
    """Just before its first server starts."""
    cancel, found = threading.Event(), {}

    def watch(event):
        if isinstance(event, Status) and event.detail == "Loading the model":
            assert prune(plan_pruning(keep=0), keep=0).removed.keys() <= {"idle"}
            found.update(refusals())
            cancel.set()

    with pytest.raises(Cancelled):
        experiment(orders, detect(), Watcher(watch, cancel))
    assert not running_users()
    return found


def test_a_comparison_keeps_its_builds_and_those_of_the_servers_it_stopped(tmp_path):
    saved_profile(tmp_path)
    stored("a"), stored("b"), stored("serving"), stored("idle")
    call("run", "chat", "--detach", "--build", "serving")
    found, cancel = {}, threading.Event()

    def watch(event):
        if isinstance(event, Status) and event.detail == "Loading the model":
            found.update(refusals())
            cancel.set()

    with pytest.raises(Cancelled):
        compare(
            CompareOrders(builds=("a", "b"), stop_running=True),
            detect_gpus(),
            Watcher(watch, cancel),
        )
    assert found == {
        "a": "the compare under way.",
        "b": "the compare under way.",
        "serving": "the server chat, stopped for a trial.",
    }
    assert refusals() == {"serving": "the running server chat."}


def test_a_tuning_keeps_its_build(tmp_path):
    saved_profile(tmp_path)
    stored("a"), stored("b"), stored("idle")
    found = refusals_during(tune, TuneOrders(profile="chat", build="b"))
    assert found == {"b": "the tune under way."}


def test_an_upgrade_and_a_bisect_keep_both_their_builds(tmp_path):
    upstream(tmp_path / "llama.cpp", (CODE, None))
    build(tmp_path / "llama.cpp", "old", ref="b1", cpu=True)
    saved_profile(tmp_path)
    stored("idle")
    found = refusals_during(upgrade, UpgradeOrders(choices=upgrade_choices()))
    assert found == dict.fromkeys(["old", "b2-cpu"], "the upgrade under way.")

    ends = {"good": "old", "bad": "b2-cpu"}
    orders = BisectOrders(**ends, profile="chat", choices=bisect_choices(**ends))
    assert refusals_during(bisect, orders) == dict.fromkeys(ends.values(), "the bisect under way.")


def test_verifying_and_exporting_keep_the_build(tmp_path):
    kept, found = stored("b"), set()
    verify(kept, detect_gpus(), on_step=lambda _: found.add(refusals()["b"]))

    class Watching(threading.Event):
        def is_set(self):
            return found.add(refusals()["b"])

    export_build(kept, tmp_path, cancel=Watching())
    assert found == {"the verify under way.", "the export under way."}
    assert refusals() == {}


def test_a_claim_holds_against_the_store_itself_and_dies_with_its_process():
    kept = stored("b")
    code = (
        "from llamakiln.store.builds import claimed, get_build\n"
        "with claimed(get_build('b'), 'compare'):\n"
        "    print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(Refused, match="the compare under way"):
            builds.remove_build("b")
        other.kill()
    builds.remove_build("b")
    with pytest.raises(BadInput, match="no build named b"), builds.claimed(kept, "verify"):
        pass
    assert list(builds.builds_dir().glob(".claim*")) == []
