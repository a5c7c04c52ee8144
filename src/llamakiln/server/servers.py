"""Starting, finding and stopping supervised servers."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llamakiln.findings import BadInput, Cancelled, Finding, Fix, KilnError, Refused, error
from llamakiln.findings.errors import from_os_error
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Settings
from llamakiln.profiles.saved import profile_names
from llamakiln.profiles.secrets import write_secrets
from llamakiln.server.endings import failure_of
from llamakiln.server.history import (
    get_server,
    history_folder,
    read_server,
    read_servers,
    running_server,
    server_folder,
)
from llamakiln.server.launch import Launch, accepted_key, port_problem, process_environment, url_of
from llamakiln.server.supervisor.identity import TRIAL_VARIABLE, ProcessId
from llamakiln.server.supervisor.records import GRACE_SECONDS, LOG, Orders, RestartPolicy, Server
from llamakiln.toolbox.files import remove_tree
from llamakiln.toolbox.text import suggestion

if TYPE_CHECKING:
    from llamakiln.server.client import Client

_POLL_SECONDS = 0.05
_WINDING_UP_SECONDS = 20


def start(
    launch: Launch, *, restarts: RestartPolicy | None = None, grace: float = GRACE_SECONDS
) -> Server:
    """Start a server that outlives this process. It is still loading when this returns."""
    if running_server(launch.profile):
        raise _already_running(launch.profile)
    orders = _orders(launch, server_folder(launch.profile))
    policy = (restarts or RestartPolicy()) if launch.restart else None
    history = history_folder(launch.profile)
    return _hand_over(replace(orders, history=history, restarts=policy, grace=grace))


@contextlib.contextmanager
def trial_server(launch: Launch, log: Path | None = None) -> Iterator[Server]:
    """A server that is not listed, leaves no history and cannot outlive this process.

    Its record is gone afterwards, and so is its log unless `log` says where to keep it.
    """
    folder, server = Path(tempfile.mkdtemp(prefix="llamakiln-trial-")), None
    try:
        orders = replace(_orders(launch, folder), owner=ProcessId.of(os.getpid()), grace=3)
        orders.environment[TRIAL_VARIABLE] = "1"
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.unlink(missing_ok=True)
            orders = replace(orders, log=log.absolute())
        server = _hand_over(orders)
        yield server
    finally:
        if server := server or read_server(folder):
            stop(server)
        remove_tree(folder)


def obstacles_to(launch: Launch) -> list[Finding]:
    """Why `start` would refuse: the profile is running already, or its address is taken."""
    own = next((one for one in list_servers() if one.profile == launch.profile), None)
    found = [_already_running(launch.profile).finding] if own else []
    holds_the_port = own and own.launch["port"] == launch.port
    if not holds_the_port and (taken := _port_obstacle(launch)):
        found.append(taken)
    return found


def _port_obstacle(launch: Launch) -> Finding | None:
    # Asked of the records too, since a server that has only just started holds no port yet.
    for other in list_servers():
        if (other.launch["host"], other.launch["port"]) == (launch.host, launch.port):
            fix = Fix.by(
                "stop", f"Give this profile another port, or stop {other.profile}.", other.profile
            )
            return error("port-in-use", f"Port {launch.port} is in use by {other.profile}.", fix)
    return port_problem(launch.host, launch.port)


def _orders(launch: Launch, folder: Path) -> Orders:
    if problem := _port_obstacle(launch):
        raise Refused.of([problem])
    write_secrets(launch.secrets, launch.api_key_file, launch.secret_env_file)
    cwd, environment = launch.cwd or Path.cwd(), dict(process_environment(launch))
    return Orders(
        launch=launch.replace(cwd=cwd).model_dump(mode="json"),
        environment=environment,
        url=url_of(Settings.of(launch.argv, environment, cwd), launch.host, launch.port),
        folder=folder,
        log=folder / LOG,
    )


def _hand_over(orders: Orders) -> Server:
    result = subprocess.run(
        [sys.executable, "-P", "-m", "llamakiln.server.supervisor"],
        input=orders.to_json(),
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    if result.stdout.startswith("["):
        failure = OSError(*json.loads(result.stdout))
        if failure.errno == errno.EWOULDBLOCK:
            raise _already_running(orders.launch["profile"])
        raise from_os_error(failure)
    server = read_server(orders.folder)
    if server is None or result.returncode:
        message = "The server's supervisor could not start."
        raise Refused("supervisor-failed", message, "Reinstall llamakiln.", result.stderr[-400:])
    return server


def _already_running(profile: str) -> KilnError:
    fix = Fix.by("stop", "Or end it.", profile).after(Fix.by("monitor", "Watch it.", profile))
    return Refused("already-running", f"{profile} is already running.", fix)


def wait_ready(
    server: Server, *, timeout: float | None = None, cancel: threading.Event | None = None
) -> Server:
    """The server once it answers. One that is cancelled or too slow is stopped."""
    try:
        return _wait_ready(server, float("inf") if timeout is None else timeout, cancel)
    except KeyboardInterrupt:
        stop(server)
        raise


def _wait_ready(server: Server, timeout: float, cancel: threading.Event | None) -> Server:
    deadline = time.monotonic() + timeout
    while (server := refresh(server)).state != "ready":
        if not server.alive:
            message = f"{server.profile} was stopped before it was ready."
            raise failure_of(server) or _with_log(Refused("server-stopped", message), server)
        if cancel is not None and cancel.is_set():
            stop(server)
            raise Cancelled(message=f"Cancelled. {server.profile} is not running.")
        if time.monotonic() > deadline:
            stop(server)
            message = f"{server.profile} was not ready after {timeout:g} s, and has been stopped."
            raise _with_log(Refused("server-timeout", message, "See how far its log got."), server)
        time.sleep(_POLL_SECONDS)
    return server


def _with_log(failure: KilnError, server: Server) -> KilnError:
    failure.log = server.log
    return failure


def wait_ended(server: Server, timeout: float) -> Server:
    """The record once the server has ended for good, or as it is after `timeout` seconds."""
    server.supervisor.wait(timeout)
    return refresh(server)


def stop(server: Server) -> Server:
    """End a server and all that it started. One that has already ended is returned as it is."""
    server.supervisor.send(signal.SIGTERM, signal.SIGCONT)
    if not server.supervisor.wait(GRACE_SECONDS + _WINDING_UP_SECONDS):
        server.supervisor.send(signal.SIGKILL)
        server.supervisor.wait(_WINDING_UP_SECONDS)
    return refresh(server)


def stop_named(profile: str | None) -> list[Server]:
    """The profile's server, or with None every one. Returns those that were running."""
    if profile is None:
        running = list_servers()
    elif profile in profile_names() and get_server(profile) is None:
        running = []
    else:
        running = [server for server in [require_server(profile)] if server.alive]
    return [stop(server) for server in running]


