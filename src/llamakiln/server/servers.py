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
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llamakiln import paths
from llamakiln.findings import BadInput, Cancelled, Finding, Fix, KilnError, Refused, error, note
from llamakiln.findings.errors import from_os_error
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import DEFAULT_HOST, Settings
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.profiles.secrets import write_secrets
from llamakiln.server.endings import failure_of
from llamakiln.server.history import (
    get_server,
    history_folder,
    is_supervised,
    read_server,
    read_servers,
    running_server,
    server_folder,
    servers_dir,
)
from llamakiln.server.launch import (
    Launch,
    accepted_key,
    free_port_from,
    must_wait_for_port,
    port_problem,
    process_environment,
    url_of,
)
from llamakiln.server.supervisor import records
from llamakiln.server.supervisor.identity import TRIAL_VARIABLE, ProcessId, supervisor_holding
from llamakiln.server.supervisor.records import GRACE_SECONDS, LOG, Orders, RestartPolicy, Server
from llamakiln.server.supervisor.timings import TimingOrders
from llamakiln.store.builds import build_names
from llamakiln.store.results import new_result
from llamakiln.toolbox.files import remove_tree, write_atomically
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import listed, suggestion

if TYPE_CHECKING:
    from llamakiln.server.client import Client

_CLOSING_SECONDS = 130  # FIN_WAIT2 and then TIME_WAIT, a minute each
_POLL_SECONDS = 0.05
_WINDING_UP_SECONDS = 20
_DYING_SECONDS = 2
EVERY_ADDRESS = {"0.0.0.0", "::"}


def start(
    launch: Launch,
    machine: Machine | None = None,
    *,
    restarts: RestartPolicy | None = None,
    grace: float = GRACE_SECONDS,
    timings: TimingOrders | None = None,
) -> Server:
    """Start a server that outlives this process. It is still loading when this returns."""
    if running_server(launch.profile):
        raise _already_running(launch.profile)
    orders = _orders(launch, server_folder(launch.profile))
    with contextlib.suppress(OSError):
        (orders.folder / records.FAILED_RESTART_LOG).unlink()
    policy = (restarts or RestartPolicy()) if launch.restart else None
    history = history_folder(launch.profile)
    if launch.build in build_names():
        here = new_result(machine or detect_gpus(), "planned")
        orders = replace(orders, machine=here.model_dump(mode="json"))
    return _hand_over(
        replace(orders, history=history, restarts=policy, grace=grace, timings=timings)
    )


def wait_for_port(
    launch: Launch,
    on_progress: Callable[[str], object] = lambda _: None,
    cancel: threading.Event | None = None,
) -> None:
    if must_wait_for_port(launch):
        on_progress(f"Waiting up to a minute for old connections to leave port {launch.port}")
    deadline = time.monotonic() + _CLOSING_SECONDS
    while must_wait_for_port(launch) and time.monotonic() < deadline:
        raise_if_cancelled(cancel)
        time.sleep(0.5)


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
            end(server)
        remove_tree(folder)


def obstacles_to(launch: Launch, leaving: Collection[str] = ()) -> list[Finding]:
    """It is running already, its address is taken, or its folder is closed.

    `leaving` names servers that will have been stopped by then.
    """
    is_running = any(one.profile == launch.profile for one in list_servers())
    found = []
    if is_running and launch.profile not in leaving:
        found.append(_already_running(launch.profile).finding)
    if taken := _port_obstacle(launch, {launch.profile, *leaving}):
        found.append(taken)
    if launch.cwd and os.path.isdir(launch.cwd) and not os.access(launch.cwd, os.X_OK):  # noqa: PTH112
        message = f"The profile's working folder {launch.cwd} cannot be entered."
        found.append(error("file-unreadable", message, "Correct its permissions, or the cwd."))
    return found


def at_address(host: str, port: int) -> list[Server]:
    """Ours that listen there. Only the records tell, since one that has just started holds none."""

    def collides(other_host: str, other_port: int) -> bool:
        if host.endswith(".sock") or other_host.endswith(".sock"):
            return host == other_host
        hosts = {one.replace("localhost", DEFAULT_HOST) for one in (host, other_host)}
        return port == other_port and (len(hosts) == 1 or bool(hosts & EVERY_ADDRESS))

    return [one for one in list_servers() if collides(one.launch["host"], one.launch["port"])]


