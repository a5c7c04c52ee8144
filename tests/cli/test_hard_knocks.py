"""Kills, full disks, read-only homes, damaged records and awkward names."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from llamakiln.profiles.saved import load_profile
from llamakiln.store.builds import current_name, list_builds
from llamakiln.store.evidence import alterations
from support import miniature
from support.builds import WITH_BLACKWELL, files_in, stored
from support.cli import ask, call
from support.machines import machine_file
from support.models import write_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "shutil.copyfile"}
WRITERS = {
    "save": "profile set chat context=8k",
    "new": "profile new other --model tiny.gguf",
    "adopt": "builds adopt found/bin/llama-server --name new",
    "export": "builds export old out.tar.gz --force",
    "import": "builds import old.tar.gz --name new",
    "use": "builds use spare",
    "remove": "builds remove spare",
    "settings": "models --add-folder found",
}


@pytest.fixture
def lived_in(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("old")
    stored("spare")
    miniature.ready_server(tmp_path / "found")
    call("builds", "export", "old")
    call(
        "profile", "new", "chat", "--model", write_model(tmp_path / "tiny.gguf"), "--context", "4k"
    )
    return home


def in_a_child(prepare, words, status):
    """The child's exit status, or minus the signal that ended it."""
    if (pid := os.fork()) == 0:
        try:
            prepare()
            call(*words.split(), status=status)
            os._exit(0)
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_before_change(number):
    changes = itertools.count()

    def hook(event, _):
        if event in CHANGES and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: sys.addaudithook(hook)


@pytest.mark.parametrize("words", WRITERS.values(), ids=WRITERS)
def test_a_kill_before_any_change_on_disk_loses_nothing(lived_in, tmp_path, words):
    pristine = shutil.copytree(lived_in, tmp_path / "pristine", symlinks=True)
    for number in itertools.count():
        status = in_a_child(die_before_change(number), words, 0)
        builds, broken = list_builds()
        assert not broken
        assert not [build.name for build in builds if alterations(build)]
        assert current_name() in ("old", "spare")
        assert load_profile("chat").context in (4096, 8192)
        assert all(load_profile(one["name"]) for one in ask("profile", "list"))
        if status != -signal.SIGKILL:
            break
        call("builds", "remove", "old", "--force")
        assert not list(lived_in.glob("data/builds/.staging*"))
        shutil.rmtree(lived_in)
        shutil.copytree(pristine, lived_in, symlinks=True)
    assert (status, number > 0) == (0, True)


def test_a_kill_while_exporting_leaves_no_part_of_the_archive(lived_in, tmp_path):
    before = set(tmp_path.iterdir())
    assert in_a_child(die_before_change(0), WRITERS["export"], 0) == -signal.SIGKILL
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"remove"}))
def test_with_no_room_to_write_nothing_changes(lived_in, tmp_path, name):
    before = files_in(lived_in), files_in(tmp_path)

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))

    assert in_a_child(no_room, WRITERS[name], 1) == 0
    assert (files_in(lived_in), files_in(tmp_path)) == before


def test_a_read_only_home_can_be_read_and_says_why_it_cannot_be_written(lived_in):
    def run(words):
        # Root ignores permissions until it gives up that power.
        humbled = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        command = [*(humbled if os.geteuid() == 0 else []), sys.executable, "-m", "llamakiln"]
        return subprocess.run([*command, *words.split()], capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", lived_in], check=True)
    try:
        reading, writing = run("run chat --dry-run"), run(WRITERS["save"])
    finally:
        subprocess.run(["chmod", "-R", "u+w", lived_in], check=True)
    if "setpriv" in reading.stderr:
        pytest.skip("root cannot give up its powers here")
    assert "tiny.gguf" in reading.stdout
    assert (writing.returncode, "Correct its permissions" in writing.stderr) == (1, True)


def test_no_record_can_be_so_damaged_or_new_as_to_crash_a_command_or_be_overwritten(lived_in):
    for words in ("builds use spare", "verify spare", "run chat --dry-run", "models"):
        call(*words.split(), status=(0, 1))
    records = [*lived_in.rglob("*.json"), *lived_in.rglob("*.toml")]
    assert len(records) >= 7
    for record in records:
        sound = record.read_text()
        newer = sound.replace('"format": 1', '"format": 9').replace("format = 1", "format = 9")
        assert newer != sound, record
        for text in (sound[:25], newer):
            record.write_text(text)
            for words in ("builds list", "builds rollback", "builds use spare", WRITERS["save"]):
                call(*words.split(), status=(0, 1, 2))
        assert record.read_text() == newer
        record.write_text(sound)


@pytest.mark.parametrize("name", ["-a b'c\"[red]$HOME;x,y:(模型)`id`*", os.fsdecode(b"caf\xe9")])
def test_awkward_paths_work_or_are_refused_by_name(tmp_path, monkeypatch, name):
    folder = tmp_path / name
    monkeypatch.setenv("LLAMAKILN_HOME", str(folder / "home"))
    server = miniature.ready_server(folder)
    machine = shutil.copy(machine_file("two-cards"), folder / f"{name}.json")
    assert ask("inspect", shutil.copy(WITH_BLACKWELL, folder), "--machine", machine)["ok"]
    assert ask("builds", "adopt", server, "--name", "模型")["name"] == "模型"
    assert ask("verify", "模型")["ok"]
    added = call("models", "--add-folder", folder, status=(0, 2))
    assert str(folder) in added.stderr or "caf\\xe9 is not valid UTF-8" in added.stderr
    for words in ("profile show", "builds use", "run", "stop", "logs", "runs", "verify"):
        for typed in (name, "..", "../builds/模型"):
            call(*words.split(), "--", typed, status=2)
