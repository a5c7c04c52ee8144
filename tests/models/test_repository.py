import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.models.repository import companion_of, model_for, models_among, tag_of


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("Qwen3-30B-A3B-Q4_K_M.gguf", "Q4_K_M"),
        ("Qwen3-30B-A3B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("llama-2-7b.Q5_K_S.gguf", "Q5_K_S"),
        ("Mistral-Small.i1-IQ3_XXS.gguf", "IQ3_XXS"),
        ("qwen2.5-7b-instruct-q4_k_m-00001-of-00002.gguf", "Q4_K_M"),
        ("UD-TQ1_0/Big-UD-TQ1_0-00001-of-00004.gguf", "UD-TQ1_0"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("phi-3-mini-fp16.gguf", "FP16"),
        ("m-Q4_K_M-imat.gguf", "Q4_K_M"),
        ("model.gguf", "model"),
        ("my model.gguf", None),
    ],
)
def test_a_quant_goes_by_the_name_that_people_give_it(name, tag):
    assert tag_of(name, [name]) == tag


def test_models_that_share_a_quant_get_longer_tags():
    models = ["a-4B-F16.gguf", "a-8B-BF16.gguf", "a-8B-F16.gguf", "x/a-4B-F16.gguf"]
    assert [tag_of(one, models) for one in models] == ["F16", "BF16", "8B-F16", None]


_WORDS = st.sampled_from(["m", "8B", "UD", "Q4_K_M", "q4_k_m", "F16", "BF16", "i1", "Q4_K"])
_NAMES = st.builds(
    lambda folder, words, sign: f"{folder}{sign.join(words)}.gguf",
    st.sampled_from(["", "Q4_K_M/", "old/"]),
    st.lists(_WORDS, min_size=1, max_size=4),
    st.sampled_from("-."),
)


@given(st.lists(_NAMES, unique=True, max_size=6))
def test_a_tag_always_leads_llama_cpp_to_its_own_file(models):
    for model in models:
        assert not (tag := tag_of(model, models)) or model_for(tag, models) == model


def test_shards_projectors_drafts_and_importance_matrices_are_not_models():
    names = ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-F16.gguf", "imatrix.gguf"]
    assert models_among([*names, "mtp-a.gguf", "x/eagle3-a.gguf"]) == names[:1]


def test_with_no_tag_llama_cpp_prefers_four_bits_then_eight_then_the_first():
    models = ["m-F16.gguf", "m-Q8_0.gguf", "m-Q4_K_M.gguf"]
    assert [model_for("", models[:count]) for count in (3, 2, 1)] == models[::-1]


def test_a_companion_is_the_nearest_above_then_of_the_same_tag_then_the_nearest_in_bits():
    names = ["mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"]
    assert companion_of("m-Q4_K_M.gguf", "mtp-", names, "q4_k_m") == names[2]
    assert companion_of("m-Q4_K_S.gguf", "mtp-", names, "Q4_K_S") == names[1]
    assert companion_of("x/m-Q6_K.gguf", "mtp-", [*names, "x/mtp-F32.gguf"]) == "x/mtp-F32.gguf"
    assert companion_of("m-Q6_K.gguf", "mtp-", ["x/mtp-F32.gguf"]) is None
