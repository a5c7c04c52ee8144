"""The formulas against the newest llama.cpp itself, with RPC workers standing in for cards."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.memory import estimate_profile
from llamakiln.machine.detect import detect_gpus
from llamakiln.models import shape as families
from llamakiln.models.memory import Load, estimate
from llamakiln.models.reports import from_fit_params
from llamakiln.models.setup import Setup
from llamakiln.profiles.profile import Profile
from llamakiln.server.history import get_server
from llamakiln.toolbox.text import MIB
from support.architectures import write_architecture
from support.lab import model_file, program
from support.models import (
    SAMPLES,
    cards,
    launched_once,
    sample_model,
    transformer,
    write_gguf,
    write_model,
    write_shards,
)
from support.oracle import agrees_with_the_oracle

pytestmark = pytest.mark.slow

QK = ("attn_q_norm", "attn_k_norm")
POST = ("post_attention_norm", "post_ffw_norm")
WINDOW = "{arch}.attention.sliding_window"
OTHER_SHAPES = {
    "llama": {"layers": 21, "width": 2048, "heads": 32, "kv_heads": 8, "tied": True},
    "mistral3": {"layers": 13, "width": 1024, "heads": 16, "experts": 8},
    "qwen2": {"layers": 28, "width": 1536, "heads": 12, "head": 128, "tied": True},
    "qwen3moe": {
        "layers": 11,
        "experts": 32,
        "norms": QK,
        "extra": {"{arch}.expert_feed_forward_length": 1024},
    },
    "gemma2": {"layers": 26, "head": 256, "tied": True, "norms": POST},
    "gemma3": {"layers": 17, "head": 256, "tied": True, "norms": QK + POST, "extra": {WINDOW: 512}},
}


@pytest.mark.parametrize(("split", "slots"), [((3, 1), 2), ((5, 3, 2), None)])
def test_a_split_server_allocates_what_was_predicted(workers, build, split, slots):
    profile = Profile(
        model=str(model_file()),
        rpc=workers[: len(split)],
        tensor_split=split,
        gpu_layers="all",
        context=8192,
        parallel=slots,
        cache_type_k="q8_0",
    )
    measurement = launched_once(profile, build)
    assert len(measurement.actual) == len(split) + 1
    for predicted, actual in zip(measurement.predicted, measurement.actual, strict=True):
        assert actual.weights == pytest.approx(predicted.weights, abs=0.05 * MIB)
        assert actual.context == pytest.approx(predicted.context, abs=0.05 * MIB)
        assert actual.compute < predicted.compute + 32 * MIB
    again = estimate_profile(profile, detect_gpus(), build)
    assert (again.basis, again.devices[0].compute) == ("measured", measurement.actual[0].compute)


@pytest.mark.parametrize("architecture", SAMPLES)
def test_other_settings_agree_with_llama_fit_params(tmp_path, workers, build, architecture):
    agrees_with_the_oracle(sample_model(tmp_path, architecture), workers, build)


@pytest.mark.parametrize("architecture", OTHER_SHAPES)
def test_other_shapes_agree_with_llama_fit_params(tmp_path, workers, build, architecture):
    shape = {"vocabulary": 64000, **OTHER_SHAPES[architecture]}
    model = write_model(tmp_path / f"{architecture}.gguf", architecture, **shape)
    agrees_with_the_oracle(model, workers, build)


def with_per_layer_embeddings(architecture, layers=30, width=2048, narrow=256):
    """Gemma 3n and Gemma 4, whose last layers also share the caches of earlier ones."""
    norms = (*QK, *POST, "post_norm")
    metadata, tensors = transformer(layers, width, head=256, tied=True, norms=norms)
    metadata |= {WINDOW: 512, "{arch}.embedding_length_per_layer_input": narrow}
    shared = {
        "per_layer_token_embd": (narrow * layers, 4096),
        "per_layer_model_proj": (width, narrow * layers),
        "per_layer_proj_norm": (narrow,),
    }
    block = {"inp_gate": (width, narrow), "proj": (narrow, width)}
    if architecture == "gemma4":
        shared["rope_freqs"] = (128,)
        metadata |= {
            f"{WINDOW}_pattern": [layer % 6 < 5 for layer in range(layers)],
            "{arch}.attention.shared_kv_layers": 12,
            "{arch}.attention.key_length_swa": 256,
            "{arch}.attention.value_length_swa": 256,
        }
    else:
        shared |= dict.fromkeys(("altup_proj", "altup_unembd_proj"), (width, width, 3))
        vectors = ("altup_correct_scale", "altup_router_norm", "laurel_post_norm")
        block |= dict.fromkeys(vectors, (width,)) | {
            "altup_correct_coef": (4, 4),
            "altup_predict_coef": (4, 16),
            "altup_router": (width, 4),
            "laurel_l": (width, 64),
            "laurel_r": (64, width),
        }
    shared |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    return metadata, tensors | {f"{name}.weight": (shape, "F32") for name, shape in shared.items()}


@pytest.mark.parametrize("architecture", ["gemma3n", "gemma4"])
def test_shared_caches_agree_with_llama_fit_params(tmp_path, workers, build, architecture):
    model = write_gguf(tmp_path / "m.gguf", architecture, *with_per_layer_embeddings(architecture))
    agrees_with_the_oracle(model, workers, build)


def test_a_draft_model_allocates_what_was_predicted(workers, build):
    settings = {"rpc": workers[:2], "tensor_split": (3, 1), "context": 3000, "parallel": 2}
    profile = Profile(model=str(model_file()), gpu_layers="all", cache_type_k="q8_0", **settings)
    profile = profile.replace(draft_model=profile.model, args=("-lv", "4"))
    predicted = estimate_profile(profile, detect_gpus(), build).devices
    launched_once(profile, build, "drafting")
    log = get_server("drafting").log.read_text()
    for use in predicted:
        for part, kinds in (("weights", "model"), ("context", "KV|rotation")):
            sizes = re.findall(rf"{use.label}\] (?:{kinds}) buffer size = +([\d.]+)", log)
            assert sum(map(float, sizes)) == pytest.approx(getattr(use, part) / MIB, abs=0.1)


def test_shards_agree_with_llama_fit_params(tmp_path, workers, build):
    agrees_with_the_oracle(write_shards(tmp_path, "big", layers=19)[0], workers, build)


def test_the_build_is_asked_about_an_unlisted_architecture(tmp_path, workers, build, monkeypatch):
    settings = {"rpc": workers[:2], "tensor_split": (3, 2), "gpu_layers": "all", "parallel": 1}
    listed = Profile(model=str(sample_model(tmp_path, "gemma3")), context=65536, **settings)
    known = estimate_profile(listed, detect_gpus(), build)
    monkeypatch.delitem(families.FAMILIES, "gemma3")
    unlisted = listed.replace(model=str(sample_model(tmp_path, "gemma3", "unlisted.gguf")))

    guessed = estimate_profile(unlisted, detect_gpus(), build, probe=False)
    asked = estimate_profile(unlisted, detect_gpus(), build)
    assert (guessed.exact, asked.exact, asked.basis) == (False, True, "llama-fit-params")
    assert guessed.devices[0].context > 2 * known.devices[0].context
    assert [use.context // MIB for use in asked.devices] == [
        u.context // MIB for u in known.devices
    ]

    machine = detect_gpus()
    machine = machine.replace(system=machine.system.replace(free_mib=22_000))
    on_the_host = Profile(model=unlisted.model, parallel=1, cache_type_k="f16")
    fitted = Fitting(on_the_host, machine, build, keep=["cache_type"]).fit().estimate
    assert (fitted.fits, fitted.exact) == (True, True)
    assert fitted.host.total > 0.9 * fitted.host.free


@pytest.mark.parametrize(
    ("architecture", "count", "room_gib", "slots"),
    [
        ("llama", 1, 12, 1),
        ("llama", 2, 7, 2),
        ("llama", 1, 3, 1),
        ("qwen3moe", 1, 10, 1),
        ("gpt-oss", 1, 14, 3),
    ],
)
def test_an_unset_context_is_about_what_llama_cpp_chooses(
    tmp_path, workers, build, architecture, count, room_gib, slots
):
    """A wide margin makes a worker, which has all of this machine's memory, into a small card."""
    model, machine = sample_model(tmp_path, architecture), detect_gpus()
    margin = machine.system.memory_mib - (room_gib << 10)
    if margin < 0:
        pytest.skip("this machine has too little memory to stand in for that card")
    profile = Profile(model=str(model), rpc=workers[:count], parallel=slots, args=f"-fitt {margin}")
    argv = [build.program("llama-fit-params"), "-m", model, "--rpc", ",".join(profile.rpc)]
    argv += ["-np", str(slots), *profile.args]
    said = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    ours = estimate_profile(profile, machine, build)
    assert ours.context == pytest.approx(int(re.search(r"-c (\d+)", said)[1]), rel=0.15)
    assert bool(ours.cpu_moe_layers) == ("_exps" in said or ")exps" in said)
    layers = int(re.search(r"-ngl (-?\d+)", said)[1])
    assert (ours.gpu_layers == "all") == (layers < 0 or layers > families.read_shape(model).trunk)


