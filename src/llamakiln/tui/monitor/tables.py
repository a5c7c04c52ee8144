"""The headline, the slots, the cards and the recent requests, as rows that fit a width."""

import math

from rich.cells import cell_len

from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.endpoints import Endpoint
from llamakiln.monitor.sample import Sample, Slot, tokens_per_joule
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.text import without_credentials
from llamakiln.tui.widgets.panel import Row, bar, fitted
from llamakiln.views import monitor

SLOT_WIDTH = 37
_PCIE_WIDTH = 27

_STATES = {
    "loading": ("◌", "warning"),
    "idle": ("○", "ok"),
    "busy": ("●", "ok"),
    "sleeping": ("z", "muted"),
    "down": ("✗", "error"),
}
_PHASE_TONES = {"idle": "muted", "working": "", "prompt": "prompt", "generating": "generation"}


def headline(endpoint: Endpoint, server: Server | None, sample: Sample, width: int) -> Row:
    state = monitor.state_words(sample)
    sign, tone = _STATES[sample.state]
    if server and server.state == "restarting":
        state = server.state
    elif monitor.was_stopped(sample):
        sign, tone, state = "■", "muted", "stopped"
    name = fitted(endpoint.name, min(cell_len(endpoint.name), width // 3))
    row: Row = [(f" {sign} ", tone), (name, "strong"), (f"  {state}", tone)]
    if sample.loading_progress is not None:
        row += [(" ", ""), *bar(16, 1, (sample.loading_progress, "▆", "warning"))]
    if latest := monitor.last_request(sample):
        row += [
            (" · last request ", "muted"),
            (f"{monitor.rate(latest.generation_tps)} tok/s", "strong"),
        ]
    about = [
        without_credentials(endpoint.url),
        sample.model if sample.model != endpoint.name else None,
        f"build {server.build}" if server else None,
        _uptime(sample.time - server.run.started) if server and server.process else None,
    ]
    room = width - sum(cell_len(text) for text, _ in row)
    for part in filter(None, about):
        if cell_len(part) + 3 <= room:
            row.append((f" · {part}", "muted"))
            room -= cell_len(part) + 3
    return row


def _uptime(seconds: float) -> str:
    hours, minutes = divmod(int(max(seconds, 0) // 60), 60)
    if hours >= 48:
        return f"up {hours // 24} days"
    return f"up {hours} h {minutes} min" if hours else f"up {minutes} min"


def slot_columns(count: int, width: int) -> int:
    return max(min((width + 2) // (SLOT_WIDTH + 2), math.ceil(count / 2), 4), 1)


def slot_rows(sample: Sample, width: int, height: int) -> list[Row]:
    if not sample.slots:
        return [[(_why_no_slots(sample), "muted")]]
    columns = slot_columns(len(sample.slots), width)
    shown = list(sample.slots)
    if len(shown) > columns * height:
        shown = sorted(shown, key=lambda slot: slot.phase == "idle")[: columns * height]
    each = (width + 2) // columns - 2
    cells = [[*_slot(slot, each), ("  ", "")] for slot in shown]
    return [
        [piece for cell in cells[first : first + columns] for piece in cell]
        for first in range(0, len(cells), columns)
    ]


def _why_no_slots(sample: Sample) -> str:
    return {
        "sleeping": "Asleep. Watching will not wake it; a request will, and t sends one.",
        "loading": "They appear once the model has loaded.",
        "down": "None while it does not run.",
    }.get(sample.state, "The server has not shown them.")


def _slot(slot: Slot, width: int) -> Row:
    roomy = width >= 56
    rate = monitor.slot_rate(slot) if roomy else monitor.slot_rate(slot).replace(" tok", "")
    context = monitor.slot_context(slot) if roomy else _short_context(slot)
    tone = _PHASE_TONES[slot.phase]
    row = [
        (f"{slot.id:<2} ", "muted"),
        (f"{monitor.slot_phase(slot):<11}", tone),
        (f"{rate:>{12 if roomy else 7}} ", ""),
    ]
    context = f" {context:<{17 if roomy else 9}}"
    room = max(width - len(context) - sum(len(text) for text, _ in row), 0)
    return [*row, *bar(room, slot.context, (slot.context_used, "▆", tone)), (context, "")]


def _short_context(slot: Slot) -> str:
    def short(count: int | None) -> str:
        if count is None or count < 1000:
            return monitor.number(count)
        return (
            f"{count / 1024:.1f}k".replace(".0", "") if count < 10_000 else f"{count / 1024:.0f}k"
        )

    return f"{short(slot.context_used)}/{short(slot.context)}"


def slots_summary(sample: Sample) -> str:
    busy = sum(slot.phase != "idle" for slot in sample.slots)
    queue = f"queue {monitor.number(sample.queued)}"
    return f"{busy} of {len(sample.slots)} busy · {queue}" if sample.slots else ""


def gpu_rows(sample: Sample, width: int, _height: int) -> list[Row]:
    roomy = width >= 110
    name = min(max(len(card.short_name) for card in sample.cards) + 2, 34 if roomy else 14)
    figures = "{:>10}{:>7}{:>7}{:>5}{:>4}{:>10}{:>6}"
    titles = figures.format("Used, GiB", "Server", "Others", "Load", "°C", "Power", "tok/J")
    last = "  Throttled by        " if roomy else "  "
    pcie = _PCIE_WIDTH if width >= 140 and monitor.traffic(sample.cards) else 0
    titles += "PCIe".rjust(pcie) if pcie else ""
    room = max(width - name - 1 - len(titles) - len(last), 4)
    largest = max(card.memory_total or 0 for card in sample.cards) or 1
    rows: list[Row] = [[(f"{'':<{name}} {'Memory'[:room]:<{room}}{titles}{last}", "muted")]]
    for card in sample.cards:
        working = card.memory_server != 0
        per_joule = tokens_per_joule(sample.generation_tps, card) if working else None
        others = card.memory_used if card.memory_server is None else card.memory_others
        shares = (card.memory_server, "▆", "generation"), (others, "▄", "memory")
        values = figures.format(
            f"{monitor.gib(card.memory_used)}/{monitor.gib(card.memory_total)}",
            monitor.gib(card.memory_server),
            monitor.gib(card.memory_others),
            monitor.number(card.load_percent, "%"),
            monitor.number(card.temperature),
            monitor.card_power(card),
            monitor.per_joule(per_joule) if working and sample.generation_tps != 0 else "-",
        )
        label = fitted(f"{card.index} {'lost' if card.lost else card.short_name}", name)
        values += monitor.traffic([card]).rjust(pcie) if pcie else ""
        own = max(room * (card.memory_total or 0) // largest, 1)
        memory = [*bar(own, card.memory_total, *shares), (" " * (room - own), "")]
        rows.append([(f"{label} ", ""), *memory, (values, ""), _throttling(card, roomy)])
    return rows


def _throttling(card: GpuReading, roomy: bool) -> tuple[str, str]:
    if card.throttled_by:
        return f"  {', '.join(card.throttled_by)}" if roomy else " !", "warning"
    words = monitor.UNKNOWN if card.throttled_by is None else "nothing"
    return f"  {words}" if roomy else "", "muted"


def request_rows(sample: Sample, _width: int, height: int) -> list[Row]:
    if not sample.requests:
        return [[("None yet. Press t to send a test prompt.", "muted")]]
    line = "{:<8}{:>5}{:>8}{:>8}{:>8}{:>17}{:>7}{:>6}"
    rows: list[Row] = [[(line.format(*monitor.REQUEST_HEADERS), "muted")]]
    for request in sample.requests[: height - 1]:
        tone = "muted" if request.complete is False else ""
        rows.append([(line.format(*monitor.request_row(request)), tone)])
    return rows


def cards_summary(sample: Sample) -> str:
    total, traffic = sample.tokens_per_joule, monitor.traffic(sample.cards)
    parts = (f"{monitor.per_joule(total)} tok/J" if total else "", traffic and f"PCIe {traffic}")
    known = " · ".join(filter(None, parts))
    return known and f"together {known}"
