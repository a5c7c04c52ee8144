import socket

import pytest

from llamakiln.findings import BadInput, Refused
from llamakiln.launch.checking import check_launch
from llamakiln.machine.model import Toolkit
from llamakiln.profiles.profile import Profile
from llamakiln.store.builds import get_build
from llamakiln.store.manifest import Recipe
from support.builds import WITH_BLACKWELL, WITHOUT_BLACKWELL, stored
from support.launches import recording_build
from support.machines import described_machine
from support.models import sample_model, transformer, write_gguf, write_model, write_projector

MACHINE = described_machine("two-cards")
NEW, OLD = (gpu.uuid for gpu in MACHINE.gpus)


@pytest.fixture
def check(tmp_path):
    """Each cause's worst severity, given a generation's flags and a real library's kernels."""
    model = write_model(tmp_path / "m.gguf")

    def run(generation="dec", backend=WITH_BLACKWELL, manifest=(), machine=MACHINE, **settings):
        facts = dict(manifest)
        if backend:
            try:
                cuda = get_build(backend.stem)
            except BadInput:
                cuda = stored(backend.stem, backend=backend)
            facts["architectures"] = cuda.manifest.architectures
        build = recording_build(tmp_path, generation, **facts)
        profile = Profile(model=str(model), gpu_layers="all", context=1024).changed(**settings)
        run.prepared = check_launch("p", profile, build=build, machine=machine)
        # So small a model is always faster on one card.
        findings = (one for one in run.prepared.findings[::-1] if one.cause != "faster-settings")
        return {found.cause: found.severity for found in findings if found.severity != "note"}

    return run


def test_a_sound_profile_has_nothing_to_answer_for(check):
    assert check(gpus=[OLD, NEW], tensor_split="2,3") == {}
    assert check.prepared.launch.env["CUDA_VISIBLE_DEVICES"] == f"{OLD},{NEW}"


@pytest.mark.parametrize(
    ("settings", "cause", "severity"),
    [
        ({"model": "/nowhere.gguf"}, "model-file-missing", "error"),
        ({"draft_model": __file__}, "model-file-bad", "error"),
        ({"args": "--chat-template-file gone.jinja"}, "file-missing", "error"),
        ({"cwd": "/nowhere"}, "file-missing", "error"),
        ({"api_key_file": "/dev/null"}, "file-invalid", "error"),
        ({"model": None, "hf": "no slash"}, "profile-invalid", "error"),
        ({"args": "--tmep 1"}, "flag-invalid", "error"),
        ({"args": "-sm row"}, "flag-invalid", "error"),
        ({"args": "--device CUDA2"}, "flag-invalid", "error"),
        ({"args": "-ot '(=CPU'"}, "flag-invalid", "error"),
        ({"args": "-ot '*attn=CPU'"}, "flag-invalid", "error"),
        ({"args": "-ot 'blk.[0-9]{1,2}.attn=CPU'"}, "flag-invalid", "error"),
        ({"args": "-ot attn"}, "flag-invalid", "error"),
        ({"args": "-ot attn=CUDA2"}, "flag-invalid", "error"),
        ({"args": "-ot attn=cpu"}, "flag-invalid", "error"),
        ({"args": "-ot attn=CUDA1 -dev CUDA0"}, "flag-invalid", "error"),
        ({"args": "-ot 'attn=RPC0[far:1]'"}, "flag-invalid", "error"),
        ({"env": {"LLAMA_ARG_OVERRIDE_TENSOR": "(=CPU"}}, "flag-invalid", "error"),
        ({"args": "-ot '(=CPU'", "model": None, "hf": "not/here"}, "flag-invalid", "error"),
        ({"args": "-ot attn=CPU,exps=CPU"}, "override-unused", "warning"),
        ({"gpus": "GPU-0000"}, "no-gpu-visible", "error"),
        ({"tensor_split": "1,1,1"}, "split-mismatch", "warning"),
        ({"cache_type_v": "q8_0", "flash_attention": "off"}, "kv-type-unsupported", "error"),
        ({"host": "0.0.0.0"}, "open-to-network", "warning"),
        ({"args": "--host ::"}, "open-to-network", "warning"),
        ({"rpc": "127.0.0.1:50052"}, "rpc-unauthenticated", "warning"),
        ({"args": "-c 5"}, "setting-overridden", "warning"),
        ({"generation": "aug", "gpu_layers": None}, "no-layers-offloaded", "warning"),
        ({"backend": None}, "no-cuda-code", "warning"),
        ({"backend": None, "gpus": NEW}, "no-cuda-code", "error"),
        ({"machine": described_machine("no-gpu")}, "no-gpu-visible", "error"),
        ({"machine": described_machine("no-gpu"), "gpu_layers": None}, "no-gpu-visible", "warning"),
    ],
)
def test_each_fault_is_found(check, settings, cause, severity):
    assert check(**settings).get(cause) == severity


