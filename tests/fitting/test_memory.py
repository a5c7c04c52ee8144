import shutil
from pathlib import Path

import pytest

from llamakiln.findings import BadInput
from llamakiln.fitting import evidence
from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.holders import released
from llamakiln.fitting.memory import estimate_profile, last_measured, presets_for, record_measured
from llamakiln.fitting.workload import workload_of
from llamakiln.models.setup import APRIL_2026, AUGUST_2025
from llamakiln.profiles.profile import Profile
from llamakiln.store.abilities import rules_of
from llamakiln.store.adopt import adopt
from llamakiln.toolbox.text import GIB, MIB
from support.launches import recording_build
from support.machines import described_machine
from support.models import launched_once, sample_model, write_model, write_projector

FORMATS = Path(__file__).parents[1] / "data" / "formats"
TWO_CARDS = described_machine("two-cards")
FAST, SLOW = (gpu.uuid for gpu in TWO_CARDS.gpus)


@pytest.fixture
def profile(tmp_path):
    def make(architecture="llama", **settings):
        usual = {"context": 8192, "parallel": 1, "gpu_layers": "all", "gpus": (FAST, SLOW)}
        return Profile(model=str(sample_model(tmp_path, architecture)), **(usual | settings))

    return make


def figures(profile, machine=TWO_CARDS):
    outcome = estimate_profile(profile, machine, None)
    return [(use.uuid, use.weights, use.context) for use in (*outcome.devices, outcome.host)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"args": "-ctk q8_0 -ctv q8_0"}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
        ({"args": "--cpu-moe"}, {"cpu_moe_layers": 24}),
        ({"env": {"LLAMA_ARG_N_CPU_MOE": "2"}}, {"args": r"-ot 'blk\.[01]\.ffn_.*_exps=CPU'"}),
        ({"args": "-b 128"}, {"ubatch": 128}),
        ({"args": "-sm none -mg 1"}, {"gpus": (SLOW,)}),
        ({"args": "--device CUDA1,CUDA0"}, {"gpus": (SLOW, FAST)}),
        ({"gpus": (), "env": {"CUDA_VISIBLE_DEVICES": "1"}}, {"gpus": (SLOW,)}),
        ({"parallel": None}, {"parallel": 4, "args": "-kvu"}),
        ({"context": 0}, {"context": 131072}),
        (
            {"args": "--swa-full"},
            {"args": "--override-kv gpt-oss.attention.sliding_window=int:8192"},
        ),
    ],
)
def test_flags_and_variables_count_like_keys(profile, written, meant):
    assert figures(profile("gpt-oss", **written)) == figures(profile("gpt-oss", **meant))
    assert figures(profile("gpt-oss", **written)) != figures(profile("gpt-oss"))


def test_a_cache_can_be_kept_off_the_cards(profile):
    assert [context for *_, context in figures(profile(args="-nkvo"))] == [0, 0, GIB]


@pytest.mark.parametrize(
    "settings",
    [
        {"args": "-sm row"},
        {"args": "--lora style.gguf"},
        {"args": "-ot '(=CPU'"},
        {"args": "-ot attn=CUDA7"},
        {"mmproj": "/absent.gguf"},
        {"draft_model": "/absent.gguf"},
        {"context": None, "architecture": "qwen3moe"},
    ],
)
def test_what_is_not_modelled_is_not_called_exact(profile, settings):
    outcome = estimate_profile(profile(**settings), TWO_CARDS, None)
    assert not outcome.exact
    assert outcome.fits
    assert outcome.remarks


def test_a_repository_has_no_memory_until_it_is_downloaded(tmp_path):
    profile = Profile(hf="org/repo", env={"LLAMA_CACHE": str(tmp_path)})
    with pytest.raises(BadInput, match="has not been downloaded"):
        estimate_profile(profile, TWO_CARDS, None)
    write_model(tmp_path / "models--org--repo/snapshots/a/m-Q4_K_M.gguf")
    without = estimate_profile(profile, TWO_CARDS, None).devices[0].weights
    projector = write_projector(tmp_path / "models--org--repo/snapshots/a/mmproj-F16.gguf")
    with_it = estimate_profile(profile, TWO_CARDS, None).devices[0].weights
    assert with_it - without == projector.stat().st_size


