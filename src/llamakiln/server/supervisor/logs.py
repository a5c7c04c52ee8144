"""A server's log: writing it with rotation, following it, and what it says about requests."""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llamakiln.toolbox.text import MIB, plain

LOG_LIMIT = 16 * MIB
LOGS_KEPT = 3
_LONGEST_LINE = 4096

# Older servers log every poll, which would bury everything else within the hour.
POLL_LINE = re.compile(
    rb"^[^\n]{0,80}(?:update_slots: all slots are idle"
    rb"|request: GET \S{0,80}/(?:slots|health|props|metrics|models) \S+ (?:200|50[13])"
    rb"|\] (?:all slots are idle|slot data) \| tid=[^\n]*"
    rb'|\] request \| tid=[^\n]* status=(?:200|50[13]) method="GET" '
    rb'path="/(?:slots|health|props|metrics|models)" params={})\n',
    re.MULTILINE,
)

Kind = Literal[
    "started", "prompt-size", "reused", "batch", "reached", "pace", "prompt", "generation", "draft",
    "released",
]  # fmt: skip


class RotatingLog:
    """A new log, with the earlier ones as NAME.1 and so on. A full disk only loses lines."""

    def __init__(self, path: Path, limit: int = LOG_LIMIT) -> None:
        self._path, self._limit, self._size = path, limit, 0
        self._descriptor = self._begin()

    def _begin(self) -> int:
        names = [self._path, *(Path(f"{self._path}.{n}") for n in range(1, LOGS_KEPT + 1))]
        for newer, older in reversed(list(itertools.pairwise(names))):
            with contextlib.suppress(FileNotFoundError):
                newer.replace(older)
        # Private, since a verbose server logs its prompts.
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._size + len(data) > self._limit and b"\n" in data:
                last_line, _, data = data.partition(b"\n")
                os.write(self._descriptor, last_line + b"\n")
                full, self._descriptor, self._size = self._descriptor, self._begin(), 0
                os.close(full)
            self._size += os.write(self._descriptor, data)

    def close(self) -> None:
        os.close(self._descriptor)


class Lines:
    """Whole lines of safe text, from bytes that arrive in pieces."""

    def __init__(self) -> None:
        self.unfinished = b""

    def feed(self, data: bytes) -> list[str]:
        *whole, rest = (self.unfinished + data).split(b"\n")
        self.unfinished = rest[:_LONGEST_LINE]
        return [plain(line[:_LONGEST_LINE].decode(errors="replace")) for line in whole]


class Tail:
    """The new lines of a log, across rotation and truncation."""

    def __init__(self, path: Path, backlog: int = 64 * 1024) -> None:
        self._path = path
        self._backlog: int | None = backlog
        self._descriptor: int | None = None
        self._lines = Lines()

    @property
    def unfinished(self) -> bytes:
        return self._lines.unfinished

    def read(self, most: int = MIB) -> list[str]:
        try:
            lines = self._read(most)
            if not lines and self._replaced():
                self.close()
                lines = self._read(most)
        except OSError:
            lines = []
        self._backlog = None  # any later file is new, and read from its start
        return lines

    def _read(self, most: int) -> list[str]:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            self._lines = Lines()
            if self._backlog is not None:
                skipped = max(os.fstat(self._descriptor).st_size - self._backlog, 0)
                os.lseek(self._descriptor, skipped, os.SEEK_SET)
                if skipped and self._backlog:  # it begins within a line
                    return self._lines.feed(os.read(self._descriptor, most))[1:]
        return self._lines.feed(os.read(self._descriptor, most))

    def _replaced(self) -> bool:
        assert self._descriptor is not None
        named, position = self._path.stat(), os.lseek(self._descriptor, 0, os.SEEK_CUR)
        return not os.path.samestat(named, os.fstat(self._descriptor)) or named.st_size < position

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


@dataclass(frozen=True)
class LogEvent:
    """started: a slot took a task.

    batch and reached: a part of the prompt is about to be computed, up to or from `tokens`.
    """

    kind: Kind
    slot: int
    task: int
    tokens: int = 0
    seconds: float = 0
    accepted: int = 0
    rate: float = 0
    port: int | None = None
    """Behind a router, that of the model which logged it."""


_SLOT = re.compile(r"\bslot +\S+: id +(\d{1,6}) \| task (-?\d{1,12}) \| ?")
_COUNT = r"(?P<tokens>\d{1,12})"
_RATE = r"(?P<rate>\d{1,9}\.\d+)"
_TIMING = rf" = +(?P<ms>\d{{1,12}}\.\d+) ms / +{_COUNT} tokens(?: \(.*, +{_RATE} tokens per)?"
_WORDINGS: dict[Kind, str] = {
    "started": r"processing task",
    "prompt-size": rf"new prompt, .*(?:n_prompt_tokens|task\.n_tokens) = {_COUNT}",
    "reused": rf"(?:kv cache rm|n_tokens = \d+, memory_seq_rm) \[{_COUNT}, end\)",
    "batch": rf"prompt processing (?:progress|done), (?:n_past|n_tokens) = {_COUNT}, "
    r"(?:batch\.)?n_tokens",
    "pace": rf"n_gen = +{_COUNT}, .*tg_3s = +{_RATE} t/s",
    "prompt": rf"prompt eval time{_TIMING}",
    "generation": rf"eval time{_TIMING}",
    "draft": rf"draft acceptance.*\( *(?P<accepted>\d{{1,12}}) accepted / +{_COUNT} generated",
    "released": rf"stop processing: (?:n_past|n_tokens) = {_COUNT}",
}
_PATTERNS = {kind: re.compile(rf" *{wording}") for kind, wording in _WORDINGS.items()}
# ik_llama.cpp says these as WHAT | key=value …
_FIELDS = re.compile(
    r"INFO \[[ \w]+\] (.{1,40}) \| tid=.{0,60} id_slot=(\d{1,6}) id_task=(\d{1,12})"
)
_FIELD_WORDINGS: dict[str, Kind] = {
    "slot is processing task": "started",
    "kv cache rm [p0, end)": "reached",
    "slot released": "released",
}
_FIELD_TOKENS = re.compile(rf" (?:p0|n_past)={_COUNT}")
# A router puts a child's port before its lines; some builds put a time and a level.
_PREFIX = re.compile(r"(?:\[ *(\d{1,5})\] )?(?:[\d.]+ [A-Z] )?")


class LogReader:
    """Older servers name the slot on one line and give its timings on the next ones."""

    def __init__(self) -> None:
        self._about: dict[int | None, tuple[int, int]] = {}

    def event(self, line: str) -> LogEvent | None:
        if (fields := _FIELDS.match(line)) and fields[1] in _FIELD_WORDINGS:
            tokens = int(count[1]) if (count := _FIELD_TOKENS.search(line)) else 0
            return LogEvent(_FIELD_WORDINGS[fields[1]], int(fields[2]), int(fields[3]), tokens)
        prefix, slot = _PREFIX.match(line), _SLOT.search(line, 0, 160)
        assert prefix
        port, lead = int(prefix[1]) if prefix[1] else None, slot or prefix
        if slot:
            self._about[port] = int(slot[1]), int(slot[2])
        if port not in self._about:
            return None
        for kind, pattern in _PATTERNS.items():
            if match := pattern.match(line, lead.end()):
                found = match.groupdict("0")
                return LogEvent(
                    kind,
                    *self._about[port],
                    tokens=int(found.get("tokens", 0)),
                    seconds=float(found.get("ms", 0)) / 1000,
                    rate=float(found.get("rate", 0)),
                    accepted=int(found.get("accepted", 0)),
                    port=port,
                )
        return None
