"""What can be watched: our own servers, others in this machine's process table, and addresses."""

import contextlib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit, urlunsplit

import psutil

from llamakiln.findings import BadInput, Fix
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import DEFAULT_PORT, Settings
from llamakiln.models.forecast import Curve
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.server import servers
from llamakiln.server.launch import Member, accepted_key, is_loopback, url_of
from llamakiln.server.supervisor.health import UNIX_SCHEME
from llamakiln.server.supervisor.identity import TRIAL_VARIABLE, ProcessId
from llamakiln.server.supervisor.records import Server
from llamakiln.store.manifest import APP
from llamakiln.toolbox.files import is_name
from llamakiln.toolbox.text import plain, suggestion, without_credentials

# What people have on their clipboard is more often an endpoint than the server's root.
_ENDPOINT = re.compile(r"(/v1(/.*)?|/health|/slots|/metrics|/props|/completions?|/models)?/*$")
_SERVING = (["serve"], ["server"])


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    name: str
    url: str
    """Empty for a profile that has not been started."""
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    """Which of a router's models; None for whichever is loaded."""
    profile: str | None = None
    """Set for our own servers, whose record is followed across restarts."""
    process: ProcessId | None = None
    log: Path | None = None
    sleeps: bool | None = None
    """Whether it goes to sleep when idle. A server does not tell, only its command line does."""
    gpus: tuple[str, ...] = ()
    expects_gpu: bool = False
    expected: Curve | None = None
    members: tuple[Member, ...] = ()
    """Of one of our groups."""
    by_address: bool = False
    """Asked for as an address, so whatever listens there next is wanted too."""

    @property
    def is_local(self) -> bool:
        parts = urlsplit(self.url)
        by_address = parts.scheme == UNIX_SCHEME or is_loopback(parts.hostname or "")
        return bool(self.profile or self.process or by_address)


def own_endpoint(server: Server) -> Endpoint:
    settings, launch = servers.settings_of(server), servers.launch_of(server)
    return Endpoint(
        name=server.profile,
        url=server.url,
        api_key=accepted_key(settings),
        profile=server.profile,
        process=server.process,
        log=server.log,
        sleeps=settings.sleeps,
        gpus=launch.gpus,
        expects_gpu=launch.expects_gpu,
        expected=launch.expected,
        members=launch.members,
    )


def own_endpoints() -> list[Endpoint]:
    """Our running servers, the latest first."""
    running = sorted(servers.list_servers(), key=lambda server: -server.run.started)
    return [own_endpoint(server) for server in running]