def refresh(server: Server) -> Server:
    """What has become of this very server, and never of a later one of the same profile."""
    latest = read_server(server.folder)
    if latest and latest.supervisor == server.supervisor:
        return latest
    gone = server.alive and not server.supervisor.alive
    return replace(server, state="stopped", process=None) if gone else server


def list_servers(*, ended: bool = False) -> list[Server]:
    return [server for server in read_servers() if ended or server.alive]


def require_server(profile: str) -> Server:
    if server := get_server(profile):
        return server
    known = (server.profile for server in read_servers())
    fix = suggestion(profile, known) or Fix.by("list-servers", "See what runs.")
    raise BadInput("server-missing", f"No server has been started for {profile}.", fix)


def launch_of(server: Server) -> Launch:
    return Launch.model_validate(server.launch)


def settings_of(server: Server) -> Settings:
    launch = launch_of(server)
    try:
        environment = process_environment(launch)
    except KilnError:  # its secrets have been removed since it started
        environment = launch.env
    key_file = (options.API_KEY_FILE.flag, str(launch.api_key_file)) if launch.api_key_file else ()
    return Settings.of((*key_file, *launch.argv), environment, launch.cwd)


def client_for(server: Server) -> "Client":
    from llamakiln.server.client import Client  # httpx is slow to load, and `ps` needs none of it

    return Client(server.url, accepted_key(settings_of(server)), verify=False)
