"""What a change of build, cards, driver or toolkits leaves unable to run."""

from pathlib import Path
from typing import Self

from llamakiln import paths
from llamakiln.experiments.records import unfinished
from llamakiln.findings import CauseId, Finding, Fix, note, warning
from llamakiln.machine.model import Machine
from llamakiln.server.servers import list_servers
from llamakiln.store import builds
from llamakiln.store.manifest import Build
from llamakiln.store.verdicts import lost_libraries, unserved_gpus
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.text import listed
from llamakiln.values import Value

_BUILDS_NAMED = 3


class SeenMachine(Value):
    """What a build depends on, as it was when the app last opened."""

    format: int = 1
    driver: str | None = None
    cards: dict[str, str] = {}
    """Names by UUID. Likewise the toolkits, by their nvcc."""
    toolkits: dict[str, str] = {}

    @classmethod
    def of(cls, machine: Machine) -> Self:
        return cls(
            driver=machine.driver_version,
            cards={gpu.uuid: gpu.short_name for gpu in machine.gpus},
            toolkits={str(toolkit.nvcc): toolkit.label for toolkit in machine.toolkits},
        )

    def changes_since(self, then: "SeenMachine") -> list[str]:
        changes = [f"{name} is new" for uuid, name in self.cards.items() if uuid not in then.cards]
        if self.driver != then.driver:
            changes.append(f"the driver is now {self.driver or 'not working'}")
        gone = (name for nvcc, name in then.toolkits.items() if self.toolkits.get(nvcc) != name)
        return [*changes, *(f"{name} has gone" for name in gone)]


def seen_path() -> Path:
    return paths.state_dir() / "world.json"


def since_last_time(machine: Machine) -> list[Finding]:
    """What is worth a word when llamakiln opens."""
    if machine.from_file:
        return []
    news = []
    if names := listed(server.profile for server in list_servers()):
        news.append(note("server-running", f"Still running: {names}.", Fix.by("monitor", "Watch.")))
    if behind := builds_left_behind(machine):
        news.append(behind)
    for kind, title in unfinished().items():
        fix = Fix.by(kind, "Go on with it.", resume="")
        news.append(note("unfinished", f"Unfinished: {title}.", fix))
    return news


def builds_left_behind(machine: Machine) -> Finding | None:
    """Said once after each change, and every time for as long as the current build is affected."""
    changes = _remember(SeenMachine.of(machine))
    current = builds.current_name()
    stored = sorted(builds.list_builds()[0], key=lambda build: build.name != current)
    faults = {build.name: fault for build in stored if (fault := _fault(build, machine))}
    if not faults or not (changes or current in faults):
        return None
    (name, (cause, reason)), *others = faults.items()
    sentences = [f"Since last time, {listed(changes)}."] if changes else []
    sentences.append(f"{'The current build' if name == current else 'Build'} {name} {reason}.")
    if others:
        names = [other for other, _ in others]
        many = len(names) > _BUILDS_NAMED
        sentences.append(f"Also affected: {f'{len(names)} more' if many else listed(names)}.")
    return warning(cause, " ".join(sentences), Fix.by("list-builds", "See them."))


def _fault(build: Build, machine: Machine) -> tuple[CauseId, str] | None:
    if unserved := unserved_gpus(build, machine):
        return unserved[0].cause or "no-kernel-image", f"cannot run on {unserved[0].label}"
    if lost := lost_libraries(build):
        return "library-missing", f"can no longer find {lost[0]}"
    return None


def _remember(now: SeenMachine) -> list[str]:
    """What has changed. A record that cannot be read or kept only costs this one remark."""
    then = try_read(seen_path(), SeenMachine)
    if then != now:
        try_write(seen_path(), now)
    return now.changes_since(then) if then else []
