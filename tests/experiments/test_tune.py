import random

import pytest

from llamakiln.experiments import experiment as running
from llamakiln.experiments.tune import search as space
from llamakiln.experiments.tune.search import Search
from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.memory import estimate_profile
from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import load_profile, profile_names, profile_text
from llamakiln.store.adopt import adopt
from llamakiln.verify.trial import Trial
from support.builds import stored
from support.failing import saved_profile
from support.lab import model_file, ready_server
from support.models import sample_model
from support.upstream import answer, quick_request, said


class Landscape:
    """Settings are pairs of numbers, and each trial is noisy."""

    def __init__(self, speed, noise, trials=1000, seed=0):
        self.speed, self.noise, self.left, self.chance = speed, noise, trials, random.Random(seed)

    def score(self, settings):
        self.left -= 1
        speed = self.speed(*settings)
        return speed and speed * self.chance.gauss(1, self.noise)

    def has_time(self, *settings):
        return self.left >= len(settings)


KINDS = [lambda now: [(x, now[1]) for x in range(4)], lambda now: [(now[0], y) for y in range(4)]]


def test_the_search_climbs_past_settings_that_fail():
    def speed(x, y):
        return None if x in (0, 3) else 1.3**x * 1.3 ** -abs(y - 2)

    for seed in range(10):
        assert Search(Landscape(speed, 0.02, seed=seed), (0, 0)).run(KINDS) == (2, 2)


def test_noise_is_not_mistaken_for_a_gain():
    ends = [Search(Landscape(lambda *_: 1, 0.08, seed=n), (0, 0)).run(KINDS) for n in range(100)]
    assert ends.count((0, 0)) >= 93


def test_the_search_keeps_to_its_time():
    track = Landscape(lambda x, y: 1 + x + y, 0.01, trials=5)
    search = Search(track, (0, 0))
    assert (search.run(KINDS)[0], search.finished, track.left) == (3, False, 0)


def test_settings_are_gathered_from_wherever_the_profile_has_them():
    profile = Profile(
        model="m", args=["-t", "64", "--cpu-moe", "--jinja"], env={"LLAMA_ARG_UBATCH": "8"}
    )
    lifted = space.in_keys(profile, layers=24)
    assert (lifted.threads, lifted.ubatch, lifted.cpu_moe_layers) == (64, 8, 24)
    assert space.with_defaults(lifted) == Profile(model="m", args=["--jinja"])


def test_what_costs_quality_is_opt_in_and_quantised_caches_keep_flash_attention():
    limits = space.Limits(cores=8, physical_cores=4, layers=24, has_experts=True, room=(3, 1))
    profile = Profile(model="m", cache_type_v="q8_0", cpu_moe_layers=3)
    tried = [one for knob in space.knobs(limits) for one in space.variants(knob, profile, limits)]
    assert {key for one in tried for key in one} == set(space.SPEED_KEYS) - {"batch"}
    assert {"flash_attention": "off"} not in tried
    assert all(sum(one["tensor_split"]) == 25 for one in tried if "tensor_split" in one)
    assert "cache" in space.knobs(space.Limits(8, 4, 24, lossy=True))


def test_on_two_cards_only_what_fits_is_tried(tmp_path, nvml, monkeypatch):
    """No server can load this model, so each trial's speed is made up from its settings."""
    nvml("two-cards")
    build = stored("cuda", architectures="120a-real;86-real")
    model = sample_model(tmp_path, "muse-glimmer")
    saved_profile(tmp_path, model=model, context=32768, parallel=1, gpu_layers=20)
    tried = []

    def pretend(name, profile, *_, **__):
        tried.append(profile)
        speed = (5 if profile.gpu_layers == 20 else 20) * (1.2 if profile.ubatch == 1024 else 1)
        timings = {"prompt_n": 9, "predicted_n": 9, "prompt_per_second": 10 * speed}
        timings["predicted_per_second"] = speed
        answered = {"text": "", "first_token_seconds": 0, "seconds": 0, "timings": timings}
        return Trial(profile=name, build=build.name, verdict="passed", answers=[answered])

    monkeypatch.setattr(running, "run_trial", pretend)
    before = profile_text("chat")
    outcome = answer("tune", "chat")
    assert [one["name"] for one in outcome["finalists"]] == ["yours", "defaults", "tuned"]
    assert (outcome["winner"], profile_names()) == ("tuned", ["chat"])
    forecast_best = Fitting(load_profile("chat").changed(cache_type_k="f16"), detect_gpus(), build)
    first_tried = next(one for one in tried if one.gpu_layers == "all")
    assert first_tried.tensor_split == forecast_best.fit().profile.tensor_split
    assert len({profile.tensor_split for profile in tried}) > 2
    assert all(estimate_profile(one, detect_gpus(), build).fits for one in tried)
    assert {(one.context, one.cache_type_k) for one in tried} == {(32768, None)}
    assert "20% faster than llama.cpp's own defaults" in said("tune", "--last", "--save", "fast")
    assert (load_profile("fast").ubatch, profile_text("chat")) == (1024, before)
    assert (
        answer("tune", "chat", "--save", "fast", status=1)["findings"][0]["cause"] == "name-taken"
    )


def test_a_tie_keeps_the_profile_and_saves_nothing(tmp_path):
    stored("sound")
    saved_profile(tmp_path, threads=1)
    quick = ("--budget", "1s", "--request", quick_request(tmp_path))
    outcome = answer("tune", "chat", "--save", "fast", *quick)
    assert (outcome["winner"], outcome["saved"], outcome["finished"]) == ("yours", None, False)
    assert profile_names() == ["chat"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_server_recovers_from_a_poor_profile(tmp_path):
    adopt(ready_server(), "real")
    saved_profile(tmp_path, model=model_file(), context=512, parallel=1, threads=1, ubatch=1)
    outcome = answer("tune", "chat", "--budget", "4m", "--goal", "prompt")
    assert outcome["improved"]
    assert outcome["settings"]["ubatch"] != 1
