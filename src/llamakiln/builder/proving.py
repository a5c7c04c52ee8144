"""The test compile: seconds that show whether a toolkit and a compiler work together."""

import contextlib
import re
import threading
from pathlib import Path

from llamakiln import paths
from llamakiln.builder.cmake import cmake_arguments, configure_command, tool
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.builder.tree import Tree
from llamakiln.builder.workspace import (
    blame_full_disk,
    build_environment,
    check_usable,
    stream,
    unquotable,
)
from llamakiln.diagnose import explain_text
from llamakiln.findings import BadInput, Finding, error
from llamakiln.store.manifest import GLIBC_PATCH, Recipe
from llamakiln.toolbox.files import remove_tree, short_hash

_CALLS = {
    "cublas": ("cublas_v2.h", "cublasHandle_t handle; cublasCreate(&handle);"),
    "cuda_driver": ("cuda.h", "cuInit(0);"),
}
_PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(trial CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
find_package(CUDAToolkit REQUIRED)
enable_language(CUDA)
add_library(kernels SHARED kernels.cu)
target_link_libraries(kernels PRIVATE {libraries})
add_executable(trial main.cpp)
target_link_libraries(trial PRIVATE kernels)
"""
_KERNELS = """\
{includes}
__global__ void scale(float *x) {{ x[threadIdx.x] *= rsqrtf(x[0]); }}
void launch() {{
    static std::mutex one_at_a_time;
    std::lock_guard<std::mutex> held(one_at_a_time);
    scale<<<1, 1>>>(std::make_shared<std::vector<float>>(1)->data());
    {calls}
}}
"""
_MAIN = "void launch();\nint main() { launch(); }\n"


def _project_files(tree: Tree, options: dict[str, str]) -> dict[str, str]:
    libraries = tree.libraries_with(options)
    calls = [_CALLS[name] for name in libraries if name in _CALLS]
    certain = dict.fromkeys(
        (*tree.standard_headers, *tree.headers, *(header for header, _ in calls))
    )
    includes = [f"#include <{name}>" for name in certain]
    includes += [f"#if __has_include(<{n}>)\n#include <{n}>\n#endif" for n in tree.optional_headers]
    project = _PROJECT.format(libraries=" ".join(f"CUDA::{name}" for name in libraries))
    body = " ".join(call for _, call in calls)
    kernels = _KERNELS.format(includes="\n".join(includes), calls=body)
    return {"CMakeLists.txt": project, "kernels.cu": kernels, "main.cpp": _MAIN}


def try_toolchain(
    recipe: Recipe, tree: Tree, folder: Path, cancel: threading.Event | None = None
) -> tuple[Finding | None, list[str]]:
    """Why the recipe's toolkit and compiler fail together, or None; and what they printed."""
    if not recipe.toolkit or not recipe.host_compiler:
        return None, []
    check_usable(folder, "cuda")
    if GLIBC_PATCH in recipe.patches and re.search(r"""[\s']""", str(paths.cache_dir())):
        # CMake splits CMAKE_CUDA_FLAGS at blanks, quoted or not, when it first tries nvcc.
        message = f"{GLIBC_PATCH} cannot work from {paths.cache_dir()}, with its blank or quote."
        raise BadInput("name-invalid", message, "Move LLAMAKILN_HOME to a plainer path.")
    if reason := unquotable(recipe.toolkit.nvcc, "cuda"):
        return error("toolkit-incomplete", reason, "Move the toolkit to a plainer path."), []
    ToolkitView(recipe.toolkit).make(mirror_headers=GLIBC_PATCH in recipe.patches)
    # Each further architecture would add its seconds, and nvcc has said that it accepts them.
    newest = recipe.replace(architectures=[max(recipe.architectures)])
    arguments, files = cmake_arguments(newest, tree), _project_files(tree, recipe.options)
    tools = (recipe.toolkit.nvcc, recipe.host_compiler.cxx)
    key = short_hash(newest.toolkit, newest.host_compiler, arguments, files, *map(_stamp, tools))
    passed = paths.cache_dir() / "trial-compiles" / key
    if passed.exists():
        return None, ["The same test compile has passed before."]
    project = folder / "trial"
    remove_tree(project)
    project.mkdir()
    for name, text in files.items():
        (project / name).write_text(text)
    lines: list[str] = []
    env = build_environment(recipe, folder)
    configure = configure_command(arguments, project, project / "build")
    for argv in (configure, [tool("ninja"), "-C", "build"]):
        if status := stream(argv, cwd=project, env=env, on_lines=lines.extend, cancel=cancel):
            pair = f"{recipe.toolkit.label} and {recipe.host_compiler.label}"
            return _explained(pair, lines, status, folder), lines
    with contextlib.suppress(OSError):
        passed.parent.mkdir(exist_ok=True)
        passed.touch()
    return None, []


def _stamp(program: Path) -> tuple[int, int]:
    status = program.stat()
    return status.st_size, status.st_mtime_ns


def _explained(pair: str, lines: list[str], status: int, folder: Path) -> Finding:
    found = blame_full_disk(folder, explain_text("\n".join(lines), status=status)[0])
    message = f"{pair} failed the test compile. {found.message}"
    return error(found.cause, message, found.fix, found.evidence)
