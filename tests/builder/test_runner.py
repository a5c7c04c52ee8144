import contextlib
import json
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.preparation import dry_run
from llamakiln.builder.progress import PHASES, Phase, Progress
from llamakiln.builder.runner import run_build
from llamakiln.builder.source import source_from
from llamakiln.findings import Cancelled, Refused
from llamakiln.machine.detect import detect
from llamakiln.store import builds
from llamakiln.toolbox.files import sha256
from support import miniature
from support.building import build, is_in_its_long_step, processes_in
from support.lab import program
from support.serving import eventually


@pytest.fixture
def tree(tmp_path):
    return miniature.source_tree(tmp_path / "my llama.cpp")


def start_build(tree, *arguments):
    argv = [sys.executable, "-m", "llamakiln", "build", "--cpu", "--source", tree, *arguments]
    return subprocess.Popen(["nohup", *argv], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def test_a_build_streams_its_phases_and_only_the_first_becomes_current(tmp_path, home):
    commits, events = miniature.history(tmp_path / "repository", ["none"] * 2), []
    first = build((tmp_path / "repository").as_uri(), cpu=True, listener=events.append)
    assert tuple(event.name for event in events if isinstance(event, Phase)) == PHASES
    last = [event for event in events if isinstance(event, Progress)][-1]
    assert last.done == last.total
    version = subprocess.run([first.server, "--version"], capture_output=True, text=True, env={})
    assert f"build 2, commit {commits[1][:9]}" in version.stderr
    assert "Linking C executable" in first.log.read_text()

    miniature.commit(tmp_path / "repository", "Later", tag="b3")
    again = run_build(detect(), Choices.like_build(first))
    assert (first.name, again.name, builds.current_name()) == ("b2-cpu", "b2-cpu-2", "b2-cpu")
    assert again.manifest.revision.commit == commits[1]
    assert not (home / "cache/work/0").exists()


def test_the_command_prints_the_manifest_and_keeps_secrets_out(tree, kiln, home):
    with (tree / "CMakeLists.txt").open("a") as file:
        file.write("execute_process(COMMAND env)\n")
    secrets = {"HF_TOKEN": "hf_secret", "CXXFLAGS": "-fno-such-flag", "CC": "false"}
    result = kiln(
        "build",
        "--cpu",
        "--source",
        tree,
        "--name",
        "a",
        "-D",
        "GGML_NATIV=1",
        "--json",
        env=secrets,
    )
    answer = json.loads(result.stdout)
    assert (answer["name"], answer["path"]) == ("a", str(home / "data/builds/a"))
    assert "Did you mean GGML_NATIVE?" in result.stderr
    assert "LLAMAKILN_HOME=" in result.stderr
    assert not [
        path for path in home.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()
    ]
    assert (
        "already exists" in kiln("build", "--cpu", "--source", tree, "--name", "a", status=1).stderr
    )


def test_a_failure_points_at_its_line_and_leaves_no_build(tree):
    miniature.plant(tree, "no-compile")
    with pytest.raises(Refused) as failure:
        build(tree, cpu=True)
    line = failure.value.log.read_text().splitlines()[failure.value.finding.line - 1]
    assert "error" in line
    assert "ggml.c" in line
    assert builds.build_names() == []


def test_cancelling_ends_every_process(tree, home):
    miniature.plant(tree, "slow-compile")
    cancel = threading.Event()

    with ThreadPoolExecutor() as pool:
        building = pool.submit(build, tree, cpu=True, cancel=cancel)
        eventually(lambda: is_in_its_long_step(home))
        cancel.set()
    assert isinstance(building.exception(), Cancelled)
    eventually(lambda: not processes_in(home))
    assert builds.build_names() == []


@pytest.mark.parametrize("end", [subprocess.Popen.kill, subprocess.Popen.terminate])
def test_no_compiler_outlives_the_command(tree, home, end):
    miniature.plant(tree, "slow-compile")
    command = start_build(tree)
    eventually(lambda: is_in_its_long_step(home))
    end(command)
    command.wait()
    eventually(lambda: not processes_in(home))


def test_two_builds_at_once_both_land(tree):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: build(tree, name, cpu=True), ["one", "two"]))
    assert builds.build_names() == ["one", "two"]
    assert builds.current_name() in ("one", "two")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hundred_kills_leave_the_store_whole(tree, home):
    started = time.monotonic()
    assert start_build(tree, "--name", "first").wait() == 0
    span, moments = time.monotonic() - started, random.Random(9)
    mid_build = 0
    for _ in range(100):
        command = start_build(tree)
        with contextlib.suppress(subprocess.TimeoutExpired):
            assert command.wait(moments.uniform(0.2, 1.0) * span) == 0
        was_compiling = bool(processes_in(home / "cache/work"))
        command.kill()
        mid_build += command.wait() == -signal.SIGKILL and was_compiling
        eventually(lambda: not processes_in(home))
    assert mid_build >= 10
    whole, broken = builds.list_builds()
    assert (broken, builds.current_name()) == ({}, "first")
    for one in whole:
        assert {name: sha256(one.path / name) for name in one.manifest.files} == one.manifest.files
    assert build(tree, "last", cpu=True).server.exists()


def test_ccache_spares_all_but_what_depends_on_a_change(tree, tmp_path, monkeypatch):
    program("ccache")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("CCACHE_STATSLOG", str(tmp_path / "compiled.log"))
    # None of these may reach the build.
    monkeypatch.setenv("CUDAARCHS", "75")
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "-ccbin /no/such/compiler")

    def compiled_anew(**choices):
        (tmp_path / "compiled.log").unlink(missing_ok=True)
        built = build(tree, architectures="120-real", **choices)
        assert built.manifest.architectures.sass == ("sm_120a",)
        records = (tmp_path / "compiled.log").read_text().split("# ")
        return {one.split("\n")[0].rpartition("/")[2] for one in records if "\ncache_miss" in one}

    everything = compiled_anew()
    kernels = (tree / "ggml/src/ggml-cuda").glob("*.cu")
    dependents = {path.name for path in kernels if '"common.cuh"' in path.read_text()}
    assert dependents < {name for name in everything if name.endswith(".cu")}
    assert compiled_anew(patches=["disable-pdl"]) == dependents


def test_a_pair_that_fails_its_trial_gives_way_to_the_next(tree, tmp_path):
    machine = detect()
    good = machine.compilers[0].replace(default=False)
    bad = good.replace(cxx=tmp_path / "g++", default=True)
    bad.cxx.write_text(f'#!/bin/sh\nexec {good.cxx} -I{tmp_path}/broken "$@"\n')
    bad.cxx.chmod(0o755)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/mutex").write_text('#error "this library is broken"\n')
    on_path = [toolkit for toolkit in machine.toolkits if toolkit.on_path]

    prepared = dry_run(
        machine.replace(compilers=[bad, good], toolkits=on_path),
        Choices(source=source_from(str(tree)), architectures="86"),
    )
    assert (prepared.plan.recipe.host_compiler, prepared.test_compile_passed) == (good, True)
    (rejected,) = prepared.plan.rejected
    assert rejected.host_compiler == bad.cxx
    assert "this library is broken" in rejected.evidence


def test_a_home_with_spaces_and_quotes_builds(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKILN_HOME", str(tmp_path / "my kiln's home é"))
    assert build(tree, cpu=True).server.exists()
