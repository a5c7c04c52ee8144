"""The store at 20 builds and at 200, each a copy of an adopted real llama-server's records.

Every build holds a real manifest with a CUDA backend's containers. Listing and planning a prune are
timed inside this process, so that the interpreter's start does not flatter the ratio. Times are
processor time, the best of five. Work in step with the count gives 10, so a tenth is allowed for
noise.
"""

import shutil
import time
import timeit
from collections.abc import Callable, Iterator

from devtools import lab
from devtools.figures import Figure
from llamakiln.housekeeping.removing import plan_pruning
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from llamakiln.store.evidence import described
from llamakiln.toolbox.documents import write_document
from llamakiln.views.builds import overview
from support.machines import described_machine

_USUAL = 20


def _best(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=5))


def run() -> Iterator[Figure]:
    first = adopt(lab.fetch("server-apr"), "b0")
    backend = lab.fetch("ggml-cuda") / "lib/libggml-cuda.so"
    code = described(first.manifest, {"backend": backend}, {}).architectures
    write_document(first.path / builds.MANIFEST, first.manifest.replace(architectures=code))
    machine = described_machine("two-cards")

    def switch() -> None:
        builds.use_build("b1")
        builds.rollback()

    works = {"list": lambda: overview(machine), "prune": plan_pruning, "use and rollback": switch}
    seconds = {}
    for count in (_USUAL, 10 * _USUAL):
        for number in range(len(builds.build_names()), count):
            shutil.copytree(first.path, builds.builds_dir() / f"b{number}", symlinks=True)
        seconds[count] = {name: _best(work) for name, work in works.items()}
    for name in works:
        few, many = seconds[_USUAL][name], seconds[10 * _USUAL][name]
        yield Figure(
            f"builds {name}, {10 * _USUAL} builds against {_USUAL}",
            f"{many / few:.1f} times as long ({many * 1000:.0f} ms and {few * 1000:.0f} ms)",
            "10 times, within noise",
            many / few <= 11,
        )
