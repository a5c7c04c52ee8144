"""py-rattler, in a process of its own: nothing else can stop its threads in mid-download.

It answers in JSON on standard output. Each line on standard error shows that it is alive, and
one that is a number says how many bytes have come.
"""

import asyncio
import base64
import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import rattler
from rattler import BuildString, GenericVirtualPackage, PackageName, Version
from rattler.exceptions import SolverError
from rattler.networking import (
    AddHeadersMiddleware,
    AuthenticationMiddleware,
    Client,
    RetryMiddleware,
)

_PR_SET_PDEATHSIG = 1


class _Reporter:
    """rattler calls a method for each step of each package."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._lock = threading.Lock()
        self._said = 0.0

    def on_download_start(self, _entry: int) -> int:
        with self._lock:
            self._received.append(0)
            return len(self._received) - 1

    def on_download_progress(self, download: int, received: int, _total: int | None) -> None:
        self._received[download] = received
        if time.monotonic() - self._said > 0.2:
            self._said = time.monotonic()
            self._say()

    def __getattr__(self, _step: str) -> Callable[..., Any]:
        return self._say

    def _say(self, *_about: object) -> int:
        os.write(2, b"%d\n" % sum(self._received))
        return 0


def _show_life_while_growing(folder: Path) -> None:
    """The channel's index comes with no report of progress."""
    before = 0
    while True:
        time.sleep(1)
        with contextlib.suppress(OSError):
            now = sum(path.stat().st_size for path in folder.glob("*"))
            if now != before:
                os.write(2, b"index\n")
            before = now


def _client_for(address: str) -> tuple[str, Client]:
    """A login travels as a header, since rattler writes every address to its cache."""
    parts = urlsplit(address)
    login, _, host = parts.netloc.rpartition("@")
    header = {"Authorization": f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"}
    by_host = {parts.hostname: header} if login else {}
    logging_in = AddHeadersMiddleware(lambda to, _path: by_host.get(to))
    client = Client([RetryMiddleware(), AuthenticationMiddleware(), logging_in])
    return parts._replace(netloc=host).geturl(), client


async def _answer(request: dict[str, Any]) -> list[dict[str, Any]]:
    index = Path(request["index"])
    threading.Thread(target=_show_life_while_growing, args=[index], daemon=True).start()
    channel, client = _client_for(request["channel"])
    records = await rattler.solve(
        [channel],
        request["specs"],
        gateway=rattler.Gateway(cache_dir=index, client=client),
        platforms=[request["subdir"], "noarch"],
        virtual_packages=[
            GenericVirtualPackage(PackageName(name), Version(version), BuildString("0"))
            for name, version in request["system"].items()
        ],
    )
    if "into" in request:
        await rattler.install(
            [record for record in records if record.name.normalized in request["names"]],
            request["into"],
            cache_dir=Path(request["packages"]),
            alternative_target_prefix=request["final"],
            execute_link_scripts=False,
            show_progress=False,
            client=client,
            reporter=_Reporter(),
        )
    return [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "build": str(record.build),
            "bytes": record.size or 0,
            "licence": record.license or "",
        }
        for record in records
    ]


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    request = json.loads(os.environ["LLAMAKILN_CONDA_REQUEST"])
    try:
        answer: dict[str, Any] = {"packages": asyncio.run(_answer(request))}
    except SolverError as failure:
        answer = {"unsolvable": str(failure)}
    except Exception as failure:
        answer = {"failure": str(failure)}
    print(json.dumps(answer), flush=True)
    os._exit(0)  # its threads may still be downloading, and would crash Python's own ending


if __name__ == "__main__":
    main()
