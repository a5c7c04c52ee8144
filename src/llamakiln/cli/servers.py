"""run, ps, stop and logs."""

import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from llamakiln.cli.options import (
    Json,
    ProfileName,
    build_option,
    examples,
    profile_argument,
    switch,
)

if TYPE_CHECKING:
    from llamakiln.launch.run import CheckedLaunch
    from llamakiln.server.supervisor.logs import Tail
    from llamakiln.server.supervisor.records import Server

commands = typer.Typer()

_FOLLOW_SECONDS = 0.2


@commands.command(
    epilog=examples(
        "llamakiln run glimmer",
        "llamakiln run glimmer --detach --restart",
        "llamakiln run glimmer --build b8679 --dry-run",
    )
)
def run(
    profile: ProfileName,
    detach: Annotated[
        bool, switch("Return once it is ready, and leave it running.", "--detach", "-d")
    ] = False,
    dry_run: Annotated[
        bool, switch("Show the exact command, and start nothing.", "--dry-run")
    ] = False,
    build: Annotated[str | None, build_option("Use this build, for once.")] = None,
    restart: Annotated[bool, switch("Restart it after a crash, for once.", "--restart")] = False,
    force: Annotated[
        bool, switch("Start it even if the checks say that it will fail.", "--force")
    ] = False,
    as_json: Json = False,
) -> None:
    """Start a profile's server, and follow its log until Ctrl+C stops it."""
    from llamakiln.cli import output
    from llamakiln.cli.memory_view import show_comparison
    from llamakiln.launch import run as launching
    from llamakiln.profiles.saved import load_profile
    from llamakiln.store.builds import get_build

    chosen = get_build(build) if build else None
    changed = load_profile(profile).replace(restart=True) if restart else None
    if dry_run:
        return _show_launch(launching.check_launch(profile, changed, build=chosen), force, as_json)
    # A lost connection is no order to stop.
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    started = launching.launch(
        profile,
        changed,
        build=chosen,
        force=force,
        on_finding=lambda finding: output.show_findings([finding], output.err),
        on_progress=lambda line: output.say(line, "dim"),
    )
    server = started.server
    if as_json:
        output.print_json({"ok": True, **_summary(server), "findings": started.findings})
    else:
        output.show(output.marked("ok", f"{profile} is ready at {server.url}"))
        if started.measurement:
            show_comparison(started.measurement)
    if detach:
        return output.say(
            f"Watch it: llamakiln monitor {profile}    End it: llamakiln stop {profile}"
        )
    return _attend(server, as_json)


def _show_launch(prepared: "CheckedLaunch", force: bool, as_json: bool) -> None:
    from llamakiln.cli import output

    launch = prepared.launch
    if as_json:
        shown = launch.model_dump(include={"program", "argv", "env", "cwd", "build"})
        output.print_json({"ok": prepared.ok, **shown, "findings": prepared.findings})
    else:
        output.show(launch.command)
        output.show_findings(prepared.findings, output.err)
    if not (prepared.ok or force):
        raise typer.Exit(prepared.refusal().exit_status)


def _attend(server: "Server", as_json: bool) -> None:
    from llamakiln.advice.servers import why_it_failed
    from llamakiln.cli import output
    from llamakiln.server import servers
    from llamakiln.server.supervisor.logs import Tail

    try:
        output.say("Its log follows. Ctrl+C stops it.", "dim")
        _follow(server, Tail(server.log, backlog=0), sys.stderr)
    except KeyboardInterrupt:
        output.say(f"Stopping {server.profile}…")
        servers.stop(server)
    if failure := why_it_failed(server):
        if not as_json:
            raise failure
        output.show_findings(failure.findings, output.err)  # stdout has had its one object
        raise typer.Exit(1)
    output.say(f"{server.profile} has stopped.")


def _follow(server: "Server", tail: "Tail", stream: TextIO) -> None:
    """Print a server's log, across rotations and restarts, until it has ended for good."""
    while True:
        alive = server.supervisor.alive
        lines = tail.read()
        stream.write("".join(f"{line}\n" for line in lines))
        stream.flush()
        if not lines:
            if not alive:
                return
            time.sleep(_FOLLOW_SECONDS)


def _summary(server: "Server") -> dict[str, Any]:
    return {
        "profile": server.profile,
        "pid": server.pid,
        "url": server.url,
        "state": server.state,
        "build": server.build,
        "started": server.run.started,
        "supervisor_pid": server.supervisor.pid if server.alive else None,
        "crashes": len(server.crashes),
        "ending": server.run.ending,
        "status": server.run.status,
        "xids": None if server.run.xids is None else [xid.code for xid in server.run.xids],
        "error": server.crashes[0].error if server.crashes else None,
        "log": server.log,
    }


