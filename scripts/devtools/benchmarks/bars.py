"""From a key press on the Launch tab to its memory bars and its forecast.

The real app runs headless at 120 by 40 on the two-card sample machine, with a 62-layer model of
real shape and an adopted real build. A key that moves one layer between the cards is sent sixty
times, a tenth of a second apart. Each figure is the time from sending the key until the speed,
which lies under the bars, has been drawn for the new split. The terminal's own drawing is left out.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from textual.content import Content
from textual.events import Key

from devtools import lab
from devtools.benchmarks.models import sparse_models
from devtools.figures import Figure
from llamakiln.machine.model import read_machine
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile
from llamakiln.store.adopt import adopt
from llamakiln.tui.app import KilnApp
from llamakiln.tui.launch.memory import MemoryBars, SpeedLine

_MACHINE = Path(__file__).parents[3] / "tests" / "data" / "machines" / "two-cards.json"
_PRESSES, _GOAL_MS = 60, 50


async def _until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.1)


async def _delays() -> list[float]:
    app, first_drawn, render = KilnApp(read_machine(_MACHINE), 4), {}, SpeedLine.render

    def timed_render(line: SpeedLine) -> Content:
        content, bars = render(line), line.screen.query_one(MemoryBars)
        if bars.estimate:
            first_drawn.setdefault(bars.estimate.devices[0].layers, time.perf_counter())
        return content

    delays = []
    with mock.patch.object(SpeedLine, "render", timed_render):
        async with app.run_test(size=(120, 40)) as pilot:
            await _until(lambda: "launch" in app.tabs and app.tabs["launch"].preview)
            form = app.tabs["launch"].form
            form.focus()
            form.highlighted = [row.key for row in form.rows].index("tensor_split")
            await pilot.pause()
            for layers in range(2, 2 + _PRESSES):
                sent = time.perf_counter()
                app.post_message(Key("right", None))
                await _until(lambda layers=layers: layers in first_drawn)
                delays.append((first_drawn[layers] - sent) * 1000)
    return sorted(delays)


def run() -> Iterator[Figure]:
    server = lab.fetch("server-apr") / "bin" / "llama-server"
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, LLAMAKILN_HOME=home):
        adopt(server)
        model = next(path for path in sparse_models(Path(home), 8) if "gemma3" in path.name)
        settings = {"context": 32768, "parallel": 2, "gpu_layers": "all", "tensor_split": (1, 62)}
        create_profile("chat", Profile(model=str(model), **settings))
        delays = asyncio.run(_delays())
    median, slow = statistics.median(delays), delays[len(delays) * 95 // 100]
    yield Figure(
        "Memory bars and speed after a key",
        f"{median:.0f} ms, 95th percentile {slow:.0f} ms",
        f"within {_GOAL_MS} ms",
        slow <= _GOAL_MS,
    )
