"""The formulas against buffers that real cards logged."""

import json
import os
import shutil
from pathlib import Path

import pytest

from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.memory import estimate_profile
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.text import MIB
from support.launches import recording_build
from support.machines import described_machine

CARDS = Path(__file__).parents[1] / "data" / "cards"
CASES = [json.loads(line) for line in (CARDS / "cases.jsonl").read_text().splitlines()]


def profile_of(case, folder):
    model = folder / "model.gguf"
    shutil.copyfile(CARDS / case["header"], model)
    os.truncate(model, case["file_bytes"])
    cut = case["args"].index("--")
    given = dict(zip(case["args"][:cut:2], case["args"][1:cut:2], strict=True))
    keys = {flag.removeprefix("--").replace("-", "_"): value for flag, value in given.items()}
    cache, split = keys.pop("cache_type", None), keys.pop("tensor_split", "1")
    return Profile(
        model=str(model),
        cache_type_k=cache,
        cache_type_v=cache,
        tensor_split=[int(share) for share in split.split(",")],
        args=case["args"][cut + 1 :],
        **{key: int(value) for key, value in keys.items()},
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_figures_agree_with_what_a_card_logged(tmp_path, case):
    machine = described_machine(f"../cards/{case['machine'].removesuffix('.json')}")
    build = recording_build(tmp_path, case["generation"])
    outcome = estimate_profile(profile_of(case, tmp_path), machine, build)
    places = zip((*outcome.devices, outcome.host), (*case["devices"], case["host"]), strict=True)
    for use, logged in places:
        if case["weights_rebuilt_exactly"] and "weights_mib" in logged:
            assert use.weights / MIB == pytest.approx(logged["weights_mib"], abs=1), use.name
        if logged.get("context_mib") is not None:
            # A quantised cache's rotation matrices have a line of their own, which no case quotes.
            unquoted = 5 if "q8_0" in case["args"] else 0.1
            assert -0.1 < use.context / MIB - logged["context_mib"] < unquoted, use.name
        if "compute_mib" in logged:
            assert 0.97 < use.compute / MIB / logged["compute_mib"] < 1.3, use.name


def test_an_8_gb_card_is_offered_what_it_really_loaded_and_not_what_it_could_not(tmp_path):
    case = next(case for case in CASES if case["id"] == "m01")
    profile = profile_of(case, tmp_path).changed(context=None, tensor_split=())
    fit = Fitting(profile, described_machine("../cards/m01.machine"), None, ("cache_type",)).fit()
    assert (fit.gave_up, 40_960 <= fit.estimate.context < 49_152) == ((), True), (
        fit.estimate.context
    )
