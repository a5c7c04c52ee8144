"""What the Monitor can turn to, and the watching of one server on a thread of its own."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from textual.message import Message
from textual.message_pump import MessagePump

from llamakiln.findings import KilnError
from llamakiln.findings.errors import from_os_error
from llamakiln.monitor.endpoints import Endpoint, other_endpoints, own_endpoint
from llamakiln.monitor.poller import RouterModel, now
from llamakiln.monitor.sample import Sample, Timeline
from llamakiln.monitor.watch import Watch
from llamakiln.server import servers
from llamakiln.server.history import server_folder
from llamakiln.server.supervisor.activity import read_activity
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.text import without_credentials

_SAMPLES_IN_A_FRAME = 2
_SLOT_LEAD = re.compile(r"slot +\S+: id +(\d+) \| task (-?\d+) \|")


@dataclass(frozen=True)
class Known:
    """One of our servers that is running or has failed."""

    endpoint: Endpoint
    state: str
    started: float


def our_servers() -> list[Known]:
    """The running ones first, and the latest first among them."""
    found = [server for server in servers.list_servers(ended=True) if server.state != "stopped"]
    found.sort(key=lambda server: (server.alive, server.run.started), reverse=True)
    # A restart is the same server, so it is dated by its streak's first run.
    return [
        Known(own_endpoint(server), server.state, (server.crashes or [server.run])[0].started)
        for server in found
    ]


def identity(endpoint: Endpoint) -> tuple[str, str | None]:
    return endpoint.profile or endpoint.url, endpoint.model


def label(endpoint: Endpoint, remark: str) -> str:
    name = endpoint.name if len(endpoint.name) <= 28 else f"{endpoint.name[:27]}…"
    return f"{name:<28} {without_credentials(endpoint.url):<24} {remark}"


def every_choice(
    attached: list[Endpoint], current: Endpoint | None, models: tuple[RouterModel, ...]
) -> list[tuple[str, Endpoint]]:
    found = [(known.endpoint, known.state) for known in our_servers()]
    found += [(endpoint, "not ours") for endpoint in other_endpoints()]
    found += [(endpoint, "by address") for endpoint in attached]
    distinct = {
        identity(endpoint): (label(endpoint, remark), endpoint) for endpoint, remark in found
    }
    of_router = [
        (f"  model {model.name}  ({model.status})", replace(current, model=model.name))
        for model in models
        if current
    ]
    return [*distinct.values(), *of_router]


def _compact(line: str) -> str:
    """A slot's line, whose padding alone would push its figures off a narrow screen."""
    line, found = _SLOT_LEAD.subn(r"slot \1 task \2:", line, count=1)
    return " ".join(line.split()) if found or " time = " in line else line


class Session:
    class Sampled(Message):
        def __init__(self, session: "Session", sample: Sample) -> None:
            super().__init__()
            self.session, self.sample = session, sample

    class Ended(Message):
        """The watching cannot go on. Anything but a KilnError is a bug."""

        def __init__(self, session: "Session", failure: Exception) -> None:
            super().__init__()
            self.session, self.failure = session, failure

    def __init__(
        self,
        endpoint: Endpoint,
        timeline: Timeline,
        listener: MessagePump,
        show_log: Callable[[list[str]], object],
    ) -> None:
        self.asked_for, self.timeline = endpoint, timeline
        self.watch: Watch | None = None
        self.latest: Sample | None = None
        self.quiet_seconds: float | None = None
        """How long before the watching its last request had ended, if its history was read."""
        self._listener, self._show_log = listener, show_log
        self._stop = threading.Event()
        in_background(self._run)

    @property
    def endpoint(self) -> Endpoint:
        return self.watch.endpoint if self.watch else self.asked_for

    @property
    def server(self) -> Server | None:
        return self.watch.server if self.watch else None

    @property
    def failure(self) -> KilnError | None:
        return self.watch.failure if self.watch else None

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        try:
            self._recall()
            with Watch(self.asked_for, self._log) as watch:
                self.watch = watch
                for count, sample in enumerate(watch.samples(self._stop)):
                    news = self.latest is None or self.latest.state != sample.state
                    self.latest = sample
                    if news or count % _SAMPLES_IN_A_FRAME == 0:
                        self._listener.post_message(self.Sampled(self, sample))
        except Exception as failure:
            known = from_os_error(failure) if isinstance(failure, OSError) else failure
            self._listener.post_message(self.Ended(self, known))

    def _recall(self) -> None:
        profile = self.asked_for.profile
        if (
            profile
            and self.timeline.is_empty
            and (earlier := read_activity(server_folder(profile)))
        ):
            self.timeline.recall(earlier, now())
            self.quiet_seconds = now() - earlier[-1].ended

    def _log(self, lines: list[str]) -> None:
        if not self._stop.is_set():
            self._show_log([_compact(line) for line in lines])