@commands.command(epilog=examples("llamakiln ps", "llamakiln ps --all --json"))
def ps(
    everything: Annotated[
        bool, switch("Add those that have ended, and other llama-servers.", "--all", "-a")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the running servers."""
    from llamakiln.cli import output
    from llamakiln.server.endings import summary_of_crashes
    from llamakiln.server.servers import list_servers
    from llamakiln.toolbox.text import duration

    known = list_servers(ended=True)
    rows = [_summary(server) for server in known if server.alive or everything]
    rows += _other_servers() if everything else []
    if as_json:
        return output.print_json(rows)
    for row in rows:
        up = row["pid"] and row.get("started")
        row["up"] = duration(max(time.time() - up, 0)) if up else None
    keys = ("profile", "state", "pid", "url", "build", "up")
    if rows:
        headers = ("Profile", "State", "PID", "URL", "Build", "Up")
        output.show_table(headers, ([row.get(key) or "-" for key in keys] for row in rows))
    else:
        output.show("No server is running. Start one with: llamakiln run PROFILE")
    for server in known:
        if server.crashes and server.state != "stopped":
            fix = f"See why with: llamakiln logs {server.profile} --explain"
            output.show_findings([summary_of_crashes(server).replace(severity="warning", fix=fix)])
    return None


def _other_servers() -> list[dict[str, Any]]:
    from llamakiln.monitor.endpoints import other_endpoints

    return [
        {"profile": None, "pid": other.process.pid, "url": other.url, "state": "unmanaged"}
        for other in other_endpoints()
        if other.process
    ]


@commands.command(epilog=examples("llamakiln stop glimmer", "llamakiln stop --all"))
def stop(
    profile: Annotated[str | None, profile_argument("A profile's name.")] = None,
    everything: Annotated[
        bool, switch("Stop every server that llamakiln started.", "--all", "-a")
    ] = False,
    as_json: Json = False,
) -> None:
    """Stop a server and all that it started: gracefully, then firmly."""
    from llamakiln.cli import output
    from llamakiln.findings import BadInput
    from llamakiln.server import servers

    if (profile is None) != everything:
        raise BadInput("usage", "Name one profile, or give --all.", "See them with: llamakiln ps")
    stopped = servers.stop_named(profile)
    if as_json:
        return output.print_json({"ok": True, "stopped": list(map(_summary, stopped))})
    for server in stopped:
        output.show(output.marked("ok", f"Stopped {server.profile}."))
    if not stopped:
        output.show(f"{profile} is not running." if profile else "No server is running.")
    return None


@commands.command(
    epilog=examples(
        "llamakiln logs glimmer",
        "llamakiln logs glimmer -f -n 20",
        "llamakiln logs glimmer --explain",
    )
)
def logs(
    profile: ProfileName,
    follow: Annotated[
        bool, switch("Keep printing until the server ends.", "--follow", "-f")
    ] = False,
    lines: Annotated[
        int | None, typer.Option("--lines", "-n", min=0, metavar="N", help="Only the last N lines.")
    ] = None,
    explain: Annotated[
        bool, switch("Say why it failed, from its first crash.", "--explain")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the log of a profile's latest run."""
    from llamakiln.cli import output
    from llamakiln.findings import BadInput
    from llamakiln.server.servers import require_server
    from llamakiln.server.supervisor.logs import LOG_LIMIT, Tail

    server = require_server(profile)
    if explain:
        return _explain(server, as_json)
    if follow and as_json:
        raise BadInput("usage", "--follow and --json do not go together.", "Leave one out.")
    tail = Tail(server.log, 2 * LOG_LIMIT)
    written = tail.read(2 * LOG_LIMIT)
    shown = written if lines is None else written[max(len(written) - lines, 0) :]
    if as_json:
        return output.print_json({"profile": profile, "log": server.log, "lines": shown})
    sys.stdout.writelines(f"{line}\n" for line in shown)
    if follow:
        _follow(server, tail, sys.stdout)
    return None


def _explain(server: "Server", as_json: bool) -> None:
    from llamakiln.advice.servers import why_it_failed
    from llamakiln.cli import output
    from llamakiln.cli.fixes import documents_of

    failure = why_it_failed(server)
    if as_json:
        findings = failure.findings if failure else ()
        fixes = documents_of(failure.fixes if failure else ())
        output.print_json({"findings": findings, "fixes": fixes, "log": server.failure_log})
    elif failure:
        output.show_findings(failure.findings_beside_fixes)
        output.show_fixes(failure.fixes)
        output.say(f"The whole log is in {failure.log}")
    else:
        output.show(f"The latest server of {server.profile} has not failed.")
