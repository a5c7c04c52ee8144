"""What the release offered, from its own output, is still offered."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from llamakiln.server.launch import spare_port
from support.cli import ask, call
from support.lab import model_file, ready_server
from support.machines import machine_file
from support.models import sample_model
from support.released import offered

ROOT = Path(__file__).parents[2]
RELEASE = "7aeade7"


def test_every_flag_status_key_and_cause_of_the_release_remains(tmp_path):
    released = json.loads((ROOT / f"tests/data/released/{RELEASE}.json").read_text())
    sample_model(tmp_path, "llama", "model.gguf")
    now = offered(tmp_path, machine_file("two-cards"))
    lost = {
        name: gone
        for part, entries in released.items()
        for name, words in entries.items()
        if (gone := set(words) - set(now[part][name]))
    }
    assert lost == {}


def test_a_server_that_the_release_started_is_seen_and_stopped(tmp_path):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "src"], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-xC", tmp_path], input=archive.stdout, check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "src")}
    for words in (
        ("builds", "adopt", ready_server(), "--name", "old"),
        ("profile", "new", "chat", "--model", model_file(), "--port", spare_port()),
        ("profile", "set", "chat", "context=512", "build=old"),
        ("profile", "key", "chat"),
        ("run", "chat", "--detach"),
    ):
        subprocess.run([sys.executable, "-m", "llamakiln", *map(str, words)], env=env, check=True)
    (server,) = ask("ps")
    process = psutil.Process(server["pid"])
    assert process.environ()["LLAMAKILN_HOME"] == env["LLAMAKILN_HOME"]
    assert "--api-key-file" in call("run", "chat", "--dry-run", "--force").stdout
    call("stop", "chat")
    assert not process.is_running()
