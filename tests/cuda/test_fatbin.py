import io
import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.cuda.binaries import read_binary, read_stream
from llamakiln.findings import BadInput
from llamakiln.values import Version
from support.builds import FATBINS, WITH_BLACKWELL
from support.lab import program

EXPECTED = json.loads((FATBINS / "expected.json").read_text())


def names(binary, kind):
    images = (image for container in binary.containers for image in container.images)
    return [image.name for image in images if image.kind == kind]


@pytest.mark.parametrize("sample", EXPECTED)
def test_reads_what_the_compile_flags_asked_for(sample):
    expected, binary = EXPECTED[sample], read_binary(FATBINS / sample)
    images = [image for container in binary.containers for image in container.images]

    assert names(binary, "sass") == expected["sass"]
    assert names(binary, "ptx") == expected["ptx"]
    assert len(binary.containers) == expected["containers"]
    assert {str(image.isa) for image in images if image.isa} == {expected["ptx_isa"]} - {None}
    assert sum(len(one.other) for one in binary.containers) == len(expected["other_kinds"])
    if images:
        compressed = any(image.needs_decompression for image in images)
        assert compressed == ("zstd" in expected["compression"])


@pytest.mark.parametrize("sample", [name for name in EXPECTED if "lto" not in name])
def test_tells_cuda_13_from_cuda_12_without_a_runtime_to_go_by(sample):
    toolkits = {
        image.toolkit for one in read_binary(FATBINS / sample).containers for image in one.images
    }
    assert toolkits == {Version.of(int(sample[4:6]))}


def test_agrees_with_cuobjdump_on_a_real_llama_cpp_backend(lab):
    library = lab("ggml-cuda") / "lib/libggml-cuda.so"
    command = [lab("cuobjdump") / "bin/cuobjdump", "--list-elf", "--list-ptx", library]
    listing = subprocess.check_output(command, text=True)
    binary = read_binary(library)

    assert len(binary.containers) > 100
    assert names(binary, "sass") == re.findall(r"(sm_\w+)\.cubin", listing)
    assert names(binary, "ptx") == [f"compute_{n}" for n in re.findall(r"sm_(\w+)\.ptx", listing)]
    assert {image.toolkit for one in binary.containers for image in one.images} == {Version.of(12)}


def test_reads_headers_that_carry_file_names(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k(float* x) { x[0] = 1; }")
    flags = ["-fatbin", "-lineinfo", "-arch=sm_86", "k.cu"]
    subprocess.run([program("nvcc"), *flags], cwd=tmp_path, check=True)
    binary = read_binary(tmp_path / "k.fatbin")
    assert (names(binary, "sass"), names(binary, "ptx")) == (["sm_86"], ["compute_86"])


def test_zero_padding_between_containers_is_skipped():
    one = (FATBINS / "cuda12.8-compress-size.fatbin").read_bytes()
    binary = read_stream(io.BytesIO(one + bytes(200) + one + bytes(3)), Path("x"))
    assert names(binary, "sass") == ["sm_86", "sm_86"]


@pytest.mark.parametrize("sample", [WITH_BLACKWELL, FATBINS / "cuda13.5-concat.fatbin"])
def test_a_file_cut_short_anywhere_is_damaged(sample):
    data = sample.read_bytes()
    for length in range(4, len(data), 97):
        with pytest.raises(BadInput, match="is damaged"):
            read_stream(io.BytesIO(data[:length]), sample)


@settings(max_examples=1000)
@given(st.sampled_from(sorted(EXPECTED)), st.data())
def test_a_mutated_file_is_read_or_refused(sample, data):
    content = bytearray((FATBINS / sample).read_bytes())
    # Most of a file is payload, so aim at its headers and tables.
    headers = [0, content.index(b"\x50\xed\x55\xba"), max(len(content) - 1500, 0)]
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.sampled_from(headers)) + data.draw(st.integers(0, 400)) * 4
        junk = data.draw(st.binary(min_size=1, max_size=8) | st.just(b"\xff" * 8))
        content[start : start + len(junk)] = junk
    try:
        binary = read_stream(io.BytesIO(content), Path(sample))
    except BadInput:
        return
    assert all(re.fullmatch(r"sm_\d{2,3}[af]?", name) for name in names(binary, "sass"))
