"""Exactly what a server is started with, and where it listens."""

import contextlib
import errno
import ipaddress
import operator
import os
import random
import shlex
import socket
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

import psutil
from pydantic import Field

from llamakiln.findings import Finding, Fix, KilnError, error
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import DEFAULT_HOST, DEFAULT_PORT, Settings, shell_line
from llamakiln.models.forecast import Curve
from llamakiln.profiles.profile import Secrets
from llamakiln.profiles.secrets import read_keys, read_secret_env
from llamakiln.server.supervisor.health import UNIX_SCHEME
from llamakiln.toolbox.processes import program_of
from llamakiln.values import Value

KEY_FILE_VARIABLE = options.API_KEY_FILE.variables[0]

_PORTS_TRIED = 200
_SPARE_PORTS = range(20000, 32768)
_LAST_PORT = 65535


class Member(Value):
    """One of a group's profiles, as its router was told to serve it."""

    name: str
    gpus: tuple[str, ...] = ()
    expects_gpu: bool = False
    embeds: bool = False
    expected: Curve | None = None


class Launch(Value):
    profile: str
    """Or a group."""
    build: str
    """The build's own name, never "current"."""
    program: Path
    argv: tuple[str, ...]
    """Without the program, and without any secret."""
    env: dict[str, str]
    """What is set on top of the user's environment. Without any secret."""
    secret_env_file: Path | None = None
    """An owner-only file of further variables, read only at the moment of starting."""
    cwd: Path | None = None
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    api_key_file: Path | None = None
    gpus: tuple[str, ...] = ()
    """UUIDs in the server's own order, where that is known."""
    expects_gpu: bool = False
    restart: bool = False
    reuses_port: bool = Field(default=False, exclude_if=operator.not_)
    """It binds with SO_REUSEPORT, where newer servers have SO_REUSEADDR."""
    expected: Curve | None = Field(default=None, exclude_if=lambda curve: curve is None)
    """Its speed as it was forecast at the launch."""
    predicted_bytes: dict[str, int] = Field(default={}, exclude_if=operator.not_)
    """On each card, for where the driver does not tell what a process holds."""
    fingerprint: str = Field(default="", exclude_if=operator.not_)
    """Of the settings that it was made from, so that a later edit shows."""
    members: tuple[Member, ...] = Field(default=(), exclude_if=operator.not_)
    on_demand: bool = Field(default=False, exclude_if=operator.not_)
    preset: str = Field(default="", exclude_if=operator.not_)
    """A group's, which is written where `argv` says only when it starts."""
    findings: tuple[Finding, ...] = Field(default=(), exclude=True)
    """What was translated for this build, and as errors the flags that it would reject."""
    secrets: Secrets = Field(default_factory=Secrets, exclude=True, repr=False)
    """For the two private files, which are written only when it starts."""

    @property
    def url(self) -> str:
        """Where a client on this machine finds it."""
        return url_of(Settings.of(self.argv, self.env, self.cwd), self.host, self.port)

    @property
    def command(self) -> str:
        """The same launch as a line for a shell."""
        line = shell_line(self.program, self.argv, self.env)
        return f"cd {shlex.quote(str(self.cwd))} && {line}" if self.cwd else line


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach every address that it is to listen on."""
    for address in (part.strip() for part in host.split(",")):
        try:
            local = ipaddress.ip_address(address).is_loopback
        except ValueError:
            local = address.lower() == "localhost" or address.endswith(".sock")
        if not local:
            return False
    return True


def url_of(settings: Settings, host: str, port: int) -> str:
    """Where a client on this machine finds a server that was started so."""
    prefix = (settings[options.API_PREFIX] or "").rstrip("/")
    if host.endswith(".sock"):
        return f"{UNIX_SCHEME}://{quote(str(settings.path(host)), safe='')}{prefix}"
    scheme = "https" if settings[options.SSL_KEY_FILE] else "http"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    where = f"[{host}]" if ":" in host else host
    return f"{scheme}://{where}:{port}{prefix}"


def accepted_key(settings: Settings) -> str | None:
    """A key that a server which was started so accepts, for our own requests to it."""
    if keys := settings[options.API_KEY] or settings.env.get(options.KEY_VARIABLE):
        return keys.split(",")[0]
    with contextlib.suppress(KilnError):
        if file := settings.file(options.API_KEY_FILE):
            return next(iter(read_keys(file)), None)
    return None


def stray_variables() -> list[str]:
    """Those of the user's environment that would change the server behind the profile's back."""
    names = (name for name in os.environ if name.startswith(options.VARIABLE_PREFIX))
    return sorted(name for name in names if name != KEY_FILE_VARIABLE)


def process_environment(launch: Launch) -> dict[str, str]:
    """Everything that the server is started with, secrets included. Never show or store it."""
    stray = stray_variables()
    inherited = {name: value for name, value in os.environ.items() if name not in stray}
    secret = launch.secrets.variables
    if launch.secret_env_file and not secret:
        secret = read_secret_env(launch.secret_env_file)
    return inherited | secret | launch.env


def port_problem(host: str, port: int) -> Finding | None:
    """Why a server could not listen there. Older servers would share a busy port in silence."""
    if host.endswith(".sock"):
        return None
    try:
        _bind(host, port, socket.SO_REUSEADDR)
    except (OSError, UnicodeError, OverflowError) as failure:
        if getattr(failure, "errno", None) == errno.EADDRINUSE:
            if _is_only_closing(port):
                return None
            fix = Fix.by(
                "list-servers", "Give the profile another port, or stop what listens there.", all=""
            )
            message = f"Port {port} is already in use on {host}{_by_whom(port)}."
            return error("port-in-use", message, fix)
        message = f"Nothing can listen on {host}, port {port}."
        fix = Fix(text="Give the profile an address of this machine, and a port above 1023.")
        return error("address-invalid", message, fix, evidence=str(failure))
    return None


def must_wait_for_port(launch: Launch) -> bool:
    """For a minute, closed connections bar a server that binds otherwise than theirs did."""
    if launch.host.endswith(".sock"):
        return False
    try:
        way = socket.SO_REUSEPORT if launch.reuses_port else socket.SO_REUSEADDR
        _bind(launch.host, launch.port, way)
    except (OSError, UnicodeError, OverflowError) as failure:
        return getattr(failure, "errno", None) == errno.EADDRINUSE and _is_only_closing(launch.port)
    return False


def _bind(host: str, port: int, *ways: int) -> None:
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        for way in ways:
            probe.setsockopt(socket.SOL_SOCKET, way, 1)
        probe.bind(address)


def _is_only_closing(port: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        here = (one for one in psutil.net_connections("tcp") if one.laddr)
        states = {one.status for one in here if one.laddr and one.laddr.port == port}
        return bool(states) and states.isdisjoint((psutil.CONN_LISTEN, psutil.CONN_ESTABLISHED))
    return False


def _by_whom(port: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        for one in psutil.net_connections("tcp"):
            if one.pid and one.status == "LISTEN" and one.laddr and one.laddr.port == port:
                return f", by {program_of(one.pid)}"
    return ""


def free_port_from(host: str, first: int, taken: Collection[int] = ()) -> int | None:
    """The nearest port that a server could listen on, for a profile to keep."""
    ports = range(first, min(first + _PORTS_TRIED, _LAST_PORT + 1))
    return next(
        (port for port in ports if port not in taken and not port_problem(host, port)), None
    )


def spare_port() -> int:
    """Any port that is free on the loopback address, below those that connections are given."""
    ports = random.sample(_SPARE_PORTS, _PORTS_TRIED)
    for port in ports:
        with contextlib.suppress(OSError):
            _bind(DEFAULT_HOST, port)  # with no option, so that a server of any kind can
            return port
    return ports[0]