def test_a_repositorys_projector_is_found_above_its_model(tmp_path):
    snapshot = tmp_path / "models--org--repo/snapshots/a"
    profile = Profile(hf="org/repo", env={"LLAMA_CACHE": str(tmp_path)}, context=1024)
    write_model(snapshot / "Q4_K_M/m-Q4_K_M.gguf")
    without = estimate_profile(profile, TWO_CARDS, None).devices[0].weights
    nearest = write_projector(snapshot / "mmproj-of-any-name-Q8_0.gguf", mib=2)
    write_projector(snapshot / "mmproj-F16.gguf", mib=3)
    write_projector(snapshot / "BF16/mmproj-Q4_K_M.gguf", mib=4)
    with_it = estimate_profile(profile, TWO_CARDS, None).devices[0].weights
    assert with_it - without == nearest.stat().st_size


@pytest.mark.parametrize(
    ("generation", "args", "home"),
    [
        ("dec", "-dev CUDA1,CUDA0", "CUDA1"),
        ("dec", "-dev CUDA1,CUDA0 -mmdev CUDA0", "CUDA0"),
        ("dec", "-mmdev none", "Host"),
        ("apr", "-dev CUDA1,CUDA0", "CUDA0"),
        ("apr", "-dev CUDA1", None),
    ],
)
def test_the_projector_goes_where_that_build_puts_it(profile, tmp_path, generation, args, home):
    build, projector = recording_build(tmp_path, generation), write_projector(tmp_path / "p.gguf")
    plain, with_it = (
        estimate_profile(profile(args=args, mmproj=path), TWO_CARDS, build)
        for path in (None, str(projector))
    )
    pairs = zip((*plain.devices, plain.host), (*with_it.devices, with_it.host), strict=True)
    assert [new.name for old, new in pairs if new.weights > old.weights] == ([home] if home else [])
    assert with_it.exact == bool(home)


def test_llama_cpp_gives_up_context_before_it_moves_any_expert(profile):
    unset = {"context": None, "gpu_layers": None, "parallel": None, "gpus": (FAST,)}
    outcome = estimate_profile(profile("qwen3moe", **unset), TWO_CARDS, None)
    assert (outcome.context, outcome.fits) == (4096, True)
    assert outcome.cpu_moe_layers > 0
    with_a_floor = profile("qwen3moe", **unset, args="--fit-ctx 16384")
    assert estimate_profile(with_a_floor, TWO_CARDS, None).context == 16384


def test_a_fit_names_its_cards_by_uuid_and_the_projector_follows(profile, tmp_path):
    busy = TWO_CARDS.replace(gpus=[TWO_CARDS.gpus[0].replace(free_mib=400), TWO_CARDS.gpus[1]])
    mmproj = str(write_projector(tmp_path / "mmproj.gguf", 4096, mib=800))
    result = Fitting(
        profile(mmproj=mmproj, args="-ts 1,1 --temp 1", pin_gpus=False), busy, None
    ).fit()
    assert (result.profile.gpus, result.profile.tensor_split) == ((SLOW,), ())
    assert result.profile.args == ("--temp", "1")
    (card,) = estimate_profile(result.profile, busy, None).devices
    assert card.total == result.estimate.devices[1].total


def test_a_fit_hides_no_card_that_the_arguments_number(profile):
    result = Fitting(profile(args="-ot output=CUDA1"), TWO_CARDS, None).fit()
    assert (result.profile.gpus, result.profile.tensor_split) == ((FAST, SLOW), (33, 0))


def test_presets_say_what_fits_and_what_each_slot_gets(profile):
    presets = presets_for(profile(parallel=2, tensor_split=(1, 0)), TWO_CARDS, None)
    assert [tuple(dict(preset).values()) for preset in presets[-2:]] == [
        (65536, 32768, True, True),
        (131072, 65536, False, True),
    ]


