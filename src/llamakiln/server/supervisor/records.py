"""What a supervisor is told, and what it writes down about a server and each of its runs."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, cast

from llamakiln.machine.xids import Xid
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.server.supervisor.timings import TimingOrders

FORMAT = 1
RECORD = "server.json"
LOG = "server.log"
FIRST_CRASH_LOG = "first-crash.log"
FAILED_RESTART_LOG = "failed-restart.log"
PRESET = "preset.ini"
LOCK = "lock"
LAST_WORD = "last-word"
RUNS_KEPT = 500
NOT_STARTED = "server-not-started"

State = Literal["loading", "ready", "restarting", "stopping", "stopped", "failed"]
Ending = Literal["stopped", "exited", "crashed", "failed-to-start", "lost"]
"""stopped: we asked. exited: someone else did. lost: its supervisor or the machine went down."""

# After these the card needs a reset or a reboot, and a restart can only fail.
_CARD_IS_DOWN = frozenset({48, 79, 109, 119})

GRACE_SECONDS = 10.0
ENOUGH_REQUESTS = 20
"""A run that has answered this many has shown all that it can about its build."""


@dataclass(frozen=True)
class Fault:
    """The first meaningful error in a run's log, kept after the log has rotated away."""

    cause: str
    message: str
    evidence: str = ""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One life of one llama-server process. Times are Unix times."""

    format: int = FORMAT
    id: str
    profile: str
    build: str
    started: float
    ready: float | None = None
    ended: float | None = None
    ending: Ending | None = None
    status: int | None = None
    """The exit status, negative for a signal."""
    xids: tuple[Xid, ...] | None = None
    """None means that they could not be checked, which is not the same as none."""
    error: Fault | None = None
    requests: int = 0
    """Those answered in full. The token counts and times are theirs, from the server's log."""
    prompt_tokens: int = 0
    prompt_seconds: float = 0
    generated_tokens: int = 0
    generation_seconds: float = 0
    peak_gpu_bytes: dict[str, int] = field(default_factory=dict)
    peak_host_bytes: int | None = None
    failed_member: str | None = None
    """The member of a group that brought it down. `status` is then that member's."""

    @property
    def failed(self) -> bool:
        return self.ending in ("crashed", "failed-to-start")

    @property
    def generation_tps(self) -> float | None:
        return self.generated_tokens / self.generation_seconds if self.generation_seconds else None

    @property
    def prompt_tps(self) -> float | None:
        return self.prompt_tokens / self.prompt_seconds if self.prompt_seconds else None


@dataclass(frozen=True)
class MemberRecord:
    state: Literal["unloaded", "loading", "ready", "crashed"] = "unloaded"
    port: int | None = None
    """Its own, behind the router, which puts it before each of its lines in the log."""
    crashes: int = 0
    """In its latest streak."""


@dataclass(frozen=True, kw_only=True)
class Server:
    """A profile's server across its restarts. Only its supervisor writes this while it lives."""

    format: int = FORMAT
    folder: Path
    log: Path
    url: str
    launch: dict[str, Any]
    """The Launch as JSON, which holds no secret."""
    state: State
    supervisor: ProcessId
    process: ProcessId | None = None
    run: Run
    crashes: tuple[Run, ...] = ()
    """The failed runs of the latest streak, the first first."""
    gave_up: bool = False
    """Restarts were wanted, and have been stopped."""
    history: Path | None = None
    """Where finished runs are filed. None for a trial."""
    members: dict[str, MemberRecord] = field(default_factory=dict)
    """A group's, by name."""

    @property
    def profile(self) -> str:
        return self.run.profile

    @property
    def build(self) -> str:
        return self.run.build

    @property
    def alive(self) -> bool:
        return self.state not in ("stopped", "failed")

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    @property
    def failure_log(self) -> Path:
        """The log of the streak's first crash: later ones often only echo it."""
        kept = self.folder / FIRST_CRASH_LOG
        return kept if len(self.crashes) > 1 or (self.crashes and self.alive) else self.log


def save_server(server: Server) -> None:
    _write(server.folder / RECORD, server)


def leave_last_word(folder: Path, state: State, ending: Ending | None, status: int | None) -> None:
    """How it ended, where the record cannot be saved. A short link takes no room on a full disk."""
    with contextlib.suppress(OSError):
        (folder / LAST_WORD).symlink_to(f"{state} {ending} {status or 0}")


def with_last_word(server: Server) -> Server | None:
    """The record as its supervisor would have left it, if it left a last word."""
    link = server.folder / LAST_WORD
    try:
        state, ending, status = str(link.readlink()).split()
        run = replace(
            server.run, ending=cast(Ending, ending), status=int(status), ended=link.lstat().st_mtime
        )
    except (OSError, ValueError):
        return None
    earlier = tuple(crash for crash in server.crashes if crash.id != run.id)
    crashes = (*earlier, run) if run.failed else earlier
    return replace(server, state=cast(State, state), process=None, run=run, crashes=crashes)


def file_run(run: Run, history: Path) -> None:
    """Add a run to its profile's history, or replace it there."""
    history.mkdir(parents=True, exist_ok=True)
    _write(history / f"{run.id}.json", run)
    for oldest in sorted(history.glob("*.json"))[:-RUNS_KEPT]:
        oldest.unlink(missing_ok=True)


def _write(path: Path, record: Run | Server) -> None:
    # One writer at a time holds the server's lock, so the draft's name can be fixed.
    draft = path.with_name(".draft")
    with draft.open("w") as file:
        json.dump(asdict(record), file, indent=2, default=str)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@dataclass(frozen=True)
class RestartPolicy:
    delays: tuple[float, ...] = (2, 8)
    """The wait after each crash of a streak. One crash more ends the loop."""
    steady_seconds: float = 30 * 60
    """A run that served this long ends the streak before it."""

    def streak(self, crashes: tuple[Run, ...], crash: Run) -> tuple[Run, ...]:
        served = (crash.ended or 0) - crash.ready if crash.ready else 0
        return (crash,) if served >= self.steady_seconds else (*crashes, crash)

    def delay(self, streak: tuple[Run, ...]) -> float | None:
        """The seconds to wait before the next start, or None to give up."""
        never_started = streak[0].ready is None
        card_is_down = any(xid.code in _CARD_IS_DOWN for xid in streak[-1].xids or ())
        has_looped = streak[-1].failed_member and streak[-1].ready
        if never_started or card_is_down or has_looped or len(streak) > len(self.delays):
            return None
        return self.delays[len(streak) - 1]


@dataclass(frozen=True, kw_only=True)
class Orders:
    launch: dict[str, Any]
    environment: dict[str, str]
    url: str
    folder: Path
    log: Path
    history: Path | None = None
    machine: dict[str, Any] | None = None
    """A new MachineResult as JSON, for a server whose runs are evidence about its build."""
    owner: ProcessId | None = None
    """The process that a trial server must not outlive."""
    restarts: RestartPolicy | None = None
    grace: float = GRACE_SECONDS
    """How long the server has to leave after SIGTERM."""
    timings: TimingOrders | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        for name in ("folder", "log", "history"):
            values[name] = values[name] and Path(values[name])
        values["owner"] = values["owner"] and ProcessId(**values["owner"])
        values["restarts"] = values["restarts"] and RestartPolicy(**values["restarts"])
        values["timings"] = values["timings"] and TimingOrders(**values["timings"])
        return cls(**values)
