"""scripts/gpu-check must not break on the day that someone has a card for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from devtools.gpu_check.memory import logged_buffers
from devtools.traffic import Rates, live_rate
from support import miniature
from support.lab import model_file

SCRIPTS = Path(__file__).parents[2] / "scripts"


def gpu_check(*arguments):
    """Its exit status, and its table as {check: [predicted, actual, agrees]}."""
    result = subprocess.run(
        [sys.executable, "-m", "devtools.gpu_check", *arguments],
        env={**os.environ, "PYTHONPATH": str(SCRIPTS)},
        stdout=subprocess.PIPE,
        text=True,
    )
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return result.returncode, {check: rest for check, *rest in rows}


def test_only_the_last_load_of_a_log_counts():
    log = """
        load_tensors: offloaded 31/31 layers to GPU
        load_tensors:        CUDA0 model buffer size =     0.00 MiB
        llama_kv_cache:      CUDA0 KV buffer size =    99.00 MiB
        load_tensors: offloaded 31/31 layers to GPU
        load_tensors:        CUDA0 model buffer size =   136.40 MiB
        llama_kv_cache:      CUDA0 KV buffer size =    10.00 MiB
        llama_kv_cache:      CUDA0 KV buffer size =     5.00 MiB
        sched_reserve:   CUDA_Host compute buffer size =     7.00 MiB
    """
    assert logged_buffers(log) == {(0, "weights"): 136.4, (0, "context"): 15}


def test_a_live_rate_must_be_shown_during_the_request_and_be_close():
    states = [("idle", 50), ("busy", None), ("busy", 90), ("busy", 110)]
    assert live_rate([{"state": state, "generation_tps": rate} for state, rate in states]) == 100
    assert [Rates(live, 100).agree for live in (None, 89, 91, 111)] == [False, False, True, False]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_goes_through_every_step_and_reports_what_disagrees(nvml, tmp_path):
    nvml("two-cards")
    source = miniature.source_tree(tmp_path / "llama.cpp")
    options = ("--model", model_file(), "--context", "1536", "--keep", tmp_path / "kept")
    status, rows = gpu_check("--source", source, *options)

    assert rows["GPU 0 verdict"] == ["native", "served 3 requests", "yes"]
    assert rows["GPU 0+1 verdict"] == ["native+native", "served 3 requests", "yes"]
    assert rows["GPU 1 tok/s"][1] == "200.0 by the server"
    assert rows["GPU 1 context"] == ["33.8 MiB", "33.8 MiB", "yes"]
    assert rows["Verify"] == ["passes", "passes", "yes"]
    # The miniature halves its weights, where llama.cpp deals out whole layers.
    assert (rows["GPU 0+1, card 1 weights"][2], status) == ("NO", 1)
    assert "listening on" in (tmp_path / "kept/gpu-0-server.log").read_text()
