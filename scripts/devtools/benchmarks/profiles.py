"""How listing profiles grows with their number.

Saves 20 profiles, and then 200, each with a dozen settings, arguments and variables. Each time
it takes the least of seven runs of what `profile list` and the Launch tab do: reading every file
and working out its settings. Start-up is left out, because it would flatter the ratio.
"""

import time
from collections.abc import Iterator

from devtools.figures import Figure
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, list_profiles, profile_names

_USUAL = 20
_RUNS = 7
_NOISE = 1.1
_PROFILE = Profile().changed(
    model="~/models/model.gguf",
    context="32k",
    parallel=2,
    gpu_layers="all",
    gpus="GPU-5b1e,GPU-90c4",
    tensor_split="3,2",
    args="--jinja -fa on -ctk q8_0 -ctv q8_0 --temp 1.0 --top-k 64 -ot exps=CPU",
    env={"GGML_CUDA_PDL": "0"},
)


def _seconds_to_list(count: int) -> float:
    for number in range(len(profile_names()), count):
        create_profile(f"profile-{number}", _PROFILE.replace(port=8000 + number))
    spans = []
    for _ in range(_RUNS):
        began = time.process_time()
        settled = [profile.settings for profile in list_profiles()[0].values()]
        spans.append(time.process_time() - began)
        assert len(settled) == count
    return min(spans)


def run() -> Iterator[Figure]:
    usual, tenfold = _seconds_to_list(_USUAL), _seconds_to_list(10 * _USUAL)
    yield Figure(
        f"Listing {10 * _USUAL} profiles, against {_USUAL}",
        f"{tenfold / usual:.1f} times ({tenfold * 1000:.0f} ms, {usual * 1000:.0f} ms)",
        "at most 10 times, within 10% noise",
        tenfold <= 10 * usual * _NOISE,
    )
