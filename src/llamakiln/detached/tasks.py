"""Starting a task in a process of its own, finding it again, and following it to its end."""

import json
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from threading import Event

from llamakiln import paths
from llamakiln.builder.progress import Listener
from llamakiln.detached.journal import Done, Entry, Failed, Question, read_line
from llamakiln.detached.orders import Order
from llamakiln.findings import Refused
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.documents import try_read, write_document
from llamakiln.toolbox.files import remove_tree, write_atomically
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.values import Value

LOOK_SECONDS = 0.05
_RECORD = "task.json"

Ask = Callable[[Sequence[str]], bool]
"""Given the paragraphs of a question."""


class Task(Value):
    """It stays on record until somebody has seen how it ended."""

    format: int = 1
    id: str
    order: Order
    started: float
    process: ProcessId | None = None

    @property
    def folder(self) -> Path:
        return paths.tasks_dir() / Path(self.id).name

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    def answer_to(self, question: Question) -> Path:
        return self.folder / f"answer-{question.number}"

    def follow(self, listener: Listener, ask: Ask, cancel: Event, leave: Event) -> str:
        """From its beginning. Returns or raises what its order did.

        `cancel` stops the work, which cleans up first. `leave` stops only the following.
        """
        try:
            return self._outcome(self._entries(cancel, leave), listener, ask)
        finally:
            if cancel.is_set():
                self._stop()
            if cancel.is_set() or not leave.is_set():
                remove_tree(self.folder)

    def _outcome(self, entries: Iterator[Entry], listener: Listener, ask: Ask) -> str:
        for entry in entries:
            match entry:
                case Done(answer):
                    return answer
                case Failed():
                    raise entry.failure
                case Question(_, paragraphs):
                    if not self.answer_to(entry).exists() and self._is_alive:
                        write_atomically(self.answer_to(entry), json.dumps(ask(paragraphs)))
                case _:
                    listener(entry)
        message = f"The {self.order.kind} was cut off, by a reboot or because it was killed."
        raise Refused("work-cut-off", message, "Start it again. What it had fetched is kept.")

    @property
    def _is_alive(self) -> bool:
        return bool(self.process and self.process.alive)

    def _stop(self) -> None:
        if self.process and self._is_alive:
            self.process.send(signal.SIGTERM)

    def _entries(self, cancel: Event, leave: Event) -> Iterator[Entry]:
        with self.journal.open("rb") as journal:
            was_alive, is_stopping = True, False
            while True:
                raise_if_cancelled(leave)
                if cancel.is_set() and not is_stopping:
                    is_stopping = True
                    self._stop()
                place, line = journal.tell(), journal.readline()
                if line.endswith(b"\n"):
                    yield from read_line(line)
                elif was_alive:
                    journal.seek(place)
                    was_alive = self._is_alive  # its last words may have come just now
                    leave.wait(LOOK_SECONDS)
                else:
                    return raise_if_cancelled(cancel)  # too early for it to say so itself


def start(order: Order) -> Task:
    task = Task(id=uuid.uuid4().hex[:12], order=order, started=time.time())
    task.folder.mkdir(parents=True, mode=0o700)
    task.journal.touch()
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "llamakiln.detached"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    recorded = task.replace(order=order.public, process=ProcessId.of(worker.pid))
    assert worker.stdin
    with worker.stdin as orders:  # a password in the source's address goes in no file
        write_document(task.folder / _RECORD, recorded)
        orders.write(json.dumps(task.model_dump(mode="json")).encode())
    in_background(worker.wait)
    return recorded


def tasks() -> list[Task]:
    """Those under way, and those that have ended unseen. The oldest first."""
    found = (try_read(record, Task) for record in paths.tasks_dir().glob(f"*/{_RECORD}"))
    return sorted(filter(None, found), key=lambda task: task.started)
