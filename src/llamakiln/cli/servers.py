"""run, restart, connect, ps, stop and logs."""

import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

import typer

from llamakiln.cli.options import (
    Json,
    ServableName,
    build_option,
    examples,
    option,
    profile_argument,
    switch,
)

if TYPE_CHECKING:
    from llamakiln.launch.checking import CheckedLaunch
    from llamakiln.launch.connecting import Connection
    from llamakiln.server.supervisor.logs import Tail
    from llamakiln.server.supervisor.records import Server

commands = typer.Typer()

_FOLLOW_SECONDS = 0.2
_Force = Annotated[bool, switch("Start it even if the checks say that it will fail.", "--force")]


@commands.command(
    epilog=examples(
        "llamakiln run glimmer",
        "llamakiln run glimmer --detach --restart",
        "llamakiln run big --replace --detach",
        "llamakiln run glimmer --build b8679 --dry-run",
    )
)
def run(
    profile: ServableName,
    detach: Annotated[
        bool, switch("Return once it is ready, and leave it running.", "--detach", "-d")
    ] = False,
    dry_run: Annotated[
        bool, switch("Show the exact command, and start nothing.", "--dry-run")
    ] = False,
    build: Annotated[str | None, build_option("Use this build, for once.")] = None,
    restart: Annotated[bool, switch("Restart it after a crash, for once.", "--restart")] = False,
    replace: Annotated[
        bool, switch("Stop the servers in its way. They come back if it fails.", "--replace")
    ] = False,
    force: _Force = False,
    unattended: Annotated[
        bool,
        switch("For a service: wait for a late driver or disk, and print no log.", "--unattended"),
    ] = False,
    as_json: Json = False,
) -> None:
    """Start a profile's or a group's server, and follow its log until Ctrl+C stops it."""
    from llamakiln.cli import output
    from llamakiln.launch.checking import check_launch, wait_for_the_boot
    from llamakiln.store.builds import get_build

    if dry_run:
        checked = check_launch(profile, build=get_build(build) if build else None, swap=replace)
        return _show_launch(checked, force, as_json)
    if unattended:
        wait_for_the_boot(profile, output.say)
    server = _start(profile, build, as_json, force=force, swap=replace, restart=restart)
    if detach:
        return _say_what_next(profile)
    return _attend(server, as_json, with_log=not unattended)


@commands.command("restart", epilog=examples("llamakiln restart glimmer"))
def restart_(
    profile: ServableName,
    build: Annotated[str | None, build_option("Use this build, for once.")] = None,
    force: _Force = False,
    as_json: Json = False,
) -> None:
    """Start a server afresh, as it is set up now. If that fails, the old one comes back."""
    from llamakiln.launch.run import name_to_restart

    name = name_to_restart(profile)
    _start(name, build, as_json, force=force, again=True)
    _say_what_next(name)


def _start(name: str, build: str | None, as_json: bool, **how: Any) -> "Server":
    from llamakiln.cli import output
    from llamakiln.cli.memory_view import show_comparison
    from llamakiln.launch.connecting import connection_to
    from llamakiln.launch.run import launch
    from llamakiln.store.builds import get_build
    from llamakiln.toolbox.text import listed

    # A lost connection is no order to stop.
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    started = launch(
        name,
        build=get_build(build) if build else None,
        on_finding=lambda finding: output.show_findings([finding], output.err),
        on_progress=lambda line: output.say(line, "dim"),
        **how,
    )
    server, connection = started.server, connection_to(started.server)
    if as_json:
        more = {"replaced": started.replaced, "connect": connection, "findings": started.findings}
        output.print_json({"ok": True, **_summary(server), **more})
        return server
    instead = f", in place of {listed(started.replaced)}" if started.replaced else ""
    output.show(output.marked("ok", f"{name} is ready at {server.url}{instead}"))
    _show_addresses(connection)
    output.show(f"  For curl, and a client's variables: llamakiln connect {name}", "dim")
    if started.measurement:
        show_comparison(started.measurement)
    return server


