"""run, ps, stop, logs, monitor and runs, and the servers outliving whoever started them."""

import contextlib
import json
import signal
import sys

import pexpect
import pytest

from llamakiln.profiles.profile import Profile
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.launch import spare_port
from llamakiln.store.adopt import adopt
from support import miniature
from support.lab import model_file
from support.launches import save_profile
from support.serving import kept_busy, miniature_launch, running

SHOW_CURSOR, LEAVE_ALTERNATE_SCREEN = "\x1b[?25h", "\x1b[?1049l"


@pytest.fixture
def profile(tmp_path):
    adopt(miniature.ready_server(tmp_path / "build"), "b1")
    return save_profile("chat", Profile(model=str(model_file()), port=spare_port()))


@contextlib.contextmanager
def in_terminal(*arguments):
    argv = ["TERM=xterm-256color", sys.executable, "-m", "llamakiln", *arguments]
    with pexpect.spawn("env", argv, encoding="utf-8", timeout=120, dimensions=(24, 80)) as child:
        yield child


def test_the_life_of_a_detached_server(kiln, profile):
    dry = json.loads(kiln("run", "chat", "--dry-run", "--json").stdout)
    assert str(profile.port) in dry["argv"]
    assert isinstance(dry["env"], dict)
    assert servers.list_servers(ended=True) == []

    kiln("run", "chat", "--detach")
    [listed] = json.loads(kiln("ps", "--json").stdout)
    server = get_server("chat")
    assert [listed[key] for key in ("profile", "pid", "url", "state")] == [
        "chat",
        server.pid,
        server.url,
        "ready",
    ]

    with kept_busy(servers.client_for(server)):
        lines = kiln("monitor", server.url, "--json", "--samples", 6).stdout.splitlines()
    samples = [json.loads(line) for line in lines]
    assert all({"time", "state", "generation_tps", "prompt_tps"} <= set(each) for each in samples)
    assert any(each["state"] == "busy" and each["generation_tps"] for each in samples)
    assert "first token after" in kiln("monitor", "chat", "--test").stderr

    assert "Stopped chat" in kiln("stop", "chat").stdout
    assert kiln("logs", "chat", "-n", 1).stdout == "llamakiln: llama-server was stopped\n"
    [run] = json.loads(kiln("runs", "--json").stdout)
    assert (run["build"], run["ending"], run["generation_tps"] > 0) == ("b1", "stopped", True)


@pytest.mark.parametrize("command", ["stop", "logs", "monitor", "runs"])
def test_an_unknown_profile_is_wrong_usage(kiln, command):
    assert "chatt" in kiln(command, "chatt", status=2).stderr


@pytest.mark.parametrize(("ending", "left"), [(signal.SIGINT, 0), (signal.SIGHUP, 1)])
def test_ctrl_c_stops_a_foreground_server_and_a_lost_connection_does_not(profile, ending, left):
    with in_terminal("run", "chat") as child:
        child.expect("Ctrl.C")
        child.kill(ending)
        child.expect(pexpect.EOF)
    assert len(servers.list_servers()) == left


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_of_the_plain_view(tmp_path, ending):
    with running(miniature_launch(tmp_path)), in_terminal("monitor", "glimmer") as child:
        child.expect("generation")
        child.kill(ending)
        child.expect_exact(SHOW_CURSOR)


def test_the_app_finds_its_server_again_after_being_killed(tmp_path):
    with running(miniature_launch(tmp_path)) as server:
        for ending in (signal.SIGKILL, signal.SIGTERM):
            with in_terminal() as app:
                app.expect("Monitor")
                app.send("5")
                app.expect_exact(server.url)
                app.kill(ending)
                app.expect(pexpect.EOF)
        assert LEAVE_ALTERNATE_SCREEN in app.before
        assert servers.refresh(server).pid == server.pid
