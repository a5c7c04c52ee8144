import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.cuda.architectures import (
    Capability,
    as_llama_cpp_builds,
    cmake_list,
    parse_architectures,
)
from llamakiln.findings import BadInput, Refused

CARDS = [Capability(12, 0), Capability(8, 6)]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("120;86", "120;86"),
        ("120, 86 ", "120;86"),
        ("12.0 8.6+PTX", "120-real;86"),
        ("12.1a", "121a-real"),
        ("sm_120a", "120a-real"),
        ("SM_86 compute_86", "86"),
        ("86-real;90-virtual", "86-real;90-virtual"),
        ("native", "120-real;86-real"),
        ("-gencode arch=compute_120f,code=sm_121", "121-real"),
        ('-gencode=arch=compute_75,code="sm_86,compute_75"', "86-real;75-virtual"),
        ("--generate-code=arch=compute_89,code=[compute_89,sm_89]", "89"),
        ("-arch=sm_100", "100"),
        ('-DCMAKE_CUDA_ARCHITECTURES="86;89"', "86;89"),
        ("“86;89”\r\n", "86;89"),
    ],
)
def test_lists_read_as_people_type_them(typed, meant):
    assert cmake_list(parse_architectures(typed, CARDS)) == meant


@pytest.mark.parametrize("typed", ["", " ; ", "cu128", "12", "8.66", "86-reel", "all", "9" * 5000])
def test_what_is_no_list_is_refused(typed):
    with pytest.raises(BadInput):
        parse_architectures(typed)


def test_a_toolkit_version_is_told_apart_from_an_architecture():
    with pytest.raises(BadInput, match="toolkit version"):
        parse_architectures("cu128")


def test_native_needs_a_card():
    with pytest.raises(Refused) as refusal:
        parse_architectures("native")
    assert refusal.value.finding.cause == "arch-native-without-gpu"


def test_only_plain_12x_is_rewritten():
    rewritten = as_llama_cpp_builds(parse_architectures("120;121-virtual;120f-real;100;86"))
    assert cmake_list(rewritten) == "120a;121a-virtual;120f-real;100;86"


PIECES = ["sm_", "compute_", "-real", "+PTX", "code=", "arch=", "-gencode", ";", ".", " ", "a", "f"]


@given(st.lists(st.sampled_from(PIECES) | st.integers(0, 130).map(str) | st.text(max_size=3)))
def test_any_text_is_refused_or_survives_a_round_trip(pieces):
    with contextlib.suppress(BadInput):
        parsed = parse_architectures("".join(pieces), CARDS)
        assert parse_architectures(cmake_list(parsed)) == parsed
