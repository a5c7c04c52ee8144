"""Work that may block for good, kept away from whoever needs its answer."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    """On a thread that nothing waits for at exit: a wedged driver or server never answers."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()
    threading.Thread(target=_answer, args=(call, answer), daemon=True).start()
    return answer


def _answer(call: Callable[[], T], answer: Future[T]) -> None:
    try:
        answer.set_result(call())
    except BaseException as failure:
        answer.set_exception(failure)


class BackgroundCall(Generic[T]):
    """At most one call is ever outstanding, so a hung server or driver collects no pile of them."""

    def __init__(self) -> None:
        self._outstanding: Future[T] | None = None
        self._sent = 0.0

    @property
    def age(self) -> float:
        """For how long a call has been outstanding; 0 when none is."""
        return time.monotonic() - self._sent if self._outstanding else 0

    def send(self, call: Callable[[], T]) -> None:
        """Start the call, unless an earlier one has not been collected."""
        if not self._outstanding:
            self._outstanding, self._sent = in_background(call), time.monotonic()

    def collect(self, patience: float = 0) -> T | None:
        answer = self._outstanding
        if answer is None or not wait([answer], patience).done:
            return None
        self._outstanding = None
        return answer.result()


@contextlib.contextmanager
def side_by_side(calls: Sequence[Callable[[], T]], at_once: int) -> Iterator[list[Future[T]]]:
    """Started in their order. Those that have not begun when the block is left never do."""
    answers: list[Future[T]] = [Future() for _ in calls]
    waiting = deque(zip(calls, answers, strict=True))

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                _answer(*waiting.popleft())

    for _ in calls[:at_once]:
        threading.Thread(target=work, daemon=True).start()
    try:
        yield answers
    finally:
        waiting.clear()
