"""What only other toolkits, other headers and the real tree can show."""

import shutil
import subprocess

import pytest

from llamakiln.builder.patches import BUILTIN_PATCHES
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.builder.tree import CUDA_SOURCES
from llamakiln.findings import BadInput, Refused
from llamakiln.machine.toolkits import probe_toolkit
from llamakiln.store.builds import build_names
from support import miniature
from support.building import build

pytestmark = pytest.mark.slow


def compile_real(toolkit, cxx, root, name, *flags):
    includes = [f"-I{root}/ggml/include", f"-I{root}/ggml/src"]
    argv = [toolkit.nvcc, "-ccbin", cxx, "-std=c++17", "-arch=sm_120a", "-extended-lambda"]
    argv += [*includes, *flags, root / CUDA_SOURCES / name]
    return subprocess.run(argv, capture_output=True, text=True, cwd=root)


@pytest.fixture
def real_tree(lab, tmp_path):
    shutil.copytree(lab("source-dec") / "ggml", tmp_path / "ggml")
    return tmp_path


@pytest.fixture
def toolkit(lab):
    return probe_toolkit(lab("cuda-12.9") / "bin/nvcc")


def test_disable_pdl_takes_pdl_out_of_a_real_kernel(real_tree, toolkit):
    def ptx():
        result = compile_real(toolkit, "g++", real_tree, "scale.cu", "--ptx")
        assert result.returncode == 0, result.stderr
        return (real_tree / "scale.ptx").read_text()

    assert "griddepcontrol" in ptx()
    BUILTIN_PATCHES["disable-pdl"].apply(real_tree, toolkit)
    assert "griddepcontrol" not in ptx()


def test_the_header_mirror_lets_a_real_file_compile_on_a_new_glibc(lab, real_tree, toolkit):
    view, cxx = ToolkitView(toolkit), lab("glibc-2.41") / "bin/g++"
    original = view.math_header.read_bytes()
    assert "cospi" in compile_real(toolkit, cxx, real_tree, "norm.cu", "-c").stderr
    view.make(mirror_headers=True)
    result = compile_real(toolkit, cxx, real_tree, "norm.cu", "-c", f"-I{view.header_mirror}")
    assert result.returncode == 0, result.stderr
    assert view.math_header.read_bytes() == original


def test_a_new_glibc_gets_its_patch_unasked(lab, toolkit, tmp_path, monkeypatch):
    tree = miniature.source_tree(tmp_path / "tree")
    choices = {
        "architectures": "70-real",
        "toolkit": str(toolkit.nvcc),
        "host_compiler": str(lab("glibc-2.41") / "bin/gcc"),
        # The lab has that glibc's headers, and not its library.
        "options": {
            "CMAKE_EXE_LINKER_FLAGS": "-Wl,--warn-unresolved-symbols",
            "LLAMA_OPENSSL": "OFF",
        },
    }
    (patch,) = build(tree, **choices).manifest.patches
    assert (patch.id, patch.state) == ("glibc-math-headers", "applied")
    monkeypatch.setenv("LLAMAKILN_HOME", str(tmp_path / "my home"))
    with pytest.raises(BadInput, match="blank or quote"):
        build(tree, **choices)


def test_condas_compiler_links_with_no_driver_and_keeps_the_stub_out(lab, toolkit, tmp_path):
    tree = miniature.source_tree(tmp_path / "tree", "needs-driver")
    tools = {"toolkit": str(toolkit.nvcc), "host_compiler": str(lab("gcc-14") / "bin/g++")}
    built = build(tree, architectures="86-real", **tools)
    dynamic = subprocess.check_output(["readelf", "-d", built.bin / "libggml-cuda.so"], text=True)
    assert "libcuda.so.1" in dynamic
    assert not [word for word in ("stubs", "link-only") if word in dynamic + built.library_path()]


def test_condas_openmp_library_travels_with_the_build(lab, tmp_path):
    tree = miniature.source_tree(tmp_path / "tree", "needs-openmp")
    built = build(tree, backend="cpu", host_compiler=str(lab("gcc-14") / "bin/g++"))
    loaded = subprocess.check_output(["ldd", built.server], env={}, text=True)
    assert f"libgomp.so.1 => {built.bin}/" in loaded


def test_a_symbol_that_no_library_defines_fails_the_build(lab, tmp_path):
    tree = miniature.source_tree(tmp_path / "tree", "needs-openmp")
    unlinked = {"OpenMP_C_FLAGS": "-fopenmp", "OpenMP_C_LIB_NAMES": "m", "OpenMP_m_LIBRARY": "m"}
    with pytest.raises(Refused) as failure:
        build(tree, backend="cpu", host_compiler=str(lab("gcc-14") / "bin/g++"), options=unlinked)
    assert "GOMP_parallel" in failure.value.finding.message + failure.value.log.read_text()
    assert build_names() == []


def test_nvidias_wheels_build_as_pip_left_them(lab, tmp_path):
    tree = miniature.source_tree(tmp_path / "tree")
    built = build(tree, architectures="86-real", toolkit=str(lab("cuda-wheels")))
    assert built.manifest.recipe.toolkit.layout == "wheel"
    assert subprocess.run([built.server, "--version"], env={}, capture_output=True).returncode == 0


def test_a_forced_compiler_that_is_too_new_fails_in_seconds(lab, toolkit, tmp_path):
    tools = {"toolkit": str(toolkit.nvcc), "host_compiler": str(lab("gcc-15") / "bin/g++")}
    with pytest.raises(Refused) as failure:
        build(miniature.source_tree(tmp_path / "tree"), architectures="86", force=True, **tools)
    assert failure.value.finding.cause == "host-compiler-too-new"
    assert "Building CUDA object" not in failure.value.log.read_text()
