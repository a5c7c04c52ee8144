"""Running short programs with a time limit, and ending whole process trees."""

import contextlib
import math
import os
import re
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamakiln.findings import Cancelled
from llamakiln.toolbox.text import plain

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Outcome:
    status: int | None
    """The exit status, negative for a signal; None when it timed out or could not start."""
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


def run(
    argv: Sequence[str | Path],
    *,
    timeout: float = math.inf,
    silence: float = math.inf,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    cancel: threading.Event | None = None,
    on_line: Callable[[str], object] | None = None,
) -> Outcome:
    """Run a program to its end, with no terminal. On a time-out its children die with it.

    `silence` limits the time between two writes. `on_line` hears its standard error as it comes.
    """
    try:
        child = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
    except (OSError, ValueError) as failure:
        return Outcome(None, stderr=str(failure))
    started = heard = time.monotonic()
    try:
        with _Pipes(child, on_line) as pipes:
            while (now := time.monotonic()) < min(started + timeout, heard + silence):
                raise_if_cancelled(cancel)
                # What it leaves running, such as SSH's master, may keep the pipes open for ever.
                exited = child.poll() is not None
                if pipes.get_map() and pipes.read():
                    heard = time.monotonic()
                elif exited or not pipes.get_map():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        stdout, stderr = (os.fsdecode(bytes(said)) for said in pipes.said)
                        return Outcome(child.wait(_POLL_SECONDS), stdout, stderr)
        limit = timeout if now >= started + timeout else silence
        return Outcome(None, stderr=f"No answer within {limit:g} s.", timed_out=True)
    finally:
        _abandon(child)


class _Pipes(selectors.PollSelector):
    """A child's standard output and standard error, for as long as they are open."""

    def __init__(
        self, child: subprocess.Popen[bytes], on_line: Callable[[str], object] | None
    ) -> None:
        super().__init__()
        self.said = (bytearray(), bytearray())
        self._on_line, self._unfinished = on_line, b""
        for pipe, said in zip((child.stdout, child.stderr), self.said, strict=True):
            assert pipe
            self.register(pipe, selectors.EVENT_READ, said)

    def read(self) -> bool:
        ready = self.select(_POLL_SECONDS)
        for key, _ in ready:
            data = os.read(key.fd, 1 << 16)
            key.data.extend(data)
            if not data:
                self.unregister(key.fd)
            elif self._on_line and key.data is self.said[1]:
                *lines, self._unfinished = re.split(rb"[\r\n]+", self._unfinished + data)
                for line in filter(None, lines):
                    self._on_line(os.fsdecode(line))
        return bool(ready)


def _abandon(child: subprocess.Popen[bytes]) -> None:
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    for pipe in (child.stdout, child.stderr):
        if pipe:
            pipe.close()
    # A process stuck in the kernel (a dead mount, a wedged driver) never exits: do not wait.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(1)


def hide_from_ps(secret: str) -> None:
    """Overwrite it in our own command line, which every user of the machine can read."""
    with contextlib.suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45])
        hidden = os.fsencode(secret)
        memory.seek(start)
        memory.write(Path("/proc/self/cmdline").read_bytes().replace(hidden, b"*" * len(hidden)))


def program_of(pid: int) -> str:
    """As in "python3 (process 812)". One in another container has only its number."""
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return f"process {pid}"
    return f"{plain(name)} (process {pid})"


def raise_if_cancelled(cancel: threading.Event | None) -> None:
    if cancel is not None and cancel.is_set():
        raise Cancelled
