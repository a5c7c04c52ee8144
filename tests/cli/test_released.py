"""What the release offered, from its own output, is still offered."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import psutil
import pytest

from llamakiln.findings import CauseId
from llamakiln.server.launch import spare_port
from support import miniature
from support.builds import WITH_BLACKWELL
from support.cli import ask, call
from support.lab import model_file, ready_server
from support.machines import machine_file
from support.models import sample_model, write_model
from support.released import offered
from support.upstream import CUDA, quick_request, upstream

ROOT = Path(__file__).parents[2]
RELEASE = "7aeade7"


def prepare(folder):
    """The files that the questions name."""
    sample_model(folder, "llama", "model.gguf")
    shutil.copy(machine_file("two-cards"), folder / "machine.json")
    shutil.copy(WITH_BLACKWELL, folder / "cuda.so")
    (folder / "failed.log").write_text("cudaMalloc failed: out of memory\n")
    model = write_model(folder / "tiny.gguf")
    (folder / "start.sh").write_text(f"llama-server -m {model} --port {spare_port()}\n")
    upstream(folder / "tree", (CUDA, "crash"))
    miniature.ready_server(folder / "mine")
    quick_request(folder)


def test_every_cause_id_of_the_release_remains():
    released = (ROOT / f"tests/data/released/{RELEASE}-causes.txt").read_text().split()
    assert set(released) - set(get_args(CauseId)) == set()


def test_every_flag_status_key_and_cause_of_the_release_remains(tmp_path):
    released = json.loads((ROOT / f"tests/data/released/{RELEASE}.json").read_text())
    assert "builds import" in released["flags"]
    prepare(tmp_path)
    now = offered(tmp_path)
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
