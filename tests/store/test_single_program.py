"""Upstream's `llama`, as its installer lays it out."""

import shutil
import subprocess
from pathlib import Path

import pytest

from llamakiln.monitor.endpoints import other_endpoints
from llamakiln.profiles.saved import load_profile
from llamakiln.server.launch import spare_port
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from llamakiln.transfer.importing import import_text
from support import miniature
from support.builds import compile_c
from support.cli import ask, call
from support.lab import model_file
from support.serving import eventually


@pytest.fixture
def installed(lab, tmp_path, monkeypatch):
    """The installer's is linked statically, and ours has its libraries beside it."""
    programs = lab("server-dec") / "bin"
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    for folder in (Path.home() / ".llama-app", Path.home() / ".local/bin"):
        ignore = shutil.ignore_patterns("llama-*", "ggml-*")
        shutil.copytree(programs, folder, symlinks=True, ignore=ignore)
    compile_c(Path.home() / ".local/bin/llama-swap")
    return Path.home() / ".local/bin/llama"


@pytest.mark.slow
def test_it_is_found_adopted_and_serves_after_the_original_is_gone(installed, tmp_path):
    assert f"builds adopt {installed}" in call("builds", "list").stdout
    assert ask("builds", "adopt")["name"] == "llama-app"
    assert "has not been adopted" in call("builds", "adopt", status=2).stderr
    for folder in (".llama-app", ".local/bin"):
        shutil.rmtree(Path.home() / folder)
    build = builds.get_build()
    assert (build.binary.name, build.program("llama-swap")) == ("llama", None)

    call("builds", "export", "current", tmp_path / "moved.tar.gz")
    call("builds", "import", tmp_path / "moved.tar.gz", "--name", "moved")
    steps = ask("verify", "moved", "--model", model_file())["steps"]
    untested = [step["name"] for step in steps if step["status"] != "passed"]
    assert untested == ["devices", "kernels"]
    for name in ("a", "b"):
        call("profile", "new", name, "--model", model_file())
    call("group", "new", "both", "a", "b")
    call("group", "set", "both", f"port={spare_port()}")
    call("run", "both", "--detach")
    assert [one["state"] for one in ask("ps")] == ["ready"]
    call("stop", "both")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "server"])
def test_a_running_one_is_listed_and_imported_with_its_program(installed, command):
    port = spare_port()
    argv = [installed, command, "-m", model_file(), "-c", "512", "--port", str(port)]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as running:
        try:
            eventually(lambda: f"http://127.0.0.1:{port}" in [one.url for one in other_endpoints()])
            call("profile", "import", "--pid", running.pid, "--name", "got", "--adopt")
        finally:
            running.kill()
    profile = load_profile("got")
    assert (profile.build, profile.context, profile.args) == ("llama-app", 512, ())
    assert "/bin/llama-server -m" in call("run", "got", "--dry-run").stdout


def test_another_projects_llama_is_not_taken_for_it(tmp_path):
    script = tmp_path / "script/llama"
    script.parent.mkdir()
    script.write_text("#!/usr/bin/env python\n")
    for other in (script, compile_c(tmp_path / "binary/llama")):
        assert "is not a llama-server" in call("builds", "adopt", other, status=2).stderr


def test_a_program_that_was_adopted_is_known_again_until_it_changes(tmp_path):
    server = miniature.ready_server(tmp_path)
    adopt(server, "mine")
    assert import_text(f"{server} -m m.gguf").profile.build == "mine"
    exported = f"LD_LIBRARY_PATH={builds.get_build().bin}:/mine {builds.get_build().server} -m m"
    assert import_text(exported).profile.env == {"LD_LIBRARY_PATH": "/mine"}
    server.touch()
    assert import_text(f"{server} -m m.gguf").program == server


def test_importing_with_adopt_twice_shares_one_build(tmp_path):
    server = miniature.ready_server(tmp_path)
    script = tmp_path / "start.sh"
    script.write_text(f"{server} -m m.gguf\n")
    for name in ("one", "two"):
        assert ask("profile", "import", script, "--name", name, "--adopt")["program"] == str(server)
    [build] = builds.list_builds()[0]
    assert load_profile("one").build == load_profile("two").build == build.name
