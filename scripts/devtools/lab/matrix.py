"""The planner's verdict, beside a real test compile of each toolkit and compiler.

The planner sees what a machine file holds: versions, and none of what nvcc says of itself.
"""

import os
import tempfile
from pathlib import Path

from devtools.lab import fetch
from devtools.table import table
from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.builder.preparation import try_toolchain
from llamakiln.builder.tree import Tree
from llamakiln.builder.workspace import workspace
from llamakiln.machine.compilers import probe_compiler
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Compiler, Toolkit
from llamakiln.machine.toolkits import probe_toolkit
from llamakiln.store.manifest import GLIBC_PATCH

TOOLKITS = ("12.0", "12.4", "12.8", "12.9", "13.0", "13.2")
COMPILERS = ("gcc-12", "gcc-13", "gcc-14", "gcc-15", "glibc-2.41")

# The lab's small toolkits have no cuBLAS, which has no bearing on the host compiler.
_TREE = Tree(
    headers=("cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h"),
    optional_headers=(),
    libraries=("cudart",),
)


def _compare(
    toolkit: Toolkit, compiler: Compiler, without: tuple[str, ...]
) -> tuple[bool, bool, str]:
    """Whether the planner proposes the pair, whether it compiles, and a word on each."""
    from_file = Toolkit(version=toolkit.version, nvcc=toolkit.nvcc)
    machine = detect_gpus().replace(
        gpus=(), driver=None, toolkits=[from_file], compilers=[compiler]
    )
    choices = Choices(architectures="86-real", without_patches=without)
    proposed = plan(machine, choices, _TREE)
    recipe = plan(machine, choices.replace(force=True), _TREE).recipe
    with workspace() as folder:
        failure, _ = try_toolchain(recipe.replace(toolkit=toolkit), _TREE, folder)
    paper = "+".join(("ok", *recipe.patches)) if proposed.ok else proposed.findings[0].cause
    return proposed.ok, failure is None, f"{paper} / {failure.cause if failure else 'compiles'}"


def main() -> int:
    compilers = [probe_compiler(fetch(name) / "bin/g++") for name in COMPILERS]
    cases = [*((compiler, ()) for compiler in compilers), (compilers[-1], (GLIBC_PATCH,))]
    rows, results = [], []
    with tempfile.TemporaryDirectory() as home:
        os.environ["LLAMAKILN_HOME"] = home
        for version in TOOLKITS:
            toolkit = probe_toolkit(Path(fetch(f"nvcc-{version}"), "bin/nvcc"))
            for compiler, without in cases:
                proposed, compiles, words = _compare(toolkit, compiler, without)
                host = f"{compiler.label}, glibc {compiler.glibc}{', unpatched' if without else ''}"
                rows.append((str(toolkit.version), host, words))
                results.append((proposed, compiles))
    print(table(("nvcc", "Host", "Planned / for real"), rows))
    wrong = results.count((True, False))
    agreeing = sum(proposed == compiles for proposed, compiles in results)
    print(f"\n{agreeing} of {len(results)} agree. Proposed, yet failed: {wrong}.")
    return 1 if wrong else 0
