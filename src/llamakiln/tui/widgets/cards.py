"""The cards and the RAM, live: who holds them, and their last minutes."""

import threading
from dataclasses import replace
from functools import partial

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.message import Message

from llamakiln.machine.model import Machine
from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.cards import CPU, EVERY_SECONDS, RAM, Holder, Occupancy, occupancies
from llamakiln.monitor.sample import Timeline
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.text import size
from llamakiln.tui.text import literal, shortened
from llamakiln.tui.widgets import charts
from llamakiln.tui.widgets.charts import Chart
from llamakiln.tui.widgets.panel import Panel, Row, bar, fitted
from llamakiln.views import monitor
from llamakiln.views.machine import driver_line, no_gpus_line

_BORDER = 2
_OURS, _OTHERS = ("▆", "generation"), ("▄", "memory")


class Cards(Vertical):
    """It reads the driver only between `start` and `stop`."""

    class Read(Message, bubble=False):
        def __init__(self, occupancy: Occupancy) -> None:
            super().__init__()
            self.occupancy = occupancy

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine, self._timeline = machine, Timeline()
        self._bars, self._history = Panel("Cards", id="cards-now"), Panel("History", id="history")
        self._stop: threading.Event | None = None

    def compose(self) -> ComposeResult:
        yield from (self._bars, self._history)

    def show_machine(self, machine: Machine) -> None:
        self._machine = machine
        title = f"Cards · {driver_line(machine)}" if machine.driver else "Cards"
        self._bars.border_title = literal(title)
        self.set_class(not machine.from_file, "-live")
        self._show(Occupancy.as_detected(machine))

    def start(self) -> None:
        def read(stop: threading.Event) -> None:
            for occupancy in occupancies(stop):
                self.post_message(self.Read(occupancy))

        if not self._stop and not self._machine.from_file:
            self._stop = threading.Event()
            in_background(partial(read, self._stop))

    def stop(self) -> None:
        if self._stop:
            self._stop.set()
        self._stop = None

    def on_unmount(self) -> None:
        self.stop()

    def on_cards_read(self, read: Read) -> None:
        self._timeline.add_points(int(read.occupancy.time), read.occupancy.points)
        self._show(read.occupancy)

    def _show(self, occupancy: Occupancy) -> None:
        if not occupancy.cards:  # without NVML, nvidia-smi may have told of them
            detected = Occupancy.as_detected(self._machine).cards
            occupancy = replace(occupancy, cards=detected)
        height = max(2 * len(occupancy.cards), 1) + 1 + _BORDER  # two rows a card, and the RAM's
        if self._bars.outer_size.height != height:
            self._bars.styles.height = height
        self._bars.draw(partial(_bar_rows, self._machine, occupancy))
        self._history.draw(partial(_history_rows, occupancy, self._timeline))


def _bar_rows(machine: Machine, now: Occupancy, width: int, _height: int) -> list[Row]:
    """Bars are to the scale of the largest card, and the RAM's to its own."""
    labels = [f"{card.index} {'lost' if card.lost else card.short_name}" for card in now.cards]
    left = min(max(map(len, [*labels, "RAM"])), max(width // 4, 8))
    figures = [_figures(card) for card in now.cards]
    ram = f"{monitor.gib(now.ram_used):>4} of {monitor.gib(now.ram_total)} GiB"
    room = max(width - left - max(map(len, [*figures, ram])) - 3, 4)
    largest = max((card.memory_total or 0 for card in now.cards), default=0)
    rows: list[Row] = [] if now.cards else [[(no_gpus_line(machine), "muted")]]
    for card, label, figure in zip(now.cards, labels, figures, strict=True):
        holders = now.holders.get(card.index, ())
        ours = sum(holder.bytes for holder in holders if holder.is_ours)
        others = card.memory_used and max(card.memory_used - ours, 0)
        own = max(room * (card.memory_total or 0) // (largest or 1), 1)
        shares = bar(own, card.memory_total, (ours or None, *_OURS), (others, *_OTHERS))
        name = (f"{fitted(shortened(label, left), left)} ", "strong")
        rows.append([name, *shares, (f"{' ' * (room - own)}  {figure}", "")])
        rows.append([("  ", ""), *_about(machine, card, holders, width - 2)])
    memory = bar(room, now.ram_total, (now.ram_used, *_OTHERS))
    return [*rows, [(f"{'RAM':<{left}} ", "strong"), *memory, (f"  {ram}", "")]]


def _figures(card: GpuReading) -> str:
    if not card.memory_total:
        memory = "shared or unknown"
    elif card.memory_used is None:
        memory = size(card.memory_total)
    else:
        memory = f"{monitor.card_memory(card):>16}"
    if card.load_percent is None and card.watts is None:
        return memory
    load, heat = monitor.number(card.load_percent, "%"), monitor.number(card.temperature, " °C")
    return f"{memory} {load:>4} {heat:>6} {monitor.card_power(card):>9}"


def _about(machine: Machine, card: GpuReading, holders: tuple[Holder, ...], width: int) -> Row:
    """Who holds it, and then as many facts as fit."""
    row: Row = []
    for holder in holders[:3]:
        sign, tone = _OURS if holder.is_ours else _OTHERS
        row += [(sign, tone), (f" {shortened(holder.name, 24)} {size(holder.bytes)}  ", "")]
    if len(holders) > 3:
        row.append((f"and {len(holders) - 3} more  ", ""))
    gpu = next((gpu for gpu in machine.gpus if gpu.uuid == card.uuid), None)
    traffic = monitor.traffic([card])
    facts = (
        "hidden by CUDA_VISIBLE_DEVICES" if gpu and not gpu.visible else "",
        f"throttled by {', '.join(card.throttled_by)}" if card.throttled_by else "",
        f"capability {gpu.compute_capability or 'unknown'}" if gpu else "",
        traffic and f"PCIe {traffic}",
    )
    shown, room = list(filter(None, facts)), width - sum(len(text) for text, _ in row)
    while shown and len(" · ".join(shown)) > room:
        shown.pop()
    return [*row, (" · ".join(shown), "muted")]


def _history_rows(now: Occupancy, timeline: Timeline, width: int, height: int) -> list[Row]:
    room = charts.room_for_charts(height)
    shown = [
        *charts.card_charts(now.cards, (room - 2) // 2 if room > 4 * len(now.cards) else room - 2),
        Chart(CPU, "Processor", monitor.number(now.cpu_percent, "%"), "prompt", 100, "%"),
        Chart(RAM, "RAM", f"{monitor.gib(now.ram_used)} GiB", "memory", now.ram_total, " GiB"),
    ]
    each, spare = divmod(max(room, len(shown)), len(shown))
    heights = [each + (place < spare) for place in range(len(shown))]
    return charts.stacked(
        list(zip(shown, heights, strict=True)), timeline, EVERY_SECONDS, width, height
    )
