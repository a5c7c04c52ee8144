"""A stop says what happened, whoever owns the server and whatever became of its record."""

import os
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from llamakiln.findings import BadInput, Refused
from llamakiln.server import history, servers
from llamakiln.server.supervisor import identity
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.server.supervisor.records import RECORD, save_server
from support.cli import ask, call
from support.serving import eventually, miniature_launch, running
from support.tui import click_on, opened, until

# Another user, who may read everything and signal nothing.
NOBODY = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search"]
NOBODY += ["--ambient-caps=+dac_read_search"]


def deny_signals_to(patch, server):
    """As the kernel does for another user's processes, which only root could start."""
    kill = os.kill

    def refuse(pid, number):
        if pid in (server.pid, server.supervisor.pid):
            raise PermissionError
        kill(pid, number)

    patch.setattr(os, "kill", refuse)


def fill_the_disk_of(server):
    resource.prlimit(server.supervisor.pid, resource.RLIMIT_FSIZE, (0, 0))


def test_a_real_second_user_is_told_that_it_still_runs(tmp_path):
    if os.geteuid() or subprocess.run([*NOBODY, "true"]).returncode:
        pytest.skip("only root can be two users")
    with running(miniature_launch(tmp_path)) as server:
        command = [*NOBODY, sys.executable, "-m", "llamakiln", "stop", "glimmer"]
        answer = subprocess.run(command, capture_output=True, text=True)
        assert (answer.returncode, answer.stdout) == (1, "")
        assert "belongs to another user" in answer.stderr
        assert server.process.alive


@pytest.mark.parametrize("proc_hides_it", [False, True])
def test_another_users_server_is_refused_and_the_rest_are_stopped(tmp_path, proc_hides_it):
    theirs, mine = miniature_launch(tmp_path), miniature_launch(tmp_path, "slow", name="mine")
    with running(theirs) as server, running(mine), pytest.MonkeyPatch.context() as patch:
        deny_signals_to(patch, server)
        hidden, stat = [server.supervisor.pid] if proc_hides_it else [], identity._stat
        patch.setattr(identity, "_stat", lambda pid: [] if pid in hidden else stat(pid))
        findings = ask("stop", "--all", status=1)["findings"]
        assert [one["cause"] for one in findings] == ["server-not-stopped", "server-stopped"]
        assert [one.profile for one in servers.list_servers()] == ["glimmer"]


async def test_the_app_does_not_quit_as_if_it_had_stopped_it(tmp_path):
    with running(miniature_launch(tmp_path)) as server, pytest.MonkeyPatch.context() as patch:
        deny_signals_to(patch, server)
        async with opened("monitor") as pilot:
            await pilot.press("q")
            await click_on(pilot, "Stop")
            await until(pilot, "belongs to another user")
            assert pilot.app.is_running


def test_a_process_that_outlives_the_stop_is_named(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as stuck, running(miniature_launch(tmp_path)) as server:
        os.kill(server.supervisor.pid, signal.SIGSTOP)  # or it would mend the record
        try:
            save_server(replace(server, process=ProcessId.of(stuck.pid)))
            with pytest.raises(Refused, match=f"Process {stuck.pid} of glimmer has survived"):
                servers.stop(server)
        finally:
            stuck.kill()


@pytest.mark.parametrize("which", ["glimmer", "--all"])
@pytest.mark.parametrize("damage", ["{", None])
def test_a_server_whose_record_is_damaged_is_stopped_all_the_same(tmp_path, which, damage):
    with running(miniature_launch(tmp_path)) as server:
        os.kill(server.supervisor.pid, signal.SIGSTOP)  # or it would mend the record
        (server.folder / RECORD).unlink()
        if damage:
            (server.folder / RECORD).write_text(damage)
        assert "Stopped glimmer" in call("stop", which).stdout
        assert not server.process.alive


def test_a_running_server_mends_its_record_and_an_ended_ones_is_called_damaged(tmp_path):
    with running(miniature_launch(tmp_path)) as server:
        (server.folder / RECORD).write_text("{")
        assert eventually(servers.list_servers, 30)[0].pid == server.pid
    (server.folder / RECORD).write_text("{")
    assert "not running" in call("stop", "glimmer").stdout
    with pytest.raises(BadInput, match="is damaged"):
        servers.require_server("glimmer")


def test_a_stop_on_a_full_disk_is_filed_as_a_stop_and_only_that_once(tmp_path):
    launch = miniature_launch(tmp_path)
    with running(launch) as server:
        fill_the_disk_of(server)
        assert ask("stop", "glimmer")["stopped"][0]["ending"] == "stopped"
    with running(launch) as server:
        os.kill(server.supervisor.pid, signal.SIGKILL)
        assert server.supervisor.wait(60)
    assert [run.ending for run in history.runs()] == ["lost", "stopped"]


def test_a_crash_on_a_full_disk_is_filed_as_a_crash(tmp_path):
    with running(miniature_launch(tmp_path)) as server:
        fill_the_disk_of(server)
        os.kill(server.pid, signal.SIGSEGV)
        assert servers.wait_ended(server, 60).state == "failed"
    assert [(run.ending, run.status) for run in history.runs()] == [("crashed", -signal.SIGSEGV)]


def test_a_supervisor_that_had_to_be_killed_was_still_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "GRACE_SECONDS", 0)
    monkeypatch.setattr(servers, "_WINDING_UP_SECONDS", 2)
    with running(miniature_launch(tmp_path, "ignore-stop"), grace=600) as server:
        assert servers.stop(server).run.ending == "stopped"
