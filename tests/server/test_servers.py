"""The real supervisor, over the miniature server and over shell scripts."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from llamakiln.findings import BadInput, Cancelled, KilnError, Refused
from llamakiln.monitor.endpoints import other_endpoints
from llamakiln.server import history, servers
from llamakiln.server.history import get_server, server_folder
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.server.supervisor.records import RestartPolicy
from support.serving import eventually, generate, miniature_launch, running, script_launch

FORMATS = Path(__file__).parents[1] / "data/formats"
# One child stays in the group, one leaves the session, and none of them heeds SIGTERM.
FAMILY = "trap '' TERM; sleep 600 & setsid sleep 600 & echo started; wait"


def alive_in(home):
    """Every process that inherited this test's home, but the test itself."""
    found = []
    for process in psutil.process_iter(["environ"]):
        ours = (process.info["environ"] or {}).get("LLAMAKILN_HOME") == str(home)
        if ours and process.pid != os.getpid() and ProcessId.of(process.pid):
            found.append(process)
    return found


def test_a_run_is_listed_stopped_and_summarised(tmp_path, home):
    with running(miniature_launch(tmp_path)) as server:
        assert servers.list_servers() == [server]
        generate(servers.client_for(server), 40)
    assert servers.list_servers() == []
    assert not alive_in(home)
    [run] = history.runs("glimmer")
    assert (run.ending, run.requests, run.generated_tokens) == ("stopped", 1, 40)
    assert run.generation_tps > 0
    assert run.peak_host_bytes > 0
    assert get_server("glimmer").log.stat().st_mode & 0o077 == 0


def test_a_second_start_and_a_busy_port_are_refused(tmp_path):
    launch = miniature_launch(tmp_path)
    with running(launch) as server:
        for second, cause in (
            (launch, "already-running"),
            (launch.replace(profile="b"), "port-in-use"),
        ):
            with pytest.raises(Refused) as refusal:
                servers.start(second)
            assert refusal.value.finding.cause == cause
        assert servers.refresh(server).pid == server.pid


