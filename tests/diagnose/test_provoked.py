"""Failures brought about for real, through the command line, with --force where it would refuse."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from llamakiln.builder.progress import Phase
from llamakiln.diagnose import explain_file, explain_text
from llamakiln.findings import Refused, errors_in
from llamakiln.launch.run import launch
from llamakiln.server import servers
from llamakiln.store.adopt import adopt
from support import miniature
from support.building import build
from support.failing import miniature_build, saved_profile
from support.lab import model_file, program, ready_server

GENERATIONS = ["aug", "apr", pytest.param("dec", marks=pytest.mark.slow)]


def root_of(result):
    """The answer's first finding, after checking that it points at its evidence in the log."""
    answer = json.loads(result.stdout)
    root = answer["findings"][0]
    with open(answer["log"], errors="replace") as log:  # noqa: PTH123
        assert root["evidence"].strip("…")[:15] in log.readlines()[root["line"] - 1]
    return root | {"fixes": [fix["title"] for fix in answer["fixes"]]}


@pytest.fixture
def tree(tmp_path):
    return miniature.source_tree(tmp_path / "source")


@pytest.fixture
def forced_build(kiln, tree):
    return lambda *options: root_of(
        kiln("build", "--source", tree, "--force", "--json", *options, status=1)
    )


@pytest.fixture
def forced_run(kiln):
    return lambda: root_of(kiln("run", "chat", "--detach", "--force", "--json", status=1))


@pytest.mark.slow
def test_a_wrong_host_compiler(forced_build, lab):
    tools = "--toolkit", lab("nvcc-12.0"), "--host-compiler", lab("gcc-13") / "bin/g++"
    root = forced_build(*tools, "--arch", "86-real")
    assert root["cause"] == "host-compiler-too-new"
    assert root["fixes"][0].startswith("Build with ")


@pytest.mark.slow
def test_a_missing_cublas(forced_build, tree, lab):
    with (tree / "ggml/src/ggml-cuda/CMakeLists.txt").open("a") as file:
        file.write("target_link_libraries(ggml-cuda PRIVATE CUDA::cublas)\n")
    tools = "--toolkit", lab("nvcc-13.0"), "--host-compiler", program("g++")
    root = forced_build(*tools, "--arch", "86-real")
    assert (root["cause"], root["subject"]) == ("toolkit-incomplete", "cublas")


def test_an_unknown_architecture(forced_build, nvml):
    nvml("two-cards")
    tools = "--toolkit", program("nvcc"), "--host-compiler", program("g++")
    root = forced_build(*tools, "--arch", "199-real")
    assert (root["cause"], root["subject"]) == ("arch-unsupported-by-toolkit", "compute_199")


def test_a_killed_compiler(tree, tmp_path, kiln):
    os.mkfifo(tmp_path / "never.h")  # the compiler waits here, to be killed
    with (tree / "ggml/src/ggml.c").open("a") as file:
        file.write(f'#include "{tmp_path}/never.h"\n')
    argv = [sys.executable, "-m", "llamakiln", "build", "--cpu", "--source", tree, "-j", "2"]
    with psutil.Popen([*argv, "--json"], stdout=subprocess.PIPE, text=True) as command:
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in command.children(recursive=True):
                    if child.name() == "cc1" and "/ggml.c " in " ".join(child.cmdline()):
                        child.kill()
            time.sleep(0.2)
        root = root_of(subprocess.CompletedProcess(argv, 1, command.stdout.read()))
    assert root["cause"] == "build-out-of-memory"
    assert root["fixes"] == ["Build with 1 job instead of 2"]
    report = kiln("report").stdout
    assert "Killed signal terminated program" in report
    assert "-DGGML_CUDA=OFF" in report


def test_a_build_that_fails_for_no_known_reason_checks_the_disk(tree, monkeypatch):
    with (tree / "ggml/src/ggml.c").open("a") as file:
        file.write("int unfinished(\n")
    usage, compiling = shutil.disk_usage(tree), []

    def failure():
        with pytest.raises(Refused) as refusal:
            build(tree, listener=lambda event: compiling.append(event == Phase("compile")))
        return refusal.value.finding

    assert failure().cause == "unknown"
    compiling.clear()
    full = usage._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full if any(compiling) else usage)
    found = failure()
    assert (found.cause, "ggml.c" in found.evidence) == ("disk-full", True)


