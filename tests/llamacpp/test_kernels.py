import subprocess
from pathlib import Path

import pytest

from llamakiln.cuda import kernels
from llamakiln.findings import BadInput
from llamakiln.llamacpp.kernels import ALWAYS, reach_of
from llamakiln.profiles.profile import Profile
from support import architectures
from support.lab import component, program
from support.models import SAMPLES, sample_model, write_gguf, write_model
from support.once import made_once
from support.tailoring import model_in

PROBE = Path(architectures.__file__).with_name("graph_ops.cpp")
CACHES = [
    ("f16", "f16", "on"),
    ("f16", "f16", "off"),
    ("q8_0", "q8_0", "on"),
    ("q8_0", "f16", "off"),
    ("bf16", "bf16", "off"),
]


def reach(model, **settings):
    return reach_of(Profile(model=str(model), **settings).settings)


def graph_ops():
    source, libraries = component("source-dec"), component("server-dec").resolve() / "bin"

    def make(folder):
        includes = [f"-I{source / one}" for one in ("include", "src", "ggml/include")]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml-base"]
        argv = [program("g++"), "-std=c++17", *includes, PROBE, *linking, "-o", folder / "probe"]
        subprocess.run(argv, check=True)

    return made_once("graph-ops", [PROBE], make, variant=str(libraries)) / "probe"


@pytest.mark.slow
@pytest.mark.parametrize("family", [*SAMPLES, *architectures.MODELS, "gemma4"])
def test_all_that_the_real_graph_asks_for_is_within_reach(tmp_path, family):
    write = sample_model if family in SAMPLES else architectures.write_architecture
    model, seen = write(tmp_path, family), set()
    names = {"matrix": kernels.matrices, "head": kernels.head_size, "cache": kernels.cache}
    for keys, values, flash in CACHES:
        ran = subprocess.run(
            [graph_ops(), model, keys, values, flash], capture_output=True, text=True
        )
        if ran.returncode == 2 and (keys, flash) != ("f16", "on"):  # it refuses these settings
            continue
        assert ran.returncode == 0, ran.stderr[-2000:]
        asked = {names[kind](*rest) for kind, *rest in map(str.split, ran.stdout.splitlines())}
        ours = reach(model, cache_type_k=keys, cache_type_v=values, flash_attention=flash)
        assert (asked - ours.certain, ours.possible) == (set(), set()), (keys, values, flash)
        seen |= asked
    assert kernels.among(seen, [kernels.ANY_HEAD_SIZE])
    assert kernels.among(seen - set(ALWAYS), [kernels.ANY_MATRICES])


def test_one_dense_model_reaches_few(tmp_path):
    found = reach(sample_model(tmp_path, "llama"))
    assert (
        kernels.in_words(found.certain)
        == "F16, F32, Q4_K and Q6_K matrices; head size 128; f16 cache"
    )
    assert not found.possible


def projector(folder, kind, **keys):
    metadata = {"clip.vision.embedding_length": 1152, "clip.vision.attention.head_count": 16}
    metadata |= {"clip.projector_type": kind, **keys}
    return write_gguf(
        folder / "mmproj.gguf", "clip", metadata, {"mm.0.weight": ((512, 512), "BF16")}
    )


def test_a_draft_a_projector_and_an_adapter_bring_their_own(tmp_path):
    adapter = write_gguf(
        tmp_path / "lora.gguf",
        "llama",
        {"general.type": "adapter"},
        {"a.lora_a": ((32, 32), "Q5_0")},
    )
    found = reach(
        model_in(tmp_path, "Q4_K"),
        draft_model=str(model_in(tmp_path, "Q2_K", head=96)),
        mmproj=str(projector(tmp_path, "gemma3")),
        args=f"--lora-scaled {adapter}:0.5 -ctkd q4_1",
    )
    assert (found.certain - set(ALWAYS), found.doubts) == (
        {
            *("Q4_K matrices", "head size 64", "Q2_K matrices", "head size 96"),
            *("BF16 matrices", "head size 72", "Q5_0 matrices", "Q4_1 matrices", "q4_1-f16 cache"),
        },
        [],
    )


def test_in_doubt_a_whole_kind_is_possible(tmp_path):
    model = model_in(tmp_path, "Q4_K")
    heads, anything = {kernels.ANY_HEAD_SIZE}, set(kernels.ANYTHING)
    assert reach(write_model(tmp_path / "new.gguf", "kiln9")).possible == heads
    assert reach(model, mmproj=str(projector(tmp_path, "resampler"))).possible == heads
    with pytest.raises(BadInput, match="typo"):
        reach(model, args=f"--lora-scaled {tmp_path}/typo.gguf 0.5")
    assert reach(model, draft_hf="someone/draft").possible == anything
    assert kernels.in_words(anything) == "matrices of every type; every head size"
