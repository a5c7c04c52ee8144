"""Reading what supervisors record: each profile's latest server, and its past runs."""

import contextlib
import fcntl
import functools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from llamakiln import paths
from llamakiln.findings import BadInput
from llamakiln.server.supervisor import records
from llamakiln.server.supervisor.identity import kill_all, processes_of_run
from llamakiln.server.supervisor.records import Run, Server
from llamakiln.store.builds import readable_build
from llamakiln.store.results import has_failed
from llamakiln.toolbox.documents import check_format
from llamakiln.toolbox.files import checked_name, remove_tree

R = TypeVar("R", Run, Server)


def servers_dir() -> Path:
    return paths.state_dir() / "servers"


def server_folder(profile: str) -> Path:
    return servers_dir() / checked_name(profile, "profile")


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def read_record(path: Path, kind: type[R]) -> R | None:
    """None for a record that is missing or damaged; BadInput for one from a later release."""
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict):
            check_format(
                data.get("format"), records.FORMAT, path, f"{kind.__name__.lower()} record"
            )
        record: R = _adapter(kind).validate_python(data)
    except (OSError, ValueError, ValidationError, RecursionError):
        return None
    return record


def read_server(folder: Path) -> Server | None:
    """The record in a folder, corrected if its supervisor died without a last word."""
    server = read_record(folder / records.RECORD, Server)
    if server is None or not server.alive or server.supervisor.alive:
        return server
    if server.supervisor.is_another_users:
        return server
    try:
        with (folder / records.LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _settle(folder)
    except OSError:  # a new supervisor has the lock, or the home is read-only
        latest = read_record(folder / records.RECORD, Server)
        return _as_ended(server, server.run.started) if latest == server else latest


def _settle(folder: Path) -> Server | None:
    # Read again: the supervisor may have written its last word just before it left.
    server = read_record(folder / records.RECORD, Server)
    if server is None or not server.alive:
        return server
    kill_all(processes_of_run(server.run.id, server.process))
    last_signs = [
        path.stat().st_mtime for path in (folder / records.RECORD, server.log) if path.exists()
    ]
    server = _as_ended(server, max(last_signs))
    with contextlib.suppress(OSError):
        if server.history and not (server.history / f"{server.run.id}.json").exists():
            records.file_run(server.run, server.history)
        records.save_server(server)
    return server


def _as_ended(server: Server, last_seen: float) -> Server:
    if known := records.with_last_word(server):
        return known
    run = server.run if server.run.ending else replace(server.run, ending="lost", ended=last_seen)
    return replace(server, state="stopped", process=None, run=run)


def is_supervised(folder: Path) -> bool:
    """Whether a supervisor is at work there, whatever the record says. Raises OSError."""
    try:
        with (folder / records.LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def get_server(profile: str) -> Server | None:
    """The profile's server, running or as it last ended."""
    return read_server(server_folder(profile))


def running_server(profile: str) -> Server | None:
    server = get_server(profile)
    return server if server and server.alive else None


def read_servers() -> list[Server]:
    """Every profile's latest server, by name. Records from a later release are left alone."""
    found = []
    for record in sorted(servers_dir().glob(f"*/{records.RECORD}")):
        with contextlib.suppress(BadInput):
            found.append(read_server(record.parent))
    return [server for server in found if server]


def history_folder(profile: str) -> Path:
    return paths.data_dir() / "runs" / checked_name(profile, "profile")


def runs(profile: str | None = None, limit: int | None = None) -> list[Run]:
    """The runs of one profile or of all, newest first, those still going included."""
    latest = [server.run for server in read_servers()]  # a full disk leaves even these unfiled
    found = {run.id: run for run in latest if profile in (None, run.profile)}
    if profile is None:
        files = (paths.data_dir() / "runs").glob("*/*.json")
    else:
        files = history_folder(profile).glob("*.json")
    for path in sorted(files, key=lambda file: file.name, reverse=True)[:limit]:
        with contextlib.suppress(BadInput):
            if run := read_record(path, Run):
                found[run.id] = run
    return sorted(found.values(), key=lambda run: run.started, reverse=True)[:limit]


def rename_history(profile: str, new_name: str) -> None:
    """Of a server that has ended: its record, its logs and its runs."""
    server, folder, history = get_server(profile), server_folder(new_name), history_folder(new_name)
    for run in runs(profile):
        records.file_run(replace(run, profile=new_name), history)
    remove_tree(history_folder(profile))
    if server:
        remove_tree(folder)  # left by a profile that has since been removed
        server_folder(profile).rename(folder)
        renamed = replace(
            server,
            folder=folder,
            log=folder / server.log.name,
            history=history,
            launch=server.launch | {"profile": new_name},
            run=replace(server.run, profile=new_name),
            crashes=tuple(replace(crash, profile=new_name) for crash in server.crashes),
        )
        records.save_server(renamed)


def last_good_build(profile: str, other_than: str | None = None) -> str | None:
    """The build, still in the store, on which this profile last worked and has not failed since."""
    past = runs(profile)
    builds = filter(None, map(readable_build, {run.build for run in past} - {other_than or ""}))
    kept = {build.name for build in builds if not has_failed(build, profile)}
    return last_good_among([run for run in past if run.build in kept])


def last_good_among(newest_first: list[Run]) -> str | None:
    """A build that answered requests and has not crashed since; else one that at least started.

    Starting proves little: a broken build can load, warm up, and die on its first request.
    """
    crashed_since: set[str] = set()
    started = []
    for run in newest_first:
        if run.ending == "crashed":
            crashed_since.add(run.build)
        elif run.ready and run.build not in crashed_since:
            if run.requests:
                return run.build
            started.append(run.build)
    return next((build for build in started if build not in crashed_since), None)
