"""One llama-server process: its output, its totals, and the end of its whole tree."""

import contextlib
import os
import select
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from llamakiln.server.supervisor.activity import ActivityLog
from llamakiln.server.supervisor.identity import RUN_VARIABLE, ProcessId, kill_all, processes_of_run
from llamakiln.server.supervisor.logs import POLL_LINE, Lines, LogReader, RotatingLog
from llamakiln.server.supervisor.members import Members
from llamakiln.server.supervisor.records import Orders, Run
from llamakiln.server.supervisor.timings import Timekeeper

# It leads the server's process group and waits on a pipe that only the supervisor holds. However
# the supervisor ends, SIGKILL included, the pipe closes and the group goes with it.
_DEAD_MANS_SWITCH = ("/bin/sh", "-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0")


class Child:
    def __init__(self, orders: Orders, run: Run, log: RotatingLog) -> None:
        """Raises OSError where the program cannot be started."""
        self.run, self._log = run, log
        self._lines, self._reader = Lines(), LogReader()
        self._timekeeper = Timekeeper(orders.timings) if orders.timings else None
        self._activity = ActivityLog(orders.folder)
        self._switch = subprocess.Popen(
            _DEAD_MANS_SWITCH,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._server = subprocess.Popen(
                [orders.launch["program"], *orders.launch["argv"]],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**orders.environment, RUN_VARIABLE: run.id},
                cwd=orders.launch["cwd"],
                process_group=self._switch.pid,
            )
        except (OSError, ValueError):
            self._switch.communicate()
            self._activity.close()
            raise
        assert self._server.stdout
        self._output = [self._server.stdout.fileno()]
        self.process = ProcessId.of(self._server.pid)
        self.members = Members(orders, self.process)

    @property
    def status(self) -> int | None:
        return self._server.poll()

    def copy_output(self, wait: float) -> bool:
        """Move what the server has written into the log. Whether there was anything."""
        if not select.select(self._output, [], [], wait if self._output else min(wait, 0.05))[0]:
            return False
        data = os.read(self._output[0], 1 << 16)
        if not data:
            self._output = []
        data = POLL_LINE.sub(b"", data)
        self._log.write(data)
        for line in self._lines.feed(data):
            self._count(line)
            self.members.hear(line)
        return bool(self._output)

    def _count(self, line: str) -> None:
        event, run = self._reader.event(line), self.run
        if event:
            self._activity.hear(event)
        if event and self._timekeeper:
            self._timekeeper.hear(event)
        # The time for one token alone is zero or noise, and would distort the run's rate.
        if event and event.kind == "prompt" and event.tokens > 1:
            self.run = replace(
                run,
                prompt_tokens=run.prompt_tokens + event.tokens,
                prompt_seconds=run.prompt_seconds + event.seconds,
            )
        elif event and event.kind == "generation":
            self.run = replace(
                run,
                requests=run.requests + 1,
                generated_tokens=run.generated_tokens + event.tokens * (event.tokens > 1),
                generation_seconds=run.generation_seconds + event.seconds * (event.tokens > 1),
            )

    def weigh(self) -> set[int]:
        """Note the peak of its resident memory, and return the processes that were weighed."""
        family = self.process.family() if self.process else set()
        if peak := sum(map(_peak_resident_bytes, family)):
            self.run = replace(self.run, peak_host_bytes=max(peak, self.run.peak_host_bytes or 0))
        return family

    def end(self, grace: float) -> None:
        """Ask, wait, then insist; and leave none of its processes behind."""
        tree = processes_of_run(self.run.id, self.process)
        for process in tree:
            process.send(signal.SIGTERM, signal.SIGCONT)  # a paused one must wake to hear it
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and any(process.alive for process in tree):
            self.copy_output(0.05)
        self._switch.communicate()
        kill_all(tree | processes_of_run(self.run.id))
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a wedged driver
            self._server.wait(1)
        deadline = time.monotonic() + 2
        while self.copy_output(0) and time.monotonic() < deadline:
            pass
        if self._lines.unfinished:
            self._log.write(b"\n")
        assert self._server.stdout
        self._server.stdout.close()
        self._activity.close()


def _peak_resident_bytes(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return 0
