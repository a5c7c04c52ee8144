"""Sparse attention, and drafts that lean on their main model, against llama.cpp itself."""

import re
from collections import Counter

import pytest

from llamakiln.fitting.memory import estimate_profile
from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.server.history import get_server
from llamakiln.store.adopt import adopt
from llamakiln.toolbox.text import MIB
from support.architectures import MODELS, write_architecture
from support.models import launched_once
from support.oracle import agrees_with_the_oracle

pytestmark = pytest.mark.slow

BUFFER = re.compile(r"(\w+): +(\S+) +(.+?) buffer size = +([\d.]+) MiB")
PARTS = {"model": "weights", "compute": "compute", "layer input": "compute", "h_nextn": "compute"}


def logged(log):
    """MiB by buffer and part, for all the contexts together."""
    sizes, reserved = Counter(), {}
    contexts = 0
    for function, buffer, kind, mib in BUFFER.findall(log):
        if kind == "output":
            contexts += 1
        elif function == "sched_reserve":  # a context may reserve again, in place of the first
            reserved[contexts, buffer] = float(mib)
        else:
            sizes[buffer, PARTS.get(kind, "context")] += float(mib)
    for (_, buffer), mib in reserved.items():
        sizes[buffer, "compute"] += mib
    return sizes


@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_agrees_with_llama_fit_params(tmp_path, workers, build, name):
    agrees_with_the_oracle(write_architecture(tmp_path, name), workers, build)


@pytest.mark.parametrize(
    ("model", "draft", "args"),
    [
        ("deepseek4", None, "--spec-type draft-mtp"),
        ("glm5-next", None, "--spec-type draft-mtp"),
        ("glm-dsa", None, "--spec-type draft-mtp -ctkd q8_0 -ctvd q8_0"),
        ("deepseek32", "deepseek32 with only its MTP block", "-np 2"),
        ("minimax-m3", "eagle3", "--spec-type draft-eagle3 -np 2"),
        ("llama", "eagle3 with embeddings", "--spec-type draft-eagle3"),
        ("kimi-k3", "dflash", ""),
        ("llama", "dflash with windows", "-np 3 -ctkd q4_0"),
        ("deepseek4", "dflash for DeepSeek", "-np 2"),
        ("mistral-large4", "dflash for Mistral", "-np 2"),
        ("gemma4", "gemma4-assistant", "--spec-type draft-mtp"),
    ],
)
def test_a_drafting_server_allocates_what_was_predicted(
    tmp_path, workers, build, model, draft, args
):
    profile = Profile(
        model=str(write_architecture(tmp_path, model)),
        draft_model=draft and str(write_architecture(tmp_path, draft)),
        rpc=workers[:2],
        tensor_split=(3, 2),
        gpu_layers="all",
        context=30000,
        cache_type_k="q8_0",
        cache_type_v="q8_0",
        args=f"-lv 4 --fit off {args}",
    )
    predicted = estimate_profile(profile, detect_gpus(), build)
    launched_once(profile, build, "drafting")
    actual = logged(get_server("drafting").log.read_text())
    assert predicted.exact
    for use in predicted.devices:
        buffer = f"RPC0[{use.label}]"
        assert use.weights / MIB == pytest.approx(actual[buffer, "weights"], abs=0.05)
        assert use.context / MIB == pytest.approx(actual[buffer, "context"], abs=0.05)
        assert 0.85 < use.compute / MIB / actual[buffer, "compute"] < 2


@pytest.mark.parametrize("name", ["glm-dsa", "gemma-embedding"])
def test_an_older_build_allocates_what_was_predicted(tmp_path, lab, name):
    """It has no cache for GLM's indexer."""
    model = str(write_architecture(tmp_path, name))
    args = "--no-repack --embeddings" if name == "gemma-embedding" else "--no-repack"
    profile = Profile(model=model, context=8192, parallel=2, args=f"{args} --no-mmap")
    measurement = launched_once(profile, adopt(lab("server-apr") / "bin/llama-server"))
    (predicted,), (actual,) = measurement.predicted, measurement.actual
    assert predicted.weights == pytest.approx(actual.weights, abs=0.05 * MIB)
    assert predicted.context == pytest.approx(actual.context, abs=0.05 * MIB)
