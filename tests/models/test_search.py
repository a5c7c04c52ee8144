"""The search against trying everything, by the same forecast."""

import itertools
from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from llamakiln.machine.model import Gpu
from llamakiln.machine.specs import specs_of
from llamakiln.models.fit import Fitter
from llamakiln.models.memory import Load
from llamakiln.models.placement import Device, Moves
from llamakiln.models.search import Choice, Placed, Search
from llamakiln.models.setup import Setup
from llamakiln.models.shape import read_shape
from llamakiln.models.spill import portions_by_layer, with_spill
from llamakiln.toolbox.text import GIB
from support.models import SAMPLES, cards, sample_model, write_model

EVERYTHING = frozenset(get_args(Choice))
DEPTH = 2048
KINDS = {"RTX 5090": "12.0", "RTX 3090": "8.6", "RTX 4060 Ti": "8.9", "Tesla P40": "6.1"}


def hardware_of(drawn):
    devices = []
    for at, (name, free_gib, link) in enumerate(drawn):
        gpu = Gpu(
            index=at,
            uuid=f"GPU-{at}",
            name=name,
            compute_capability=KINDS[name],
            memory_mib=32768,
            pcie_gbs=link,
        )
        free = int(free_gib * GIB)
        devices.append(Device(f"CUDA{at}", name, gpu.uuid, free=free, specs=specs_of(gpu)))
    return replace(cards(), devices=tuple(devices))


def machines(sizes, most):
    card = st.tuples(st.sampled_from(list(KINDS)), sizes, st.sampled_from([None, None, 3.9]))
    return st.lists(card, min_size=1, max_size=most).map(hardware_of)


def in_order(hardware, devices):
    named = (replace(device, name=f"CUDA{at}") for at, device in enumerate(devices))
    return replace(hardware, devices=tuple(named))


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    wide = {"layers": 5, "width": 8192, "heads": 64, "kv_heads": 8, "head": 128}
    few_layers = {
        "dense": write_model(folder / "dense.gguf", ff=57344, vocabulary=100_000, **wide),
        "moe": write_model(folder / "moe.gguf", ff=2048, experts=32, vocabulary=100_000, **wide),
    }
    files = few_layers | {name: sample_model(folder, name) for name in SAMPLES}
    return {name: read_shape(path) for name, path in files.items()}


def spills_of(portions, start, stop, *, in_parts):
    """The layers are alike, so only how much a card spills can matter, and not from which."""
    own = [layer for layer in range(start, stop) if portions[layer]]
    yield {}
    for count, last in enumerate(own):
        whole = {layer: portions[layer][-1] for layer in own[:count]}
        yield from (whole | {last: portion} for portion in portions[last][0 if in_parts else -1 :])


def every_placement(load, hardware):
    shape, layers = load.shape, load.shape.offloadable
    portions = portions_by_layer(shape, Moves.of(load.setup))
    for count in range(1, len(hardware.devices) + 1):
        for order in itertools.permutations(hardware.devices, count):
            for starts in itertools.combinations(range(layers), count):
                spans = list(itertools.pairwise([*starts, layers]))
                split = tuple(stop - start for start, stop in spans)
                setup = replace(load.setup, gpu_layers=sum(split), tensor_split=split)
                each = (spills_of(portions, *span, in_parts=count < 3) for span in spans)
                for spills in itertools.product(*each):
                    spilled = {layer: one for own in spills for layer, one in own.items()}
                    placed = with_spill(shape, setup, spilled)
                    yield Placed(replace(load, setup=placed), in_order(hardware, order))