def test_a_running_servers_memory_counts_as_free_for_its_relaunch():
    busy = TWO_CARDS.replace(gpus=[TWO_CARDS.gpus[0].replace(free_mib=900)])
    assert released(busy, {FAST: 9000 * MIB}).gpus[0].free_mib == 9900
    assert released(busy, {FAST: 99 * GIB}).gpus[0].free_mib == 16311


@pytest.mark.parametrize(
    ("generation", "rules", "settings"),
    [
        ("server-aug", AUGUST_2025, {"context": 1000, "parallel": 3}),
        ("server-aug", AUGUST_2025, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
        ("server-apr", APRIL_2026, {"context": 1000, "parallel": 3}),
        ("server-apr", APRIL_2026, {"context": 3000, "cache_type_k": "q4_0"}),
    ],
)
def test_older_servers_allocate_what_was_predicted(lab, generation, rules, settings):
    build = adopt(lab(generation) / "bin/llama-server")
    model = str(lab("model") / "smollm2-135m-q8_0.gguf")
    measurement = launched_once(Profile(model=model, **settings), build)
    (predicted,), (actual,) = measurement.predicted, measurement.actual
    assert rules_of(build) == rules
    assert actual.context == pytest.approx(predicted.context, abs=0.01 * MIB)
    assert actual.weights == pytest.approx(predicted.weights, abs=0.1 * MIB)
    assert actual.compute == pytest.approx(predicted.compute, rel=0.3)


@pytest.fixture
def here():
    return TWO_CARDS.replace(from_file=False)


def test_a_launch_corrects_the_next_estimate(tmp_path, here):
    model = write_model(tmp_path / "m.gguf", "novel")
    profile = Profile(model=str(model), context=8192, parallel=1, gpu_layers="all", gpus=(FAST,))
    guess = estimate_profile(profile, here, None).devices[0]
    real = {"model": guess.weights, "context": 3 * guess.context, "compute": 2 * guess.compute}
    held = {FAST: sum(real.values()) + 200 * MIB}
    assert record_measured(profile, here, None, "", held, {"devices": [{"name": "CUDA0", **real}]})

    again = estimate_profile(profile, here, None)
    assert (again.basis, again.exact) == ("measured", True)
    assert (again.devices[0].compute, again.devices[0].overhead) == (real["compute"], 584 * MIB)
    larger = estimate_profile(profile.replace(context=16384), here, None)
    assert (larger.exact, larger.devices[0].context) == (False, 6 * guess.context)
    assert estimate_profile(profile, TWO_CARDS, None).basis == "formulas"
    write_model(model, "novel", layers=5)
    assert last_measured(profile, here, None) is None


def test_a_report_about_other_devices_is_not_kept(profile, here):
    reported = {"devices": [{"name": "CUDA5", "model": 1, "context": 1, "compute": 1}]}
    assert record_measured(profile(), here, None, "", None, reported) is None


def test_measurements_of_the_first_format_open_and_later_ones_are_left_alone(profile, here):
    path = evidence._path(workload_of((chat := profile()).settings, here, None))
    path.parent.mkdir(parents=True)
    shutil.copy(FORMATS / "measured-1.json", path)
    assert last_measured(chat, here, None).actual[0].context == GIB
    path.write_text('{"format": 2}')
    reported = {"devices": [{"name": "CUDA0", "model": 1, "context": 1, "compute": 1}]}
    assert record_measured(chat, here, None, "", None, reported)
    assert path.read_text() == '{"format": 2}'


def test_the_card_that_cuda_leaves_visible_outranks_a_guess_at_its_order(profile, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    gpus = [
        gpu.replace(visible=gpu.uuid == SLOW, cuda_index=1 - gpu.index) for gpu in TWO_CARDS.gpus
    ]
    here = TWO_CARDS.replace(gpus=gpus, from_file=False)
    assert [use.uuid for use in estimate_profile(profile(gpus=()), here, None).devices] == [SLOW]
