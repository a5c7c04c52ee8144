import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from devtools.speed.constants import error_percentiles, fitted, misses
from devtools.speed.measurements import measurements
from llamakiln.fitting.memory import as_launched
from llamakiln.fitting.speed import forecast_of, timing_orders
from llamakiln.launch.run import launch
from llamakiln.machine.detect import detect_gpus
from llamakiln.models import forecast
from llamakiln.models.speed import FITTED
from llamakiln.profiles.profile import Profile
from llamakiln.server.client import Client
from llamakiln.server.launch import spare_port
from llamakiln.server.servers import stop
from llamakiln.server.supervisor.logs import LogEvent
from llamakiln.server.supervisor.timings import Timekeeper
from llamakiln.store.adopt import adopt
from support.lab import model_file
from support.launches import save_profile
from support.machines import described_machine
from support.models import sample_model
from support.serving import eventually

FORMATS = Path(__file__).parents[1] / "data" / "formats"
HERE = described_machine("two-cards").replace(from_file=False)
FAST, SLOW = (gpu.uuid for gpu in HERE.gpus)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return measurements(tmp_path_factory.mktemp("speed"))


def test_the_constants_are_the_ones_that_the_measurements_give(rows):
    assert vars(fitted(rows, FITTED)) == pytest.approx(vars(FITTED), rel=0.03)


@pytest.mark.parametrize(
    ("kind", "on_host", "spread", "most"),
    [
        ("generation", {False}, forecast.ON_CARDS, 0.10),
        ("generation", {True}, forecast.WITH_THE_CPU, 0.25),
        ("prompt", {False, True}, forecast.PROMPTS, 0.25),
    ],
)
def test_public_measurements_are_near_their_forecasts(rows, kind, on_host, spread, most):
    found = [getattr(miss, kind) for miss in misses(rows, FITTED) if miss.row.on_host in on_host]
    ratios = [ratio for ratio in found if not np.isnan(ratio)]
    assert error_percentiles(ratios)[0] <= most
    assert 0.70 <= np.mean([spread.low <= ratio <= spread.high for ratio in ratios]) <= 0.95


@pytest.fixture
def workload(tmp_path):
    model = str(sample_model(tmp_path, "gpt-oss"))

    def make(**settings):
        usual = {"context": 65536, "parallel": 1, "gpu_layers": "all", "gpus": (FAST,)}
        return as_launched(Profile(model=model, **(usual | settings)), HERE, None)

    return make


def test_depth_the_cpu_and_a_small_micro_batch_all_cost(workload):
    empty, deep = forecast_of(workload(), 60000).speeds
    assert deep.generation_tps < 0.8 * empty.generation_tps
    assert deep.prompt_tps < 0.8 * empty.prompt_tps
    small, large = (
        forecast_of(workload(cpu_moe_layers=20, ubatch=size)).speeds[0] for size in (512, 2048)
    )
    assert small.generation_tps == large.generation_tps < empty.generation_tps
    assert large.prompt_tps > 1.5 * small.prompt_tps


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"args": "--spec-type ngram-mod"}, "speculation"),
        ({"args": "-sm tensor", "gpus": (FAST, SLOW)}, "tensor"),
        ({"rpc": ["127.0.0.1:1"]}, "RPC"),
    ],
)
def test_it_says_where_there_is_no_forecast(workload, settings, why):
    result = forecast_of(workload(**settings))
    assert result.speeds == ()
    assert why in result.why_not


def request(slot, rate, held=300):
    return [
        LogEvent("started", slot=slot, task=1),
        LogEvent("prompt", slot=slot, task=1, tokens=held - 100, rate=900.0),
        LogEvent("generation", slot=slot, task=1, tokens=100, rate=rate),
        LogEvent("released", slot=slot, task=1, tokens=held),
    ]


def heard(workload, events):
    keeper = Timekeeper(timing_orders(workload))
    for event in events:
        keeper.hear(event)


def test_a_run_is_the_figure_at_its_depth_and_corrects_the_others(workload):
    before = forecast_of(workload(), 30000).speeds
    heard(workload(), request(0, 40.0))
    empty, deep = forecast_of(workload(), 30000).speeds
    assert (empty.generation_basis, deep.generation_basis) == ("measured", "corrected")
    assert empty.generation_tps == 40
    assert deep.generation_tps / before[1].generation_tps == pytest.approx(
        empty.generation_tps / before[0].generation_tps, rel=0.02
    )
    assert empty.prompt_basis == "formulas"  # that prompt was less than a micro-batch

    def basis(**settings):
        return forecast_of(workload(**settings)).speeds[0].generation_basis

    assert basis(context=8192) == "measured"
    assert basis(gpus=(SLOW,)) == "corrected"
    assert basis(cpu_moe_layers=9) == "formulas"


def test_one_disturbed_request_widens_the_range_and_leaves_the_figure(workload):
    heard(workload(), [*request(0, 40.0), *request(0, 4.0)])
    speed = forecast_of(workload()).speeds[0]
    assert (speed.generation_tps, speed.generation_range[0]) == (40, 4)


def test_requests_that_shared_the_server_say_nothing_of_one_alone(workload):
    first, second = request(0, 10.0), request(1, 10.0)
    heard(workload(), [first[0], *second, *first[1:]])
    assert forecast_of(workload()).speeds[0].generation_basis == "formulas"


def test_timings_of_the_first_format_open_and_later_ones_are_left_alone(workload):
    path = Path(timing_orders(workload()).path)
    path.parent.mkdir(parents=True)
    shutil.copy(FORMATS / "timings-1.json", path)
    assert forecast_of(workload()).speeds[0].generation_basis == "corrected"
    path.write_text('{"format": 2}')
    heard(workload(), request(0, 40.0))
    assert json.loads(path.read_text()) == {"format": 2}
    path.write_text("[half a fi")
    assert forecast_of(workload()).speeds[0].generation_basis == "formulas"
    heard(workload(), request(0, 40.0))
    assert forecast_of(workload()).speeds[0].generation_basis == "measured"


@pytest.mark.parametrize("generation", ["server-aug", "server-apr"])
def test_a_real_servers_own_timing_becomes_the_figure(lab, generation):
    build = adopt(lab(generation) / "bin/llama-server")
    profile = Profile(model=str(model_file()), context=1024, threads=1, port=spare_port())

    def speed():
        return forecast_of(as_launched(profile, detect_gpus(), build), 55).speeds[1]

    save_profile("timed", profile)
    server = launch("timed", build=build).server
    try:
        with Client(server.url) as client:
            answer = client.chat("Tell a long story about a kiln.", max_tokens=24)
        eventually(lambda: speed().generation_basis == "measured")
    finally:
        stop(server)
    assert speed().generation_tps == pytest.approx(answer.timings.predicted_per_second, rel=0.01)
