"""A profile and a build, resolved into exactly what will be started, and where it listens."""

import errno
import ipaddress
import os
import shlex
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from pydantic import Field

from llamakiln import paths
from llamakiln.findings import Finding, KilnError, error, note
from llamakiln.llamacpp.help import check_flags
from llamakiln.llamacpp.settings import Argument, arguments_in, last
from llamakiln.llamacpp.translation import draft_kind, translate
from llamakiln.profiles.profile import (
    Profile,
    effective,
    env_of,
    has_flag,
    keeps_to_cpu,
    options_of,
    shell_line,
    value_of,
)
from llamakiln.profiles.secrets import (
    KEY_VARIABLE,
    key_path,
    put_away_secrets,
    read_keys,
    read_secret_env,
    split_secrets,
    write_keys,
)
from llamakiln.server.supervisor.health import UNIX_SCHEME
from llamakiln.store.abilities import Flags, flags_of
from llamakiln.store.manifest import Build
from llamakiln.values import Value

_KEY_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"

_PORTS_TRIED = 200
_LAST_PORT = 65535


class Launch(Value):
    profile: str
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
    host: str = "127.0.0.1"
    port: int = 8080
    api_key_file: Path | None = None
    gpus: tuple[str, ...] = ()
    """UUIDs in the server's own order, where that is known."""
    expects_gpu: bool = False
    restart: bool = False
    findings: tuple[Finding, ...] = Field(default=(), exclude=True)
    """What was translated for this build, and as errors the flags that it would reject."""

    @property
    def url(self) -> str:
        """Where a client on this machine finds it."""
        return Invocation(self.argv, self.env, self.cwd or Path()).url(self.host, self.port)

    @property
    def command(self) -> str:
        """The same launch as a line for a shell."""
        line = shell_line(self.program, self.argv, self.env)
        return f"cd {shlex.quote(str(self.cwd))} && {line}" if self.cwd else line


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach every address in a --host value."""
    for address in (part.strip() for part in host.split(",")):
        try:
            local = ipaddress.ip_address(address).is_loopback
        except ValueError:
            local = address.lower() == "localhost" or address.endswith(".sock")
        if not local:
            return False
    return True


def options_for(profile: Profile, build: Build) -> tuple[list[Argument], list[Finding]]:
    """The profile in a build's own words, with what that build would reject and what changed."""
    flags = flags_of(build)
    options, notes = translate(options_of(profile), flags)
    if kind := draft_kind(effective(profile), flags):
        options.append(kind)
        notes.append(note("flag-translated", f"Added {kind}, or the draft would go unused."))
    return options, [*check_flags(options, flags, build.name), *notes]


def prepare_launch(name: str, profile: Profile, build: Build) -> Launch:
    """Starts nothing but the build's --help. The server gets the endpoints that we poll."""
    if split_secrets(profile)[0] != profile:
        profile = put_away_secrets(name, profile)
    settled, flags = effective(profile), flags_of(build)
    key_file = _key_file(name, settled)
    options, findings = options_for(profile, build)
    options += _endpoints(settled, flags, guarded=is_loopback(settled.host) or bool(key_file))
    env = env_of(profile)
    inherited = env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", ""))
    if libraries := build.library_path(inherited):
        env["LD_LIBRARY_PATH"] = libraries
    return Launch(
        profile=name,
        build=build.name,
        program=build.server,
        argv=tuple(word for option in options for word in option.words),
        env=env,
        secret_env_file=profile.path(profile.secret_env_file) if profile.secret_env_file else None,
        cwd=profile.path(".") if profile.cwd else None,
        host=settled.host.partition(",")[0].strip(),
        port=settled.port,
        api_key_file=key_file,
        gpus=_cards(env.get("CUDA_VISIBLE_DEVICES", "")),
        expects_gpu=build.has_cuda and not keeps_to_cpu(profile),
        restart=profile.restart,
        findings=tuple(findings),
    )


def _key_file(name: str, settled: Profile) -> Path | None:
    """Where our own client finds a key that the server accepts."""
    written = settled.api_key_file or value_of(settled, "--api-key-file")
    if written:
        return settled.path(written)
    if inherited := [key for key in os.environ.get(KEY_VARIABLE, "").split(",") if key]:
        return write_keys(paths.state_dir() / "keys" / key_path(name).name, inherited)
    inherited_file = os.environ.get(_KEY_FILE_VARIABLE)
    return settled.path(inherited_file) if inherited_file else None