def _say_what_next(name: str) -> None:
    from llamakiln.cli import output

    output.say(f"Watch it: llamakiln monitor {name}    End it: llamakiln stop {name}")


def _show_addresses(connection: "Connection") -> None:
    from llamakiln.cli import output
    from llamakiln.views.connection import addresses

    rows = addresses(connection)
    width = max(len(title) for title, _ in rows)
    for title, value in rows:  # not a table, which would break a long value in two
        output.show(f"  {title:<{width}}  {value}")


@commands.command(
    epilog=examples("llamakiln connect", 'eval "$(llamakiln connect coder --only anthropic)"')
)
def connect(
    profile: Annotated[
        str | None, profile_argument("A profile or a group. Default: the latest server.", "[NAME]")
    ] = None,
    only: Annotated[
        Literal["curl", "openai", "anthropic"] | None,
        option("curl|openai|anthropic", "Print just those lines."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how to use a running server: its addresses, a curl line and clients' variables."""
    from llamakiln.cli import output
    from llamakiln.findings import Refused
    from llamakiln.launch.connecting import connection_to, server_to_use
    from llamakiln.views.connection import snippets

    connection = connection_to(server_to_use(profile), profile)
    if as_json:
        return output.print_json(connection)
    if only:
        if not (lines := getattr(connection, only)):
            raise Refused("client-unsupported", f"Such a client cannot use {connection.model}.")
        return output.show(lines)
    output.show(connection.name, "bold")
    _show_addresses(connection)
    for title, lines in snippets(connection):
        output.show(f"\n# {title}", "dim")
        output.show(lines)
    return None


def _show_launch(prepared: "CheckedLaunch", force: bool, as_json: bool) -> None:
    from llamakiln.cli import output

    launch = prepared.launch
    if as_json:
        shown = launch.model_dump(include={"program", "argv", "env", "cwd", "build"})
        shown |= {"preset": launch.preset or None, "in_the_way": prepared.in_the_way.names}
        output.print_json({"ok": prepared.ok, **shown, "findings": prepared.findings})
    else:
        output.show(launch.command)
        if launch.preset:
            output.say(f"\nIts preset:\n{launch.preset}", "dim")
        output.show_findings(prepared.findings, output.err)
    if not (prepared.ok or force):
        raise typer.Exit(prepared.refusal().exit_status)


def _attend(server: "Server", as_json: bool, *, with_log: bool) -> None:
    from llamakiln.advice.servers import why_it_failed
    from llamakiln.cli import output
    from llamakiln.server import servers
    from llamakiln.server.supervisor.logs import Tail

    try:
        if with_log:
            output.say("Its log follows. Ctrl+C stops it.", "dim")
            _follow(server, Tail(server.log, backlog=0), sys.stderr)
        while server.supervisor.alive:
            time.sleep(_FOLLOW_SECONDS)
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
    from llamakiln.server.router import is_edited

    members = server.members.items() if server.alive else ()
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
        "edited": is_edited(server),
        "members": [{"profile": name, "state": one.state} for name, one in members],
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
    from llamakiln.profiles.saved import group_names, profile_names
    from llamakiln.server.endings import member_crashes, summary_of_crashes
    from llamakiln.server.router import edited_since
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
        lines = []
        for row in rows:
            lines.append([row.get(key) or "-" for key in keys])
            lines += ([f"  {one['profile']}", one["state"]] for one in row.get("members", ()))
        output.show_table(headers, lines)
    else:
        output.show("No server is running. Start one with: llamakiln run PROFILE")
    saved = {*profile_names(), *group_names()}
    for server in known:
        output.show_findings([*member_crashes(server), *edited_since(server)])
        if (
            server.crashes
            and server.state != "stopped"
            and (server.profile in saved or server.alive)
        ):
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
    profile: Annotated[str | None, profile_argument("A profile or a group.", "[NAME]")] = None,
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
    profile: ServableName,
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
