import contextlib
import os
import struct

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.findings import BadInput
from llamakiln.models.fit import Fitter
from llamakiln.models.gguf import Skipped, read_header
from llamakiln.models.memory import Load
from llamakiln.models.setup import Setup
from llamakiln.models.shape import read_shape
from llamakiln.models.tensor_types import FILE_TYPES, TENSOR_TYPES
from support.models import SAMPLES, cards, sample_model, write_gguf, write_model


def refusal(path):
    with pytest.raises(BadInput) as raised:
        read_header(path)
    return raised.value.finding


@pytest.mark.parametrize("architecture", SAMPLES)
def test_a_header_reads_as_the_gguf_package_reads_it(tmp_path, architecture):
    path = sample_model(tmp_path, architecture)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    assert [tuple(tensor) for tensor in ours.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes) for t in theirs.tensors
    ]
    assert {k: list(v) if isinstance(v, tuple) else v for k, v in ours.metadata.items()} == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
    }


def test_the_types_are_the_gguf_packages():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = TENSOR_TYPES[kind.value]
        assert ours.name == kind.name
        assert (ours.block, ours.block_bytes) == sizes or kind.name == "Q8_1"  # never in a file
    named = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    assert all(named[value] == name for value, name in FILE_TYPES.items() if value in named)


def test_a_real_vocabulary_is_stepped_over_exactly(lab):
    metadata = read_header(lab("source-dec") / "models/ggml-vocab-gemma-4.gguf").metadata
    assert metadata["tokenizer.ggml.tokens"] == Skipped(262_144)
    assert metadata["tokenizer.ggml.bos_token_id"] == 2


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def array(kind, count):
    return start(keys=1) + struct.pack("<Q1sIIQ", 1, b"k", 9, kind, count)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (struct.pack("<Q", 20) + b'{"__metadata__"', "safetensors"),
        (b"tjgg\3\0\0\0", "old GGML format"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3", "truncated"),
        (start(version=9), "version 9"),
        (start(tensors=1 << 60), "tensors, where the limit"),
        (start(keys=1 << 40), "metadata keys, where the limit"),
        (start(keys=1) + struct.pack("<Q", 1 << 62), "bytes in one string"),
        (array(8, 1 << 50), "strings, where the limit"),
        (array(6, 1 << 50), "claims to be over"),
        (array(8, 2) + struct.pack("<Q", (1 << 64) - 1), "claims to be over"),
        (array(9, 1), "unknown type 9"),
        (start(keys=5) + bytes(4096), "empty or repeated"),
    ],
)
def test_what_is_not_a_sound_gguf_is_refused_by_name(tmp_path, content, words):
    (tmp_path / "m.gguf").write_bytes(content)
    finding = refusal(tmp_path / "m.gguf")
    assert (finding.cause, words in finding.message) == ("model-file-bad", True), finding


def test_one_missing_byte_of_weights_is_noticed(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    whole = path.stat().st_size
    os.truncate(path, whole - 1)
    assert f"tensors need {whole:,}" in refusal(path).evidence


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "not a regular file" in refusal(tmp_path / "pipe.gguf").message
    assert "a folder" in refusal(tmp_path).message
    assert refusal(tmp_path / "absent.gguf").cause == "model-file-missing"


def test_a_forks_tensor_type_is_sized_by_where_the_next_begins(tmp_path):
    tensors = {"first": ((64, 8), "F16"), "second": ((32,), "F32")}
    path = write_gguf(tmp_path / "m.gguf", "llama", {}, tensors)
    shape = struct.pack("<QQ", 64, 8)
    path.write_bytes(path.read_bytes().replace(shape + b"\1\0", shape + b"\x89\0"))
    assert read_header(path).tensors[0] == ("first", (64, 8), "type 137", 1024)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    extra = {
        "{arch}.full_attention_interval": 2,
        "{arch}.nextn_predict_layers": 1,
        "{arch}.ssm.inner_size": 64,
        "{arch}.ssm.state_size": 8,
        "tokenizer.ggml.tokens": ["a", "bc"],
    }
    folder = tmp_path_factory.mktemp("fuzz")
    path = write_model(folder / "seed.gguf", "qwen35", extra, layers=2, vocabulary=32, experts=2)
    return folder, path.read_bytes()[:2400], path.stat().st_size


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 1300), st.binary(min_size=1, max_size=4)), max_size=3))
def test_any_damage_is_refused_or_estimated(hybrid, damage):
    folder, header, size = hybrid
    data = bytearray(header)
    for at, replacement in damage:
        data[at : at + len(replacement)] = replacement
    path = folder / f"{hash(bytes(data))}.gguf"
    path.write_bytes(data)
    os.truncate(path, size)
    hardware = cards(1, 1, host_gib=16)
    with contextlib.suppress(BadInput):
        load = Load(read_shape(path), Setup(4096))
        choose = frozenset(("context", "gpu_layers", "tensor_split", "cache_type"))
        assert Fitter(load, hardware, choose).fit().placed.estimate.host.total > 0
