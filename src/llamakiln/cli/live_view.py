"""The monitor on a plain terminal, and as lines in a pipe."""

import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Group
from rich.live import Live
from rich.text import Text

from llamakiln.cli import output
from llamakiln.cli.fixes import in_words
from llamakiln.findings import Finding
from llamakiln.monitor.sample import GENERATION, PROMPT, Sample, Timeline
from llamakiln.monitor.watch import TEST_PROMPT, Watch, send_prompt
from llamakiln.toolbox.text import without_credentials
from llamakiln.views import monitor
from llamakiln.views.charts import bar_rows

_MOST_SLOTS = 8
_BESIDE_CHART, _EXPECTED = 42, 17


def _each_second(samples: Iterable[Sample]) -> Iterator[Sample]:
    return (sample for count, sample in enumerate(samples) if count % 2 == 0)


def show_live(watch: Watch, samples: Iterable[Sample]) -> None:
    timeline = Timeline()
    with Live(console=output.out, auto_refresh=False) as live:
        for sample in _each_second(samples):
            timeline.add(sample)
            rows = list(_rows(watch, sample, timeline))
            for row in rows:
                row.truncate(output.out.width, overflow="ellipsis")
            live.update(Group(*rows, *map(_finding, sample.findings)), refresh=True)


def _rows(watch: Watch, sample: Sample, timeline: Timeline) -> Iterator[Text]:
    queue = f"{sample.queued} waiting" if sample.queued else None
    about = (
        monitor.state_words(sample),
        queue,
        sample.model,
        without_credentials(watch.endpoint.url),
    )
    yield output.text(watch.endpoint.name, "bold") + output.text(
        "".join(f" · {part}" for part in about if part), "not bold"
    )
    expected = monitor.expected_rates(sample)
    beside = _BESIDE_CHART + _EXPECTED * bool(expected)
    for name, value in ((GENERATION, sample.generation_tps), (PROMPT, sample.prompt_tps)):
        values = timeline.columns(name, max(min(output.out.width - beside, 120), 1))
        peak = max(filter(None, values), default=0)
        yield Text.assemble(
            f"{name:<10} ",
            (f"{monitor.rate(value):>7} tok/s  ", "bold"),
            (expected[name].ljust(_EXPECTED) if expected else "", "dim"),
            (bar_rows(values, peak)[0], "cyan"),
            (f"  peak {monitor.rate(peak)}" if peak else "", "dim"),
        )
    for slot in sorted(sample.slots, key=lambda slot: slot.phase == "idle")[:_MOST_SLOTS]:
        yield Text(
            f"slot {slot.id:<5} {monitor.slot_rate(slot):>13}  {monitor.slot_phase(slot):<12}"
            f"{monitor.slot_context(slot)}"
        )
    for card in sample.cards:
        yield output.text(
            f"GPU {card.index} {card.short_name[:12]:<12} {monitor.card_memory(card)} "
            f"(server {monitor.gib(card.memory_server)}) "
            f"{monitor.number(card.load_percent, '%'):>4} "
            f"{monitor.number(card.temperature, ' °C')}  {monitor.card_power(card)}"
        )
    if sample.tokens_per_joule:
        yield Text(f"efficiency {monitor.per_joule(sample.tokens_per_joule):>7} tok/J")


def _finding(finding: Finding) -> Text:
    return output.marked(finding.severity, f"{finding.message} {in_words(finding.fix)}".rstrip())


def show_lines(samples: Iterable[Sample]) -> None:
    told: set[str] = set()
    for sample in _each_second(samples):
        output.show(
            f"{time.strftime('%H:%M:%S', time.localtime(sample.time))}  "
            f"{monitor.state_words(sample):<11}  "
            f"generation {monitor.rate(sample.generation_tps):>6} tok/s  "
            f"prompt {monitor.rate(sample.prompt_tps):>6} tok/s"
        )
        output.show_findings([new for new in sample.findings if new.cause not in told], output.err)
        told = {finding.cause for finding in sample.findings}


def send_test_prompt(watch: Watch, as_json: bool) -> None:
    def write(piece: str) -> None:
        sys.stdout.write(piece)
        sys.stdout.flush()

    sample = next(sample for sample in watch.samples() if sample.state != "loading")
    answer = send_prompt(watch, sample, TEST_PROMPT, None if as_json else write)
    if as_json:
        output.print_json(answer)
    else:
        output.show()
        output.say(monitor.describe_answer(answer), "dim")