def _endpoints(settled: Profile, flags: Flags, *, guarded: bool) -> list[Argument]:
    wanted = []
    if flags.accepts("--metrics") and not has_flag(settled, "--metrics"):
        wanted.append(Argument("--metrics"))
    slots = flags.get("--slots")
    chosen = value_of(settled, "--slots", "--no-slots", variable="LLAMA_ARG_ENDPOINT_SLOTS")
    # Where /slots is off by default it shows every prompt, so it is not opened to strangers.
    if slots and "default: disabled" in slots.description and chosen is None and guarded:
        wanted.append(Argument("--slots"))
    return wanted


def _cards(visible: str) -> tuple[str, ...]:
    entries = tuple(entry.strip() for entry in visible.split(","))
    return entries if all(entry.startswith(("GPU-", "MIG-")) for entry in entries) else ()


def stray_variables() -> list[str]:
    """Those of the user's environment that would change the server behind the profile's back."""
    names = (name for name in os.environ if name.startswith("LLAMA_ARG_"))
    return sorted(name for name in names if name != _KEY_FILE_VARIABLE)


def process_environment(launch: Launch) -> dict[str, str]:
    """Everything that the server is started with, secrets included. Never show or store it."""
    stray = stray_variables()
    inherited = {name: value for name, value in os.environ.items() if name not in stray}
    secret = read_secret_env(launch.secret_env_file) if launch.secret_env_file else {}
    return inherited | secret | launch.env


def api_key(launch: Launch) -> str | None:
    """A key that this server accepts, for our own requests to it."""
    return next(iter(read_keys(launch.api_key_file)), None) if launch.api_key_file else None


@dataclass(frozen=True)
class Invocation:
    """A llama-server's arguments and environment. As in llama.cpp, a flag beats a variable."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path = Path()

    def value(self, *flags: str, variable: str = "") -> str | None:
        given = last(arguments_in(self.argv), *flags)
        return given.value if given else self.env.get(variable)

    def url(self, host: str, port: int) -> str:
        """Where a client on this machine finds it."""
        prefix = (self.value("--api-prefix", variable="LLAMA_ARG_API_PREFIX") or "").rstrip("/")
        if host.endswith(".sock"):
            return f"{UNIX_SCHEME}://{quote(str(self.cwd / host), safe='')}{prefix}"
        secure = self.value("--ssl-key-file", variable="LLAMA_ARG_SSL_KEY_FILE")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        where = f"[{host}]" if ":" in host else host
        return f"{'https' if secure else 'http'}://{where}:{port}{prefix}"

    @property
    def api_key(self) -> str | None:
        if keys := self.value("--api-key", variable="LLAMA_API_KEY"):
            return keys.split(",")[0]
        file = self.value("--api-key-file", variable="LLAMA_ARG_API_KEY_FILE")
        try:
            return next(iter(read_keys(self.cwd / file)), None) if file else None
        except KilnError:
            return None

    @property
    def sleeps(self) -> bool:
        seconds = self.value("--sleep-idle-seconds", variable="LLAMA_ARG_SLEEP_IDLE_SECONDS")
        return seconds not in (None, "-1")

    @property
    def log_file(self) -> Path | None:
        name = self.value("--log-file", variable="LLAMA_ARG_LOG_FILE")
        return self.cwd / name if name else None


def port_problem(host: str, port: int) -> Finding | None:
    """Why a server could not listen there. Older servers would share a busy port in silence."""
    if host.endswith(".sock"):
        return None
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError, OverflowError) as failure:
        if getattr(failure, "errno", None) == errno.EADDRINUSE:
            fix = "Stop what listens there (llamakiln ps --all), or give the profile another port."
            return error("port-in-use", f"Port {port} is already in use on {host}.", fix)
        message = f"Nothing can listen on {host}, port {port}."
        fix = "Give the profile an address of this machine, and a port above 1023."
        return error("address-invalid", message, fix, evidence=str(failure))
    return None


def free_port_from(host: str, first: int, taken: Collection[int] = ()) -> int | None:
    """The nearest port that a server could listen on, for a profile to keep."""
    ports = range(first, min(first + _PORTS_TRIED, _LAST_PORT + 1))
    return next(
        (port for port in ports if port not in taken and not port_problem(host, port)), None
    )


def spare_port() -> int:
    """Any port that is free on the loopback address just now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
