"""Calling the core from the app, where any call may be slow and any may be refused."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

from textual.app import App
from textual.dom import DOMNode
from textual.message import Message
from textual.notifications import SeverityLevel

from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.text import plain
from llamakiln.tui.messages import ShowFailure

if TYPE_CHECKING:
    from llamakiln.findings import Finding, KilnError

T = TypeVar("T")

_CLEAN_UP_SECONDS = 120


async def in_thread(call: Callable[[], T]) -> T:
    """Unlike Textual's own threads, this one never delays quitting."""
    return await asyncio.wrap_future(in_background(call))


@dataclass(eq=False)
class Job:
    """Long work that can be cancelled, and that cleans up before the app ends."""

    title: str
    asks_before_quit: bool = True
    """False for work that nobody asked for, which quitting cancels without a question."""
    leave: threading.Event | None = None
    """For work in a process of its own: it goes on, and only the following of it ends."""
    cancel: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def running(self) -> bool:
        return not self.ended.is_set()


@contextlib.contextmanager
def failures_to(failed: Callable[["KilnError"], object]) -> Iterator[None]:
    """Hand what the core or the system refuses to `failed`, and leave the block."""
    from llamakiln.findings.errors import KilnError, from_os_error  # not before the first frame

    try:
        yield
    except KilnError as failure:
        failed(failure)
    except OSError as failure:
        failed(from_os_error(failure))


class WorkingApp(App[None]):
    """An app that knows its long work, so that quitting can ask, cancel and wait."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs: list[Job] = []

    @property
    def jobs(self) -> list[Job]:
        """Those still running."""
        return [job for job in self._jobs if job.running]

    def add_job(self, job: Job) -> None:
        self._jobs = [*self.jobs, job]

    def cancel_jobs_and_wait(self) -> None:
        for job in self.jobs:
            (job.leave or job.cancel).set()
        with contextlib.suppress(KeyboardInterrupt):
            for job in self.jobs:
                job.ended.wait(_CLEAN_UP_SECONDS)


class Working(DOMNode):
    """For a tab, a widget or a dialog: the one way to call the core."""

    def work(
        self,
        call: Callable[[], T],
        done: Callable[[T], object] | None = None,
        failed: Callable[["KilnError"], object] | None = None,
        *,
        latest: str = "",
    ) -> None:
        """Run `call` in a thread, then `done` or `failed` in the app, unless that is closing.

        By default a failure is shown. Of calls that share a `latest` name, only the newest counts.
        """

        async def run() -> None:
            with failures_to(
                lambda failure: self.app.is_running and (failed or self.report)(failure)
            ):
                result = await in_thread(call)
                if done and self.app.is_running:
                    done(result)

        self.run_worker(run, group=latest or "default", exclusive=bool(latest))  # type: ignore[arg-type]

    def long_work(
        self,
        title: str,
        call: Callable[[threading.Event], T],
        done: Callable[[T], object] | None = None,
        failed: Callable[["KilnError"], object] | None = None,
        *,
        asks_before_quit: bool = True,
        leave: threading.Event | None = None,
    ) -> Job:
        """Like `work`, for a call that watches a cancel event."""
        job = Job(title, asks_before_quit, leave)
        cast(WorkingApp, self.app).add_job(job)

        def run() -> T:
            try:
                return call(job.cancel)
            finally:
                job.ended.set()

        self.work(run, done, failed)
        return job

    def tell_app(self, message: Message) -> None:
        """Straight to the app, so that it arrives even from a dialog that has just closed."""
        self.app.post_message(message)

    def report(self, failure: "KilnError") -> None:
        self.tell_app(ShowFailure(failure))

    def tell(self, text: str, severity: SeverityLevel = "information") -> None:
        """A passing message, shown as text."""
        self.app.notify(plain(text), severity=severity, markup=False)

    def warn_of(self, findings: Iterable["Finding"]) -> None:
        for finding in findings:
            if finding.severity != "note":
                self.tell(finding.message, finding.severity)

    def copy(self, text: str, what: str = "Copied") -> None:
        self.app.copy_to_clipboard(text)
        self.tell(f"{what} to the clipboard, if this terminal allows it.")
