import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.cuda.architectures import parse_architectures
from llamakiln.findings import Refused
from llamakiln.store.adopt import adopt
from llamakiln.store.evidence import with_evidence
from llamakiln.store.manifest import Manifest, Recipe
from llamakiln.store.model_support import (
    architectures_in,
    architectures_of_tree,
    knows_architecture,
)
from llamakiln.store.verdicts import judge_build, missing_instructions, unserved_gpus
from support.builds import UNEVEN, WITH_BLACKWELL, WITHOUT_BLACKWELL, compile_c, stored
from support.machines import described_machine


def evidence(folder, asked=None, source=None, **libraries):
    (folder / "bin").mkdir(exist_ok=True)
    for name, sample in libraries.items():
        shutil.copy(sample, folder / "bin" / f"lib{name}.so")
    architectures = parse_architectures(asked) if asked else ()
    recipe = Recipe(backend="cuda" if asked else "cpu", architectures=architectures)
    return with_evidence(
        Manifest(name="b", created=datetime.now(UTC), recipe=recipe), folder, source
    )


@pytest.mark.parametrize("asked", ["120a-real;86-real", "86-real;120-real"])
def test_code_that_matches_the_recipe_is_recorded(tmp_path, asked):
    manifest = evidence(tmp_path, asked, kernels=WITH_BLACKWELL, cublas=UNEVEN)
    assert manifest.architectures.sass == ("sm_86", "sm_120a")
    assert list(manifest.files) == ["bin/libcublas.so", "bin/libkernels.so"]


@pytest.mark.parametrize(
    ("asked", "libraries", "words"),
    [
        ("121a-real", {"kernels": WITH_BLACKWELL}, "emitted sm_86 and sm_120a"),
        ("86-real", {"kernels": WITH_BLACKWELL}, "emitted sm_86 and sm_120a"),
        ("86-real;89-real", {"kernels": WITHOUT_BLACKWELL}, "compute_89"),
        ("120a-real;86-real", {"kernels": UNEVEN}, "In 1 of 2 containers: sm_86"),
        ("120a-real;86-real", {"cublas": WITH_BLACKWELL}, "no CUDA code"),
    ],
)
def test_code_that_differs_from_the_recipe_fails_the_build(tmp_path, asked, libraries, words):
    with pytest.raises(Refused) as refusal:
        evidence(tmp_path, asked, **libraries)
    finding = refusal.value.finding
    assert finding.cause == "emitted-code-mismatch"
    assert words in finding.message + finding.evidence


def test_effective_cmake_values_are_kept_without_secrets(tmp_path):
    (tmp_path / "CMakeCache.txt").write_text(
        "GGML_NATIVE:BOOL=OFF\r\nGGML_AVX2:BOOL=ON\nLLAMA_HF_TOKEN:STRING=hf_secret\n"
        "LLAMA_UI_URL:STRING=https://me:secret@example.org/ui\nCMAKE_AR:FILEPATH=/usr/bin/ar\n"
    )
    manifest = evidence(tmp_path, kernels=WITH_BLACKWELL)
    assert set(manifest.cmake_values) == {"GGML_NATIVE", "GGML_AVX2", "LLAMA_UI_URL"}
    assert "secret" not in manifest.model_dump_json()
    assert (manifest.cpu.native, manifest.cpu.flags) == (False, ("avx2",))


@pytest.mark.parametrize("optimisation", ["-O0", "-O3"])
def test_the_instructions_are_read_from_ggmls_own_functions(tmp_path, optimisation):
    code = "int ggml_cpu_has_avx512(void) { return 1; } int ggml_cpu_has_fma(void) { return 0; }"
    library = compile_c(tmp_path / "bin/libggml-cpu.so", "-shared", "-s", optimisation, code=code)
    cpu = evidence(library.parents[1]).cpu
    if cpu.arch != "x86_64":
        pytest.skip("the functions are read on x86-64 only")
    assert cpu.flags == ("avx512f",)


def test_an_unknown_need_is_neither_met_nor_missing():
    build, machine = stored("b"), described_machine("two-cards")

    def lacking(flags):
        cpu = build.manifest.cpu.replace(flags=flags)
        return missing_instructions(
            build.replace(manifest=build.manifest.replace(cpu=cpu)), machine
        )

    assert (lacking(None), lacking(("avx2",)), lacking(("avx512f",))) == (None, (), ("avx512f",))


def test_a_build_is_judged_from_its_manifest_alone():
    build = stored("old", backend=WITHOUT_BLACKWELL)
    shutil.rmtree(build.bin)
    machine = described_machine("two-cards")
    assert [one.cause for one in judge_build(build, machine)] == ["ptx-too-new", None]
    assert [one.index for one in unserved_gpus(build, machine)] == [0]
    assert judge_build(stored("cpu"), machine) == ()


def test_real_trees_say_which_models_and_switches_they_have(tmp_path, lab):
    newest = evidence(tmp_path, source=lab("source-dec"))
    oldest = evidence(tmp_path, source=lab("source-aug"))
    assert {"llama", "muse-glimmer"} <= set(newest.model_architectures)
    assert "muse-glimmer" not in oldest.model_architectures
    assert "GGML_CUDA_PDL" in set(newest.runtime_switches) - set(oldest.runtime_switches)


def test_a_real_binary_knows_what_its_generations_tree_knows(lab):
    build = adopt(lab("server-aug"), "aug")
    assert all(knows_architecture(build, name) for name in architectures_of_tree(lab("source-aug")))
    assert not any(knows_architecture(build, name) for name in ("qwen35", "muse-glimmer"))


def test_a_binary_without_the_table_cannot_tell(tmp_path):
    build = adopt(compile_c(tmp_path / "llama-server"), "bare")
    assert knows_architecture(build, "llama") is None


@given(
    st.lists(st.sampled_from(["LLM_ARCH_NAMES", "{", "}", ";", '{ LLM_ARCH_A, "a" }', "//", "\n"]))
)
def test_any_text_gives_names_or_none(pieces):
    assert architectures_in(" ".join(pieces)) in (None, ("a",))
