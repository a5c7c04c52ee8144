"""The models that are being downloaded, a line each, whichever tab is in view."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from textual.content import Content
from textual.message import Message
from textual.widgets import Static

from llamakiln.builder.progress import Event
from llamakiln.detached.orders import Destination, DownloadOrder
from llamakiln.detached.tasks import Task, tasks
from llamakiln.findings import Cancelled, KilnError
from llamakiln.launch.getting import Got, ModelOrder, as_it_is
from llamakiln.machine.model import Machine
from llamakiln.models.hub_cache import unfinished_repositories
from llamakiln.toolbox.downloading import Transfer
from llamakiln.tui.background import Job
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.following import follow
from llamakiln.tui.messages import SetStatus
from llamakiln.tui.text import lines, literal, progress_bar, shortened

Step = tuple[str, Callable[[], object]]

_BAR = 12
_LOOK_SECONDS = 0.2


@dataclass
class _Download:
    order: ModelOrder
    job: Job
    transfer: Transfer


def _from_earlier() -> list[tuple[ModelOrder, Destination | None, Task]]:
    orders = ((task.order, task) for task in tasks())
    return [
        (order.model_order(), order.destination, task)
        for order, task in orders
        if isinstance(order, DownloadOrder)
    ]


class Downloads(Static, Asking):
    @dataclass
    class Arrived(Message):
        got: Got
        destination: Destination | None
        """None for a model that is to have a new profile."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.running: dict[str, _Download] = {}
        self._interrupted: dict[str, tuple[ModelOrder, Destination | None]] = {}
        self._is_here = not machine.from_file
        self.display = False

    def on_mount(self) -> None:
        def go_on(found: list[tuple[ModelOrder, Destination | None, Task]]) -> None:
            for download in found:
                self._follow(*download)

        if self._is_here:
            self.work(_from_earlier, go_on)

    def start(self, order: ModelOrder, destination: Destination | None) -> None:
        self._interrupted.pop(order.name, None)
        if order.name in self.running:
            self.tell(f"{order.name} is on its way already.")
        elif order.is_here:
            self._hand_over(order, destination)
        else:
            self._follow(order, destination, DownloadOrder.of(order, destination))

    def _follow(
        self, order: ModelOrder, destination: Destination | None, work: DownloadOrder | Task
    ) -> None:
        name = order.name

        def done(_: str) -> None:
            self._end(name)
            if not self._is_in_view():
                self.tell(f"Press 4 to use {name}, which has arrived.")
            self._once_in_view(partial(self._hand_over, order, destination))

        def failed(failure: KilnError) -> None:
            self._interrupted[name] = order, destination
            self._end(name)
            if isinstance(failure, Cancelled):
                self.tell(f"{failure.finding.message} g goes on from there.")
            else:
                self.report(failure)

        if name not in self.running:
            listener = partial(self.call_later, self._came_on)
            job = follow(self, f"the download of {name}", work, listener, done, failed)
            self.running[name] = _Download(order, job, Transfer(name, 0))
            self._redraw()
            self.refresh_bindings()

    def _hand_over(self, order: ModelOrder, destination: Destination | None) -> None:
        self.work(
            partial(as_it_is, order), lambda got: self.post_message(self.Arrived(got, destination))
        )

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

    def _came_on(self, transfer: Event) -> None:
        if isinstance(transfer, Transfer) and (download := self.running.get(transfer.what)):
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
        bar = progress_bar(transfer.fraction, _BAR)
        room = max(self.app.size.width - _BAR - len(transfer.summary) - 4, 12)
        name = literal(shortened(transfer.what, room), "bold")
        return Content(" ").join([name, bar, literal(transfer.summary)])