@pytest.fixture(scope="module")
def as_cards(lab, tmp_path_factory):
    """An environment in which llama-fit-params schedules as a server does on CUDA."""
    source, library = lab("source-dec"), tmp_path_factory.mktemp("cards") / "as_cards.so"
    code = Path(__file__).parents[1] / "support" / "as_cards.c"
    headers = [f"-I{source}/include", f"-I{source}/ggml/include"]
    command = [program("gcc"), "-shared", "-fPIC", *headers, "-o", library, code, "-ldl"]
    subprocess.run(command, check=True)
    return {**os.environ, "LD_PRELOAD": str(library)}


ARRANGEMENTS = {
    "-ts 1,1 -ngl all": {"tensor_split": (1, 1)},
    "-ts 0,1 -ngl all": {"tensor_split": (0, 1)},
    "-ts 1,1 -ngl 7": {"tensor_split": (1, 1), "gpu_layers": 7},
    "-ts 0,1 -ngl 7": {"tensor_split": (0, 1), "gpu_layers": 7},
    "-ts 1,1 -ngl 0": {"tensor_split": (1, 1), "gpu_layers": 0},
    "-ts 1,1 -ngl all -nkvo": {"tensor_split": (1, 1), "kv_offload": False},
    "-ts 0,1 -ngl all -ncmoe 5": {"tensor_split": (0, 1), "cpu_moe_layers": 5},
    "-ts 0,1 -ngl 7 --no-op-offload": {
        "tensor_split": (0, 1),
        "gpu_layers": 7,
        "op_offload": False,
    },
}
SPARSE = ["deepseek32", "deepseek4", "glm5-next", "kimi-k3", "minimax-m3", "mistral-large4"]


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35", "deepseek2", "gemma4", *SPARSE])
def test_compute_is_near_what_the_scheduler_reserves(tmp_path, workers, build, as_cards, name):
    if name == "gemma4":
        model = write_gguf(tmp_path / "m.gguf", name, *with_per_layer_embeddings(name))
    else:
        model = (write_architecture if name in SPARSE else sample_model)(tmp_path, name)
    argv = [build.program("llama-fit-params"), "-m", model, "--rpc", ",".join(workers[:2])]
    argv += ["--fit-print", "on", "--no-repack", "-fa", "on", "-c", "131072"]
    for flags, settings in ARRANGEMENTS.items():
        said = subprocess.run([*argv, *flags.split()], env=as_cards, capture_output=True, text=True)
        *reserved, _ = from_fit_params(said.stdout)
        load = Load(families.read_shape(model), Setup(131072, **settings))
        for ours, real in zip(estimate(load, cards(80, 80)).devices, reserved, strict=True):
            least, most = 0.85 * real.compute - 32 * MIB, 2 * real.compute + 32 * MIB
            assert least < ours.compute < most, (flags, ours.name)
