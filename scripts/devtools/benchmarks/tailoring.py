"""Real CUDA builds of the December tree, full and tailored, in processor time. It takes an hour.

Each cold build starts with an empty compiler cache. The model is the header of an 8B Llama in
Q4_K_M, and the one added to it differs by Q5_K. The architecture is sm_86, or else the arch list
in BENCH_CUDA. Machine code is compared kernel by kernel, as cuobjdump extracts it. A stub of
llama.cpp's own, which only prints a message and traps, must be such a stub in both.

A full build is held against the last commit before tailoring, which is given its compiler cache:
with no miss, the two run the same compilers on the same text, and can differ only by the rest.

Last, both builds serve the lab's model, on the cards if there are any and else on the CPU.
"""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from devtools import lab
from devtools.figures import Figure
from devtools.lab.components import MODEL_FILE
from devtools.product import Product
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.machine.detect import detect_gpus
from llamakiln.server import servers
from llamakiln.store.builds import get_build
from support.machine_code import ONLY_TRAPS, differing, kernels_in
from support.models import sample_model
from support.serving import launch_for, running
from support.tailoring import model_in

_BEFORE_TAILORING = "07da7f2"
_CHECKOUT = Path(__file__).parents[3]
_PROMPT = "Explain, step by step, how bread is made. " * 20


class _Builds:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def seconds(self, name: str, cache: str, *arguments: object, **env: str) -> float:
        env |= {
            "CCACHE_DIR": str(self.folder / cache),
            "CCACHE_STATSLOG": str(self.folder / f"{name}.stats"),
        }
        before = _processor_seconds()
        Product(Path(os.environ["LLAMAKILN_HOME"]), env).run("build", *arguments, "--name", name)
        seconds = _processor_seconds() - before
        print(f"{name}: {seconds:.0f} processor seconds", file=sys.stderr)
        return seconds

    def compiled(self, name: str) -> int:
        return (self.folder / f"{name}.stats").read_text().split().count("cache_miss")


def _processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _recipe(generation: str) -> list[object]:
    options = ["-D", "LLAMA_USE_PREBUILT_UI=OFF"] if generation == "dec" else []
    tools = ["--toolkit", lab.fetch("cuda-12.9"), "--arch", os.environ.get("BENCH_CUDA", "86-real")]
    return ["--source", lab.fetch(f"source-{generation}"), *tools, *options]


def _same_code(name: str) -> Figure:
    cuobjdump = lab.fetch("cuobjdump") / "bin/cuobjdump"
    less, every = (
        kernels_in(get_build(one).bin / "libggml-cuda.so", cuobjdump) for one in (name, "full")
    )
    other = differing(less, every)
    stubs = sum(code == {ONLY_TRAPS} for code in less.values())
    measured = f"{len(less) - len(other):,} of {len(less):,}, {stubs} of them stubs"
    measured += f"; it has {len(every):,}"
    return Figure(f"Kernels the same as the full build's ({name})", measured, "all", not other)


def _answer(name: str, folder: Path) -> tuple[str, float]:
    build, model = get_build(name), lab.fetch("model") / MODEL_FILE
    env = {"LD_LIBRARY_PATH": build.library_path()}
    if not detect_gpus().gpus:  # the toolkit's stub lets it start, and find no card
        stub = next(ToolkitView(build.manifest.toolkit).driver_link_dir.glob("libcuda.so*"))
        (folder / name).mkdir()
        (folder / name / "libcuda.so.1").symlink_to(stub)
        env["LD_LIBRARY_PATH"] += f":{folder / name}"
    launch = launch_for(build.server, model, env=env)
    with running(launch) as server, servers.client_for(server) as client:
        answer = client.chat(_PROMPT, max_tokens=200, temperature=0)
    return answer.text, answer.timings.predicted_per_second


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        builds, dense = _Builds(folder), sample_model(folder, "llama")
        tailored = builds.seconds("tailored", "few", *_recipe("dec"), "--for", dense)
        wider = model_in(folder, "Q5_K", head=128)
        added = builds.seconds("added", "few", "--like", "tailored", "--for", wider)
        builds.seconds(
            "serving", "few", "--like", "added", "--for", lab.fetch("model") / MODEL_FILE
        )
        text, rate = _answer("serving", folder)

        april = builds.seconds("april", "april-cache", *_recipe("apr"), "--for", dense)
        held = get_build("april").manifest.kernels

        full = builds.seconds("full", "all", *_recipe("dec"))
        full_text, full_rate = _answer("full", folder)
        archive = subprocess.check_output(
            ["git", "-C", _CHECKOUT, "archive", _BEFORE_TAILORING, "src"]
        )
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        before = builds.seconds("before", "all", *_recipe("dec"), PYTHONPATH=str(folder / "src"))
        again = builds.seconds("again", "all", *_recipe("dec"))

        measured = f"{tailored:.0f} s against {full:.0f} s: {full / tailored:.2f}×"
        yield Figure(
            "Cold build for one model", measured, "2×, aiming at 2.5×", full >= 2 * tailored
        )
        measured = f"{added:.0f} s, {added / tailored:.1%} of it; {builds.compiled('added')} files"
        yield Figure("Adding one tensor type", measured, "under 10%", added < tailored / 10)
        differ = builds.compiled("before")
        measured = f"{differ} files differ; the rest {again:.0f} s against {before:.0f} s"
        met = not differ and again - before < full / 200
        yield Figure("Full build, against before", measured, "no slower, within 0.5%", met)
        yield from map(_same_code, ("tailored", "serving"))
        measured = f"links in {april:.0f} s, with {len(held or ())} groups of kernels"
        yield Figure("April source, tailored", measured, "links", bool(held))
        where = "cards" if detect_gpus().gpus else "CPU"
        measured = f"{len(text)} characters; {rate:.0f} tok/s against {full_rate:.0f}"
        yield Figure(
            f"Answer at temperature 0, on the {where}", measured, "the same", text == full_text
        )
