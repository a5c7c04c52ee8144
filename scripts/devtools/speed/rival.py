"""Our placement against llama-fit-params', both priced by the forecast."""

import random
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from devtools.speed.measurements import CARDS, machine_with, sparse_models
from llamakiln.fitting.choosing import Fitting
from llamakiln.fitting.workload import with_workers, workload_of
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.models.fit import working_depth
from llamakiln.models.search import Placed
from llamakiln.profiles.profile import Profile
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import GIB, MIB

_ITS_MARGIN_MIB = 1024
_LARGE = 15 * GIB
_LARGEST_CARD_MIB = 48 * 1024


@dataclass(frozen=True)
class Pair:
    model: str
    cards: tuple[str, ...]
    context: int
    fill: float | None
    """Of its fullest card, if it overflowed. It shows that the workers passed for these cards."""
    gain: float
    """Its time for a turn over ours."""
    gain_alike: float
    """The same, when we may choose neither the micro-batch nor the cards' order."""


def drawn_pairs(folder: Path, build: Build, workers: Sequence[str], count: int) -> Iterator[Pair]:
    """Each model is too large for the first of its cards."""
    draw = random.Random(1)
    models = [path for path in sparse_models(folder).values() if path.stat().st_size > _LARGE]
    kinds = [
        name for name, card in CARDS.items() if 0 < (card["memory_mib"] or 0) <= _LARGEST_CARD_MIB
    ]
    while count:
        model, names = draw.choice(models), draw.choices(kinds, k=draw.randint(1, len(workers)))
        machine, context = machine_with(names), draw.choice([8192, 32768, 65536])
        if model.stat().st_size < machine.gpus[0].memory_mib * MIB:
            continue
        count -= 1
        base = Profile(
            model=str(model), context=context, parallel=1, cache_type_k="f16", cache_type_v="f16"
        )
        in_order = base.changed(gpus=[gpu.uuid for gpu in machine.gpus])
        theirs = in_order.replace(args=_its_choice(base, machine, build, workers[: len(names)]))
        ours = Fitting(base, machine, None).fit().profile
        keep = ("context", "cache_type", "ubatch")
        alike = Fitting(in_order.changed(ubatch=512), machine, None, keep).fit().profile
        its = _seconds(theirs, machine)
        gains = (its / _seconds(one, machine) for one in (ours, alike))
        uses = workload_of(theirs.settings, machine, None).estimate().devices
        fill = None if "-1" in theirs.args else max(use.total / use.free for use in uses)
        yield Pair(model.stem.rpartition("-")[0], tuple(names), context, fill, *gains)


def _its_choice(base: Profile, machine: Machine, build: Build, workers: Sequence[str]) -> list[str]:
    """A worker offers this machine's memory. A margin, even a negative one, makes it a card's."""
    here = with_workers(detect_gpus(), Profile(rpc=workers).settings, build)
    margins = [
        here.workers[address][0][1] // MIB - (gpu.free_mib or gpu.memory_mib) + _ITS_MARGIN_MIB
        for address, gpu in zip(workers, machine.gpus, strict=True)
    ]
    argv = [build.program("llama-fit-params"), "-m", base.model, "--rpc", ",".join(workers)]
    argv += ["-c", str(base.context), "-np", "1", "-fa", "on", "--no-repack"]
    argv += ["--fit-target", ",".join(map(str, margins))]
    said = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    for at, address in enumerate(workers):
        said = said.replace(f"RPC0[{address}]", f"CUDA{at}")
    return shlex.split(said)


def _seconds(profile: Profile, machine: Machine) -> float:
    workload = workload_of(profile.settings, machine, None)
    return Placed(workload.load, workload.hardware).seconds(working_depth(workload.load))