def test_of_two_starts_at_once_exactly_one_wins(tmp_path):
    launch, outcomes = miniature_launch(tmp_path), []

    def start():
        try:
            outcomes.append(servers.start(launch).state)
        except Refused:
            outcomes.append("refused")

    threads = [threading.Thread(target=start) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert outcomes.count("refused") == 1
    servers.stop_named("glimmer")


def test_a_failed_start_is_explained_and_never_restarted(tmp_path):
    server = servers.start(miniature_launch(tmp_path, "out-of-memory", restart=True))
    with pytest.raises(Refused) as refusal:
        servers.wait_ready(server)
    assert refusal.value.finding.cause == "gpu-out-of-memory"
    assert refusal.value.log == server.log
    [run] = history.runs()
    assert (run.ending, run.status, run.error.cause) == ("failed-to-start", 1, "gpu-out-of-memory")


def test_a_program_that_cannot_be_run_is_a_failure_like_any_other(tmp_path):
    launch = script_launch(tmp_path, "").replace(program=tmp_path / "gone")
    with pytest.raises(Refused) as refusal:
        servers.wait_ready(servers.start(launch))
    assert "gone" in refusal.value.log.read_text()


def test_waiting_ends_by_cancellation_or_time_and_leaves_nothing(tmp_path, home):
    launch, cancel = miniature_launch(tmp_path, "never-ready"), threading.Event()
    cancel.set()
    with pytest.raises(Cancelled):
        servers.wait_ready(servers.start(launch), cancel=cancel)
    with pytest.raises(Refused, match="not ready after"):
        servers.wait_ready(servers.start(launch), timeout=0.1)
    assert not alive_in(home)


def test_stopping_turns_firm_and_takes_the_whole_tree(tmp_path, home):
    server = servers.start(script_launch(tmp_path, FAMILY), grace=0.3)
    eventually(lambda: "started" in server.log.read_text())
    assert servers.stop(server).run.status == -signal.SIGKILL
    assert not alive_in(home)


def test_a_paused_server_still_stops_gracefully(tmp_path):
    with running(miniature_launch(tmp_path)) as server:
        os.kill(server.pid, signal.SIGSTOP)
        assert servers.stop(server).run.status != -signal.SIGKILL


def test_a_server_ended_from_outside_is_not_restarted(tmp_path):
    with running(miniature_launch(tmp_path, restart=True)) as server:
        os.kill(server.pid, signal.SIGTERM)
        assert servers.wait_ended(server, 60).run.ending == "exited"


def test_stopping_during_the_back_off_ends_the_loop(tmp_path):
    launch = miniature_launch(tmp_path, restart=True)
    with running(launch, restarts=RestartPolicy(delays=(600,))) as server:
        os.kill(server.pid, signal.SIGKILL)
        eventually(lambda: servers.refresh(server).state == "restarting")
        assert servers.stop(server).state == "stopped"
    assert [run.ending for run in history.runs()] == ["crashed"]


def test_a_supervisor_killed_at_any_moment_orphans_nothing(tmp_path, home):
    chance, launch = random.Random(6), script_launch(tmp_path, FAMILY)
    for _ in range(8):
        server = servers.start(launch)
        time.sleep(chance.choice([0, chance.random() * 0.02, chance.random() * 0.3]))
        os.kill(server.supervisor.pid, signal.SIGKILL)
        assert server.process.wait(60)  # with no help from anybody
        assert server.supervisor.wait(60)
        assert servers.list_servers() == []
        eventually(lambda: not alive_in(home))
    assert [run.ending for run in history.runs()] == ["lost"] * 8


@pytest.mark.parametrize("difference", [{"started": 1}, {"boot": "an earlier boot"}])
def test_a_stale_record_clears_itself_and_spares_whoever_has_its_pid(home, difference):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        stale = vars(ProcessId.of(bystander.pid)) | difference
        record = json.loads((FORMATS / "server-1.json").read_text())
        folder = server_folder("glimmer")
        folder.mkdir(parents=True)
        places = {"folder": str(folder), "history": str(history.history_folder("glimmer"))}
        (folder / "server.json").write_text(
            json.dumps(record | places | {"supervisor": stale, "process": stale})
        )
        assert servers.stop(servers.require_server("glimmer")).run.ending == "lost"
        ProcessId(**stale).send(signal.SIGKILL)
        assert servers.list_servers() == []
        assert bystander.poll() is None
        bystander.kill()
    assert [run.requests for run in history.runs()] == [12]


def test_a_trial_is_not_listed_and_leaves_only_its_log(tmp_path, home):
    with servers.trial_server(miniature_launch(tmp_path), log=tmp_path / "kept.log") as server:
        servers.wait_ready(server)
        assert servers.list_servers(ended=True) == []
        assert server.url not in [target.url for target in other_endpoints()]
    assert "listening" in (tmp_path / "kept.log").read_text()
    assert (history.runs(), server.folder.exists(), alive_in(home)) == ([], False, [])


def test_a_trial_dies_with_its_parent_even_on_sigkill(tmp_path, home):
    code = (
        "import os, sys; from llamakiln.server import launch, servers\n"
        "with servers.trial_server(launch.Launch.model_validate_json(sys.argv[1])) as server:\n"
        "    print(servers.wait_ready(server).folder, flush=True); os.kill(os.getpid(), 9)"
    )
    argv = [sys.executable, "-c", code, miniature_launch(tmp_path).model_dump_json()]
    folder = subprocess.run(argv, capture_output=True, text=True).stdout.strip()
    eventually(lambda: not alive_in(home))
    assert folder
    assert not Path(folder).exists()


def test_secrets_reach_the_server_and_no_file_of_ours(tmp_path, home):
    secrets = tmp_path / "secrets.json"
    secrets.write_text('{"format": 1, "variables": {"HF_TOKEN": "hf_hidden"}}')
    launch = script_launch(tmp_path, 'echo "${#HF_TOKEN} long"', secret_env_file=secrets)
    server = servers.wait_ended(servers.start(launch), 60)
    assert "9 long" in server.log.read_text()
    assert not [path for path in home.rglob("*.json") if "hf_hidden" in path.read_text()]


def test_a_home_that_cannot_be_written_is_a_message(tmp_path, home):
    (home / "state").write_text("not a folder")
    with pytest.raises(KilnError, match="state"):
        servers.start(script_launch(tmp_path, ""))


def test_the_first_format_of_a_run_still_opens():
    folder = history.history_folder("glimmer")
    folder.mkdir(parents=True)
    shutil.copy(FORMATS / "run-1.json", folder)
    (folder / "damaged.json").write_text("{")
    [run] = history.runs()
    assert (run.generation_tps, run.xids[0].code, run.error.cause) == (25, 43, "gpu-kernel-fault")


def test_a_record_from_a_later_release_is_left_alone(tmp_path):
    record = server_folder("glimmer") / "server.json"
    record.parent.mkdir(parents=True)
    record.write_text('{"format": 2}')
    with pytest.raises(BadInput, match="format 2"):
        servers.start(script_launch(tmp_path, ""))
    assert (servers.list_servers(), record.read_text()) == ([], '{"format": 2}')
