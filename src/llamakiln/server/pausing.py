"""Stopping the user's servers for a trial or a swap, and bringing them back whatever happens.

What was stopped is written down first. A guardian process waits for the lock on that note, and
acts on it if we are killed. After a power cut, the next experiment acts on a trial's.
"""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, cast

from filelock import FileLock, Timeout

from llamakiln import paths
from llamakiln.findings import Finding, Fix, KilnError, Refused, error, note
from llamakiln.server import servers
from llamakiln.server.history import get_server, running_server
from llamakiln.server.launch import Launch
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.crashes import as_kiln_error
from llamakiln.toolbox.documents import read_document, write_document
from llamakiln.values import Value

Occasion = Literal["trial", "swap"]
Successor = Callable[[Launch], Launch | None]
"""What to try first in a stopped server's place."""

_NOTES: dict[Occasion, str] = {"trial": "campaigns/paused.json", "swap": "swap.json"}
_LOAD_SECONDS = 1800
_ORPHAN_SECONDS = 5
"""A trial's server outlives a killed experiment by less than this, holding the cards. A killed
swap's new server has shown itself by then, if it ever will."""


class Paused(Value):
    format: int = 1
    launches: tuple[Launch, ...] = ()
    newcomer: str | None = None
    """In a swap: they stay stopped if a server of this name becomes ready."""
    since: float = 0


def _note_path(occasion: Occasion) -> Path:
    return paths.state_dir() / _NOTES[occasion]


def _lock(occasion: Occasion) -> FileLock:
    _note_path(occasion).parent.mkdir(parents=True, exist_ok=True)
    return FileLock(_note_path(occasion).with_suffix(".lock"))


def paused_for(occasion: Occasion) -> Paused:
    if not _note_path(occasion).exists():
        return Paused()
    fix = Fix.by("run", "Delete that file, and start your servers again.")
    return read_document(_note_path(occasion), Paused, "list of stopped servers", fix)


class Pause:
    def __init__(self, occasion: Occasion, tell: Callable[[Finding], object]) -> None:
        self._occasion: Occasion = occasion
        self._tell = tell
        self._held: contextlib.ExitStack | None = None

    def begin(self) -> None:
        """Stop every server for a trial. Does nothing while they are stopped already."""
        if self._held:
            return
        self._held = contextlib.ExitStack()
        self._held.enter_context(_lock(self._occasion))
        running, earlier = servers.list_servers(), paused_for(self._occasion).launches
        launches = {one.profile: one for one in (*earlier, *map(servers.launch_of, running))}
        self._stop(running, Paused(launches=tuple(launches.values())), "for the trial")

    def make_way(self, leaving: Sequence[Server], newcomer: str) -> None:
        try:
            lock = _lock(self._occasion).acquire(timeout=1)
        except Timeout:
            raise Refused("swap-busy", "Another swap is under way.", "Wait for it.") from None
        self._held = contextlib.ExitStack()
        self._held.enter_context(lock)
        launches = tuple(map(servers.launch_of, leaving))
        paused = Paused(launches=launches, newcomer=newcomer, since=time.time())
        self._stop(leaving, paused, f"for {newcomer}")

    def _stop(self, running: Sequence[Server], paused: Paused, why: str) -> None:
        assert self._held
        if paused.launches:
            write_document(_note_path(self._occasion), paused, private=True)
            self._held.enter_context(_guardian(self._occasion))
        for server in running:
            reason = "to start it afresh" if server.profile == paused.newcomer else why
            self._tell(note("server-paused", f"Stopping {server.profile} {reason}."))
            servers.stop(server)

    def keep_stopped(self) -> None:
        if self._held:
            _note_path(self._occasion).unlink(missing_ok=True)
            self._held.close()
            self._held = None

    def end(self, successor: Successor | None = None) -> list[Finding]:
        if not self._held:
            return []
        try:
            # If Ctrl+C interrupts this, the guardian finishes it.
            findings = _restore(self._occasion, successor)
        except KilnError as failure:
            findings = list(failure.findings)
        self._held.close()
        self._held = None
        for finding in findings:
            self._tell(finding)
        return findings


@contextlib.contextmanager
def _guardian(occasion: Occasion) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, occasion],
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
    if not _note_path("trial").exists():
        return []
    with contextlib.suppress(Timeout), _lock("trial").acquire(timeout=0):
        return _restore("trial", None)
    return []


def _restore(occasion: Occasion, successor: Successor | None) -> list[Finding]:
    findings = [_bring_back(one, occasion, successor) for one in paused_for(occasion).launches]
    _note_path(occasion).unlink(missing_ok=True)
    return findings


def _bring_back(launch: Launch, occasion: Occasion, successor: Successor | None) -> Finding:
    with contextlib.suppress(KilnError, OSError):
        if successor and (newer := successor(launch)):
            return _start(newer)
    try:
        return _start(launch)
    except (KilnError, OSError) as failure:
        message = f"{launch.profile} was stopped for the {occasion}, and did not start again."
        fix = Fix.by("run", "Start it.", launch.profile, detach="")
        return error("server-not-restored", message, fix, as_kiln_error(failure).finding.message)


def _loaded(server: Server) -> Server:
    """Not wait_ready, which would stop the server if the user pressed Ctrl+C once more."""
    deadline = time.monotonic() + _LOAD_SECONDS
    while server.alive and server.state != "ready" and time.monotonic() < deadline:
        server = servers.wait_ended(server, 0.1)
    return server


def _start(launch: Launch) -> Finding:
    server = get_server(launch.profile)
    if server and server.state == "stopping":
        server = servers.stop(server)
    if not (server and server.alive):
        servers.wait_for_port(launch)
        server = servers.start(launch)
    server = _loaded(server)
    if not server.alive:
        servers.wait_ready(server)  # raises why
    return note("server-restored", f"{server.profile} is running again, on {server.build}.")


def _guard(occasion: Occasion) -> None:
    with _lock(occasion).acquire(poll_interval=0.5):
        paused = paused_for(occasion)
        time.sleep(_ORPHAN_SECONDS if paused.launches else 0)
        newcomer = running_server(paused.newcomer) if paused.newcomer else None
        if newcomer and newcomer.run.started > paused.since and _loaded(newcomer).alive:
            _note_path(occasion).unlink()
        else:
            _restore(occasion, None)


if __name__ == "__main__":
    _guard(cast(Occasion, sys.argv[1]))
