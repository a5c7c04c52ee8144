"""Knowing a process again, so that a signal never reaches one that merely reuses its number."""

import contextlib
import functools
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

RUN_VARIABLE = "LLAMAKILN_RUN"
"""Set for a server and inherited by all it starts, wherever they are later re-parented."""
TRIAL_VARIABLE = "LLAMAKILN_TRIAL"
"""Set for a trial's server, which nobody should be offered to watch."""
_DYING_SECONDS = 5


@functools.cache
def _this_boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state onward, or none."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


@dataclass(frozen=True)
class ProcessId:
    pid: int
    started: int
    """In ticks since the boot, which no change of the clock disturbs."""
    boot: str

    @classmethod
    def of(cls, pid: int) -> Self | None:
        """The process that has this number now. A zombie has ended."""
        fields = _stat(pid)
        if not fields:
            return None
        # A first thread that has ended shows as a zombie while the others still hold the port.
        ended = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        return None if ended else cls(pid, int(fields[19]), _this_boot())

    @property
    def alive(self) -> bool:
        return self == self.of(self.pid)

    @property
    def paused(self) -> bool:
        return self.alive and _stat(self.pid)[:1] in ([b"T"], [b"t"])

    @property
    def is_another_users(self) -> bool:
        """Whether it runs, and takes no signal from us. /proc may be set to hide such a one."""
        if self.boot != _this_boot() or (_stat(self.pid) and not self.alive):
            return False
        try:
            os.kill(self.pid, 0)
        except (OSError, OverflowError) as failure:
            return isinstance(failure, PermissionError)
        return False

    def send(self, *signals: signal.Signals) -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)  # it checks for reuse again as it signals
            for each in signals if self.alive else ():
                process.send_signal(each)

    def family(self) -> set[int]:
        """Its number and those of its descendants."""
        with contextlib.suppress(psutil.Error):
            if self.alive:
                children = psutil.Process(self.pid).children(recursive=True)
                return {self.pid, *(child.pid for child in children)}
        return set()

    def wait(self, timeout: float) -> bool:
        """Whether it ended in time."""
        deadline = time.monotonic() + timeout
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.02)
        return not self.alive


def processes_of_run(run_id: str, server: ProcessId | None = None) -> set[ProcessId]:
    """The server, its descendants, and every process that still carries the run's mark."""
    mark = f"{RUN_VARIABLE}={run_id}".encode()
    family = server.family() if server else set()
    found = set()
    for pid in psutil.pids():
        process = ProcessId.of(pid)  # before the test, so that a successor fails `alive`
        if process and pid != os.getpid() and (pid in family or mark in _environment(pid)):
            found.add(process)
    return found


def supervisor_holding(lock: Path) -> ProcessId | None:
    """For when the record that names it cannot be read."""
    for process in psutil.process_iter():
        found = ProcessId.of(process.pid)
        with contextlib.suppress(psutil.Error, OSError):
            module = "".join(process.cmdline()[-1:])
            is_one = module.startswith("llamakiln.") and module.endswith(".supervisor")
            if is_one and str(lock.resolve()) in (file.path for file in process.open_files()):
                return found
    return None


def _environment(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return []


def kill_all(processes: set[ProcessId]) -> None:
    for process in processes:
        process.send(signal.SIGKILL)
    deadline = time.monotonic() + _DYING_SECONDS
    for process in processes:
        process.wait(deadline - time.monotonic())
