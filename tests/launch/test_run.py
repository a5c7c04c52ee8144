import json
import os
import threading

import httpx
import pytest

from llamakiln.findings import BadInput, Cancelled, KilnError, Refused
from llamakiln.launch.run import launch
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, edit_profile
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.launch import spare_port
from llamakiln.store.adopt import adopt
from llamakiln.transfer.exporting import export_profile
from support.builds import WITH_BLACKWELL, stored
from support.lab import model_file
from support.models import write_model
from support.serving import eventually, launch_for, running

# Each of these is fatal, or means the opposite, on at least one generation.
MIXED_DIALECTS = "-t 1 -fa --no-mmap --draft-max 4 --spec-draft-n-min 1 -ngld all --fit off"


def saved(model, **settings):
    create_profile("p", Profile(model=str(model), port=spare_port()).changed(**settings))


@pytest.mark.parametrize("generation", ["aug", "apr", pytest.param("dec", marks=pytest.mark.slow)])
def test_one_profile_serves_a_request_on_every_generation(generation, lab):
    adopt(lab(f"server-{generation}") / "bin/llama-server", generation)
    saved(model_file(), context=512, gpu_layers=-1, args=f"{MIXED_DIALECTS} --api-key hush-1234")
    started = launch("p")
    try:
        with servers.client_for(started.server) as client:
            answer = client.chat("What is the capital of France?", max_tokens=12, temperature=0)
        stranger = httpx.get(f"{started.server.url}/props", trust_env=False, timeout=60)
    finally:
        servers.stop_named("p")
    assert "Paris" in answer.text
    assert stranger.status_code == 401
    assert started.measurement is not None
    assert "no-cuda-code" in [finding.cause for finding in started.findings]
    assert "hush" not in started.server.log.read_text() + json.dumps(started.server.launch)


def test_a_real_router_reads_an_exported_preset(lab, tmp_path):
    profile = Profile(model=str(model_file()), context=512).changed(
        args="-fa --no-mmap -t 1 --top-k 3"
    )
    (tmp_path / "p.ini").write_text(export_profile("mine", profile, "preset", None).text)
    router = launch_for(
        lab("server-apr") / "bin/llama-server", "", env={"LLAMA_CACHE": str(tmp_path)}
    )
    argv = ("--port", str(router.port), "--models-preset", str(tmp_path / "p.ini"))
    with running(router.replace(argv=argv)) as server, servers.client_for(server) as client:
        (entry,) = (one for one in client.get("/models")["data"] if one["id"] == "mine")
    line = " ".join(entry["status"]["args"])
    for option in (
        f"--model {model_file()}",
        "--ctx-size 512",
        "--flash-attn on",
        "--no-mmap",
        "--top-k 3",
    ):
        assert option in line


def test_a_failed_check_starts_nothing(tmp_path):
    stored("b")
    saved(tmp_path / "gone.gguf")
    with pytest.raises(BadInput, match=r"gone\.gguf"):
        launch("p")
    assert get_server("p") is None


def test_a_server_that_fails_to_load_is_explained(tmp_path):
    stored("b", "out-of-memory")
    saved(write_model(tmp_path / "m.gguf"))
    with pytest.raises(Refused) as raised:
        launch("p")
    assert raised.value.finding.cause == "gpu-out-of-memory"
    assert raised.value.log.exists()
    assert servers.list_servers() == []


def test_a_build_that_cannot_reach_the_cards_is_refused_unless_forced(tmp_path, nvml):
    nvml("two-cards")
    stored("b", backend=WITH_BLACKWELL)  # it has code for both, and never loads it
    saved(write_model(tmp_path / "m.gguf"), gpu_layers="all")
    with pytest.raises(Refused, match="would run on the CPU"):
        launch("p")
    told = []
    launch("p", force=True, on_finding=told.append)
    servers.stop_named("p")
    assert (told[0].cause, told[0].severity) == ("no-gpu-visible", "warning")


def test_a_server_that_falls_back_to_the_cpu_while_loading_is_stopped(tmp_path, nvml):
    nvml("two-cards")
    build = stored("b", backend=WITH_BLACKWELL)
    real = build.server.rename(build.bin / "real")
    build.server.write_text(
        '#!/bin/sh\n[ "$1" = --list-devices ] && exit\n'
        "echo 'ggml_cuda_init: failed to initialize CUDA: unknown error' >&2\n"
        f'exec "{real}" "$@"\n'
    )
    build.server.chmod(0o755)
    saved(write_model(tmp_path / "m.gguf"), gpu_layers="all")
    with pytest.raises(Refused, match="fell back to the CPU"):
        launch("p")
    assert servers.list_servers() == []


def test_a_download_shows_its_progress_and_can_be_cancelled(tmp_path):
    build = stored("b")
    real, blobs = build.server.rename(build.bin / "real"), tmp_path / "models--org--name/blobs"
    blobs.mkdir(parents=True)
    (blobs / "left.downloadInProgress").write_bytes(bytes(1 << 20))
    os.utime(blobs / "left.downloadInProgress", (0, 0))
    build.server.write_text(
        f'#!/bin/sh\n[ "$1" = --help ] && exec "{real}" --help\n'
        f'truncate -s 3M "{blobs}/abc.downloadInProgress"; exec sleep 200\n'
    )
    build.server.chmod(0o755)
    saved("", hf="org/name:Q8_0", env={"LLAMA_CACHE": str(tmp_path)})
    cancel = threading.Event()

    def progress(line):
        if line == "Downloading org/name:Q8_0: 3 MiB so far":
            cancel.set()

    with pytest.raises(Cancelled):
        launch("p", on_progress=progress, cancel=cancel)
    assert eventually(lambda: servers.list_servers() == [])


def test_a_restart_that_would_be_refused_leaves_the_server_running(tmp_path):
    stored("b")
    saved(write_model(tmp_path / "m.gguf"))
    first = launch("p").server
    second = launch("p", again=True).server
    assert first.pid != second.pid
    edit_profile("p", {"model": str(tmp_path / "gone.gguf")})
    with pytest.raises(KilnError) as refusal:
        launch("p", again=True)
    assert refusal.value.finding.cause == "model-file-missing"
    assert [server.pid for server in servers.list_servers()] == [second.pid]
