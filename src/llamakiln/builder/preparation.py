"""Everything before the long build: the source, the patches and the test compile."""

import contextlib
import re
import threading
from dataclasses import dataclass
from pathlib import Path

from llamakiln import paths
from llamakiln.builder.choices import Choices, with_named_tools
from llamakiln.builder.cmake import cmake_arguments, configure_command, tool
from llamakiln.builder.pairs import FailedPairs
from llamakiln.builder.patches import PatchReport, apply_patches, conflicts_in
from llamakiln.builder.planner import Plan, plan
from llamakiln.builder.progress import Listener, Output, Phase, ignore
from llamakiln.builder.source import Checkout, lay_out
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.builder.tree import Tree, read_tree
from llamakiln.builder.workspace import (
    build_environment,
    check_usable,
    stream,
    unquotable,
    workspace,
)
from llamakiln.diagnose import explain_text
from llamakiln.findings import BadInput, Finding, error, warning, worst_first
from llamakiln.machine.model import Machine
from llamakiln.store.manifest import GLIBC_PATCH, Recipe, Source
from llamakiln.toolbox.files import remove_tree, short_hash

_STANDARD_HEADERS = ("array", "atomic", "cmath", "memory", "mutex", "string", "vector")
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

_FAULTS_OF_THE_TOOLKIT = ("toolkit-incomplete", "toolkit-mixed", "toolkit-not-found")


def _project_files(tree: Tree, options: dict[str, str]) -> dict[str, str]:
    libraries = tree.libraries_with(options)
    calls = [_CALLS[name] for name in libraries if name in _CALLS]
    certain = dict.fromkeys((*_STANDARD_HEADERS, *tree.headers, *(header for header, _ in calls)))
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
            return _explained(pair, lines, status), lines
    with contextlib.suppress(OSError):
        passed.parent.mkdir(exist_ok=True)
        passed.touch()
    return None, []


def _stamp(program: Path) -> tuple[int, int]:
    status = program.stat()
    return status.st_size, status.st_mtime_ns


def _explained(pair: str, lines: list[str], status: int) -> Finding:
    found = explain_text("\n".join(lines), status=status)[0]
    message = f"{pair} failed the test compile. {found.message}"
    return error(found.cause, message, found.fix, found.evidence)


@dataclass(frozen=True)
class PreparedBuild:
    plan: Plan
    tree: Tree
    checkout: Checkout | None
    patches: tuple[PatchReport, ...]
    failed_pairs: FailedPairs
    test_compile_passed: bool


def dry_run(
    machine: Machine,
    choices: Choices,
    *,
    test_compile: bool = True,
    listener: Listener = ignore,
    cancel: threading.Event | None = None,
) -> PreparedBuild:
    """A plan checked as far as can be without building. Only a named source is fetched."""
    machine, choices = with_named_tools(machine, choices)
    from_file = plan(machine, choices)
    test_compile = test_compile and not machine.from_file
    if choices.source is None and not (
        test_compile and from_file.ok and from_file.backend == "cuda"
    ):
        return PreparedBuild(from_file, Tree(), None, (), {}, test_compile_passed=False)
    with workspace() as folder:
        return prepare_build(machine, choices, folder, listener, cancel, test_compile=test_compile)


def prepare_build(
    machine: Machine,
    choices: Choices,
    folder: Path,
    listener: Listener,
    cancel: threading.Event | None,
    *,
    test_compile: bool = True,
) -> PreparedBuild:
    checkout, tree, patches = None, Tree(), list[PatchReport]()
    if choices.source:
        checkout = _fetch(choices.source, folder, listener, cancel)
        listener(Phase("patch"))
        of_source = [patch for patch in dict.fromkeys(choices.patches) if patch != GLIBC_PATCH]
        patches += apply_patches(of_source, checkout, None)
        listener(Output(tuple(report.summary for report in patches)))
        tree = read_tree(checkout.root)
    conflicts = conflicts_in(patches)
    failed: dict[tuple[Path, Path], Finding] = {}
    listener(Phase("test"))
    proposed, passed = plan(machine, choices, tree), False
    while test_compile and not passed and not conflicts and proposed.ok:
        recipe = proposed.recipe
        if not recipe or not recipe.toolkit or not recipe.host_compiler:
            break
        pair = (recipe.toolkit.nvcc, recipe.host_compiler.cxx)
        if pair in failed:  # forced in spite of it
            break
        listener(Output((f"Trying {recipe.toolkit.label} with {recipe.host_compiler.label}",)))
        failure, printed = try_toolchain(recipe, tree, folder, cancel)
        listener(Output(tuple(printed)))
        passed = failure is None
        if failure:
            failed[pair] = failure
            if failure.cause in _FAULTS_OF_THE_TOOLKIT:  # no other compiler would help
                failed |= {(pair[0], other.cxx): failure for other in machine.compilers}
            proposed = plan(machine, choices, tree, failed)
    if checkout and proposed.recipe and GLIBC_PATCH in proposed.recipe.patches:
        patches += apply_patches([GLIBC_PATCH], checkout, proposed.recipe.toolkit)
    passed_over = [
        warning(one.cause, one.message, evidence=one.evidence) for one in failed.values()
    ]
    findings = worst_first((*conflicts, *proposed.findings, *(passed_over if passed else ())))
    proposed = proposed.replace(findings=findings)
    return PreparedBuild(proposed, tree, checkout, tuple(patches), failed, passed)


def _fetch(
    source: Source, folder: Path, listener: Listener, cancel: threading.Event | None
) -> Checkout:
    listener(Phase("source"))
    listener(Output((f"{'Fetching' if source.is_remote else 'Copying'} {source.label}",)))
    checkout = lay_out(source, folder / "source", cancel)
    listener(Output((f"Source: {checkout.revision.label}  {checkout.revision.subject}".strip(),)))
    return checkout
