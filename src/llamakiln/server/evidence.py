"""What a live run shows about its build. A supervisor runs this, with the facts as input."""

import json
import math
import sys
from pathlib import Path

from pydantic import TypeAdapter

from llamakiln import diagnose
from llamakiln.diagnose.explain import CPU_FALLBACK
from llamakiln.server.history import last_good_build
from llamakiln.server.supervisor.records import ENOUGH_REQUESTS, Run
from llamakiln.store.builds import get_build
from llamakiln.store.results import (
    Failure,
    MachineResult,
    Pass,
    is_builds_fault,
    record_run,
    what_went_wrong,
)


def evidence_of(run: Run, log: Path, *, needs_gpu: bool) -> Failure | Pass | None:
    if run.failed:
        return _failure(run)
    if needs_gpu and any(one.cause in CPU_FALLBACK for one in diagnose.explain_file(log)):
        return None  # its CUDA code has not run
    requests = run.requests if run.requests < ENOUGH_REQUESTS else math.inf
    return Pass(run.profile, "run", requests, watched_for=("crash", "hang"))  # we read no answer


def _failure(run: Run) -> Failure | None:
    if run.error is None:
        return None
    elsewhere = last_good_build(run.profile) not in (None, run.build)
    cause, ready = run.error.cause, bool(run.ready)
    if not is_builds_fault(cause, run.status, ready=ready, works_elsewhere=elsewhere):
        return None
    return Failure(
        profile=run.profile,
        work="run",
        symptom="crash",
        cause=cause,
        message=what_went_wrong(cause, run.error.message, run.status),
        requests=run.requests,
    )


def main() -> None:
    facts = json.load(sys.stdin)
    run = TypeAdapter(Run).validate_python(facts["run"])
    machine = MachineResult.model_validate(facts["machine"])
    needs_gpu = facts["expects_gpu"] and bool(machine.cards)
    if evidence := evidence_of(run, Path(facts["log"]), needs_gpu=needs_gpu):
        record_run(get_build(run.build), machine, evidence)


if __name__ == "__main__":
    main()