def test_a_conda_environments_linker_is_kept_out_of_a_build(tree, tmp_path, monkeypatch):
    (tmp_path / "env/conda-meta").mkdir(parents=True)
    (tmp_path / "env/bin").mkdir()
    (tmp_path / "env/bin/ld").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", f"{tmp_path}/env/bin:{os.environ['PATH']}")
    assert build(tree).server.is_file()


def test_a_truncated_model(forced_run, tmp_path):
    adopt(ready_server(), "real")
    with model_file().open("rb") as whole:
        (tmp_path / "half.gguf").write_bytes(whole.read(8 << 20))
    saved_profile(tmp_path, model=tmp_path / "half.gguf")
    assert forced_run()["cause"] == "model-file-bad"


def test_a_removed_flag(forced_run, kiln, tmp_path):
    adopt(ready_server(), "real")
    saved_profile(tmp_path, model=model_file(), context=256, threads=1, args=["--logdir", "x"])
    root = forced_run()
    assert (root["cause"], root["fixes"]) == ("flag-invalid", ["Remove --logdir x"])
    kiln("explain", "--profile", "chat", "--apply", "use-port-1", status=2)
    kiln("explain", "--profile", "chat", "--apply", "remove-logdir-x")
    assert launch("chat").server.state == "ready"


def test_a_busy_port(kiln, tmp_path):
    adopt(ready_server(), "real")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        saved_profile(tmp_path, model=model_file(), context=256, threads=1, port=port)
        refusal = kiln("run", "chat", "--detach", status=1).stderr
        offered = re.search(r"llamakiln (explain --profile chat --apply use-port-\d+)", refusal)
        argv = [ready_server(), "-m", model_file(), "--port", str(port)]
        by_hand = subprocess.run(argv, capture_output=True, text=True, timeout=120).stderr
        assert f"cannot listen on port {port}" in kiln("explain", "-", input=by_hand).stdout
        kiln(*offered[1].split())
        assert launch("chat").server.state == "ready"


def test_a_missing_library(forced_run, tmp_path):
    mine = miniature_build(tmp_path, "mine")
    saved_profile(tmp_path)
    servers.stop(launch("chat").server)
    for library in mine.bin.glob("libllama*"):
        library.unlink()
    root = forced_run()
    assert root["cause"] == "library-missing"
    assert "libllama" in root["message"]


def test_a_cuda_build_with_no_device(kiln, tmp_path):
    adopt(miniature.ready_server(tmp_path / "cuda", architectures="86-real"), "cuda")
    saved_profile(tmp_path, gpu_layers="all")
    refusal = json.loads(kiln("run", "chat", "--detach", "--json", status=1).stdout)
    assert refusal["findings"][0]["cause"] == "no-gpu-visible"
    launch("chat", force=True)
    root = root_of(kiln("explain", "--profile", "chat", "--json"))
    assert root["cause"] == "no-gpu-visible"
    assert "no NVIDIA card here" in root["fix"]


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_verbose_server_that_talks_about_errors_is_healthy(generation, lab, tmp_path):
    adopt(lab(f"server-{generation}") / "bin/llama-server", generation)
    saved_profile(tmp_path, model=model_file(), context=256, threads=1, args=["--verbose"])
    errors = "See:\nCUDA error: out of memory\nKilled\n"
    server = launch("chat").server
    with servers.client_for(server) as client:
        client.chat(errors, max_tokens=20, grammar=f"root ::= {json.dumps(errors)}")
    servers.stop(server)
    assert "CUDA error: out of memory" in server.log.read_text()
    assert not errors_in(explain_file(server.log))


def test_configuring_for_named_architectures_with_no_card_is_healthy():
    line = "Using CMAKE_CUDA_ARCHITECTURES={} CMAKE_CUDA_ARCHITECTURES_NATIVE=No CUDA devices found"
    assert explain_text(line.format("86-real")) == ()
    assert explain_text(line.format("native"))[0].cause == "arch-native-without-gpu"
