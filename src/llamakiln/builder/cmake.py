"""A recipe as CMake's arguments."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from llamakiln.builder.choices import RPC_WORKERS
from llamakiln.builder.linking import library_values, links_across, runtime_dirs
from llamakiln.builder.toolkit_fitness import COMPRESSION
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.builder.tree import Tree
from llamakiln.cuda.architectures import cmake_list
from llamakiln.machine.model import Compiler
from llamakiln.store.manifest import GLIBC_PATCH, Recipe

_X86_OPTIONS = {
    "GGML_SSE42": {"sse4_2"},
    "GGML_AVX": {"avx"},
    "GGML_AVX2": {"avx2"},
    "GGML_BMI2": {"bmi2"},
    "GGML_FMA": {"fma"},
    "GGML_F16C": {"f16c"},
    "GGML_AVX512": {"avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"},
}
_IKS_KERNELS = "GGML_IQK_FLASH_ATTENTION"
_ARM_FEATURES = {"asimddp": "+dotprod", "asimdhp": "+fp16", "i8mm": "+i8mm"}


def tool(name: str) -> str:
    """The cmake or ninja that was installed with us, so that the system's own may be old."""
    for folder in sys.path:
        if (bundled := Path(folder, name, "data/bin", name)).is_file():
            return str(bundled)
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name) or name


def cmake_arguments(recipe: Recipe, tree: Tree) -> tuple[str, ...]:
    """Ours first. The user's replace them, except that lists of flags are joined."""
    values = {"CMAKE_BUILD_TYPE": "Release", "GGML_CUDA": _switch(recipe.backend == "cuda")}
    if recipe.host_compiler:
        values["CMAKE_C_COMPILER"] = str(recipe.host_compiler.cc)
        values["CMAKE_CXX_COMPILER"] = str(recipe.host_compiler.cxx)
        values |= _openmp_values(recipe.host_compiler)
    values |= _linker_values(recipe) | _cuda_values(recipe) | library_values(recipe, tree)
    needs_examples = not tree.examples.isdisjoint(recipe.programs)
    wanted = {"LLAMA_BUILD_TESTS": "OFF", "LLAMA_BUILD_EXAMPLES": _switch(needs_examples)}
    wanted |= _cpu_values(recipe.cpu_flags)
    if set(recipe.programs) & set(RPC_WORKERS):
        wanted["GGML_RPC"] = "ON"
    if tree.words and tree.mentions(_IKS_KERNELS):  # GCC 12 prints 95 MB of false ones about them
        wanted["LLAMA_ALL_WARNINGS"] = "OFF"
    if not recipe.compress:
        wanted[COMPRESSION] = "none"
    values |= {name: value for name, value in wanted.items() if tree.mentions(name)}
    for name, value in recipe.options.items():
        if name == "GGML_CUDA":  # the backend has settled it
            continue
        joined = name.endswith("_FLAGS") and name in values
        values[name] = f"{values[name]} {value}" if joined else value
    return tuple(f"-D{name}={value}" for name, value in values.items())


def configure_command(arguments: Sequence[str], source: Path, build: Path) -> list[str]:
    generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}"]
    return [tool("cmake"), "-S", str(source), "-B", str(build), *generator, *arguments]


def commands_by_hand(recipe: Recipe, arguments: Sequence[str], jobs: int | None = None) -> str:
    """The same build, to paste into a shell in the source folder."""
    configure = ["cmake", "-S", ".", "-B", "build", "-G", "Ninja", *arguments]
    at_once = ["-j", str(jobs)] if jobs else []
    build = ["cmake", "--build", "build", *at_once, "--target", *recipe.programs]
    return f"{shlex.join(configure)}\n{shlex.join(build)}"


def _switch(on: bool) -> str:
    return "ON" if on else "OFF"


def _openmp_values(compiler: Compiler) -> dict[str, str]:
    """CMake misreads what a compiler links if its path has a blank, and leaves OpenMP out."""
    if compiler.family != "gcc" or " " not in str(compiler.runtime_dir):
        return {}
    values = {"OpenMP_gomp_LIBRARY": "gomp"}
    for language in ("C", "CXX"):
        values |= {f"OpenMP_{language}_FLAGS": "-fopenmp", f"OpenMP_{language}_LIB_NAMES": "gomp"}
    return values


def _linker_values(recipe: Recipe) -> dict[str, str]:
    view = ToolkitView(recipe.toolkit) if recipe.toolkit else None
    folders = list(dict.fromkeys([*(view.runtime_dirs if view else ()), *runtime_dirs(recipe)]))
    values = {
        "CMAKE_INSTALL_RPATH": ";".join(["$ORIGIN", *map(str, folders)]),
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    }
    # Without these the very last link fails: with no driver, or with a compiler that has a
    # sysroot of its own, as conda's do, and looks for the RUNPATH only inside it.
    if view and view.stands_in_for_driver:
        folders.append(view.driver_link_dir)
    flags = [f"-Wl,-rpath-link,{folder}" for folder in folders]
    flags += ["-Wl,--allow-shlib-undefined"] if links_across(recipe) else []
    return values | ({"CMAKE_EXE_LINKER_FLAGS": shlex.join(flags)} if flags else {})


def _cuda_values(recipe: Recipe) -> dict[str, str]:
    if not recipe.toolkit or not recipe.host_compiler:
        return {}
    view = ToolkitView(recipe.toolkit)
    values = {
        "CMAKE_CUDA_COMPILER": str(view.nvcc),
        "CUDAToolkit_ROOT": str(view.root),
        "CMAKE_CUDA_HOST_COMPILER": str(recipe.host_compiler.cxx),
        "CMAKE_CUDA_ARCHITECTURES": cmake_list(recipe.architectures),
    }
    if recipe.toolkit.layout == "conda":  # CMake asks nvcc, which answers only with a gcc on PATH
        values["CUDAToolkit_TARGET_DIR"] = str(view.root)
    if view.stands_in_for_driver:
        values["CUDA_cuda_driver_LIBRARY"] = str(view.driver_link_dir / "libcuda.so")
    if GLIBC_PATCH in recipe.patches:
        values["CMAKE_CUDA_FLAGS"] = f"-I{view.header_mirror}"
    return values


def _cpu_values(flags: Sequence[str] | None) -> dict[str, str]:
    if flags is None:
        return {}
    if "asimd" in flags:
        features = "".join(name for flag, name in _ARM_FEATURES.items() if flag in flags)
        level = "armv8.2-a" if features else "armv8-a"
        return {"GGML_NATIVE": "OFF", "GGML_CPU_ARM_ARCH": level + features}
    switches = {name: _switch(needs <= set(flags)) for name, needs in _X86_OPTIONS.items()}
    return {"GGML_NATIVE": "OFF", **switches}
