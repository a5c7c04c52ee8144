"""One request, pieced together from /slots and from the log, and its counts as steady rates."""

from collections import deque
from dataclasses import dataclass, field

from llamakiln.monitor.poller import SlotReply
from llamakiln.monitor.sample import Phase, Request
from llamakiln.server.supervisor.logs import LogEvent

LONGEST_SECONDS = 3.5
"""It spans the 3 s between the log's reports of a long answer."""
_SHORTEST_SECONDS = 0.9
_ENOUGH_TOKENS = 15
"""More would hide the odd token better, but would trail a rate that falls as the context fills."""

# A prompt advances a batch at a time, so a shorter span says more about the polls than the server.
_SHORTEST_PROMPT_SPAN = 1.0
_TOGETHER_SECONDS = 0.1


class Window:
    """The latest spans of work."""

    def __init__(self) -> None:
        self._spans: deque[tuple[float, float, float]] = deque()

    def add(self, end: float, tokens: float, seconds: float) -> None:
        self._spans.append((end, tokens, seconds))
        while end - self._spans[0][0] >= LONGEST_SECONDS:
            self._spans.popleft()

    def rate(self, now: float, rough_counts: int) -> float | None:
        """Over no more of the past than it takes to be steady.

        `rough_counts` is how many of the counts behind it may be a token out.
        """
        tokens = seconds = 0.0
        for end, more_tokens, more_seconds in reversed(self._spans):
            steady = seconds >= _SHORTEST_SECONDS and tokens >= _ENOUGH_TOKENS * rough_counts
            if steady or now - end >= LONGEST_SECONDS:
                break
            tokens, seconds = tokens + more_tokens, seconds + more_seconds
        return tokens / seconds if seconds > 0.001 else None


class Growth:
    """A counter of tokens and its counter of seconds, which /metrics rounds to six digits."""

    def __init__(self) -> None:
        self._base: tuple[float, float] | None = None

    def since_last(self, tokens: float, seconds: float) -> tuple[float, float] | None:
        """What both have gained, once that stands clear of the rounding. A reset gains nothing."""
        if self._base is None or tokens < self._base[0] or seconds < self._base[1]:
            self._base = tokens, seconds
        gained, took = tokens - self._base[0], seconds - self._base[1]
        if gained <= 0 or took <= seconds * 2e-4 or (tokens >= 1e6 and gained <= tokens * 2e-4):
            return None
        self._base = tokens, seconds
        return gained, took


