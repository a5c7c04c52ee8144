"""Live rates from whatever a server offers. It does no input or output, and reads no clock.

A rate is tokens over the time spent making them, so the idle time around a request never dilutes
it. The best source is a slot that generates from one poll to the next. A request too short for
that is taken from the log's timings, or else from the growth of the counters in /metrics.
"""

import math
from collections.abc import Iterable

from llamakiln.monitor.poller import Counters, Props, SlotReply
from llamakiln.monitor.sample import Request, Slot
from llamakiln.monitor.tasks import Growth, Task, Window
from llamakiln.server.supervisor.logs import LogEvent

RECENT_SECONDS = 1.0
"""How long work that fell between two polls stays in view."""
REQUESTS_SHOWN = 30
_TASKS_KEPT = 100
_LATE_REPLY_SECONDS = 5


class Meter:
    """Its times are Unix times from a steady clock, and never decrease."""

    def __init__(self) -> None:
        self._earlier_lives_tokens = 0
        self._begin(0)

    def restarted(self, now: float) -> None:
        """The server is gone or is another one: nothing may be compared across this moment."""
        self._earlier_lives_tokens = self.generated_tokens
        self._begin(now)

    def _begin(self, now: float) -> None:
        self._tasks: dict[int, Task] = {}
        self._counted = 0.0
        self._slots: dict[int, SlotReply] = {}
        self._window = Window()
        self._prompt_report = -math.inf, 0.0
        """When the server last gave a prompt's rate, and that rate."""
        self._generation_growth, self._prompt_growth = Growth(), Growth()
        self._busy_in_log: dict[int, Task] = {}
        self._counters: Counters | None = None
        self._evicted_tokens = self._generating = 0
        self._has_log = False
        self._worked_at = self._measured_at = -math.inf
        self.progressed_at = now

    def saw_slots(self, now: float, slots: tuple[SlotReply, ...]) -> None:
        before = self._mark()
        measured = [gain for slot in slots if (gain := self._saw_slot(now, slot))]
        self._slots = {slot.id: slot for slot in slots}
        active = self._active()
        for task in active:
            showing = self._slots.get(task.slot)
            # The log may have told of a new one after this reply was made.
            if (showing is None or showing.task != task.id) and now - task.began > RECENT_SECONDS:
                task.ended = now
        for waiting in [task for task in active if task.phase == "prompt"][1:]:
            waiting.waits(now)
        generating = sum(task.phase == "generating" for task in self._active())
        if measured:
            # Slots that began or ended in between worked too, for half of the time on average.
            share = max((generating + self._generating) / 2 / len(measured), 1)
            tokens, seconds = zip(*measured, strict=True)
            self._window.add(now, sum(tokens) * share, max(seconds))
            self._measured_at = now
        self._generating = generating
        if self._mark() != before:
            self.progressed_at = now

    def _saw_slot(self, now: float, slot: SlotReply) -> tuple[int, float] | None:
        last = self._slots.get(slot.id)
        if slot.task is None:
            return None
        if slot.busy:
            task = self._task(now, slot.task, slot.id)
            return task.see(now, slot, leftover=(last.decoded or 0) if last else None)
        known = self._tasks.get(slot.task)
        if slot.may_be_reading and not (known and known.phase == "generating"):
            if known:  # the log has told of its start, and will tell of its end
                known.phase = "prompt"
            return None
        if known or (last and last.task != slot.task):
            task = known or self._task(now, slot.task, slot.id)
            if task.ended is None:
                if last and last.task != slot.task:  # it came and went between two polls
                    self._worked_at = now
                task.ended = now
                # Older servers keep the final count, unless it never got past its prompt.
                own = task.phase == "generating" or not slot.has_next
                if slot.decoded and own and not task.timed:
                    task.generated = slot.decoded
        return None

    def saw_event(self, now: float, event: LogEvent, *, earlier: bool = False) -> None:
        """`earlier` is for what the log already held when the watching began."""
        if event.task < 0:
            return
        self._has_log, self.progressed_at = True, now
        task = self._task(now, event.task, event.slot)
        task.hear(now, event)
        showing = self._slots.get(event.slot)
        if showing and showing.task == task.id and showing.may_be_reading:
            task.phase = "prompt" if task.phase == "working" else task.phase
        self._keep_company(task, event)
        if event.kind in ("released", "generation"):
            task.ended = task.ended or now
            task.earlier |= earlier
        if earlier:
            return
        if event.kind == "pace" and not self._slots:
            self._window.add(now, event.rate * len(self._active()), 1)
            task.window.add(now, event.rate, 1)
        elif event.kind == "generation" and not task.measured_seconds:
            self._worked_at = now
            if task.generation_tps:
                tokens = task.generation_tps * event.seconds * task.company
                self._window.add(now, tokens, event.seconds)
        elif event.kind == "prompt" and self._counters is None and task.prompt_tps:
            self._prompt_report = now, task.prompt_tps

    def _keep_company(self, task: Task, event: LogEvent) -> None:
        """Only the log's order tells short requests that overlapped from those that followed."""
        if event.kind == "released":
            self._busy_in_log.pop(event.slot, None)
        elif event.kind == "started":
            self._busy_in_log[event.slot] = task
            for each in self._busy_in_log.values():
                each.company = max(each.company, len(self._busy_in_log))

    def saw_counters(self, now: float, counters: Counters) -> None:
        last, self._counters = self._counters, counters
        if last and counters != last:
            self._counted += max(counters.generated - last.generated, 0)
            self.progressed_at = now
        prompt = self._prompt_growth.since_last(counters.prompt, counters.prompt_seconds)
        if prompt and prompt[0] > 1:
            self._prompt_report = now, prompt[0] / prompt[1]
        gain = self._generation_growth.since_last(counters.generated, counters.generation_seconds)
        told_otherwise = self._has_log or now - self._measured_at <= 2 * RECENT_SECONDS
        if gain and last and not told_otherwise:
            self._worked_at = now
            if gain[0] > 1:
                self._window.add(now, gain[0] * (last.processing or 1), gain[1])

    def _task(self, now: float, number: int, slot: int) -> Task:
        task = self._tasks.get(number)
        # Numbers start again with the server, and a restart can fall between two polls.
        if task and task.ended is not None and now - task.ended > _LATE_REPLY_SECONDS:
            self._evict(number)
            task = None
        if task is None:
            for other in self._active():
                if other.slot == slot and other.id < number:
                    other.ended = now
            if not self._active() and now - self._last_work > RECENT_SECONDS:
                self._window = Window()
            task = self._tasks[number] = Task(number, slot, now)
            while len(self._tasks) > _TASKS_KEPT + len(self._slots):
                done = (task.id for task in self._tasks.values() if task.ended is not None)
                self._evict(next(done, next(iter(self._tasks))))
        return task

    def _evict(self, number: int) -> None:
        task = self._tasks.pop(number)
        self._evicted_tokens += 0 if task.earlier else task.all_generated or 0

    def _active(self) -> list[Task]:
        return [task for task in self._tasks.values() if task.ended is None]

    def _mark(self) -> list[tuple[int, int | None, int | None]]:
        return [(task.id, task.generated, task.processed) for task in self._active()]

    @property
    def _mid_token(self) -> bool:
        """The newest servers answer while they compute; older ones just after a token, exactly."""
        return any(slot.processed is not None for slot in self._slots.values())

    @property
    def _last_work(self) -> float:
        return max(self._worked_at, self._measured_at)

    @property
    def generated_tokens(self) -> int:
        seen = sum(task.all_generated or 0 for task in self._tasks.values() if not task.earlier)
        return self._earlier_lives_tokens + max(self._evicted_tokens + seen, round(self._counted))

    @property
    def working(self) -> bool:
        """Whether a request is in flight."""
        if self._slots or self._has_log:
            return bool(self._active()) or any(slot.busy for slot in self._slots.values())
        return bool(self._counters and self._counters.processing)

    @property
    def sees_slots(self) -> bool:
        return bool(self._slots)

    @property
    def only_generating(self) -> bool:
        return {task.phase for task in self._active()} == {"generating"}

    def busy(self, now: float) -> bool:
        return self.working or now - self._worked_at < RECENT_SECONDS

    def generation_tps(self, now: float) -> float | None:
        phases = {task.phase for task in self._active()}
        if not self.busy(now):
            return 0.0
        if phases == {"prompt"} and now - self._last_work >= RECENT_SECONDS:
            return 0.0
        return self._window.rate(now, self._generating if self._mid_token else 0)

    def prompt_tps(self, now: float) -> float | None:
        reported_at, reported = self._prompt_report
        if now - reported_at < RECENT_SECONDS:
            return reported
        reading = [task for task in self._active() if task.phase != "generating"]
        if rates := [task.prompt_tps for task in reading if task.prompt_tps]:
            return sum(rates)
        return 0.0 if self.only_generating or not self.busy(now) else None

    def slots(self, now: float, props: Props | None = None) -> tuple[Slot, ...]:
        """As /slots last showed them; without it, as many as /props names, told by the log."""
        replies: Iterable[SlotReply] = self._slots.values()
        if not replies and props and self._has_log:
            replies = [SlotReply(n, False, context=props.context) for n in range(props.slots or 0)]
        latest = {task.slot: task for task in self._tasks.values()}
        return tuple(self._slot(now, reply, latest.get(reply.id)) for reply in replies)

    def _slot(self, now: float, reply: SlotReply, task: Task | None) -> Slot:
        used = task.context_used if task and reply.held is None else reply.held
        if task is None or task.ended is not None:
            never_used = self._slots and reply.task is None
            return Slot(reply.id, "idle", reply.context, 0 if never_used else used, 0.0, 0.0)
        if task.phase != "generating":
            known = 0.0 if task.phase == "prompt" else None
            progress = task.prompt_progress
            return Slot(reply.id, task.phase, reply.context, used, known, task.prompt_tps, progress)
        rate = task.window.rate(now, int(self._mid_token))
        return Slot(reply.id, "generating", reply.context, used, rate, 0.0)

    def requests(self) -> tuple[Request, ...]:
        done = [task for task in self._tasks.values() if task.ended is not None]
        done.sort(key=lambda task: (task.ended, task.id), reverse=True)
        return tuple(task.as_request() for task in done[:REQUESTS_SHOWN])
