import json
import re

import pytest

from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.toolbox.text import GIB
from support.cli import ask, call
from support.machines import described_machine, machine_file
from support.models import sample_model, write_model

FROM_FILE = ("--machine", machine_file("two-cards"))
FAST, SLOW = (gpu.uuid for gpu in described_machine("two-cards").gpus)


@pytest.fixture
def moe(tmp_path):
    return sample_model(tmp_path, "qwen3moe")


def machine_with(tmp_path, system=(), card=()):
    described = json.loads(machine_file("two-cards").read_text())
    described["system"].update(system)
    described["gpus"] = [described["gpus"][1] | dict(card)]
    (tmp_path / "machine.json").write_text(json.dumps(described))
    return "--machine", tmp_path / "machine.json"


def causes(answer):
    return {finding["cause"]: finding for finding in answer["findings"]}


def test_the_speed_has_a_range_and_falls_with_depth(moe):
    empty, deep = (
        ask("fit", moe, *FROM_FILE, "--context", "64k", *more)["speed"]
        for more in ((), ("--depth", "60k"))
    )
    low, high = empty["generation_range"]
    assert low < empty["generation_tps"] < high
    assert (empty["depth"], deep["depth"]) == (0, 61440)
    assert deep["generation_tps"] < empty["generation_tps"]
    none = ask("fit", moe, *FROM_FILE, "--", "--spec-type", "ngram-mod")
    assert (none["speed"], "speculation" in none["no_speed"]) == (None, True)


@pytest.mark.parametrize(
    ("system", "card", "faster"),
    [
        ({"memory_bandwidth_gbs": 200, "physical_cores": 16}, {}, "generation_tps"),
        ({"memory_bandwidth_gbs": 20, "memory_read_gbs": 90}, {}, "generation_tps"),
        ({}, {"bandwidth_gbs": 900}, "generation_tps"),
        ({}, {"pcie_gbs": 63}, "prompt_tps"),
        ({}, {"cores": 9000}, "prompt_tps"),
    ],
)
def test_a_machine_files_figures_count(moe, tmp_path, system, card, faster):
    given = ("--context", 8192, "--gpu-layers", "all", "--cpu-moe-layers", 40)
    usual = ask("fit", moe, *machine_with(tmp_path), *given)["speed"]
    better = ask("fit", moe, *machine_with(tmp_path, system, card), *given)["speed"]
    assert better[faster] > 1.03 * usual[faster]


def test_each_preference_gives_the_choice_that_was_shown(moe, tmp_path):
    one_card = machine_with(tmp_path)
    choices = ask("fit", moe, *one_card)["choices"]
    assert [choice["prefer"] for choice in choices] == ["speed", "balanced", "context"]
    for choice in choices:
        fit = ask("fit", moe, *one_card, "--prefer", choice["prefer"])
        assert {key: fit[key] for key in choice} == choice


def test_a_new_profile_is_balanced_and_reads_prompts_in_large_batches(moe, tmp_path, nvml):
    nvml("two-cards").set(0, free_mib=300)
    call("profile", "new", "chat", "--model", moe, "--fit")
    made = load_profile("chat")
    assert (made.gpus, made.context >= 32768, made.ubatch > 512) == ((SLOW,), True, True)
    assert made.cpu_moe_layers > 0


def test_pinned_cards_and_a_margin_outlast_a_refit(tmp_path):
    create_profile("chat", Profile(model=str(sample_model(tmp_path, "llama"))))
    call("fit", "chat", *FROM_FILE, "--gpus", "1", "--margin", "3G", "--save")
    (card,) = ask("fit", "chat", *FROM_FILE, "--refit", "--save")["devices"]
    assert card["uuid"] == SLOW
    assert 3 * GIB <= card["free"] - card["total"] < 3.5 * GIB
    call("fit", "chat", *FROM_FILE, "--refit", "--gpus", "any", "--prefer", "speed", "--save")
    assert (load_profile("chat").gpus, load_profile("chat").pin_gpus) == ((FAST,), False)
    too_long = ("--context", "80k", "--gpu-layers", "all", "--cache-type", "f16", "--gpus", "0")
    assert "margin-not-kept" in causes(ask("fit", "chat", *FROM_FILE, *too_long))


def test_a_refit_replaces_its_own_overrides_and_keeps_the_users(moe, tmp_path):
    mine = ("-ot", r"blk\.47\.attn_q=CPU")
    create_profile("chat", Profile(model=str(moe), args=mine))
    for context in ("8k", "24k", "40k", "8k"):
        call("fit", "chat", *machine_with(tmp_path), "--refit", "--context", context, "--save")
        args = load_profile("chat").args
        assert (args[:2], args.count("-ot") <= 2) == (mine, True)
    call("fit", "chat", *FROM_FILE, "--refit", "--context", "8k", "--save")
    assert (load_profile("chat").args, load_profile("chat").cpu_moe_layers) == (mine, None)


