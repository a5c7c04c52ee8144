from dataclasses import replace

import pytest

from llamakiln.models.memory import Draft, Load, Projector, estimate
from llamakiln.models.placement import place
from llamakiln.models.setup import AUGUST_2025, Override, Setup
from llamakiln.models.shape import read_shape
from llamakiln.toolbox.text import GIB, MIB
from support.models import CASES, cards, sample_model, write_model


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda architecture: read_shape(sample_model(folder, architecture))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["header"])
def test_the_cases_agree_to_the_mib(shape, case):
    settings = case["settings"]
    setup = Setup(
        context=settings["context"],
        parallel=settings["parallel"],
        gpu_layers=None if settings["gpu_layers"] == "all" else settings["gpu_layers"],
        tensor_split=tuple(settings["tensor_split"]),
        cache_type_k=settings["cache_type"],
        cache_type_v=settings["cache_type"],
        cpu_moe_layers=settings["cpu_moe_layers"],
    )
    load = Load(shape(case["header"].removesuffix("-a.header")), setup)
    outcome = estimate(load, cards(*[80] * len(case["devices"])))
    assert outcome.exact
    assert [
        {"weights_mib": use.weights // MIB, "context_mib": use.context // MIB}
        for use in (*outcome.devices, outcome.host)
    ] == [*case["devices"], case["host"]]


def test_layers_are_dealt_by_count_and_the_output_comes_last():
    devices = cards(8, 24).devices
    assert place(32, Setup(1, tensor_split=(3, 1)), devices) == [0] * 25 + [1] * 8
    assert place(32, Setup(1), devices) == [0] * 9 + [1] * 24  # by free memory
    assert place(3, Setup(1, gpu_layers=2), devices[:1]) == [None, None, 0, 0]
    assert place(3, Setup(1, gpu_layers=2, rules=AUGUST_2025), devices[:1]) == [None, 0, 0, None]


@pytest.mark.parametrize("split", [(1e300, 1e300), (1e-300, 0)])
def test_shares_beyond_single_precision_still_place_every_layer(split):
    assert set(place(8, Setup(1, tensor_split=split), cards(8, 8).devices)) == {0, 1}


def test_unified_slots_share_the_context_but_each_needs_a_window(shape):
    def outcome(**settings):
        return estimate(Load(shape("gemma3"), Setup(32768, **settings)), cards(80))

    one, unified = outcome(), outcome(parallel=4, unified=True)
    assert (unified.slots, outcome(parallel=4).slots) == (
        "4 slots sharing 32,768",
        "4 slots of 8,192",
    )
    three_more_windows = 3 * 1024 * 52 * 16 * 256 * 2
    assert unified.devices[0].context - one.devices[0].context == three_more_windows


def test_mtp_blocks_cost_nothing_until_they_draft(shape):
    model, setup = shape("qwen35"), Setup(8192)
    idle = estimate(Load(model, setup), cards(80)).devices[0]
    load = Load(model, Setup(8192, mtp=True, drafted=3), draft=Draft(None, setup))
    drafting = estimate(load, cards(80)).devices[0]
    block = sum(tensor.size for tensor in model.tensors if tensor.name.startswith("blk.64."))
    states = sum(layer.state_bytes for layer in model.layers)
    assert drafting.weights - idle.weights == block
    assert drafting.context - idle.context == 3 * states + 8192 * 4 * 512 * 2


def test_a_projector_and_a_draft_are_added_where_they_are_put(shape):
    setup = Setup(8192, tensor_split=(1, 1))
    small = shape("llama")
    alone = estimate(Load(shape("qwen3"), setup), cards(80, 80)).devices
    load = Load(shape("qwen3"), setup, Projector(GIB, "CUDA0"), Draft(small, setup, ("CUDA1",)))
    both = estimate(load, cards(80, 80)).devices
    by_itself = estimate(Load(small, Setup(8192)), cards(80)).devices[0]
    assert both[0].weights - alone[0].weights == GIB
    assert both[1].weights - alone[1].weights == by_itself.weights
    assert both[1].context - alone[1].context == by_itself.context


def test_the_first_matching_override_moves_a_tensor(shape):
    overrides = (Override(r"blk\.0\.ffn", "CUDA1"), Override("ffn", None))
    model = shape("llama")
    outcome = estimate(Load(model, Setup(1, tensor_split=(1, 0), overrides=overrides)), cards(8, 8))
    sizes = {tensor.name: tensor.size for tensor in model.tensors}
    first_block = sum(size for name, size in sizes.items() if name.startswith("blk.0.ffn"))
    every_block = sum(size for name, size in sizes.items() if "ffn" in name)
    assert outcome.devices[1].weights == first_block
    assert outcome.host.weights == every_block - first_block + sizes["token_embd.weight"]


def test_on_unified_memory_the_host_and_the_card_compete(shape):
    hardware = cards(20, host_gib=20)
    hardware = replace(hardware, devices=(replace(hardware.devices[0], shares_host=True),))
    outcome = estimate(Load(shape("qwen3moe"), Setup(32768, cpu_moe_layers=24)), hardware)
    assert max(outcome.devices[0].total, outcome.host.total) < 20 * GIB
    assert not outcome.fits


def test_only_the_exact_parts_can_make_an_error(shape):
    load = Load(shape("llama"), Setup(8192))
    use = estimate(load, cards(80)).devices[0]
    exact = use.weights + use.context

    def severities(free):
        return [finding.severity for finding in estimate(load, cards(free / GIB)).findings]

    assert severities(exact - MIB) == ["error"]
    assert severities(exact + use.overhead) == ["warning"]
    assert severities(use.total) == []


def test_an_unlisted_architecture_is_estimated_but_never_called_exact(tmp_path):
    unknown = estimate(Load(read_shape(write_model(tmp_path / "a", "novel")), Setup(512)), cards(8))
    assert not unknown.exact
    assert "novel" in unknown.findings[0].message
    assert unknown.devices[0].context == 512 * 4 * 2 * 128 * 2


def test_layers_that_share_a_cache_allocate_none(tmp_path):
    extra = {
        "{arch}.attention.shared_kv_layers": 1,
        "{arch}.attention.sliding_window": 512,
        "{arch}.attention.sliding_window_pattern": [True, False, True, False],
        "{arch}.attention.key_length_swa": 32,
        "{arch}.attention.value_length_swa": 32,
    }
    load = Load(read_shape(write_model(tmp_path / "a", "gemma4", extra)), Setup(8192))
    assert estimate(load, cards(8)).devices[0].context == (8192 * 256 + 2 * 1024 * 128) * 2