def port_for(settings: Settings, *, beside: bool, own: str | None = None) -> int:
    """The nearest port that can be had. One of our servers' can, unless it is to run `beside`."""
    host, port = settings.host, settings.port
    holders = [server.profile for server in at_address(host, port)]
    if holders and (holders == [own] or not beside):
        return port
    return free_port_from(host, port, {one.launch["port"] for one in list_servers()}) or port


def _port_obstacle(launch: Launch, leaving: Collection[str] = ()) -> Finding | None:
    ours = at_address(launch.host, launch.port)
    for other in ours:
        if other.profile not in leaving:
            message = f"Port {launch.port} is in use by {other.profile}."
            return error("port-in-use", message, swap_fix(launch.profile, [other]))
    return None if ours else port_problem(launch.host, launch.port)


def swap_fix(name: str, leaving: Iterable[Server]) -> Fix:
    names = listed(server.profile for server in leaving)
    return Fix.by("run", f"Swap: stop {names}, and start {name}.", name, replace="")


def is_swap(fix: Fix) -> bool:
    return fix.action == "run" and "replace" in dict(fix.details)


def working_folder(settings: Settings) -> Path:
    """Where the server runs. One that names no relative path can do without its folder."""
    try:
        folder = settings.cwd or Path.cwd()
        os.stat(f"{folder}/.")  # noqa: PTH116  # the dot makes it enter the folder
    except OSError as failure:
        if relative := relative_path_in(settings):
            raise _unusable_folder(settings, failure, relative) from None
        return Path("/")
    return folder


def relative_path_in(settings: Settings) -> str | None:
    written = [settings.host] if settings.host.endswith(".sock") else []
    for argument in settings.in_order:
        if argument.option and argument.option.is_path:
            written += argument.value.split(",") if argument.option.adds_up else [argument.value]
    return next((path for path in written if path and not path.startswith(("/", "~"))), None)


def _unusable_folder(settings: Settings, failure: OSError, relative: str) -> KilnError:
    which = f"The working folder {settings.cwd}" if settings.cwd else "The current folder"
    fix = "Correct or remove the profile's cwd."
    if not settings.cwd:
        fix = "Change to another folder, or give the profile a cwd or whole paths."
    needed = f"and the path {relative} starts from it"
    if isinstance(failure, PermissionError):
        return BadInput("file-unreadable", f"{which} cannot be entered, {needed}.", fix)
    return BadInput("file-missing", f"{which} does not exist, {needed}.", fix)


def _orders(launch: Launch, folder: Path) -> Orders:
    if problem := _port_obstacle(launch):
        raise Refused.of([problem])
    write_secrets(launch.secrets, launch.api_key_file, launch.secret_env_file)
    if launch.preset:
        launch = _with_preset_in(folder, launch)
    cwd, environment = (
        working_folder(Settings.of(launch.argv, launch.env, launch.cwd)),
        dict(process_environment(launch)),
    )
    return Orders(
        launch=launch.replace(cwd=cwd).model_dump(mode="json"),
        environment=environment,
        url=url_of(Settings.of(launch.argv, environment, cwd), launch.host, launch.port),
        folder=folder,
        log=folder / LOG,
    )


def _with_preset_in(folder: Path, launch: Launch) -> Launch:
    """A trial of a group must not touch the preset that its running router has."""
    path, argv = folder / records.PRESET, list(launch.argv)
    write_atomically(path, launch.preset, private=True)
    argv[argv.index(options.MODELS_PRESET.flag) + 1] = str(path)
    return launch.replace(argv=argv)