def test_much_faster_settings_are_named_with_their_gain_and_the_fix_takes_them(moe):
    slow = Profile(model=str(moe), context=16384, gpu_layers="all", cpu_moe_layers=48)
    create_profile("chat", slow)
    before = ask("fit", "chat", *FROM_FILE)
    found = causes(before)["faster-settings"]
    fix = found["fix"].partition("llamakiln ")[2].split()
    after = ask(*fix, *FROM_FILE)
    gain = after["speeds"][1]["generation_tps"] / before["speeds"][1]["generation_tps"]
    assert f"generate {gain:.1f} times as fast" in found["message"]
    assert "faster-settings" not in causes(ask("fit", "chat", *FROM_FILE))


def test_what_cannot_fit_names_the_size_of_file_that_would(tmp_path):
    def file_of(experts):
        shape = {"layers": 40, "width": 4096, "heads": 32, "ff": 2048, "experts": experts}
        return write_model(tmp_path / f"{experts}.gguf", **shape)

    small_host = machine_with(tmp_path, {"memory_mib": 32768})
    answer = ask("fit", file_of(128), *small_host, status=1)
    assert answer["speed"]["generation_tps"] > 0
    found = causes(answer)["model-too-large"]
    most = float(re.search(r"up to about ([\d.]+) GiB", found["fix"])[1]) * GIB
    experts = int(128 * most / file_of(128).stat().st_size)
    assert ask("fit", file_of(experts - 2), *small_host)["fits"]
    assert not ask("fit", file_of(experts + 2), *small_host, status=1)["fits"]


def test_a_prompt_cache_that_may_outgrow_the_host_is_a_warning(moe, tmp_path):
    small_host = (moe, *machine_with(tmp_path, {"memory_mib": 16384}), "--context", "8k")
    assert causes(ask("fit", *small_host))["prompt-cache-too-large"]["severity"] == "warning"
    assert "prompt-cache-too-large" not in causes(ask("fit", *small_host, "--", "-cram", "1024"))


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (("--depth", "deep"), "not a depth"),
        (("--margin", "lots"), "not a size such as 2G"),
        (("--margin", "1.5"), "not a size such as 2G"),
        (("--gpus", "7"), "no GPU 7"),
    ],
)
def test_bad_values_are_named(moe, option, words):
    assert words in call("fit", moe, *FROM_FILE, *option, status=2).stderr


def test_a_fit_that_left_a_full_card_out_goes_back_to_it(tmp_path):
    create_profile("chat", Profile(model=str(sample_model(tmp_path, "llama"))))
    full = machine_with(tmp_path, card={"free_mib": 100})
    for way_back in (("--refit", "--gpus", "0"), ("--gpu-layers", "all", "--context", "8k")):
        call("fit", "chat", *full, "--refit", "--gpus", "any", "--prefer", "speed", "--save")
        assert load_profile("chat").settings.devices == ["none"]
        assert "faster-settings" in causes(ask("fit", "chat", *FROM_FILE))
        assert sum(use["layers"] for use in ask("fit", "chat", *FROM_FILE, *way_back)["devices"])


def test_a_pinned_card_that_cannot_keep_its_margin_is_left_alone(tmp_path):
    model, busy = sample_model(tmp_path, "llama"), machine_with(tmp_path, card={"free_mib": 900})
    fit = ask("fit", model, *busy, "--gpus", 1, "--margin", "1G", "--prefer", "balanced")
    assert (fit["devices"], fit["context"] >= 32768) == ([], True)
    assert "Every layer is on the CPU." in fit["gave_up"]


def test_a_preference_keeps_the_cache_and_the_threads(moe, tmp_path):
    create_profile("chat", Profile(model=str(moe), context=4096, args="-ctk q4_0 -ctv q4_0 -t 3"))
    fit = ask("fit", "chat", *machine_with(tmp_path), "--prefer", "balanced")
    assert (fit["cache_type"], fit["threads"], fit["context"] >= 32768) == ("q4_0", 3, True)


def test_a_longer_split_takes_back_the_cards_that_a_fit_left_out(tmp_path):
    create_profile("chat", Profile(model=str(sample_model(tmp_path, "llama")), context=8192))
    call("fit", "chat", *FROM_FILE, "--save")
    assert load_profile("chat").gpus == (FAST,)
    fit = ask("fit", "chat", *FROM_FILE, "--tensor-split", "1,1")
    assert [use["layers"] for use in fit["devices"]] == [17, 16]


def test_the_fix_for_what_does_not_fit_is_a_command_that_mends_it(moe, tmp_path):
    create_profile(
        "chat", Profile(model=str(moe), context=8192, gpu_layers="all", cpu_moe_layers=0)
    )
    one_card = machine_with(tmp_path)
    fix = causes(ask("fit", "chat", *one_card, status=1))["gpu-out-of-memory"]["fix"]
    mended = call(*fix.partition("llamakiln ")[2].split(), *one_card).stdout
    assert re.search(r"all layers offloaded but for [\d.]+ GiB", mended)
