import json
import os
import platform
import shutil

import pytest

from llamakiln.cuda import releases
from llamakiln.findings import BadInput
from llamakiln.machine import places, toolkits
from llamakiln.machine import toolkits as layouts
from llamakiln.machine.compilers import compiler_candidates, probe_compiler
from llamakiln.machine.detect import detect, remember_folder
from llamakiln.machine.model import read_machine
from llamakiln.values import Version
from support.lab import program

ARCH = platform.machine()
HEADERS = ("cuda_runtime.h", "crt/host_config.h", "cub/cub.cuh", "nvml.h")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def files(root, *names):
    for name in names:
        script(root / name, "")


def path_toolkit():
    return toolkits.probe_toolkit(program("nvcc"))


def test_a_real_nvcc_agrees_with_the_tables():
    toolkit = path_toolkit()
    release = releases.release_of(toolkit.version)
    assert set(toolkit.targets) == set(release.targets)
    assert (toolkit.max_gcc, toolkit.max_clang) == (release.max_gcc, release.max_clang)


def test_wrappers_links_and_variables_lead_to_one_toolkit(tmp_path, monkeypatch):
    real = path_toolkit().nvcc
    script(tmp_path / "wrapped/nvcc", f'exec {real} "$@"')
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/nvcc").symlink_to(real)
    monkeypatch.setenv("PATH", f"{tmp_path}/wrapped:{tmp_path}/linked:{os.environ['PATH']}")
    monkeypatch.setenv("CUDACXX", str(real))
    found = detect().toolkits
    assert [one.nvcc for one in found if one.on_path] == [real]
    assert [one.nvcc for one in found].count(real) == 1
    assert not [one for one in found if tmp_path in one.nvcc.parents]


def test_an_nvcc_with_unfamiliar_help_is_asked_for_its_list(tmp_path):
    answers = "case $1 in --version) echo release 14.1, V14.1.7;; --list*) echo sm_140 sm_86;; esac"
    toolkit = toolkits.probe_toolkit(script(tmp_path / "cuda 14/bin/nvcc", answers))
    assert list(map(str, toolkit.targets)) == ["86", "140", "140a", "140f"]


def test_a_hung_nvcc_costs_one_row(tmp_path, monkeypatch):
    hung = script(tmp_path / "cuda-12.4/bin/nvcc", "sleep 600")
    monkeypatch.setenv("CUDA_HOME", str(hung.parents[1]))
    by_nvcc = {one.nvcc: one for one in detect().toolkits}
    assert "does not answer" in by_nvcc[hung].problem.message
    assert by_nvcc[hung].version == Version.of(12, 4)
    assert by_nvcc[path_toolkit().nvcc].problem is None


def test_every_usual_place_is_searched(tmp_path):
    expected = [
        "usr/local/cuda-12.9/bin/nvcc",
        "opt/cuda/bin/nvcc",
        "opt/nvidia/hpc_sdk/Linux_x86_64/25.9/cuda/13.0/bin/nvcc",
        "usr/lib/nvidia-cuda-toolkit/bin/nvcc",
        "home/miniforge3/envs/cuda/bin/nvcc",
        "venv/lib/python3.12/site-packages/nvidia/cu13/bin/nvcc",
        "added/mine/bin/nvcc",
    ]
    files(tmp_path, *expected)
    (tmp_path / "usr/local/cuda").symlink_to("cuda-12.9")
    environ = {"PATH": "", "HOME": f"{tmp_path}/home", "VIRTUAL_ENV": f"{tmp_path}/venv"}
    found = places.nvcc_candidates(environ, [tmp_path / "added"], tmp_path)
    ours = [one.resolve() for one in found if tmp_path in one.parents]
    assert sorted(ours) == sorted(tmp_path / name for name in expected)


def test_debian_keeps_its_wrapper_and_uses_the_systems_folders(tmp_path):
    home, libraries = "usr/lib/nvidia-cuda-toolkit/bin", f"usr/lib/{ARCH}-linux-gnu"
    files(tmp_path, "usr/bin/nvcc", f"{home}/nvcc", f"{home}/cicc", f"{libraries}/libcudart.so")
    files(tmp_path, f"{libraries}/stubs/libcuda.so", *(f"usr/include/{name}" for name in HEADERS))
    toolkit = layouts.describe(tmp_path / home / "nvcc", Version.of(12, 0))
    assert (toolkit.layout, toolkit.nvcc) == ("debian", tmp_path / "usr/bin/nvcc")
    assert toolkit.missing == ("cublas",)


def test_the_hpc_sdk_has_its_cublas_next_door(tmp_path):
    root, target = tmp_path / "cuda/13.0", f"targets/{ARCH}-linux"
    files(root, "bin/nvcc", "nvvm/bin/cicc", *(f"{target}/include/{name}" for name in HEADERS))
    files(root, f"{target}/lib/libcudart.so", f"{target}/lib/stubs/libcuda.so")
    files(tmp_path / "math_libs/13.0", "include/cublas_v2.h", "lib64/libcublas.so")
    toolkit = layouts.describe(root / "bin/nvcc", Version.of(13, 0))
    assert (toolkit.layout, toolkit.missing) == ("hpc-sdk", ())


def test_wheels_out_of_step_are_unusable(tmp_path):
    files(tmp_path, "nvidia/cu13/bin/nvcc", "nvidia_nvvm-13.5.37.dist-info/RECORD")
    toolkit = layouts.describe(tmp_path / "nvidia/cu13/bin/nvcc", Version.of(13, 0, 88))
    assert toolkit.problem.cause == "toolkit-mixed"


def test_compilers_come_in_pairs_once_each_by_their_lasting_name(tmp_path):
    files(tmp_path, "g++-13", "gcc-13", "g++-14", "clang++-18", "clang-18", "ccache", "gcc")
    files(tmp_path, "riscv64-linux-gnu-g++", "riscv64-linux-gnu-gcc", "gcc-12")
    files(tmp_path, f"{ARCH}-conda-linux-gnu-g++", f"{ARCH}-conda-linux-gnu-gcc")
    (tmp_path / "g++").symlink_to("g++-13")
    (tmp_path / "g++-12").symlink_to("ccache")
    names = [path.name for path in compiler_candidates([tmp_path])]
    assert names == ["clang++-18", "g++-13", f"{ARCH}-conda-linux-gnu-g++"]


def test_a_real_compiler_tells_its_version_and_headers():
    compiler = probe_compiler(program("g++"))
    assert compiler.family == "gcc"
    assert compiler.cc.name == "gcc"
    assert compiler.version.major >= 8
    assert compiler.glibc >= Version.of(2, 17)


def test_an_added_folder_is_remembered_and_an_empty_one_refused(tmp_path):
    with pytest.raises(BadInput, match="holds no toolkit"):
        remember_folder(tmp_path)
    for name in ("g++", "gcc"):
        script(tmp_path / f"bin/{name}-99", f'exec {shutil.which(name)} "$@"')
    remember_folder(tmp_path)
    assert tmp_path / "bin/g++-99" in [compiler.cxx for compiler in detect().compilers]


def test_detect_writes_a_machine_file_that_reads_back(nvml, kiln, tmp_path):
    nvml("two-cards")
    (tmp_path / "m.json").write_text(kiln("detect", "--json").stdout)
    written = json.loads((tmp_path / "m.json").read_text())
    assert written["gpus"][0]["compute_capability"] == "12.0"
    assert read_machine(tmp_path / "m.json").toolkits == detect().toolkits
