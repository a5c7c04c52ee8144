"""What a real H200, its driver and a real llama-server on it said, held against our answers."""

import json
from pathlib import Path

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.cuda.architectures import parse_architectures
from llamakiln.cuda.compatibility import images_of, judge
from llamakiln.diagnose import explain_file
from llamakiln.fitting.memory import estimate_profile
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import read_machine
from llamakiln.models.reports import from_log
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.text import MIB
from support.lab import model_file

RECORDED = Path(__file__).parent / "data" / "h200"
MACHINE = read_machine(RECORDED / "machine.json")


@pytest.mark.parametrize(
    ("code", "said"), json.loads((RECORDED / "kernels.json").read_text()).items()
)
def test_a_kernel_runs_where_the_card_ran_it(code, said):
    images = images_of(parse_architectures(code), MACHINE.toolkits[0].version)
    verdict = judge(images, MACHINE.gpus[0].compute_capability, MACHINE.driver_cuda)
    assert verdict.cause == (None if said == "no error" else "no-kernel-image")


def test_the_proposal_is_the_recipe_that_ran():
    assert plan(MACHINE, Choices()).headline == "CUDA 13.0 with GCC 13.3, for H200"


def test_the_cards_bandwidth_follows_from_what_nvml_said(nvml):
    bus_width = int(json.loads((RECORDED / "nvml.json").read_text())["MemoryBusWidth"])
    nvml(RECORDED / "machine.json").set(0, bus_width=bus_width, memory_clock_mhz=3201)
    assert detect_gpus().gpus[0].bandwidth_gbs == pytest.approx(4800, rel=0.01)  # NVIDIA's figure


def test_the_memory_predicted_is_what_the_server_allocated():
    profile = Profile(model=str(model_file()), context=8192, parallel=1, gpu_layers="all")
    (predicted,) = estimate_profile(profile, MACHINE, None).devices
    (actual,) = [
        use for use in from_log((RECORDED / "server.log").read_text()) if "CUDA" in use.name
    ]
    for part in ("weights", "context", "compute"):
        assert getattr(predicted, part) == pytest.approx(getattr(actual, part), abs=MIB)


def test_its_log_is_healthy():
    assert explain_file(RECORDED / "server.log") == ()
