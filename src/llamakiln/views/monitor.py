"""Samples and runs in words, the same in the app and on a plain terminal."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from llamakiln.machine.telemetry import GpuReading
from llamakiln.machine.xids import describe_xids
from llamakiln.monitor.sample import GENERATION, PROMPT, Request, Sample, Slot
from llamakiln.server.endings import describe_ending
from llamakiln.server.supervisor.records import Run
from llamakiln.toolbox.text import GIB, MIB, duration, size

if TYPE_CHECKING:
    from llamakiln.server.client import Answer

UNKNOWN = "?"

RUN_HEADERS = (
    "Started",
    "Profile",
    "Build",
    "Ran",
    "Requests",
    "Gen/s",
    "Prompt/s",
    "Peak",
    "Xids",
    "Ended",
)
REQUEST_HEADERS = ("Ended", "Slot", "Prompt", "Cached", "tok/s", "Output", "tok/s", "Draft")


def rate(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.1f}" if 0 < value < 100 else f"{value:,.0f}"


def was_stopped(sample: Sample) -> bool:
    """On purpose, where one that is merely down has crashed or does not answer."""
    return sample.state == "down" and any(one.cause == "server-stopped" for one in sample.findings)


def last_request(sample: Sample) -> Request | None:
    """While the server does nothing, its speed is that of the last request that had one."""
    timed = (request for request in sample.requests if request.generation_tps)
    return next(timed, None) if sample.state in ("idle", "sleeping") else None


def leading_rates(sample: Sample) -> dict[str, str]:
    """By series."""
    if latest := last_request(sample):
        return {GENERATION: rate(latest.generation_tps), PROMPT: rate(latest.prompt_tps)}
    if sample.state in ("idle", "sleeping", "loading") or was_stopped(sample):
        return {GENERATION: "-", PROMPT: "-"}
    return {GENERATION: rate(sample.generation_tps), PROMPT: rate(sample.prompt_tps)}


def expected_rates(sample: Sample) -> dict[str, str]:
    """By series, the forecast to set beside the rate."""
    speed = sample.expected
    rates = {GENERATION: speed.generation_tps, PROMPT: speed.prompt_tps} if speed else {}
    return {series: f"expected {roughly(tps)}" for series, tps in rates.items()}


def roughly(tps: float) -> str:
    """A forecast is good for two figures, and no more."""
    return f"{float(f'{tps:.2g}'):,.0f}" if tps >= 9.95 else f"{tps:.2g}"


def number(value: float | None, unit: str = "") -> str:
    return f"{UNKNOWN if value is None else format(value, ',.0f')}{unit}"


def percent(share: float | None) -> str:
    return number(None if share is None else share * 100, "%")


def gib(count: int | None) -> str:
    return UNKNOWN if count is None else f"{count / GIB:.1f}"


def per_joule(value: float | None) -> str:
    return UNKNOWN if value is None else format(value, ".2f" if value >= 0.1 else ".3f")


def state_words(sample: Sample) -> str:
    if sample.loading_progress is not None:
        return f"loading {percent(sample.loading_progress)}"
    return sample.state


def slot_phase(slot: Slot) -> str:
    reading = slot.phase != "idle" and slot.prompt_progress is not None
    return f"{slot.phase} {percent(slot.prompt_progress)}" if reading else slot.phase


def slot_rate(slot: Slot) -> str:
    if slot.phase == "idle":
        return ""
    return f"{rate(slot.generation_tps if slot.phase == 'generating' else slot.prompt_tps)} tok/s"


def slot_context(slot: Slot) -> str:
    return f"{number(slot.context_used)} / {number(slot.context)}"


def card_memory(card: GpuReading) -> str:
    return f"{gib(card.memory_used)} of {gib(card.memory_total)} GiB"


def card_power(card: GpuReading) -> str:
    limit = f"/{card.watts_limit:.0f}" if card.watts_limit else ""
    return f"{number(card.watts)}{limit} W"


def traffic(cards: Iterable[GpuReading]) -> str:
    """Over PCIe, for these cards together. Empty where the driver does not tell."""
    known = [(one.pcie_in, one.pcie_out or 0) for one in cards if one.pcie_in is not None]
    if not known:
        return ""
    received, sent = (sum(way) / MIB for way in zip(*known, strict=True))
    return f"{received:,.0f} in, {sent:,.0f} out MiB/s"


def request_row(request: Request) -> tuple[str, ...]:
    ended = time.strftime("%H:%M:%S", time.localtime(request.ended)) if request.ended else "earlier"
    return (
        ended,
        str(request.slot),
        number(request.prompt_tokens),
        number(request.cached_tokens),
        rate(request.prompt_tps),
        number(request.generated_tokens) + (" unfinished" if request.complete is False else ""),
        rate(request.generation_tps),
        "" if request.draft_acceptance is None else percent(request.draft_acceptance),
    )


def run_row(run: Run) -> tuple[str, ...]:
    on_gpus = sum(run.peak_gpu_bytes.values())
    in_ram = f"{size(run.peak_host_bytes)} RAM" if run.peak_host_bytes else UNKNOWN
    return (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started)),
        run.profile,
        run.build,
        duration(max((run.ended or time.time()) - run.started, 0)),
        number(run.requests),
        rate(run.generation_tps),
        rate(run.prompt_tps),
        size(on_gpus) if on_gpus else in_ram,
        describe_xids(run.xids) if run.ending else "",
        describe_ending(run),
    )


def describe_answer(answer: "Answer") -> str:
    first, timings = answer.first_token_seconds, answer.timings
    return (
        f"first token after {number(first and first * 1000, ' ms')} · "
        f"{number(timings.predicted_n)} tokens at {rate(timings.predicted_per_second)} tok/s · "
        f"prompt {rate(timings.prompt_per_second)} tok/s"
    )
