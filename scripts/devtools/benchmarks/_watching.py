"""What the Monitor's benchmarks share: a real server, and programs left running in a terminal."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import pexpect
import psutil

from devtools import lab
from devtools.lab.components import MODEL_FILE
from llamakiln.server.supervisor.records import Server
from support.serving import launch_for, running

LLAMAKILN = [sys.executable, "-m", "llamakiln"]


def real_server(generation: str) -> contextlib.AbstractContextManager[Server]:
    program = lab.fetch(f"server-{generation}") / "bin/llama-server"
    model = lab.fetch("model") / MODEL_FILE
    return running(launch_for(program, model, "-np", 4, "-c", 8192, "--slots", "--metrics"))


@contextlib.contextmanager
def monitored(target: str) -> Iterator[list[dict[str, Any]]]:
    """A list that `llamakiln monitor --json` fills while the block runs."""
    samples: list[dict[str, Any]] = []
    argv = [*LLAMAKILN, "monitor", target, "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as monitor:
        samples.append(json.loads(monitor.stdout.readline()))
        reader = threading.Thread(target=samples.extend, args=[map(json.loads, monitor.stdout)])
        reader.start()
        try:
            yield samples
        finally:
            monitor.terminate()
            reader.join()


@contextlib.contextmanager
def in_terminal(argv: list[str], **env: str) -> Iterator[pexpect.spawn]:
    """A program on a 120x40 terminal."""
    environment = {**os.environ, "TERM": "xterm-256color", **env}
    child = pexpect.spawn(argv[0], argv[1:], env=environment, dimensions=(40, 120), timeout=60)
    child.delaybeforesend = None
    try:
        yield child
    finally:
        child.close(force=True)


def drain(children: list[pexpect.spawn], seconds: float) -> None:
    """Let time pass, reading what they draw as a terminal would."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for child in children:
            with contextlib.suppress(pexpect.TIMEOUT):
                while child.read_nonblocking(1 << 16, 0):
                    pass
        time.sleep(0.05)


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:4])
