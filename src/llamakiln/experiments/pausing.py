"""Stopping the user's servers for a trial, and bringing them back whatever happens.

What was stopped is written down first. A guardian process waits for the lock on that note, and
acts on it if we are killed. After a power cut, the next experiment does.
"""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from llamakiln.experiments import records
from llamakiln.findings import Finding, Fix, KilnError, error, note
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.launch import Launch
from llamakiln.toolbox.crashes import as_kiln_error
from llamakiln.toolbox.documents import read_document, write_document
from llamakiln.values import Value

Successor = Callable[[Launch], Launch | None]
"""What to try first in a stopped server's place."""

_LOAD_SECONDS = 1800
_ORPHAN_SECONDS = 5
"""A trial's server outlives a killed experiment by less than this, holding the cards."""


class Paused(Value):
    format: int = 1
    launches: tuple[Launch, ...] = ()


def _note_path() -> Path:
    return records.folder() / "paused.json"


def _lock() -> FileLock:
    records.folder().mkdir(parents=True, exist_ok=True)
    return FileLock(records.folder() / "paused.lock")


def paused_launches() -> tuple[Launch, ...]:
    if not _note_path().exists():
        return ()
    fix = Fix.by("run", "Delete that file, and start your servers again.")
    return read_document(_note_path(), Paused, "list of stopped servers", fix).launches


class Pause:
    def __init__(self, tell: Callable[[Finding], object]) -> None:
        self._tell = tell
        self._held: contextlib.ExitStack | None = None

    def begin(self) -> None:
        """Does nothing while they are stopped already."""
        if self._held:
            return
        self._held = contextlib.ExitStack()
        self._held.enter_context(_lock())
        running = servers.list_servers()
        launches = {
            one.profile: one for one in (*paused_launches(), *map(servers.launch_of, running))
        }
        if launches:
            write_document(_note_path(), Paused(launches=tuple(launches.values())))
            self._held.enter_context(_guardian())
        for server in running:
            self._tell(note("server-paused", f"Stopping {server.profile} for the trial."))
            servers.stop(server)

    def end(self, successor: Successor | None = None) -> list[Finding]:
        if not self._held:
            return []
        try:
            findings = _restore(successor)  # if Ctrl+C interrupts this, the guardian finishes it
        except KilnError as failure:
            findings = list(failure.findings)
        self._held.close()
        self._held = None
        for finding in findings:
            self._tell(finding)
        return findings


@contextlib.contextmanager
def _guardian() -> Iterator[None]:
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
    )
    yield
    process.kill()
    process.wait()


def restore_abandoned() -> list[Finding]:
    """Bring back what an experiment that no longer runs had stopped."""
    if not _note_path().exists():
        return []
    with contextlib.suppress(Timeout), _lock().acquire(timeout=0):
        return _restore(None)
    return []


def _restore(successor: Successor | None) -> list[Finding]:
    findings = [_bring_back(launch, successor) for launch in paused_launches()]
    _note_path().unlink(missing_ok=True)
    return findings


def _bring_back(launch: Launch, successor: Successor | None) -> Finding:
    with contextlib.suppress(KilnError, OSError):
        if successor and (newer := successor(launch)):
            return _start(newer)
    try:
        return _start(launch)
    except (KilnError, OSError) as failure:
        message = f"{launch.profile} was stopped for the trial, and did not start again."
        fix = Fix.by("run", "Start it.", launch.profile, detach="")
        return error("server-not-restored", message, fix, as_kiln_error(failure).finding.message)


def _start(launch: Launch) -> Finding:
    server = get_server(launch.profile)
    if server and server.state == "stopping":
        server = servers.stop(server)
    if not (server and server.alive):
        server = servers.start(launch)
    # Not wait_ready, which would stop the server if the user pressed Ctrl+C once more.
    deadline = time.monotonic() + _LOAD_SECONDS
    while server.alive and server.state != "ready" and time.monotonic() < deadline:
        server = servers.wait_ended(server, 0.1)
    if not server.alive:
        servers.wait_ready(server)  # raises why
    return note("server-restored", f"{server.profile} is running again, on {server.build}.")


if __name__ == "__main__":
    with _lock().acquire(poll_interval=0.5):
        time.sleep(_ORPHAN_SECONDS if paused_launches() else 0)
        _restore(None)
