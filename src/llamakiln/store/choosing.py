"""Making a build the current one, with what speaks against it."""

from llamakiln.findings import Finding
from llamakiln.machine.detect import detect_gpus
from llamakiln.store import builds
from llamakiln.store.manifest import Build
from llamakiln.store.results import RESULTS, failures_here
from llamakiln.store.verdicts import unserved_gpus


def objections_to(name: str | None) -> list[Finding]:
    """To ask about first. None is the build that a rollback would go to."""
    name = name or builds.previous_name()
    if not name or builds.existing_name(name) == builds.current_name():
        return []
    return _against(builds.get_build(name))


def make_current(name: str | None) -> tuple[Build, list[Finding]]:
    """That build, or with None the one before, and what speaks against it."""
    build = builds.use_build(name) if name else builds.rollback()
    return build, _against(build)


def _against(build: Build) -> list[Finding]:
    if not build.has_cuda and not (build.path / RESULTS).exists():
        return []  # without waking the cards, which can take seconds
    machine = detect_gpus()
    unserved = [gpu.finding for gpu in unserved_gpus(build, machine) if gpu.finding]
    return [*unserved, *failures_here(build, machine)]
