from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.models.fit import Fitter, context_presets
from llamakiln.models.memory import Draft, Load, Projector, estimate
from llamakiln.models.search import Choice
from llamakiln.models.setup import Setup
from llamakiln.models.shape import read_shape
from llamakiln.toolbox.text import GIB
from support.models import SAMPLES, cards, sample_model

EVERYTHING = frozenset(get_args(Choice))
IN_THEIR_ORDER = EVERYTHING - {"gpus"}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: read_shape(sample_model(folder, name)) for name in SAMPLES}


def fitted(shape, hardware, context=None, choose=IN_THEIR_ORDER, prefer=None):
    fitter = Fitter(Load(shape, Setup(context or 1)), hardware, choose - {context and "context"})
    result = fitter.fit(prefer)
    return result.placed.estimate, " ".join(one.sentence for one in result.gave_up)


def test_one_card_is_preferred_and_then_the_faster(shapes):
    assert fitted(shapes["llama"], cards(24, 12, speeds=(1, 2)), 8192)[0].tensor_split == (0, 33)
    assert fitted(shapes["qwen3"], cards(24, 24), 8192)[0].tensor_split == (65, 0)
    three = cards(14, 14, 14, speeds=(2, 3, 1))
    slow, fast, unused = fitted(shapes["qwen3"], three, 8192)[0].devices
    assert fast.layers > 2 * slow.layers > unused.layers == 0


def test_equal_cards_are_filled_evenly(shapes):
    first, second = fitted(shapes["qwen3"], cards(14, 14), 8192)[0].devices
    assert abs(first.total - second.total) < GIB / 2


def test_no_split_holds_a_larger_context(shapes):
    shape, hardware = shapes["gemma3"], cards(13.6, 10.7)
    outcome, gave_up = fitted(shape, hardware)
    assert (outcome.fits, gave_up) == (True, "")
    assert outcome.context < shape.trained_context
    for first in range(shape.offloadable + 1):
        larger = Setup(outcome.context + 1024, tensor_split=(first, shape.offloadable - first))
        assert not estimate(Load(shape, larger), hardware).fits


@pytest.mark.parametrize(
    ("model", "free", "context", "words"),
    [
        ("llama", 16, 131072, "The cache is q8_0"),
        ("llama", 12, 131072, "The cache is q4_0"),
        ("qwen3moe", 12, 16384, "of experts, from"),
        ("qwen3", 16, 8192, "of feed-forward weights, from"),
        ("qwen3", 4, 8192, "of 65 layers are on the card"),
    ],
)
def test_it_says_what_it_gave_up(shapes, model, free, context, words):
    outcome, gave_up = fitted(shapes[model], cards(free), context)
    assert outcome.fits
    assert words in gave_up


def test_the_three_choices_trade_speed_for_context(shapes):
    fitter = Fitter(Load(shapes["qwen3moe"], Setup(1)), cards(12), EVERYTHING)
    fastest, balanced, longest = (
        fitter.fit(prefer).placed for prefer in ("speed", "balanced", "context")
    )
    contexts = [one.load.setup.context for one in (fastest, balanced, longest)]
    assert contexts[0] < 32768 <= contexts[1] <= contexts[2]
    assert fastest.seconds(4096) < balanced.seconds(4096)
    assert balanced.load.setup.ubatch > 512  # each micro-batch fetches the experts again


def test_what_fits_nowhere_is_not_said_to_fit(shapes):
    assert not fitted(shapes["qwen3"], cards(2, host_gib=4))[0].fits
    assert not fitted(shapes["qwen3"], cards(8), choose=EVERYTHING - {"gpu_layers", "cpu_ffn"})[
        0
    ].fits


def test_without_cards_the_context_fits_the_host(shapes):
    outcome, _ = fitted(shapes["llama"], cards(host_gib=9))
    assert (outcome.fits, outcome.gpu_layers, outcome.devices) == (True, 0, ())
    assert 16384 < outcome.context < 65536


@settings(max_examples=60)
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
    placed = Fitter(load, hardware, EVERYTHING - {context and "context"}).fit().placed
    outcome = estimate(placed.load, placed.hardware)
    assert outcome.fits
    assert outcome.context == context or not context
    assert outcome.slot_context <= shapes[name].trained_context


def test_presets_run_from_4k_to_the_models_limit(shapes):
    assert context_presets(shapes["qwen3"]) == [4096, 8192, 16384, 32768, 40960]


@pytest.mark.parametrize("slots", [2, 4, 64])
def test_slots_get_no_context_that_costs_most_of_the_speed(shapes, slots):
    fitter = Fitter(Load(shapes["qwen3"], Setup(1, parallel=slots)), cards(32), EVERYTHING)
    fastest, balanced = (fitter.fit(prefer).placed for prefer in ("speed", "balanced"))
    assert (fastest.load.setup.gpu_layers, fastest.load.setup.overrides) == (None, ())
    assert balanced.load.setup.context >= 32768
    assert balanced.seconds(0) <= 2 * fastest.seconds(0)


@pytest.mark.parametrize("prefer", [None, "speed", "balanced", "context"])
def test_a_chosen_context_leaves_the_host_some_room(shapes, prefer):
    host = fitted(shapes["llama"], cards(host_gib=10), prefer=prefer)[0].host
    assert host.memory - host.total >= GIB
