"""How fast each profile has been on each build."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llamakiln.experiments.compare import stored_cells
from llamakiln.server import history
from llamakiln.server.supervisor.records import Run
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import counted

_RUNS_READ = 200


class MeasuredSpeed(NamedTuple):
    """A profile on a build, over all its runs, or else in its latest comparison."""

    profile: str
    build: str
    generation_tps: float
    prompt_tps: float | None
    basis: str


def measured_speeds(stored: Iterable[Build]) -> list[MeasuredSpeed]:
    """What an earlier build of the same name did is left out."""
    made = {build.name: build.manifest.created.timestamp() for build in stored}
    found: dict[tuple[str, str], MeasuredSpeed] = {}
    for cell in stored_cells():
        generation, prompt = cell.result.generation_tps, cell.result.prompt_tps
        if generation and cell.when.timestamp() >= made.get(cell.build, math.inf):
            pair, reading = (cell.profile, cell.build), prompt.mean if prompt else None
            found[pair] = MeasuredSpeed(*pair, generation.mean, reading, "compared")
    served: dict[tuple[str, str], list[Run]] = {}
    for run in history.runs(limit=_RUNS_READ):
        if run.generation_tps and run.started >= made.get(run.build, math.inf):
            served.setdefault((run.profile, run.build), []).append(run)
    found |= {pair: _over_all(runs) for pair, runs in served.items()}
    return sorted(found.values(), key=lambda one: (one.profile, -one.generation_tps))


def _over_all(runs: Sequence[Run]) -> MeasuredSpeed:
    generating = sum(run.generation_seconds for run in runs)
    generation = sum(run.generated_tokens for run in runs) / generating
    reading = sum(run.prompt_seconds for run in runs)
    prompt = sum(run.prompt_tokens for run in runs) / reading if reading else None
    basis = counted(sum(run.requests for run in runs), "request")
    return MeasuredSpeed(runs[0].profile, runs[0].build, generation, prompt, basis)