@settings(max_examples=15)
@given(
    st.sampled_from(["dense", "moe"]),
    machines(st.integers(12, 80).map(lambda tenths: tenths / 10), most=3),
    st.sampled_from([512, 2048]),
)
@example("dense", hardware_of([("RTX 5090", 6, None), ("RTX 3090", 2.2, None)]), 2048)
@example("dense", hardware_of([("RTX 5090", 7.4, None), ("RTX 4060 Ti", 4.6, None)]), 2048)
@example("moe", hardware_of([("Tesla P40", 3.9, None), ("Tesla P40", 3.7, None)]), 512)
@example("moe", hardware_of([("RTX 3090", 5.3, 3.9), ("RTX 3090", 4.6, None)]), 2048)
def test_it_is_within_2_percent_of_an_exhaustive_search(shapes, name, hardware, ubatch):
    load = Load(shapes[name], Setup(8192, ubatch=ubatch))
    by_speed = sorted(every_placement(load, hardware), key=lambda one: one.seconds(DEPTH))
    best = next((one for one in by_speed if one.estimate.fits), None)
    assume(best)
    found = Search(load, hardware, EVERYTHING, DEPTH).fastest()
    assert found.estimate.fits
    assert found.seconds(DEPTH) <= 1.02 * best.seconds(DEPTH)


@settings(max_examples=8)
@given(
    st.sampled_from(["qwen3", "qwen3moe", "gemma3", "gpt-oss"]),
    machines(st.sampled_from([5, 7.5, 9, 11.7, 15.6]), most=2),
)
def test_with_real_models_it_is_within_2_percent_of_every_split_and_count(shapes, name, hardware):
    load, layers = Load(shapes[name], Setup(16384)), shapes[name].offloadable

    def placements():
        for order in itertools.permutations(hardware.devices):
            for on_host, first in itertools.combinations(range(layers + 1), 2):
                if first == layers or len(order) > 1:
                    devices = order if first < layers else order[:1]
                    yield (
                        load.having(
                            gpu_layers=layers - on_host,
                            tensor_split=(first - on_host, layers - first),
                        ),
                        devices,
                    )
            for experts, first in itertools.product(
                range(layers * bool(load.shape.experts)), range(1, layers + 1)
            ):
                devices = order if first < layers else order[:1]
                yield (
                    load.having(cpu_moe_layers=experts, tensor_split=(first, layers - first)),
                    devices,
                )

    found = Search(load, hardware, EVERYTHING, DEPTH).fastest()
    tried = (Placed(one, in_order(hardware, devices)) for one, devices in placements())
    faster = (one for one in tried if 1.02 * one.seconds(DEPTH) < found.seconds(DEPTH))
    assert [one.load.setup for one in faster if one.estimate.fits] == []


@settings(max_examples=25)
@given(
    st.sampled_from(SAMPLES),
    machines(st.sampled_from([4, 7.5, 11.7, 23.5]), most=5),
    st.sampled_from([None, "speed", "balanced"]),
    st.randoms(use_true_random=False),
)
def test_the_choice_does_not_depend_on_the_order_of_the_cards(shapes, name, hardware, prefer, draw):
    def chosen(devices):
        fitter = Fitter(Load(shapes[name], Setup(1)), in_order(hardware, devices), EVERYTHING)
        placed = fitter.fit(prefer).placed
        return placed.load.setup, [(one.specs, one.free) for one in placed.hardware.devices]

    assert chosen(draw.sample(hardware.devices, len(hardware.devices))) == chosen(hardware.devices)


def test_a_slow_card_in_the_first_slot_gets_neither_the_prompts_nor_layers_that_it_need_not(shapes):
    hardware = hardware_of([("Tesla P40", 23.5, None), ("RTX 5090", 16, None)])
    found = Search(Load(shapes["qwen3"], Setup(8192)), hardware, EVERYTHING, DEPTH).fastest()
    fast, slow = sorted(found.estimate.devices, key=lambda use: use.label)
    assert fast.free - fast.total < GIB / 2
    assert 0 < slow.layers < fast.layers / 2
    small = Search(Load(shapes["llama"], Setup(8192)), hardware, EVERYTHING, DEPTH).fastest()
    assert [device.label for device in small.hardware.devices] == ["RTX 5090"]


def test_part_of_a_layer_is_spilled_where_that_is_enough(shapes):
    load = Load(shapes["moe"], Setup(8192))
    whole = Placed(load, cards(99)).estimate.devices[0].total
    found = Search(load, cards(whole / GIB - 0.01), EVERYTHING, DEPTH).fastest()
    assert found.estimate.fits
    assert found.load.setup.overrides