def _hand_over(orders: Orders) -> Server:
    env = dict(os.environ)
    if env.get("LLAMAKILN_HOME"):  # it may be relative, and the supervisor leaves this folder
        env["LLAMAKILN_HOME"] = str(paths.data_dir().parent)
    result = subprocess.run(
        [sys.executable, "-P", "-m", "llamakiln.server.supervisor"],
        input=orders.to_json(),
        capture_output=True,
        text=True,
        env=env,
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
    fix = Fix.by("restart", "Or restart it.", profile)
    fix = fix.after(Fix.by("monitor", "Watch it.", profile))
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
            end(server)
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


def end(server: Server) -> Server:
    """Do all that can be done to end it, for clearing up. It may survive: `stop` says so."""
    _end_supervisor(server.supervisor, server.folder)
    return refresh(server)


def _end_supervisor(supervisor: ProcessId, folder: Path) -> None:
    supervisor.send(signal.SIGTERM, signal.SIGCONT)
    if not supervisor.wait(GRACE_SECONDS + _WINDING_UP_SECONDS):
        records.leave_last_word(folder, "stopped", "stopped", -signal.SIGKILL)
        supervisor.send(signal.SIGKILL)
        supervisor.wait(_WINDING_UP_SECONDS)


def stop(server: Server) -> Server:
    """End a server and all that it started. One that has already ended is returned as it is."""
    if server.supervisor.is_another_users:
        message = f"{server.profile} belongs to another user, and is still running."
        raise Refused("server-not-stopped", message, "Stop it as that user, or as root.")
    process = refresh(server).process
    ended = end(server)
    for survivor in filter(None, (process, server.supervisor)):
        if not survivor.wait(_DYING_SECONDS):
            message = f"Process {survivor.pid} of {server.profile} has survived SIGKILL."
            fix = Fix.by("explain-kernel-log", "It may be stuck in the driver. Look for an Xid.")
            raise Refused("server-not-stopped", message, fix)
    return ended


def stop_named(profile: str | None) -> list[Server]:
    """The profile's server, or with None every one. Returns those that were running."""
    if profile is None:
        return _stop_every_one()
    if not running_server(profile) and (group := group_serving(profile)):
        message = f"{profile} runs as a member of the group {group.profile}."
        raise Refused("server-not-stopped", message, Fix.by("stop", "Stop that.", group.profile))
    if server_folder(profile).exists():
        return _stop_in(server_folder(profile))
    if profile not in (*profile_names(), *group_names()):
        raise _never_started(profile)
    return []


def _stop_every_one() -> list[Server]:
    """One that cannot be stopped does not spare the others."""
    stopped: list[Server] = []
    failures: list[Finding] = []
    for folder in sorted(servers_dir().iterdir()) if servers_dir().exists() else ():
        try:
            stopped += _stop_in(folder) if folder.is_dir() else ()
        except KilnError as failure:
            if failure.finding.cause != "format-too-new" or is_supervised(folder):
                failures += failure.findings
    if failures:
        done = (note("server-stopped", f"Stopped {server.profile}.") for server in stopped)
        raise Refused.of([*failures, *done])
    return stopped


def _stop_in(folder: Path) -> list[Server]:
    if server := read_server(folder):
        return [stop(server)] if server.alive else []
    # The record is damaged or closed to us, so only the lock can tell.
    with contextlib.suppress(PermissionError):
        if not is_supervised(folder):
            return []
    if supervisor := supervisor_holding(folder / records.LOCK):
        _end_supervisor(supervisor, folder)
        if server := read_server(folder):  # written anew as it left
            return [stop(server)]
        if not supervisor.alive:
            message = f"{folder.name} has been stopped, but its record cannot be written."
            raise Refused("file-invalid", message, f"Delete {folder / records.RECORD}")
    message = f"The record of {folder.name} cannot be read, and its server may still be running."
    fix = "Stop it as the user who started it, or as root."
    raise Refused("server-not-stopped", message, fix, str(folder / records.RECORD))


def refresh(server: Server) -> Server:
    """What has become of this very server, and never of a later one of the same profile."""
    latest = read_server(server.folder)
    if latest and latest.supervisor == server.supervisor:
        return latest
    gone = server.alive and not server.supervisor.alive
    return replace(server, state="stopped", process=None) if gone else server


def list_servers(*, ended: bool = False) -> list[Server]:
    return [server for server in read_servers() if ended or server.alive]


def group_serving(profile: str) -> Server | None:
    """The running group that it is a member of."""
    return next((server for server in list_servers() if profile in server.members), None)


def server_for(name: str) -> Server | None:
    """Whichever answers for a profile: its own server, or its group's. Else its last one."""
    return running_server(name) or group_serving(name) or get_server(name)


def require_server(profile: str) -> Server:
    if server := server_for(profile):
        return server
    if (record := server_folder(profile) / records.RECORD).exists():
        fix = Fix.by("run", "Launching it again writes a new one.", profile)
        raise BadInput("file-invalid", f"{record} is damaged, or closed to this user.", fix)
    raise _never_started(profile)


def _never_started(profile: str) -> KilnError:
    known = (server.profile for server in read_servers())
    fix = suggestion(profile, known) or Fix.by("list-servers", "See what runs.")
    return BadInput("server-missing", f"No server has been started for {profile}.", fix)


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