def other_endpoints() -> list[Endpoint]:
    """The llama-servers that we did not start. Nothing is contacted to find them."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            if _is_server(process.cmdline()) and not _is_trial(process):
                found[process.pid] = process
    ours = {server.pid for server in servers.list_servers()}
    endpoints = []
    for pid, process in found.items():
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            # A router's children are reached through the router.
            if pid not in ours and process.ppid() not in found.keys() | ours:
                endpoints.append(_endpoint_of(process))
    return endpoints


def _is_server(argv: list[str]) -> bool:
    program = Path(argv[0]).name if argv else ""
    return program.startswith("llama-server") or (program == APP and argv[1:2] in _SERVING)


def _is_trial(process: psutil.Process) -> bool:
    try:
        return TRIAL_VARIABLE in process.environ()
    except psutil.AccessDenied:
        return False


def _endpoint_of(process: psutil.Process) -> Endpoint:
    env: dict[str, str] = {}
    cwd, output, ports = Path("/"), None, []
    with contextlib.suppress(psutil.AccessDenied, PermissionError):  # another user's
        env, cwd = process.environ(), Path(process.cwd())
        ports = [each.laddr.port for each in process.net_connections() if each.status == "LISTEN"]
        output = Path(f"/proc/{process.pid}/fd/2").readlink()
    settings = Settings.of(process.cmdline()[1:], env, cwd)
    port = settings[options.PORT] or min(ports, default=DEFAULT_PORT)  # it differs by generation
    names = (settings[option] for option in (options.ALIAS, options.MODEL, options.REPOSITORY))
    model = next(filter(None, names), "llama-server")
    logs = [path for path in (settings.file(options.LOG_FILE), output) if path and path.is_file()]
    return Endpoint(
        name=plain(Path(model).name.removesuffix(".gguf")),
        url=plain(url_of(settings, settings.host.partition(",")[0], port)),
        api_key=accepted_key(settings),
        process=ProcessId.of(process.pid),
        log=logs[0] if logs else None,
        sleeps=settings.sleeps,
        expects_gpu=settings[options.GPU_LAYERS] not in (None, 0),
    )


def endpoint_at(typed: str, api_key: str | None = None) -> Endpoint:
    """An address as people type it: 8080, :8080, host:8080 or a URL, with ?model= for a router."""
    text = typed.strip()
    text = f"127.0.0.1:{text.lstrip(':')}" if re.fullmatch(r":?[0-9]{1,5}", text) else text
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = (
            parts.scheme in ("http", "https", UNIX_SCHEME) and parts.hostname and parts.port != 0
        )
    except ValueError:
        valid = False
    if not valid or len(text) > 2000 or not text.isprintable() or " " in text:
        message = f"{without_credentials(plain(typed))[:100]!r} is not a server's address."
        raise BadInput("url-invalid", message, "Write it as in http://127.0.0.1:8080")
    path = _ENDPOINT.sub("", parts.path, count=1)
    return Endpoint(
        name=parts.netloc.rpartition("@")[2],
        url=urlunsplit((parts.scheme, parts.netloc, path, "", "")),
        api_key=api_key,
        by_address=True,
        model=parse_qs(parts.query).get("model", [None])[0],
    )


def identified(endpoint: Endpoint) -> Endpoint:
    """An address, with what this machine knows of the process behind it, if it is here."""
    for known in [*own_endpoints(), *other_endpoints()] if endpoint.is_local else ():
        if _same_place(known.url, endpoint.url):
            return replace(
                known,
                url=endpoint.url,
                api_key=endpoint.api_key or known.api_key,
                model=endpoint.model,
                by_address=endpoint.by_address,
                sleeps=endpoint.sleeps or known.sleeps,
            )
    return endpoint


def _same_place(first: str, second: str) -> bool:
    one, other = urlsplit(first), urlsplit(second)
    if one.netloc == other.netloc:
        return True
    both_here = is_loopback(one.hostname or "") and is_loopback(other.hostname or "")
    return both_here and UNIX_SCHEME not in (one.scheme, other.scheme) and one.port == other.port


def find_endpoint(
    typed: str | None, api_key: str | None = None, model: str | None = None, *, sleeps: bool = False
) -> Endpoint:
    """What is given wins over what this machine knows of the server."""
    found = _named_endpoint(typed)
    inherited_key = os.environ.get(options.KEY_VARIABLE, "").partition(",")[0]
    return replace(
        found,
        api_key=api_key or found.api_key or inherited_key,
        model=model or found.model,
        sleeps=sleeps or found.sleeps,
    )


def _named_endpoint(typed: str | None) -> Endpoint:
    """A profile or an address; with neither, our latest server or else the only other one."""
    if typed is None:
        return _only_endpoint()
    if is_name(typed):
        if server := servers.server_for(typed):
            return replace(own_endpoint(server), model=typed if typed in server.members else None)
        if typed in (*profile_names(), *group_names()):
            return Endpoint(name=typed, url="", profile=typed)
        if not typed.isdecimal():
            fix = suggestion(typed, profile_names()) or "For an address, write http://HOST:PORT"
            raise BadInput("profile-missing", f"There is no profile named {typed}.", fix)
    return identified(endpoint_at(typed))


def _only_endpoint() -> Endpoint:
    found = own_endpoints()[:1] or other_endpoints()
    if len(found) == 1:
        return found[0]
    if not found:
        fix = Fix.by("run", "Give an address, or start one.")
        raise BadInput("server-missing", "No llama-server is running on this machine.", fix)
    evidence = "\n".join(f"{endpoint.url}  {endpoint.name}" for endpoint in found)
    message = "Several servers are running."
    raise BadInput("server-ambiguous", message, Fix.by("monitor", "Name one.", "URL"), evidence)
