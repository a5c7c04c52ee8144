import re
import shutil
import subprocess

import pytest

from llamakiln.builder.tailoring.instances import families_in, read_family
from llamakiln.builder.tailoring.patch import TailoringPatch
from llamakiln.builder.tree import CUDA_SOURCES, INSTANCES
from llamakiln.cuda import kernels
from llamakiln.store.manifest import Recipe
from support.machine_code import ONLY_TRAPS, differing, kernels_in

USUAL = ["F32 matrices", "F16 matrices", "Q4_K matrices", "head size 128", "f16 cache"]


@pytest.fixture
def copied(lab, tmp_path):
    def copy(generation):
        shutil.copytree(lab(f"source-{generation}") / "ggml", tmp_path / "ggml")
        return tmp_path

    return copy


def tailor(root, wanted=USUAL, architectures=("86-real",)):
    patch = TailoringPatch(root, Recipe(backend="cuda", architectures=architectures), wanted)
    patch.apply()
    return patch


def written(root, pattern="*"):
    return "".join(path.read_text() for path in (root / INSTANCES).glob(f"tailored-{pattern}"))


def said_by(text, sentence):
    return kernels.named_in(text.encode(), sentence)


@pytest.mark.parametrize("generation", ["aug", "apr", "dec"])
def test_each_instance_is_either_kept_or_stood_in_for(copied, generation):
    root = copied(generation)
    instances = [one for files in families_in(root).values() for one in read_family(files)]
    assert tailor(root).findings == []
    text = written(root)
    kept = re.findall(r"^template (void .*);$", text, re.MULTILINE)
    stood_in = re.findall(r"^template <> (void .*) {", text, re.MULTILINE)
    assert sorted(kept + stood_in) == sorted(one.signature for one in instances)
    assert (
        {"Q4_K matrices", "head size 128", "f16 cache"} <= said_by(text, kernels.BUILT) <= {*USUAL}
    )
    assert {"Q5_K matrices", "head size 64", "q8_0 cache"} <= said_by(text, kernels.NOT_BUILT)
    assert said_by(text, kernels.NOT_BUILT).isdisjoint(USUAL)


@pytest.mark.parametrize(
    ("generation", "architectures", "tiled"),
    [
        ("dec", ["75", "120a-real"], set()),
        ("dec", ["70-real", "86-real"], {"head size 72", "head size 128"}),
        ("apr", ["86-real"], {"head size 72"}),
    ],
)
def test_tiled_attention_is_kept_where_the_source_would_choose_it(
    copied, generation, architectures, tiled
):
    root = copied(generation)
    tailor(root, [*USUAL, "head size 72"], architectures)
    assert said_by(written(root, "fattn-tile-*"), kernels.BUILT) == tiled


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    if (turing_mma_available(cc)) {", "    if (turing_mma_available(cc) && mask) {"),
        (
            "    if (kv_rows) {\n        return GGML",
            "    if (x) return BEST_FATTN_KERNEL_TILE;\n    if (kv_rows) {\n        return GGML",
        ),
        (
            "        return BEST_FATTN_KERNEL_MMA_F16;\n    }\n\n    const int ncols2_max",
            "        if (x) return BEST_FATTN_KERNEL_MMA_F16;\n    }\n\n    const int ncols2_max",
        ),
        ("ggml_cuda_flash_attn_ext_vec(ctx, dst);", "ggml_cuda_flash_attn_ext_tile(ctx, dst);"),
    ],
)
def test_a_chooser_of_another_shape_keeps_the_tiles(copied, old, new):
    root = copied("dec")
    chooser = root / CUDA_SOURCES / "fattn.cu"
    assert old in chooser.read_text()
    chooser.write_text(chooser.read_text().replace(old, new))
    tailor(root)
    assert said_by(written(root, "fattn-tile-*"), kernels.BUILT) == {"head size 128"}


@pytest.mark.parametrize(
    "addition",
    [
        "#if NEW\nDECL_MMQ_CASE(GGML_TYPE_Q9_K);\n#endif\n",
        "int counter;\n",
        "DECL_SOMETHING_NEW(GGML_TYPE_Q4_0);\n",
        '#include "../mmf.cuh"\n',
    ],
)
def test_a_family_that_is_not_understood_is_left_whole_and_the_rest_are_not(copied, addition):
    root = copied("dec")
    with (root / INSTANCES / "mmq-instance-q4_0.cu").open("a") as file:
        file.write(addition)
    [finding] = tailor(root).findings
    assert (finding.cause, "mmq" in finding.message) == ("built-in-full", True)
    assert written(root, "mmq-*") == ""
    assert "head size 64" in said_by(written(root), kernels.NOT_BUILT)


def test_a_source_laid_out_otherwise_is_not_touched(copied):
    root = copied("aug")
    (root / CUDA_SOURCES / "CMakeLists.txt").unlink()
    patch = tailor(root)
    assert (patch.apply().state, patch.findings[0].cause) == ("not-needed", "built-in-full")
    assert written(root) == ""


def test_wanting_more_changes_no_file_that_held_kernels(lab, tmp_path):
    files = []
    for name, more in (("less", []), ("more", ["Q5_K matrices", "head size 64", "q8_0 cache"])):
        shutil.copytree(lab("source-dec") / "ggml", tmp_path / name / "ggml")
        tailor(tmp_path / name, USUAL + more)
        paths = (tmp_path / name / INSTANCES).glob("tailored-*")
        files.append({(one.name, one.read_text()) for one in paths if "left-out" not in one.name})
    assert files[0] < files[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "head", "stubs"), [("apr", 128, 0), ("dec", 128, 0), ("dec", 64, 2)]
)
def test_real_nvcc_gives_the_same_code_and_the_same_symbols(copied, lab, generation, head, stubs):
    root, toolkit = copied(generation), lab("cuda-12.9")
    tailor(root, [f"head size {head}", "f16 cache"])
    origin = "fattn-vec-instance-f16-f16.cu"

    def compiled(name):
        includes = [f"-I{root}/ggml/include", f"-I{root}/ggml/src"]
        flags = ["-O3", "-std=c++17", "-arch=sm_86", "-use_fast_math", "-extended-lambda"]
        chosen = "-DCHOSEN_" + re.sub(r"\W", "_", origin)
        argv = [toolkit / "bin/nvcc", *flags, *includes, chosen, "-c", root / INSTANCES / name]
        subprocess.run([*argv, "-o", root / f"{name}.o"], check=True)
        return root / f"{name}.o"

    def dispatchers(*objects):
        listing = subprocess.check_output(["nm", "--defined-only", *objects], text=True)
        return sorted(re.findall(r" [TW] (_Z\d+ggml_cuda_flash_attn_ext_vec_caseI\S+)", listing))

    whole = compiled(origin)
    kept = compiled(f"tailored-fattn-vec-head-size-{head}-f16-cache.cu")
    left_out = compiled("tailored-fattn-vec-left-out.cu")
    assert len(dispatchers(whole)) == 3
    assert dispatchers(kept, left_out) == dispatchers(whole)
    less, every = (kernels_in(one, lab("cuobjdump") / "bin/cuobjdump") for one in (kept, whole))
    assert 0 < len(less) < len(every)
    assert differing(less, every) == []
    assert list(less.values()).count({ONLY_TRAPS}) == stubs