@dataclass
class Task:
    id: int
    slot: int
    began: float
    phase: Phase = "working"
    ended: float | None = None
    earlier: bool = False
    """Known only from before the watching began."""
    company: int = 1
    """The most requests that ran at once during its life."""

    prompt_size: int | None = None
    cached: int | None = None
    processed: int | None = None
    prompt_tps: float | None = None
    generated: int | None = None
    generation_tps: float | None = None
    """The server's own figure, once it has logged one."""
    held: int | None = None
    draft_acceptance: float | None = None
    released: bool = False
    timed: bool = False

    window: Window = field(default_factory=Window)
    measured_tokens: int = 0
    measured_seconds: float = 0
    _count: tuple[float, int] | None = None
    _prompt_start: tuple[float, int] | None = None
    _batch_end: int | None = None

    def see(self, now: float, slot: SlotReply, leftover: int | None) -> tuple[int, float] | None:
        """Take in its slot. The tokens and seconds since the last look, if it generated throughout.

        `leftover` is the count that the slot's previous request may have left behind.
        """
        if slot.processed is not None:
            self.cached, self.held = slot.cached, slot.held
            self.prompt_reached(now, slot.processed)
        if slot.decoded is None:
            return None
        before, count = self._count, slot.decoded
        self._count = now, count
        if count == 0 or (not slot.has_next and self.phase != "generating"):
            self.phase, self._count = "prompt", None
            return None
        if self.phase != "generating" and slot.processed is None:
            doubtful = leftover is None or 0 < leftover <= count
            if count == before[1] if before else doubtful:
                self.phase = "prompt" if before or count == leftover else self.phase
                return None
            if before and self.phase == "prompt":
                before = None  # what was seen then was the leftover
        self.phase = "generating"
        if not self.timed:
            self.generated = count
        if before is None or count < before[1] or now <= before[0]:
            return None
        tokens, seconds = count - before[1], now - before[0]
        self.window.add(now, tokens, seconds)
        self.measured_tokens += tokens
        self.measured_seconds += seconds
        return tokens, seconds

    def prompt_reached(self, now: float, processed: int) -> None:
        began, base = self._prompt_start or (now, processed)
        # Steps that are learnt of together were not made in no time.
        if now - began < _TOGETHER_SECONDS or processed < base:
            self._prompt_start = now, processed
        elif (
            processed != self.processed and not self.timed and now - began >= _SHORTEST_PROMPT_SPAN
        ):
            self.prompt_tps = (processed - base) / (now - began)
        self.processed = processed

    def waits(self, now: float) -> None:
        """Another prompt is ahead of it, so its own clock has not started."""
        if not self.processed:
            self._prompt_start = now, 0

    def hear(self, now: float, event: LogEvent) -> None:
        rate = event.rate if event.rate and event.tokens > 1 else None
        match event.kind:
            case "prompt-size":
                self.prompt_size = event.tokens
            case "reused" if self.cached is None:
                self.cached = event.tokens
            case "batch":
                # The line comes before its batch is computed, and so ends the batch before it.
                done = 0 if self._batch_end is None else self._batch_end - (self.cached or 0)
                self._batch_end = event.tokens
                self.prompt_reached(now, max(done, 0))
            case "reached":
                self.cached = event.tokens if self.cached is None else self.cached
                self.prompt_reached(now, max(event.tokens - self.cached, 0))
            case "pace":
                self.phase, self.generated = "generating", max(self.generated or 0, event.tokens)
            case "prompt":
                self.processed, self.prompt_tps = event.tokens, rate
            case "generation":
                self.generated, self.generation_tps, self.timed = event.tokens, rate, True
            case "draft" if event.tokens:
                self.draft_acceptance = event.accepted / event.tokens
            case "released":
                self.held, self.released = event.tokens, True

    @property
    def _prompt_tokens(self) -> int | None:
        """The whole prompt's length, where it is known."""
        if self.prompt_size is not None or self.phase != "generating":
            return self.prompt_size
        return None if self.processed is None else self.processed + (self.cached or 0)

    @property
    def all_generated(self) -> int | None:
        """A cancelled request logs no count, but the context holds all its tokens save the last."""
        prompt = self._prompt_tokens
        if self.released and not self.timed and self.held and prompt and self.held > prompt:
            return max(self.held - prompt + 1, self.generated or 0)
        return self.generated

    @property
    def context_used(self) -> int | None:
        if self.held is not None or self.prompt_size is None:
            return self.held
        if self.generated:
            return self.prompt_size + self.generated
        return (self.cached or 0) + (self.processed or 0)

    @property
    def prompt_progress(self) -> float | None:
        if self.phase == "generating" or not self.prompt_size:
            return None
        return min(((self.cached or 0) + (self.processed or 0)) / self.prompt_size, 1)

    def as_request(self) -> Request:
        cached, processed = self.cached, self.processed
        if cached is None and self.timed and self.held is not None and processed is not None:
            cached = max(self.held - processed - (self.generated or 0) + 1, 0)
        if not self.timed and self.generated and self.prompt_size is not None:
            processed = self.prompt_size - (cached or 0)
        measured = self.measured_tokens / self.measured_seconds if self.measured_seconds else None
        return Request(
            task=self.id,
            slot=self.slot,
            ended=None if self.earlier else self.ended,
            complete=self.timed if self.timed or self.released else None,
            prompt_tokens=processed,
            cached_tokens=cached,
            prompt_tps=self.prompt_tps,
            generated_tokens=self.all_generated,
            generation_tps=self.generation_tps or measured,
            draft_acceptance=self.draft_acceptance,
        )
