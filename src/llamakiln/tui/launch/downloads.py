"""The models that are being downloaded, a line each, whichever tab is in view."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from textual.content import Content
from textual.widgets import Static

from llamakiln.findings import Cancelled, KilnError
from llamakiln.launch.getting import Got, ModelOrder, as_it_is, get
from llamakiln.models.hub_cache import unfinished_repositories
from llamakiln.toolbox.downloading import Transfer
from llamakiln.tui.background import Job
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.messages import SetStatus
from llamakiln.tui.text import MUTED, STYLES, lines, literal, shortened

Step = tuple[str, Callable[[], object]]

_BAR = 12
_LOOK_SECONDS = 0.2


@dataclass
class _Download:
    order: ModelOrder
    job: Job
    transfer: Transfer


class Downloads(Static, Asking):
    def __init__(self) -> None:
        super().__init__()
        self.running: dict[str, _Download] = {}
        self._interrupted: dict[str, tuple[ModelOrder, Callable[[Got], object]]] = {}
        self.display = False

    def start(self, order: ModelOrder, then: Callable[[Got], object]) -> None:
        name = order.name

        def run(cancel: threading.Event) -> Got:
            get(order, partial(self.call_later, self._came_on), cancel)
            return as_it_is(order)

        def done(got: Got) -> None:
            self._end(name)
            if not self._is_in_view():
                self.tell(f"Press 4 to use {name}, which has arrived.")
            self._once_in_view(partial(then, got))

        def failed(failure: KilnError) -> None:
            self._interrupted[name] = order, then
            self._end(name)
            if isinstance(failure, Cancelled):
                self.tell(f"{failure.finding.message} g goes on from there.")
            else:
                self.report(failure)

        self._interrupted.pop(name, None)
        if name in self.running:
            self.tell(f"{name} is on its way already.")
        elif order.is_here:
            self.work(partial(as_it_is, order), then)
        else:
            job = self.long_work(f"downloading {name}", run, done, failed)
            self.running[name] = _Download(order, job, Transfer(name, 0))
            self._redraw()
            self.refresh_bindings()

    def to_go_on_with(self, show: Callable[[str], object]) -> list[Step]:
        """Of a download from an earlier day only the repository is known, which `show` opens."""
        steps: list[Step] = [
            (f"Go on with {name}", partial(self.start, *job))
            for name, job in self._interrupted.items()
        ]
        orders = [
            *(one.order for one in self.running.values()),
            *(job[0] for job in self._interrupted.values()),
        ]
        known = {order.repository.name for order in orders}
        earlier = (name for name in unfinished_repositories() if name not in known)
        return [*steps, *((f"Go on with {name}", partial(show, name)) for name in earlier)]

    def cancel_one(self) -> None:
        def confirm(name: str) -> None:
            question = f"Stop downloading {name}? What has arrived is kept."
            self.confirm(question, "Stop it", jobs[name].cancel.set)

        jobs = {name: one.job for name, one in self.running.items()}
        if len(jobs) == 1:
            confirm(*jobs)
        else:
            self.choose("Which download?", [(name, name) for name in jobs], confirm)

    def _is_in_view(self) -> bool:
        return bool(self.screen.is_active and self.parent and self.parent.display)

    def _once_in_view(self, call: Callable[[], object]) -> None:
        """A question must not land on top of something else that the user is doing."""
        if self._is_in_view():
            call()
        else:
            self.set_timer(_LOOK_SECONDS, partial(self._once_in_view, call))

    def _came_on(self, transfer: Transfer) -> None:
        if download := self.running.get(transfer.what):
            download.transfer = transfer
            self._redraw()

    def _end(self, name: str) -> None:
        del self.running[name]
        self._redraw()
        self.refresh_bindings()

    def _redraw(self) -> None:
        transfers = [one.transfer for one in self.running.values()]
        self.display = bool(transfers)
        self.update(lines(map(self._line, transfers)))
        shares = " ".join(f"{one.fraction:.0%}" for one in transfers)
        self.tell_app(SetStatus("download", shares and f"download {shares}"))

    def _line(self, transfer: Transfer) -> Content:
        done = round(transfer.fraction * _BAR)
        bar = Content.assemble(("━" * done, STYLES["note"]), ("─" * (_BAR - done), MUTED))
        room = max(self.app.size.width - _BAR - len(transfer.summary) - 4, 12)
        name = literal(shortened(transfer.what, room), "bold")
        return Content(" ").join([name, bar, literal(transfer.summary)])
