"""RPC workers on this machine, which stand in for cards."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from llamakiln.server.launch import spare_port

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def started_workers(prefix: Path) -> Iterator[list[str]]:
    program, ports = prefix / "bin/ggml-rpc-server", [spare_port() for _ in range(3)]
    started = [
        subprocess.Popen([program, "-H", "127.0.0.1", "-p", str(port), "-t", "1"], **_QUIET)
        for port in ports
    ]
    try:
        while not all(map(_listens, ports)):
            if any(worker.poll() is not None for worker in started):
                raise RuntimeError("An RPC worker ended as it started.")
            time.sleep(0.05)
        yield [f"127.0.0.1:{port}" for port in ports]
    finally:
        for worker in started:
            worker.kill()
            worker.wait()
