"""One round of questions to a server: as few as will do, and none that would keep it awake."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from llamakiln.findings import Finding, KilnError, note
from llamakiln.monitor import replies
from llamakiln.monitor.endpoints import Endpoint
from llamakiln.monitor.replies import Counters, Props, RouterModel, SlotReply
from llamakiln.server.client import Client, RequestFailed
from llamakiln.server.launch import Invocation

T = TypeVar("T")

# Older servers answer only between batches, and a question given up on still ties up a thread.
_BETWEEN_BATCHES_SECONDS = 300
_QUICK_SECONDS = 5
_COUNTERS_EVERY_SECONDS = 0.9
_LOADING, _TURNED_OFF = 503, (403, 404, 501)

_BOOT = time.time() - time.monotonic()


def now() -> float:
    """The Unix time, as a clock that is never set back or forward would have it."""
    return _BOOT + time.monotonic()


@dataclass(frozen=True)
class Round:
    status: Literal["up", "loading", "sleeping", "down"]
    time: float = 0
    """When /slots answered."""
    props: Props | None = None
    slots: tuple[SlotReply, ...] | None = None
    counters: Counters | None = None
    """Both None where they were not asked for."""
    models: tuple[RouterModel, ...] = ()
    model: str | None = None
    findings: tuple[Finding, ...] = ()


class Poller:
    def __init__(self, target: Endpoint) -> None:
        self._target = target
        self.client = Client(target.url, target.api_key, verify=target.process is None)
        self._sleeps = target.sleeps
        self._router = False
        self._forget()

    def _forget(self) -> None:
        """After a restart it may be another build, with other endpoints."""
        self._props: Props | None = None
        self._last = Round("down")
        self._counters: Counters | None = None
        self._counters_asked = 0.0
        self._turned_off: set[str] = set()

    @property
    def has_answered(self) -> bool:
        return self._props is not None

    def answers(self) -> bool:
        """Whether its HTTP side is alive. Unlike /slots, /health never waits for a batch."""
        try:
            self.client.text("/health", _QUICK_SECONDS)
        except KilnError as failure:
            return isinstance(failure, RequestFailed)
        return True

    def round(self, stirring: bool) -> Round:
        """`stirring`: its log or its use of the processor shows that it has work."""
        try:
            result = self._through_router(stirring) if self._router else self._direct(stirring)
        except KilnError as failure:
            self._forget()
            self._router, self.client.model = False, None
            if isinstance(failure, RequestFailed) and failure.status == _LOADING:
                return Round("loading")
            return Round("down", findings=failure.findings)
        self._last = result
        return result

    def _through_router(self, stirring: bool) -> Round:
        watched, self.client.model = self.client.model, None
        models = self._ask("/models", replies.parse_router_models)
        model = _choose(models, self._target.model, watched)
        if model is None or model.name != watched:
            self._forget()
        if model is None or model.status not in ("loaded", "loading", "sleeping"):
            what = f"{self._target.model} is not" if self._target.model else "No model is"
            said = note("router-idle", f"{what} loaded in this router. Watching never loads one.")
            return Round("up", slots=(), models=models, findings=(said,))
        self.client.model = model.name
        if model.status != "loaded":
            status: Literal["loading", "sleeping"] = (
                "loading" if model.status == "loading" else "sleeping"
            )
            return Round(status, models=models, model=model.name)
        if model.args:
            self._sleeps = self._target.sleeps or Invocation(model.args).sleeps
        return replace(self._direct(stirring), models=models, model=model.name)

    def _direct(self, stirring: bool) -> Round:
        working = any(slot.busy for slot in self._last.slots or ())
        if self._props is None or (self._may_sleep and not working):
            self._props = self._ask("/props", replies.parse_props)
        props = self._props
        if props.router and not self._router:
            self._router = True
            return self._through_router(stirring)
        if props.sleeping:
            self._sleeps = True
            return Round("sleeping", props=props, model=props.model)
        slots, counters, answered = self._work(working or stirring)
        return Round("up", answered, props, slots, counters, (), props.model, self._limits())

    def _work(self, active: bool) -> tuple[tuple[SlotReply, ...] | None, Counters | None, float]:
        counters = None
        if self._may_sleep and not active:
            # One question at the start shows whether /metrics is of the kind that lets it sleep.
            if not self._counters_asked or self._metrics_let_it_sleep:
                counters = self._ask_counters()
            careful = self._sleeps or self._metrics_let_it_sleep
            if careful and not (counters and counters.processing):
                return None, counters, now()
        slots = self._if_offered(
            "/slots", lambda: self._ask("/slots", replies.parse_slots, slow=True)
        )
        answered = now()
        due = answered - self._counters_asked > _COUNTERS_EVERY_SECONDS
        changed = _occupants(slots) != _occupants(self._last.slots)
        if counters is None and (changed or slots is None or (due and active)):
            counters = self._ask_counters()
        return slots, counters, answered

    @property
    def _may_sleep(self) -> bool:
        too_old = self._props is not None and self._props.sleeping is None
        return self._sleeps is not False and not too_old

    @property
    def _metrics_let_it_sleep(self) -> bool:
        return bool(self._counters and self._counters.lets_sleep)

    def _ask_counters(self) -> Counters | None:
        self._counters_asked = now()
        text = self._if_offered(
            "/metrics", lambda: self.client.text("/metrics", _BETWEEN_BATCHES_SECONDS)
        )
        self._counters = replies.parse_metrics(text) if text else None
        return self._counters

    def _if_offered(self, path: str, ask: Callable[[], T]) -> T | None:
        try:
            return None if path in self._turned_off else ask()
        except RequestFailed as failure:
            if failure.status not in _TURNED_OFF:
                raise
            self._turned_off.add(path)
            return None

    def _ask(self, path: str, parse: Callable[[Any], T | None], *, slow: bool = False) -> T:
        value = parse(self.client.get(path, _BETWEEN_BATCHES_SECONDS if slow else _QUICK_SECONDS))
        if value is None:
            message = f"What {self.client.url} answers on {path} is not llama-server's reply."
            raise KilnError("server-nonsense", message, "Check the address and the port.")
        return value

    @property
    def is_blind(self) -> bool:
        """Whether its replies cannot show that it is at work."""
        if self._may_sleep and self._sleeps and not self._metrics_let_it_sleep:
            return self._target.process is None
        return self._turned_off >= {"/slots", "/metrics"}

    def _limits(self) -> tuple[Finding, ...]:
        """What cannot be seen of this server, and why."""
        found = []
        if "/slots" in self._turned_off:
            left = ["/metrics"] * ("/metrics" not in self._turned_off)
            left += ["the log"] * bool(self._target.log)
            rest = f"rates come from {' and '.join(left)}, as requests end"
            message = f"/slots is turned off, so {rest if left else 'its work cannot be seen'}."
            found.append(note("slots-off", message, "For live rates, start it with --slots."))
        elif self.is_blind:
            message = "Asking for its work would keep this server awake, so the rates are unknown."
            found.append(note("sleep-hides-work", message, "Watch it from its own machine."))
        if self._may_sleep and self._sleeps is None and not self._metrics_let_it_sleep:
            message = "If this server is set to sleep when idle, watching it keeps it awake."
            fix = "It does not tell. In that case watch with --let-sleep, or z in the app."
            found.append(note("sleep-unknown", message, fix))
        return tuple(found)


def _occupants(slots: tuple[SlotReply, ...] | None) -> list[tuple[int | None, bool, bool]]:
    return [(slot.task, slot.busy, slot.has_next and bool(slot.decoded)) for slot in slots or ()]


def _choose(
    models: tuple[RouterModel, ...], wanted: str | None, watched: str | None
) -> RouterModel | None:
    if wanted:
        return next((model for model in models if model.name == wanted), None)
    order = {"loaded": 0, "loading": 1, "sleeping": 2}
    running = [model for model in models if model.status in order]
    return min(running, key=lambda one: (order[one.status], one.name != watched), default=None)
