"""The servers that a group's router starts: which are loaded, and which have crashed.

The router loads a crashed member again at its next request, and the others serve meanwhile. So a
group is lost only with a member that it cannot start with, or one that keeps crashing.
"""

import contextlib
import json
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from llamakiln.server.supervisor.health import is_ready, post
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.server.supervisor.records import MemberRecord, Orders, RestartPolicy

_NEWS = re.compile(
    r"(?:[\d.]+ [A-Z] )?srv +\S+: (?:spawning server instance with name=(?P<spawned>\S+) on port "
    r"(?P<port>\d{1,5})|stopping model instance name=(?P<dismissed>\S+)"
    r"|instance name=(?P<exited>\S+) exited with status (?P<status>-?\d{1,4}))$"
)
_UNHEARD_SECONDS = 3
"""How long the router has to report a member whose process is gone."""
_LOOK_SECONDS = 0.2
_POLICY = RestartPolicy()


class Lost(NamedTuple):
    name: str
    status: int


@dataclass
class _Life:
    port: int
    last_seen: float = field(default_factory=time.monotonic)
    process: ProcessId | None = None
    ready_at: float | None = None
    dismissed: bool = False


class Members:
    """A server that is no group has none, and they are always ready."""

    def __init__(self, orders: Orders, router: ProcessId | None) -> None:
        self.records = {one["name"]: MemberRecord() for one in orders.launch.get("members", ())}
        self.lost: Lost | None = None
        self.are_ready = not self.records or bool(orders.launch.get("on_demand"))
        self._orders, self._router = orders, router
        self._lives: dict[str, _Life] = {}
        self._reminded: set[str] = set()
        self._next_look = 0.0

    def hear(self, line: str) -> None:
        news = _NEWS.match(line) if self.records else None
        if not news:
            return
        if news["exited"] in self._reminded:
            # The reminder stands, and dismisses the next to start. Let that not be a client's.
            self._reminded.remove(news["exited"])
            self._tell_router("/models/load", news["exited"])
        elif (name := news["spawned"]) in self.records:
            self._lives[name] = _Life(int(news["port"]))
            self._change(name, state="loading", port=int(news["port"]))
        elif news["dismissed"] in self._lives:
            self._lives[news["dismissed"]].dismissed = True
        elif news["exited"] in self._lives:
            self._ended(news["exited"], int(news["status"]))

    def look(self) -> None:
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + _LOOK_SECONDS
        for name, life in list(self._lives.items()):
            life.process = life.process or self._listening_on(life.port)
            if life.process and life.process.alive:
                life.last_seen = now
                if not life.ready_at and is_ready(f"http://127.0.0.1:{life.port}"):
                    life.ready_at = now
                    self._change(name, state="ready")
            elif now - life.last_seen > _UNHEARD_SECONDS:
                self._ended(name, 1)
                # Some routers miss a member's end, and keep its requests waiting until told.
                self._reminded.add(name)
                self._tell_router("/models/unload", name)
        self.are_ready |= all(one.state == "ready" for one in self.records.values())

    def _ended(self, name: str, status: int) -> None:
        life = self._lives.pop(name)
        if not self.are_ready:
            self.lost = self.lost or Lost(name, status or 1)
        if life.dismissed or not status:
            self._change(name, state="unloaded", port=None)
            return
        served = time.monotonic() - life.ready_at if life.ready_at else 0
        crashes = 1 if served >= _POLICY.steady_seconds else self.records[name].crashes + 1
        self._change(name, state="crashed", port=None, crashes=crashes)
        if life.ready_at and crashes > len(_POLICY.delays):
            self.lost = Lost(name, status)

    def _change(self, name: str, **changes: object) -> None:
        self.records = self.records | {name: replace(self.records[name], **changes)}  # type: ignore[arg-type]

    def _listening_on(self, port: int) -> ProcessId | None:
        for pid in self._router.family() if self._router else ():
            with contextlib.suppress(OSError):
                if f"port\0{port}\0".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return ProcessId.of(pid)
        return None

    def _tell_router(self, path: str, name: str) -> None:
        keys = []
        with contextlib.suppress(OSError, TypeError):
            keys = Path(self._orders.launch["api_key_file"]).read_text().splitlines()
        key = next((key for key in keys if key and not key.startswith("#")), None)
        post(self._orders.url, path, json.dumps({"model": name}), key)
