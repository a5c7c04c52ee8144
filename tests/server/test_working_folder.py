"""Launching from a folder that has been deleted, or cannot be entered."""

import json
import os
import subprocess
import sys

import pytest

from llamakiln.findings import Refused
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.supervisor.records import RestartPolicy
from support.builds import stored
from support.failing import saved_profile
from support.serving import miniature_launch, running

# Root would enter any folder.
_POWERS = "-dac_override,-dac_read_search"
HUMBLED = ["setpriv", f"--bounding-set={_POWERS}", f"--inh-caps={_POWERS}"]
SPOILERS = {"file-missing": 'rmdir "$PWD"', "file-unreadable": 'chmod 0 "$PWD"'}


@pytest.fixture
def run_from(tmp_path):
    """Runs `run chat` in a new folder, after a shell command there."""
    folder, humbled = tmp_path / "here", [] if os.geteuid() else HUMBLED
    folder.mkdir()
    stored("b")
    if subprocess.run([*humbled, "true"]).returncode:
        pytest.skip("root cannot give up its powers here")

    def run(spoiler):
        kiln = [sys.executable, "-m", "llamakiln", "run", "chat", "--detach", "--json"]
        command = [*humbled, "sh", "-c", f'{spoiler} && exec "$@"', "sh", *kiln]
        return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)

    yield run
    servers.stop_named(None)
    if folder.exists():
        folder.chmod(0o700)


@pytest.mark.parametrize("spoiler", SPOILERS.values())
def test_a_profile_that_needs_no_folder_starts(run_from, tmp_path, spoiler):
    saved_profile(tmp_path)
    assert run_from(spoiler)["ok"]
    assert get_server("chat").state == "ready"


@pytest.mark.parametrize(("cause", "spoiler"), SPOILERS.items())
def test_a_relative_path_is_refused_by_name(run_from, tmp_path, cause, spoiler):
    saved_profile(tmp_path, args=["--slot-save-path", "slots"])
    (finding,) = run_from(spoiler)["findings"]
    assert finding["cause"] == cause
    assert finding["message"].startswith("The current folder")


def test_a_profiles_own_folder_must_let_it_in(run_from, tmp_path):
    saved_profile(tmp_path, cwd=str(tmp_path / "here"))
    finding = run_from('chmod 0 "$PWD" && cd /')["findings"][0]
    assert finding["message"].endswith("here cannot be entered.")


def test_a_stopped_server_comes_back_although_its_folder_has_gone(tmp_path):
    with running(miniature_launch(tmp_path, cwd=tmp_path / "gone")) as server:
        assert server.launch["cwd"] == "/"


def test_a_restart_that_finds_its_folder_gone_says_so(tmp_path):
    folder = tmp_path / "here"
    folder.mkdir()
    launch = miniature_launch(tmp_path, cwd=folder, restart=True)
    with running(launch, restarts=RestartPolicy(delays=(0,))) as server:
        folder.rmdir()
        os.kill(server.pid, 9)
        last = servers.wait_ended(server, 60).crashes[-1]
    assert last.error.cause == "server-not-started"
    assert str(folder) in last.error.message


def test_a_program_that_has_gone_is_a_known_cause(tmp_path):
    launch = miniature_launch(tmp_path).replace(program=tmp_path / "gone")
    with pytest.raises(Refused, match="gone: No such file") as refusal:
        servers.wait_ready(servers.start(launch))
    assert refusal.value.finding.cause == "server-not-started"
