from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.models.fit import Choice, context_presets, fit
from llamakiln.models.memory import Draft, Load, Projector, estimate
from llamakiln.models.setup import Setup
from llamakiln.models.shape import read_shape
from llamakiln.toolbox.text import GIB
from support.models import SAMPLES, cards, sample_model

EVERYTHING = frozenset(get_args(Choice))


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: read_shape(sample_model(folder, name)) for name in SAMPLES}


def fitted(shape, hardware, context=None, choose=EVERYTHING, **given):
    load = Load(shape, Setup(context or 1, **given))
    result = fit(load, hardware, choose - {"context"} if context else choose)
    return estimate(result.load, hardware), " ".join(result.gave_up)


def test_one_card_is_preferred_and_then_the_faster(shapes):
    assert fitted(shapes["llama"], cards(24, 12, speeds=(1, 2)), 8192)[0].tensor_split == (0, 33)
    assert fitted(shapes["qwen3"], cards(24, 12, speeds=(1, 2)), 8192)[0].tensor_split == (65, 0)
    slow, fast, unused = fitted(shapes["qwen3"], cards(14, 14, 14, speeds=(2, 3, 1)), 8192)[
        0
    ].devices
    assert fast.layers > 2 * slow.layers > unused.layers == 0


def test_equal_cards_are_filled_evenly(shapes):
    first, second = fitted(shapes["qwen3"], cards(14, 14), 8192)[0].devices
    assert abs(first.total - second.total) < GIB / 2


def test_no_split_holds_a_larger_context(shapes):
    shape, hardware = shapes["gemma3"], cards(15.6, 11.7)
    outcome, gave_up = fitted(shape, hardware)
    assert (outcome.fits, gave_up) == (True, "")
    for first in range(shape.offloadable + 1):
        larger = Setup(outcome.context + 1024, tensor_split=(first, shape.offloadable - first))
        assert not estimate(Load(shape, larger), hardware).fits


@pytest.mark.parametrize(
    ("model", "free", "context", "words"),
    [
        ("llama", 16, 131072, "The cache is q8_0"),
        ("llama", 12, 131072, "The cache is q4_0"),
        ("qwen3moe", 12, 16384, "stay on the CPU"),
        ("qwen3", 8, 8192, "of 65 layers are on the card"),
    ],
)
def test_it_says_what_it_gave_up(shapes, model, free, context, words):
    outcome, gave_up = fitted(shapes[model], cards(free), context)
    assert outcome.fits
    assert words in gave_up


def test_no_more_is_given_up_than_has_to_be(shapes):
    choose = EVERYTHING - {"cache_type"}
    experts = fitted(shapes["qwen3moe"], cards(12), 16384, choose)[0]
    layers = fitted(shapes["qwen3"], cards(8), 8192, choose)[0]
    assert experts.gpu_layers == "all"
    for model, setup, free in (
        ("qwen3moe", Setup(16384, cpu_moe_layers=experts.cpu_moe_layers - 1), 12),
        ("qwen3", Setup(8192, gpu_layers=layers.gpu_layers + 1), 8),
    ):
        assert not estimate(Load(shapes[model], setup), cards(free)).fits


def test_what_fits_nowhere_is_not_said_to_fit(shapes):
    assert not fitted(shapes["qwen3"], cards(2, host_gib=4))[0].fits
    assert not fitted(shapes["qwen3"], cards(8), choose=EVERYTHING - {"gpu_layers"})[0].fits


def test_without_cards_the_context_fits_the_host(shapes):
    outcome, _ = fitted(shapes["llama"], cards(host_gib=8))
    assert (outcome.fits, outcome.gpu_layers, outcome.devices) == (True, 0, ())
    assert 16384 < outcome.context < 32768


@settings(max_examples=120)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.sampled_from([0.3, 4, 7.5, 11.7, 15.6, 23.5]), min_size=1, max_size=8),
    st.sampled_from([None, 4096, 50000]),
    st.integers(1, 4),
    st.booleans(),
)
def test_given_enough_host_memory_there_is_always_a_fit(shapes, name, free, context, slots, extras):
    setup, hardware = Setup(context or 1, parallel=slots), cards(*free)
    load = Load(shapes[name], setup)
    if extras and min(free) > 11:
        load = Load(shapes[name], setup, Projector(GIB, "CUDA0"), Draft(shapes["llama"], setup))
        context = None
    choose = EVERYTHING - {"context"} if context else EVERYTHING
    outcome = estimate(fit(load, hardware, choose).load, hardware)
    assert outcome.fits
    assert outcome.context == (context or min(outcome.context, shapes[name].trained_context))
    assert [use.layers for use in outcome.devices] == list(outcome.tensor_split or [0] * len(free))


def test_presets_run_from_4k_to_the_models_limit(shapes):
    assert context_presets(shapes["qwen3"]) == [4096, 8192, 16384, 32768, 40960]
