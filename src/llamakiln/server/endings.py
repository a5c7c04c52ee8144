"""How a run ended, in words and as findings."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from llamakiln import diagnose
from llamakiln.findings import Finding, Fix, KilnError, Refused, error, errors_in, note, warning
from llamakiln.machine.xids import describe_xids
from llamakiln.server.history import last_good_build
from llamakiln.server.supervisor.logs import Tail
from llamakiln.server.supervisor.records import NOT_STARTED, Run, Server
from llamakiln.toolbox.text import counted, describe_exit, duration


def describe_ending(run: Run) -> str:
    """For a table: "crashed (killed by SIGABRT)"."""
    words = {
        None: "running",
        "exited": "stopped from outside",
        "failed-to-start": "did not start",
        "lost": "lost with its supervisor or the machine",
    }.get(run.ending, str(run.ending))
    details = describe_exit(run.status or 0).removeprefix("was ")
    return f"{words} ({details})" if run.failed else words


def failure_of(server: Server) -> KilnError | None:
    """Why a server failed, from its first crash. None for one that has not."""
    if server.state not in ("failed", "restarting") or not server.crashes:
        return None
    first = server.crashes[0]
    if first.error and first.error.cause == NOT_STARTED:
        fix = "Check that path and its permissions."
        return Refused.of([error("server-not-started", first.error.message, fix)], server.log)
    try:
        found = list(diagnose.explain_file(server.failure_log, status=first.status))
    except KilnError:
        found = []
    if not errors_in(found):
        found.insert(0, _unexplained(server, first))
    return Refused.of([*found, summary_of_crashes(server), *_way_back(server)], server.failure_log)


def _unexplained(server: Server, run: Run) -> Finding:
    if run.error:
        return Finding(severity="error", **asdict(run.error))
    tail = Tail(server.failure_log, backlog=4096)
    last_words = "\n".join([line for line in tail.read() if line.strip()][-6:])
    tail.close()
    return error(
        "server-failed",
        f"The server of {run.profile} ended, and its log names no cause that llamakiln knows.",
        Fix.by("read-log", "Read the log.", run.profile),
        last_words,
    )


def summary_of_crashes(server: Server) -> Finding:
    first, last = server.crashes[0], server.crashes[-1]
    how = "ended" if first.status is None else describe_exit(first.status)
    when = f"after {counted(first.requests, 'request')}" if first.ready else "before it was ready"
    xids = [xid for run in server.crashes for xid in run.xids or ()] or first.xids
    facts = f"{how} {when}, on build {first.build}. Xids: {describe_xids(xids)}."
    if first.failed_member:
        times = " again and again" if first.ready else " before it was ready"
        message = (
            f"{server.profile} was stopped, because its member {first.failed_member} failed{times}"
            f", on build {first.build}. Xids: {describe_xids(xids)}."
        )
        return note("crash-loop" if first.ready else "server-ended", message)
    if len(server.crashes) == 1:
        again = " It will not be restarted: the card needs a reset." if server.gave_up else ""
        return note("server-ended", f"{server.profile} {facts}{again}")
    span = duration((last.ended or last.started) - first.started)
    outcome = ", so it will not be restarted again" if server.gave_up else ""
    return note(
        "crash-loop",
        f"{server.profile} crashed {len(server.crashes)} times in {span}{outcome}. "
        f"The first time it {facts}",
    )


def member_crashes(server: Server) -> list[Finding]:
    """Those that a running group has outlived."""
    found = []
    for name, member in server.members.items() if server.alive else ():
        if member.crashes:
            is_down = member.state in ("crashed", "unloaded")
            next_step = " Its next request loads it again." if is_down else ""
            message = f"{name} has crashed {counted(member.crashes, 'time')}.{next_step}"
            fix = Fix.by("explain-profile", "See why.", server.profile)
            found.append(warning("member-crashed", message, fix))
    return found


def _way_back(server: Server) -> list[Finding]:
    build = last_good_build(server.profile, other_than=server.build)
    if build is None:
        return []
    fix = Fix.by("run", "Go back to it.", server.profile, build=build)
    return [note("last-good-build", f"{server.profile} last worked on build {build}.", fix)]


def _print_first_error(log: Path, status: int) -> None:
    """For a supervisor, which must stay too small to read logs itself."""
    errors = errors_in(diagnose.explain_file(log, status=status))
    kept = ("cause", "message", "evidence")
    json.dump({key: getattr(errors[0], key) for key in kept} if errors else None, sys.stdout)


if __name__ == "__main__":
    _print_first_error(Path(sys.argv[1]), int(sys.argv[2]))
