"""Long work that quitting need not end: the app only follows it."""

import threading
from collections.abc import Callable
from functools import partial

from llamakiln.builder.progress import Listener
from llamakiln.detached import tasks
from llamakiln.detached.orders import Order
from llamakiln.detached.tasks import Task
from llamakiln.findings import KilnError
from llamakiln.tui.background import Job, Working
from llamakiln.tui.consent import agrees


def follow(
    node: Working,
    title: str,
    work: Order | Task,
    listener: Listener,
    done: Callable[[str], object],
    failed: Callable[[KilnError], object],
) -> Job:
    """An order is started, and a task is one from an earlier start of the app."""
    leave = threading.Event()
    ask = partial(agrees, node.app, leave)

    def run(cancel: threading.Event) -> str:
        task = work if isinstance(work, Task) else tasks.start(work)
        return task.follow(listener, ask, cancel, leave)

    return node.long_work(title, run, done, failed, leave=leave)
