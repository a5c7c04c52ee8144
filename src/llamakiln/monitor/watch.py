"""A steady stream of samples from one endpoint, across its crashes and restarts."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

from llamakiln.findings import Finding, KilnError, Refused, errors_in, note, worst_first
from llamakiln.machine.telemetry import GpuReading
from llamakiln.models.forecast import Curve
from llamakiln.monitor.attachment import Attachment, card_warnings, cpu_fallback
from llamakiln.monitor.endpoints import Endpoint, identified, own_endpoint
from llamakiln.monitor.local import GpuReader, LogFollower
from llamakiln.monitor.pace import Pace
from llamakiln.monitor.poller import RouterModel, now
from llamakiln.monitor.rates import REQUESTS_SHOWN, Meter
from llamakiln.monitor.sample import Request, Sample, tokens_per_joule
from llamakiln.server.client import Answer, Client
from llamakiln.server.endings import describe_ending, failure_of, member_crashes, summary_of_crashes
from llamakiln.server.history import get_server, server_folder
from llamakiln.server.router import edited_since
from llamakiln.server.supervisor.records import RECORD, Server
from llamakiln.toolbox.background import BackgroundCall

INTERVAL_SECONDS = 0.5

TEST_PROMPT = "Explain in one paragraph how a kiln turns clay into pottery."
_MOST_TOKENS = 256
_EDITS_SECONDS = 5


class Watch:
    def __init__(self, endpoint: Endpoint, show_log: Callable[[list[str]], object] | None = None):
        """`show_log` gets the log's new lines, on the thread that asks for samples."""
        self.endpoint = self._asked_for = endpoint
        self.server: Server | None = None
        """The record, for one of our own."""
        self.failure: KilnError | None = None
        self._show_log = show_log
        self._meter, self._cards = Meter(), GpuReader()
        self._log: LogFollower | None = None
        self._attachment: Attachment | None = None
        self._paces: dict[str | None, Pace] = {}
        """By member of a group, or under None for a profile."""
        self._edited: list[Finding] = []
        self._next_look_for_edits = 0.0
        self._record_stamp: object = None
        self._explanation: BackgroundCall[KilnError | None] = BackgroundCall()
        self._looked_up = True
        self._requests: dict[tuple[int, float | None], Request] = {}
        self._attach(endpoint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for part in (self._attachment, self._log, self._cards):
            if part:
                part.close()

    @property
    def models(self) -> tuple[RouterModel, ...]:
        """A router's models."""
        return self._attachment.round.models if self._attachment and self._attachment.round else ()

    def samples(self, stop: threading.Event | None = None) -> Iterator[Sample]:
        stop, due = stop or threading.Event(), time.monotonic()
        while not stop.wait(max(due - time.monotonic(), 0)):
            due = max(due, time.monotonic() - INTERVAL_SECONDS / 2) + INTERVAL_SECONDS
            yield self.sample()

    def sample(self) -> Sample:
        if self.endpoint.profile:
            self._follow_record(self.endpoint.profile)
        if self._attachment:
            sample = self._attachment.sample()
            self._follow_process(sample)
        else:
            sample = Sample(time=now(), state="down")
            if self._log:
                self._log.events()
        return self._completed(self._with_record(sample) if self.endpoint.profile else sample)

    def _attach(self, endpoint: Endpoint) -> None:
        if self._attachment:
            self._attachment.close()
        self._meter.restarted(now())
        if self._log is None or endpoint.log != self.endpoint.log:
            if self._log:
                self._log.close()
            self._log = LogFollower(endpoint.log, self._show_log) if endpoint.log else None
            for event in self._log.events() if self._log else ():
                if event.port is None:
                    self._meter.saw_event(now(), event, earlier=True)
        self.endpoint = endpoint
        # Once ours has ended, whatever answers on its port is somebody else's.
        ended = endpoint.profile and endpoint.process is None
        self._attachment = None if ended else Attachment(endpoint, self._meter, self._log)
        curves: dict[str | None, Curve | None] = {None: endpoint.expected}
        curves |= {member.name: member.expected for member in endpoint.members}
        self._paces = {
            member: Pace(member or endpoint.name, curve, self._attachment.pids)
            for member, curve in curves.items()
            if curve and self._attachment
        }

    def _follow_record(self, profile: str) -> None:
        stamp = None
        with contextlib.suppress(OSError):
            found = (server_folder(profile) / RECORD).stat()
            stamp = found.st_ino, found.st_mtime_ns
        orphaned = self.server and self.server.alive and not self.server.supervisor.alive
        if stamp == self._record_stamp and not orphaned:
            return
        self._record_stamp, server = stamp, get_server(profile)
        self.server, self.failure, self._explanation = server, None, BackgroundCall()
        self._next_look_for_edits = 0
        if server is None:
            return
        if server.state in ("failed", "restarting"):
            self._explanation.send(lambda: failure_of(server))
        if server.state == "stopped" and self._asked_for.by_address:
            self.server = self._record_stamp = None
            self._attach(self._address())
        elif server.process != self.endpoint.process or self._log is None:
            if server.process and not server.crashes:  # started afresh, perhaps with other settings
                self._requests = {}
            own, asked = own_endpoint(server), self._asked_for
            self._attach(replace(own, model=asked.model, api_key=own.api_key or asked.api_key))

    def _follow_process(self, sample: Sample) -> None:
        """Somebody else's server, once it answers again, may be another process."""
        if sample.state == "down":
            self._looked_up = False
        elif not self.endpoint.profile:
            process = self.endpoint.process
            if not self._looked_up or (process and not process.alive):
                self._looked_up = True
                endpoint = identified(self._address())
                if endpoint.process != process:
                    self._attach(endpoint)

    def _address(self) -> Endpoint:
        """The endpoint, less all that was learnt from the process that was behind it."""
        asked = self._asked_for
        return Endpoint(
            name=asked.name,
            url=asked.url,
            api_key=asked.api_key,
            model=asked.model,
            sleeps=asked.sleeps or None,
            by_address=asked.by_address,
        )

    def _with_record(self, sample: Sample) -> Sample:
        server = self.server
        self.failure = self._explanation.collect(0.1) or self.failure
        if server is None:
            name = self.endpoint.profile
            return _down(sample, note("server-stopped", f"{name} is not running."))
        if server.state in ("failed", "restarting"):
            return _down(sample, *(self.failure.findings if self.failure else ()))
        if server.state in ("stopping", "stopped"):
            how = describe_ending(server.run) if server.state == "stopped" else "stopping"
            return _down(sample, note("server-stopped", f"{server.profile}: {how}."))
        if server.state == "loading" and sample.state == "down":  # its port is not open yet
            progress = self._log.loading_progress if self._log else None
            sample = replace(sample, state="loading", loading_progress=progress, findings=())
        restarts = (
            (summary_of_crashes(server).replace(severity="warning"),) if server.crashes else ()
        )
        if now() > self._next_look_for_edits:
            self._edited, self._next_look_for_edits = edited_since(server), now() + _EDITS_SECONDS
        findings = (*sample.findings, *restarts, *member_crashes(server), *self._edited)
        return replace(sample, findings=findings)

    def _completed(self, sample: Sample) -> Sample:
        attachment = self._attachment
        pids = attachment.pids if attachment else set
        cards = self._cards.latest(pids) if self.endpoint.is_local else ()
        member = next((one for one in self.endpoint.members if one.name == sample.model), None)
        used = self._cards_used(cards, (member or self.endpoint).gpus)
        found = card_warnings(used or cards, working=sample.state == "busy")
        has_model = sample.state in ("idle", "busy") and (sample.model or not self.models)
        if attachment and has_model and (member or self.endpoint).expects_gpu:
            # Readings lag by a second, and may be from before it loaded or woke.
            settled = cards if now() - attachment.up_since > 3 else ()
            line = None if member else attachment.fallback_line  # it may be another member's
            found += cpu_fallback(line, settled)
        pace = self._paces.get(member.name if member else None) if has_model else None
        if pace:
            found += pace.concerns(replace(sample, findings=tuple(found)), used)
        return replace(
            sample,
            expected=pace.expected if pace else None,
            generated_tokens=self._meter.generated_tokens,
            tokens_per_joule=tokens_per_joule(sample.generation_tps, *used),
            requests=self._recent_requests(),
            cards=cards,
            findings=worst_first([*sample.findings, *found]),
        )

    def _cards_used(self, cards: tuple[GpuReading, ...], own: tuple[str, ...]) -> list[GpuReading]:
        maybe = [card for card in cards if card.memory_server != 0]
        named = [card for card in maybe if card.uuid in own or card.lost]
        return named if any(card.uuid for card in named) else maybe

    def _recent_requests(self) -> tuple[Request, ...]:
        """Those before a crash stay in view after it."""
        for request in reversed(self._meter.requests()):
            self._requests[request.task, request.ended] = request
        self._requests = dict(list(self._requests.items())[-REQUESTS_SHOWN:])
        return tuple(reversed(self._requests.values()))


def _down(sample: Sample, *findings: Finding) -> Sample:
    return Sample(time=sample.time, state="down", findings=findings)


def send_prompt(
    watch: Watch,
    latest: Sample,
    prompt: str,
    on_text: Callable[[str], None] | None = None,
    cancel: threading.Event | None = None,
) -> Answer:
    endpoint = watch.endpoint
    if latest.state == "down":
        if errors_in(latest.findings):
            raise Refused.of(latest.findings)
        raise Refused("server-stopped", f"{endpoint.name} is not running.", "Start it first.")
    model = (latest.model or endpoint.model) if watch.models else None
    chatting = [one.name for one in endpoint.members if not one.embeds]
    if chatting and model not in chatting and not endpoint.model:
        model = chatting[0]
    if watch.models and model is None:
        raise Refused(
            "router-idle", "No model is loaded in this router.", "Choose one of its models."
        )
    with Client(
        endpoint.url, endpoint.api_key, verify=endpoint.process is None, model=model
    ) as client:
        return client.chat(prompt, max_tokens=_MOST_TOKENS, on_text=on_text, cancel=cancel)
