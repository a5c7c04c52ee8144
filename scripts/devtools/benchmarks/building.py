"""Real llama.cpp: a cold build beside the same CMake commands by hand, and rebuilds with ccache.

Builds by hand come before and after ours, and their difference is the noise. The tree is the
August one, whose cold build is the shortest. Set BENCH_CUDA to an arch list, such as 120a-real,
to measure the rebuilds of a CUDA build of the December tree instead.
"""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from devtools.figures import Figure
from devtools.lab import fetch
from devtools.product import Product
from llamakiln.builder.cmake import configure_command, tool


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _by_hand(plan: dict, source: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    configure = configure_command([*plan["cmake_args"], "-DGGML_CCACHE=OFF"], source, folder)
    jobs = str(len(os.sched_getaffinity(0)))
    build = [tool("cmake"), "--build", folder, "-j", jobs, "--target", *plan["programs"]]
    for argv in (configure, build):
        subprocess.run(argv, check=True, capture_output=True)


def run() -> Iterator[Figure]:
    architectures = os.environ.get("BENCH_CUDA")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        source = folder / "source"
        shutil.copytree(fetch("source-dec" if architectures else "source-aug"), source)
        product = Product(folder / "home", {"CCACHE_DIR": str(folder / "ccache")})
        recipe = ["--source", source, "--cpu"]
        if architectures:
            recipe[-1:] = ["--arch", architectures, "-D", "LLAMA_USE_PREBUILT_UI=OFF"]
        plan = product.json("plan", *recipe, "--no-trial")

        def ours(name: str) -> float:
            argv = product.argv("build", *recipe, "--name", name)
            return _seconds(
                lambda: subprocess.run(argv, env=product.env, check=True, capture_output=True)
            )

        def by_hand() -> list[float]:
            return (
                [] if architectures else [_seconds(lambda: _by_hand(plan, source, folder / "hand"))]
            )

        before, cold, after = by_hand(), ours("cold"), by_hand()
        again = ours("again")
        edited = "ggml/src/ggml-cuda/scale.cu" if architectures else "src/llama-batch.cpp"
        with (source / edited).open("a") as file:
            file.write("int llamakiln_benchmark_edit = 1;\n")
        patched = ours("patched")

    if not architectures:
        quick, slow = sorted(before + after)
        measured = f"{cold:.0f} s; by hand {quick:.0f} and {slow:.0f} s"
        yield Figure("Cold build", measured, "no slower, within noise", cold <= 2 * slow - quick)
    for name, seconds, goal in (
        ("Clean rebuild", again, 15),
        ("After a one-file edit", patched, 8),
    ):
        measured = f"{seconds:.1f} s, {cold / seconds:.0f}× faster than {cold:.0f} s"
        yield Figure(name, measured, f"at least {goal}×", cold / seconds >= goal)
