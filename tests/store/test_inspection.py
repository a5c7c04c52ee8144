import os
import shutil
import subprocess
import zipfile

import pytest

from llamakiln.findings import BadInput
from llamakiln.store.inspection import inspect_path
from support.builds import FATBINS, UNEVEN, WITH_BLACKWELL, WITHOUT_BLACKWELL, compile_c
from support.lab import program
from support.machines import described_machine

TWO_CARDS = described_machine("two-cards")


def verdicts(path, machine=TWO_CARDS):
    return [(gpu.verdict, gpu.cause) for gpu in inspect_path(path, machine, "").gpus]


def causes(inspection):
    return [finding.cause for finding in inspection.findings]


def put(sample, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(sample, path)


@pytest.mark.parametrize(
    ("sample", "machine", "expected"),
    [
        (WITHOUT_BLACKWELL.name, "two-cards", [("fails", "ptx-too-new"), ("native", None)]),
        (UNEVEN.name, "two-cards", [("partial", "no-kernel-image"), ("native", None)]),
        ("cuda13.0-sm100-ptx100.o", "rtx5090", [("jit", None)]),
        (WITH_BLACKWELL.name, "gb10", [("fails", "no-kernel-image")]),
        ("cuda13.0-compute120f-sm120.fatbin", "gb10", [("native", None)]),
        ("cuda12.8-compress-none.fatbin", "old-driver", [("native", None)]),
        ("cuda12.8-compress-size.fatbin", "old-driver", [("fails", "driver-too-old")]),
        (UNEVEN.name, "old-driver", [("fails", "driver-too-old")]),
        ("cuda13.0-lto.o", "rtx5090", [("fails", "no-kernel-image")]),
    ],
)
def test_each_card_gets_its_verdict(sample, machine, expected):
    assert verdicts(FATBINS / sample, described_machine(machine)) == expected


def test_a_program_is_followed_to_its_libraries_and_never_run(tmp_path):
    put(WITH_BLACKWELL, tmp_path / "lib/libkernels.so")
    ran = tmp_path / "ran"
    code = f'#include <stdio.h>\nint main(void) {{ fopen("{ran}", "w"); }}'
    linking = [f"-L{tmp_path}/lib", "-lkernels", "-Wl,--unresolved-symbols=ignore-all"]
    app = compile_c(tmp_path / "bin/app", *linking, "-Wl,-rpath,$ORIGIN/../lib", code=code)
    (tmp_path / "link").symlink_to(app)

    for path in (app, tmp_path / "link", tmp_path / "bin", tmp_path):
        inspection = inspect_path(path, TWO_CARDS, "")
        assert (inspection.sass, inspection.containers) == (("sm_86", "sm_120a"), 1)
    assert not ran.exists()


@pytest.mark.parametrize(("tags", "wins"), [("enable", "sm_89"), ("disable", "sm_120a")])
def test_ld_library_path_outranks_runpath_but_not_rpath(tmp_path, tags, wins):
    put(WITH_BLACKWELL, tmp_path / "own/libkernels.so")
    put(WITHOUT_BLACKWELL, tmp_path / "users/libkernels.so")
    linking = [f"-L{tmp_path}/own", "-lkernels", "-Wl,--unresolved-symbols=ignore-all"]
    app = compile_c(tmp_path / "app", *linking, f"-Wl,--{tags}-new-dtags,-rpath,{tmp_path}/own")
    assert wins in inspect_path(app, TWO_CARDS, str(tmp_path / "users")).sass


def test_backends_beside_a_ggml_program_count_but_not_beside_any_other(tmp_path):
    put(WITH_BLACKWELL, tmp_path / "libggml-cuda.so")
    assert inspect_path(compile_c(tmp_path / "llama-server"), TWO_CARDS, "").ok

    other = inspect_path(compile_c(tmp_path / "editor"), TWO_CARDS, "")
    assert (other.sass, causes(other)) == ((), ["no-cuda-code"])


def test_a_lost_backend_is_named_rather_than_taken_for_no_cuda_code(tmp_path):
    library = compile_c(tmp_path / "libggml-cuda.so", "-shared", code="")
    server = compile_c(tmp_path / "llama-server", f"-L{tmp_path}", "-lggml-cuda")
    library.unlink()
    assert causes(inspect_path(server, TWO_CARDS, "")) == ["library-missing"]


def test_nvidias_libraries_are_listed_and_never_judged(tmp_path):
    put(UNEVEN, tmp_path / "libcublasLt.so.13")
    alone = inspect_path(tmp_path, TWO_CARDS, "")
    assert (alone.ok, alone.gpus, causes(alone)) == (True, (), ["nvidia-library"])

    put(WITH_BLACKWELL, tmp_path / "libggml-cuda.so")
    both = inspect_path(tmp_path, TWO_CARDS, "")
    assert [gpu.verdict for gpu in both.gpus] == ["native", "native"]
    assert [listing.nvidia for listing in both.binaries] == [False, True]


@pytest.mark.parametrize(("mark", "verdict"), [("CUBLAS_LOGINFO_DBG", "native"), ("", "partial")])
def test_a_statically_linked_cublas_is_not_held_against_a_program(tmp_path, mark, verdict):
    parts = ("cuda12.9-suffixes.fatbin", "cuda12.4-sm90a-ptx90a.fatbin")
    included = "".join(f'.incbin \\"{FATBINS / part}\\"\\n' for part in parts)
    code = f'asm(".section .nv_fatbin\\n{included}.text");'
    code += f'const char mark[] = "{mark}"; int main() {{}}'
    app = compile_c(tmp_path / "app", code=code)
    assert verdicts(app, described_machine("rtx5090"))[0][0] == verdict


def test_a_build_folder_is_judged_without_cmakes_own_test_programs(tmp_path):
    put(WITH_BLACKWELL, tmp_path / "bin/libggml-cuda.so")
    put(WITHOUT_BLACKWELL, tmp_path / "CMakeFiles/4.0.2/CompilerIdCUDA/a.out")
    (tmp_path / "bin/libggml-cuda.so.0").symlink_to("libggml-cuda.so")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    inspection = inspect_path(tmp_path, TWO_CARDS, "")
    assert (inspection.ok, inspection.containers) == (True, 1)


def test_a_damaged_library_in_a_folder_is_named_and_spoils_the_answer(tmp_path):
    put(WITH_BLACKWELL, tmp_path / "good.so")
    (tmp_path / "cut.so").write_bytes(WITH_BLACKWELL.read_bytes()[:5000])
    inspection = inspect_path(tmp_path, TWO_CARDS, "")
    assert not inspection.ok
    assert "cut.so is damaged" in inspection.findings[0].message


def test_a_static_library_is_read_object_by_object(tmp_path):
    objects = [FATBINS / "cuda13.0-sm100-ptx100.o", FATBINS / "cuda12.0-sm61-sm90a-ptx61.o"]
    subprocess.run([program("ar"), "rc", tmp_path / "libk.a", *objects], check=True)
    assert [verdict for verdict, _ in verdicts(tmp_path / "libk.a")] == ["jit", "partial"]


@pytest.mark.parametrize("named", ["", "bin/python3", "lib/python3.12/site-packages/torch"])
def test_an_environment_stands_for_its_pytorch(tmp_path, named):
    put(WITH_BLACKWELL, tmp_path / "lib/python3.12/site-packages/torch/lib/libtorch_cuda.so")
    put(WITHOUT_BLACKWELL, tmp_path / "lib/python3.12/site-packages/other/kernels.so")
    put(program("true"), tmp_path / "bin/python3")
    inspection = inspect_path(tmp_path / named, TWO_CARDS, "")
    assert (inspection.kind, inspection.sass) == ("pytorch", ("sm_86", "sm_120a"))


def test_a_damaged_wheel_is_refused_wherever_the_damage_is(tmp_path):
    wheel = tmp_path / "k.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(WITH_BLACKWELL, "k/k.so")
    sound, refused = wheel.read_bytes(), 0
    for place in [*range(0, len(sound), 61), *range(len(sound) - 80, len(sound))]:
        wheel.write_bytes(sound[:place] + bytes([sound[place] ^ 0x55]) + sound[place + 1 :])
        try:
            assert inspect_path(wheel, TWO_CARDS, "").sass == ("sm_86", "sm_120a"), place
        except BadInput:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a Linux binary"),
        (b"#!/bin/sh\n", "a script"),
        (b"MZ\x90\0", "a Windows program"),
        (b"GGUF\3\0\0\0", "a model"),
        (b"\x7fELF", "damaged"),
        (b"PK\3\4", "damaged"),
    ],
)
def test_a_file_of_another_kind_is_refused_by_name(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(BadInput, match=words):
        inspect_path(tmp_path / "file", TWO_CARDS)
