"""One round of questions to a server, and its replies as values. No prompt text is kept."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from llamakiln.findings import Finding, Fix, KilnError, note
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Settings
from llamakiln.monitor.endpoints import Endpoint
from llamakiln.server.client import Client, RequestFailed
from llamakiln.toolbox.text import plain

MOST_SLOTS = 1024
MOST_MODELS = 1024
_LARGEST = 10**15
_METRIC = re.compile(r"^llamacpp:(\w+)(?:\{[^}\n]*\})? +(\d+(?:\.\d+)?(?:e[+-]?\d+)?)\r?$", re.M)

T = TypeVar("T")

# Older servers answer only between batches, and a question given up on still ties up a thread.
_BETWEEN_BATCHES_SECONDS = 300
_QUICK_SECONDS = 5
_COUNTERS_EVERY_SECONDS = 0.9
_ENDINGS = ("stopped_eos", "stopped_word", "stopped_limit")
_LOADING, _TURNED_OFF = 503, (403, 404, 501)

_BOOT = time.time() - time.monotonic()


@dataclass(frozen=True)
class SlotReply:
    id: int
    busy: bool
    task: int | None = None
    context: int | None = None
    decoded: int | None = None
    """On older servers, the previous request's count until this one's prompt is read."""
    has_next: bool = True
    processed: int | None = None
    """Prompt tokens computed so far. Only the newest servers give this and the next two."""
    cached: int | None = None
    held: int | None = None
    may_be_reading: bool = False
    """ik_llama.cpp shows a slot that reads a prompt just like one whose request was cancelled."""


@dataclass(frozen=True)
class Counters:
    generated: float
    generation_seconds: float
    prompt: float
    prompt_seconds: float
    processing: int | None = None
    deferred: int | None = None
    lets_sleep: bool = False
    """From a generation in which asking for them does not count as work."""


@dataclass(frozen=True)
class Props:
    router: bool = False
    sleeping: bool | None = None
    """None from a server too old to sleep."""
    slots: int | None = None
    context: int | None = None
    model: str | None = None


@dataclass(frozen=True)
class RouterModel:
    name: str
    status: str
    args: tuple[str, ...] = ()

    @property
    def port(self) -> int | None:
        return Settings.of(self.args)[options.PORT]


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < _LARGEST else None


def _name(value: Any) -> str | None:
    return " ".join(plain(value[:500]).split()) if isinstance(value, str) else None


def parse_slots(reply: Any) -> tuple[SlotReply, ...] | None:
    if not isinstance(reply, list) or len(reply) > MOST_SLOTS:
        return None
    slots = {}
    for entry in reply:
        number, state = _count(_at(entry, "id")), _count(_at(entry, "state"))
        busy = _at(entry, "is_processing") if state is None else state > 0
        if number is None or not isinstance(busy, bool):
            return None
        token = entry.get("next_token")
        token = token[0] if isinstance(token, list) and token else token
        slots[number] = SlotReply(
            id=number,
            busy=busy,
            task=_count(entry.get("id_task")),
            context=_count(entry.get("n_ctx")),
            decoded=_count(_at(token, "n_decoded")),
            has_next=_at(token, "has_next_token") is not False,
            processed=_count(entry.get("n_prompt_tokens_processed")),
            cached=_count(entry.get("n_prompt_tokens_cache")),
            held=_count(entry.get("n_prompt_tokens")),
            may_be_reading=state == 0 and not any(_at(token, end) for end in _ENDINGS),
        )
    return tuple(slots.values())


def parse_metrics(text: str) -> Counters | None:
    numbers = ((name, float(number)) for name, number in _METRIC.findall(text))
    found = {name: number for name, number in numbers if number < _LARGEST}
    whole = {name: int(number) for name, number in found.items()}
    try:
        return Counters(
            generated=found["tokens_predicted_total"],
            generation_seconds=found["tokens_predicted_seconds_total"],
            prompt=found["prompt_tokens_total"],
            prompt_seconds=found["prompt_seconds_total"],
            processing=whole.get("requests_processing"),
            deferred=whole.get("requests_deferred"),
            lets_sleep="prompt_tokens_cached_total" in found,
        )
    except KeyError:
        return None


def parse_props(reply: Any) -> Props | None:
    if not isinstance(_at(reply, "default_generation_settings"), dict):
        return None
    sleeping, slots = reply.get("is_sleeping"), _count(reply.get("total_slots"))
    model = _name(reply.get("model_alias")) or _name(reply.get("model_path")) or ""
    return Props(
        router=reply.get("role") == "router",
        sleeping=sleeping if isinstance(sleeping, bool) else None,
        slots=slots if slots is not None and slots <= MOST_SLOTS else None,
        context=_count(_at(reply, "default_generation_settings", "n_ctx")),
        model=model.rpartition("/")[2].removesuffix(".gguf") or None,
    )


def parse_router_models(reply: Any) -> tuple[RouterModel, ...] | None:
    entries = _at(reply, "data")
    if not isinstance(entries, list):
        return None
    models = []
    for entry in entries[:MOST_MODELS]:
        name, status = _at(entry, "id"), _name(_at(entry, "status", "value"))
        args = _at(entry, "status", "args")
        if isinstance(name, str) and name.isprintable() and status:
            words = tuple(map(str, args)) if isinstance(args, list) else ()
            models.append(RouterModel(name, status, words))
    return tuple(models)


def parse_progress(event: Any) -> float | None:
    """How far loading has come, from an event of /models/sse."""
    value = _at(event, "data", "progress", "value")
    return float(value) if type(value) in (int, float) and 0 <= value <= 1 else None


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
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.client = Client(endpoint.url, endpoint.api_key, verify=endpoint.process is None)
        self._sleeps = endpoint.sleeps
        self._router = False
        self.latest_at_work: int | None = None
        """By the log: the port of the router's model that last took a request."""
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
        """Whether its HTTP side is alive. /slots waits for a batch, as does a fork's /health."""
        try:
            self.client.text("/props", _QUICK_SECONDS)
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
        models = self._ask("/models", parse_router_models)
        is_idle = not any(slot.busy for slot in self._last.slots or ())
        at_work = (one.name for one in models if one.port == self.latest_at_work)
        preferred = next(at_work, watched) if is_idle and self.latest_at_work else watched
        model = _choose(models, self._endpoint.model, preferred)
        if model is None or model.name != watched:
            self._forget()
        if model is None or model.status not in ("loaded", "loading", "sleeping"):
            what = f"{self._endpoint.model} is not" if self._endpoint.model else "No model is"
            said = note("router-idle", f"{what} loaded in this router. Watching never loads one.")
            return Round("up", slots=(), models=models, findings=(said,))
        self.client.model = model.name
        if model.status != "loaded":
            status: Literal["loading", "sleeping"] = (
                "loading" if model.status == "loading" else "sleeping"
            )
            return Round(status, models=models, model=model.name)
        if model.args:
            self._sleeps = self._endpoint.sleeps or Settings.of(model.args).sleeps
        return replace(self._direct(stirring), models=models, model=model.name)

    def _direct(self, stirring: bool) -> Round:
        working = any(slot.busy for slot in self._last.slots or ())
        if self._props is None or (self._may_sleep and not working):
            self._props = self._ask("/props", parse_props)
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
        slots = self._if_offered("/slots", lambda: self._ask("/slots", parse_slots, slow=True))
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
        self._counters = parse_metrics(text) if text else None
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
            return self._endpoint.process is None
        return self._turned_off >= {"/slots", "/metrics"}

    def _limits(self) -> tuple[Finding, ...]:
        """What cannot be seen of this server, and why."""
        found = []
        if "/slots" in self._turned_off:
            left = ["/metrics"] * ("/metrics" not in self._turned_off)
            left += ["the log"] * bool(self._endpoint.log)
            rest = f"rates come from {' and '.join(left)}, as requests end"
            message = f"/slots is turned off, so {rest if left else 'its work cannot be seen'}."
            found.append(
                note(
                    "slots-off",
                    message,
                    f"For live rates, start it with {options.SLOTS_ENDPOINT.flag}.",
                )
            )
        elif self.is_blind:
            message = "Asking for its work would keep this server awake, so the rates are unknown."
            found.append(note("sleep-hides-work", message, "Watch it from its own machine."))
        if self._may_sleep and self._sleeps is None and not self._metrics_let_it_sleep:
            message = "If this server is set to sleep when idle, watching it keeps it awake."
            fix = Fix.by(
                "monitor", "It does not tell. In that case, let it sleep.", "URL", let_sleep=""
            )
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
