"""The app on a real terminal of 120x40: its first frame, what it costs idle, and a flood of log.

First frame: from starting Python until the first text is drawn, for `llamakiln` and for a Textual
app of one Static, in alternating rounds, with bytecode cached. The figures are medians.

Idle: processor time on each tab in turn, with two stand-in cards, a build and a profile, and no
server. The Monitor's cost with a server belongs to watching_cost.

Flood: a build of the miniature tree whose CMake step prints the lines in fifty bursts, a tenth of
a second apart, through the real runner and into the Compile tab's log. A key is sent every
0.15 s, to move the cursor or to open or close a dialog, and timed until its effect is drawn.
Memory is the app's peak resident set. The build's own process is left out.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pexpect

from devtools.benchmarks._watching import LLAMAKILN, cpu_seconds, drain, in_terminal
from devtools.figures import Figure
from llamakiln.builder.logs import failed_logs
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile
from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.builds import stored
from support.models import sample_model
from support.nvml import Driver

ROUNDS = 15
IDLE_SECONDS = 8
_EMPTY_APP = """
from textual.app import App
from textual.widgets import Static

class Empty(App):
    def compose(self):
        yield Static("Looking")

Empty().run()
"""
_SIGHTS = {
    "Machine": "Steps to tokens",
    "Compile": "Recipe",
    "Builds": "(current)",
    "Launch": "Memory",
    "Monitor": "No server",
}
_BURSTS = 50
_FLOOD = """
foreach(burst RANGE 1 {bursts})
    execute_process(COMMAND seq -f "[%.0f] Building object ggml-cuda/mmq-instance.cu.o" {each})
    execute_process(COMMAND sleep 0.1)
endforeach()
execute_process(COMMAND sh -c "echo FLOOD-OVER; sleep 600")
"""
_KEYS = (("\x1b[B", "Ref"), ("\x1b[A", "Source"), ("c", "Save to a file"), ("q", "Actions"))
"""Down, up, and a dialog opened and closed, each with a word that it has drawn."""


def _first_frame(argv: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and on the processor."""
    began = time.perf_counter()
    with in_terminal(argv) as app:
        app.expect_exact("Looking")
        return time.perf_counter() - began, cpu_seconds(app.pid)


def _first_frames() -> Figure:
    programs = [LLAMAKILN, [sys.executable, "-c", _EMPTY_APP]]
    rounds = [[_first_frame(argv) for argv in programs] for _ in range(ROUNDS + 1)][1:]
    (ours, our_cpu), (empty, empty_cpu) = (
        map(statistics.median, zip(*times, strict=True)) for times in zip(*rounds, strict=True)
    )
    measured = (
        f"{ours / empty:.2f}× ({ours * 1000:.0f} ms against {empty * 1000:.0f}; "
        f"{our_cpu / empty_cpu:.2f}× in processor time)"
    )
    name = "First frame, against an empty Textual app"
    return Figure(name, measured, "at most 1.5×", ours <= 1.5 * empty)


def _idle(folder: Path) -> Iterator[Figure]:
    cards = Driver(folder)
    cards.load("two-cards")
    stored("mine")
    create_profile("chat", Profile(model=str(sample_model(folder, "llama"))))
    with in_terminal([*LLAMAKILN, "--tab", "1"], **cards.env) as app:
        app.expect_exact("Looking")
        for number, (tab, sight) in enumerate(_SIGHTS.items(), 1):
            app.send(str(number))
            app.expect_exact(sight)
            drain([app], 3)
            before = cpu_seconds(app.pid)
            drain([app], IDLE_SECONDS)
            share = (cpu_seconds(app.pid) - before) / IDLE_SECONDS
            yield Figure(
                f"Idle on {tab}, share of a core", f"{share:.1%}", "under 1%", share < 0.01
            )


def _peak_megabytes(pid: int) -> float:
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def _answer_seconds(app: pexpect.spawn, key: str, effect: str) -> float:
    app.buffer = b""
    sent = time.perf_counter()
    app.send(key)
    app.expect_exact(effect)
    return time.perf_counter() - sent


def _is_over() -> bool:
    for log in failed_logs():
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 100, 0))
            if b"FLOOD-OVER" in file.read():
                return True
    return False


def _flood(folder: Path, lines: int) -> tuple[list[float], float]:
    """Each key's delay in milliseconds, and the peak memory."""
    tree = miniature.source_tree(folder / f"flood-{lines}")
    with (tree / "cmake/fault.cmake").open("a") as step:
        step.write(_FLOOD.format(bursts=_BURSTS, each=lines // _BURSTS))
    save_preferences(source=str(tree))
    cards, delays = Driver(folder), []
    with in_terminal([*LLAMAKILN, "--tab", "2"], **cards.env) as app:
        app.expect_exact("Press b to build")
        app.send("b")
        app.expect_exact("mmq-instance")
        while not delays or not _is_over():
            for key, effect in _KEYS:
                delays.append(_answer_seconds(app, key, effect) * 1000)
                drain([app], 0.15)
        drain([app], 1)
        peak = _peak_megabytes(app.pid)
        app.send("q")
        app.expect_exact("Still running")
        app.send("x")
        app.expect(pexpect.EOF)
    return delays, peak


def _floods(folder: Path) -> Iterator[Figure]:
    peaks = []
    for lines in (100_000, 1_000_000):
        delays, peak = _flood(folder, lines)
        peaks.append(peak)
        median, slowest = statistics.median(delays), max(delays)
        measured = f"median {median:.0f} ms, slowest {slowest:.0f} ms, of {len(delays)} keys"
        yield Figure(
            f"Keys while {lines:,} lines stream in", measured, "within 100 ms", slowest <= 100
        )
    some, many = peaks
    yield Figure("Memory after 100,000 lines", f"{some:.0f} MB", "under 150 MB", some < 150)
    yield Figure(
        "Memory after 1,000,000 lines", f"{many:.0f} MB", "no more, within 5%", many <= 1.05 * some
    )


def run() -> Iterator[Figure]:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_preferences(source=str(miniature.source_tree(folder / "source")))
        yield _first_frames()
        yield from _idle(folder)
        yield from _floods(folder)
