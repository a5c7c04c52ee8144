"""Work that must not hold up a key press."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from textual.dom import DOMNode

from llamakiln.findings import KilnError
from llamakiln.findings.errors import from_os_error

T = TypeVar("T")

_CLEAN_UP_SECONDS = 120


async def in_thread(job: Callable[[], T]) -> T:
    """Unlike Textual's own threads, this one never delays quitting."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(job())
        except BaseException as failure:
            answer.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(answer)


@dataclass(eq=False)
class Job:
    """Long work that can be cancelled, and that cleans up before the app ends."""

    title: str
    asks_before_quit: bool = True
    """False for work that nobody asked for, which quitting cancels without a question."""
    cancel: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def running(self) -> bool:
        return not self.ended.is_set()


class Jobs:
    def __init__(self) -> None:
        self._started: list[Job] = []

    def add(self, title: str, *, asks_before_quit: bool = True) -> Job:
        self._started = [*self.running, Job(title, asks_before_quit)]
        return self._started[-1]

    @property
    def running(self) -> list[Job]:
        return [job for job in self._started if job.running]

    def cancel_and_wait(self) -> None:
        for job in self.running:
            job.cancel.set()
        with contextlib.suppress(KeyboardInterrupt):
            for job in self.running:
                job.ended.wait(_CLEAN_UP_SECONDS)


@contextlib.contextmanager
def failures_to(failed: Callable[[KilnError], object]) -> Iterator[None]:
    """Hand what the core or the system refuses to `failed`, and leave the block."""
    try:
        yield
    except KilnError as failure:
        failed(failure)
    except OSError as failure:
        failed(from_os_error(failure))


def in_background(
    node: DOMNode,
    job: Callable[[], T],
    done: Callable[[T], object] | None,
    failed: Callable[[KilnError], object],
    latest: str = "",
) -> None:
    """Run `job` in a thread, then `done` or `failed` in the app, unless that is closing.

    Among calls that share a `latest` name, only the newest one's outcome arrives.
    """

    async def run() -> None:
        with failures_to(lambda failure: node.app.is_running and failed(failure)):
            result = await in_thread(job)
            if done and node.app.is_running:
                done(result)

    node.run_worker(run, group=latest or "default", exclusive=bool(latest))  # type: ignore[arg-type]