def test_sound_overrides_pass(check):
    assert check(args=r"-ot 'blk\.[[:digit:]]+\.ffn_up=CUDA1,attn_q=CPU'") == {}


@pytest.mark.parametrize(
    ("generation", "value", "severity"),
    [
        ("dec", None, "error"),
        ("dec", "1", "warning"),
        ("dec", "0", "error"),
        ("apr", "0", "warning"),
    ],
)
def test_unified_memory_lets_a_card_overflow(check, tmp_path, generation, value, severity):
    too_large = {"model": str(sample_model(tmp_path, "qwen3moe")), "gpus": OLD}
    env = {"GGML_CUDA_ENABLE_UNIFIED_MEMORY": value} if value else {}
    assert check(generation, **too_large, env=env) == {"gpu-out-of-memory": severity}
    small = MACHINE.replace(system=MACHINE.system.replace(free_mib=2048))
    assert check(generation, machine=small, **too_large, env=env)["gpu-out-of-memory"] == "error"


def test_a_missing_file_is_bad_input_and_anything_else_a_refusal(check):
    check(model="/nowhere.gguf")
    assert type(check.prepared.refusal()) is BadInput
    check(args="--tmep 1")
    assert type(check.prepared.refusal()) is Refused


def test_only_the_cards_in_use_need_code(check):
    assert check(backend=WITHOUT_BLACKWELL) == {"ptx-too-new": "error"}
    assert check(backend=WITHOUT_BLACKWELL, gpus=OLD) == {}
    assert check(backend=WITHOUT_BLACKWELL, gpu_layers=0) == {}


def test_a_key_silences_the_warning_about_the_network(check):
    assert check(host="0.0.0.0", args="--api-key hush") == {}


def test_architecture_projector_and_fit(check, tmp_path):
    big = sample_model(tmp_path, "muse-glimmer")
    known = {"model_architectures": ["llama"]}
    assert check(model=str(big), manifest=known)["model-arch-unknown"] == "error"
    assert check(model=str(big), gpus=OLD) == {"gpu-out-of-memory": "error"}
    assert check(mmproj=str(write_projector(tmp_path / "p.gguf", 4096))) == {
        "mmproj-mismatch": "error"
    }


@pytest.mark.parametrize(
    ("generation", "options", "severity"),
    [
        ("aug", {"GGML_CUDA_FA_ALL_QUANTS": "OFF"}, "error"),
        ("aug", {"GGML_CUDA_FA_ALL_QUANTS": "ON"}, None),
        ("aug", {}, "warning"),
        ("apr", {"GGML_CUDA_FA_ALL_QUANTS": "OFF"}, "warning"),
        ("dec", {"GGML_CUDA_FA_QUANTS": "q8_0-q8_0"}, "warning"),
        ("dec", {"GGML_CUDA_FA_QUANTS": "q8_0-q8_0;q8_0-q4_0"}, None),
    ],
)
def test_a_mixed_cache_needs_kernels(check, generation, options, severity):
    found = check(generation, manifest={"cmake_values": options}, args="-ctk q8_0 -ctv q4_0")
    assert found.get("kv-type-unsupported") == severity


@pytest.mark.parametrize(
    ("nvcc", "kind", "card", "expected"),
    [
        ("13.2.51", "IQ3_S", NEW, {"toolkit-miscompiles": "error"}),
        ("13.2.51", "IQ3_S", OLD, {}),
        ("13.2.51", "Q4_K", NEW, {}),
        ("13.2.86", "IQ3_S", NEW, {}),
    ],
)
def test_a_miscompile_needs_the_toolkit_the_type_and_the_card(
    check, tmp_path, nvcc, kind, card, expected
):
    metadata, tensors = transformer()
    tensors["blk.0.ffn_up.weight"] = ((512, 1024), kind)
    model = write_gguf(tmp_path / "q.gguf", "llama", metadata, tensors)
    recipe = Recipe(backend="cuda", toolkit=Toolkit(version=nvcc, nvcc="/nvcc"))
    assert check(model=str(model), gpus=card, manifest={"recipe": recipe}) == expected


def test_stray_variables_and_settings_files(check, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "7")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").touch()
    assert check() == {"stray-variable": "warning", "stray-settings": "warning"}
    assert check("apr") == {"stray-variable": "warning"}


def test_a_busy_port_and_a_silent_worker(check):
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        here = described_machine("no-gpu").replace(from_file=False)
        worker = f"127.0.0.1:{silent.getsockname()[1]}"
        found = check(backend=None, machine=here, port=busy.getsockname()[1], rpc=worker)
    assert (found["port-in-use"], found["rpc-worker-failed"]) == ("error", "error")


def test_three_shares_for_two_cards_give_one_warning(check):
    check(tensor_split="1,1,1")
    causes = [found.cause for found in check.prepared.findings]
    assert [cause for cause in causes if "split" in cause] == ["split-mismatch"]
