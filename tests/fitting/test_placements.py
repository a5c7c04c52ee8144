"""What a fit writes, against the newest llama.cpp, with RPC workers standing in for cards."""

import re

import pytest

from devtools.speed.rival import drawn_pairs
from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.spills import spills_in
from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.text import MIB
from support.architectures import VOCABULARY, tokenizer
from support.models import launched_once, write_model

pytestmark = pytest.mark.slow


def forms_of(profile):
    overrides = " ".join(argument.value for argument in spills_in(profile))
    forms = set(re.findall(r"ffn_\(([a-z_|]+)\)", overrides))
    forms |= {"count of experts"} if profile.cpu_moe_layers else set()
    forms |= {"count of layers"} if profile.gpu_layers != "all" else set()
    return forms | {"split" if all(profile.tensor_split) else "idle device"}


@pytest.mark.parametrize("experts", [0, 8])
def test_the_server_takes_every_form_with_the_predicted_weights(tmp_path, workers, build, experts):
    shape = {"layers": 8, "width": 1024, "ff": 1024 if experts else 8192, "experts": experts}
    model = write_model(tmp_path / "m.gguf", extra=tokenizer(), vocabulary=VOCABULARY, **shape)
    asked = Profile(model=str(model), rpc=workers[:2], context=1024, parallel=1, args="--no-repack")
    asked, seen = asked.changed(cache_type_k="f16", ubatch=64), set()
    for free in range(768 + 200, 768, -1):
        rooms = {address: [(free * MIB, free * MIB)] for address in asked.rpc}
        machine = detect_gpus().replace(workers=rooms)
        keep = ("context", "cache_type", "ubatch")
        fit = Fitting(asked, machine, build, keep, probe=False).fit()
        if forms_of(fit.profile) <= seen:
            continue
        seen |= forms_of(fit.profile)
        measurement = launched_once(fit.profile, build)
        for predicted, actual in zip(measurement.predicted, measurement.actual, strict=True):
            assert actual.weights == pytest.approx(predicted.weights, abs=0.05 * MIB), fit.profile
    assert seen >= {"split", "idle device", "count of layers", "down", "gate|up", "gate|down"}
    assert seen >= {"gate|up|down", "count of experts" if experts else "split"}


def test_no_placement_of_llama_cpps_own_is_forecast_to_be_faster(tmp_path, workers, build):
    pairs = list(drawn_pairs(tmp_path, build, workers, 24))
    assert [pair for pair in pairs if pair.gain < 1] == []
    fills = [pair.fill for pair in pairs if pair.fill]
    assert len(fills) > len(pairs) / 2
    assert fills == pytest.approx([0.93] * len(fills), abs=0.13)
