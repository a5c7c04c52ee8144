"""What watching costs the machine and the server.

Processor time: the Monitor tab, `llamakiln monitor` and llamastat run side by side, each on a
120x40 terminal and redrawing once a second, on one real server that is kept generating. The two
of ours also read two cards, through the stand-in NVML. Start-up is left out.

The server's speed: the same request is timed by the server in alternating rounds, watched and not.
The noise is twice the standard error of the difference between the two means.
"""

import contextlib
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from devtools import lab
from devtools.benchmarks._watching import (
    LLAMAKILN,
    cpu_seconds,
    drain,
    in_terminal,
    monitored,
    real_server,
)
from devtools.figures import Figure
from llamakiln.server.servers import client_for
from llamakiln.server.supervisor.records import Server
from support.nvml import Driver
from support.serving import generate, kept_busy

WATCHED_SECONDS = 30
ROUNDS = 8


def _shares_of_a_core(server: Server, cards: Driver) -> list[float]:
    peer = lab.fetch("peer-llamastat") / "bin/llamastat"
    with contextlib.ExitStack() as stack:
        app = stack.enter_context(in_terminal(LLAMAKILN, **cards.env))
        app.expect("Monitor")
        app.send("5")
        app.expect("Activity")
        plain = [*LLAMAKILN, "monitor", server.profile]
        watchers = [
            app,
            stack.enter_context(in_terminal(plain, **cards.env)),
            stack.enter_context(in_terminal([str(peer), "--url", server.url])),
        ]
        stack.enter_context(kept_busy(client_for(server)))
        drain(watchers, 8)
        before = [cpu_seconds(each.pid) for each in watchers]
        drain(watchers, WATCHED_SECONDS)
        after = [cpu_seconds(each.pid) for each in watchers]
    return [(late - early) / WATCHED_SECONDS for early, late in zip(before, after, strict=True)]


def _slowdown(server: Server) -> Figure:
    client, speeds = client_for(server), {True: [], False: []}
    for number in range(2 * ROUNDS):
        watched = number % 4 in (1, 2)  # so that a drift falls on both alike
        with monitored(server.profile) if watched else contextlib.nullcontext():
            speeds[watched].append(generate(client, 120).predicted_per_second)
    alone = statistics.mean(speeds[False])
    change = statistics.mean(speeds[True]) / alone - 1
    noise = 2 * math.sqrt(sum(map(statistics.variance, speeds.values())) / ROUNDS) / alone
    measured = f"{change:+.1%} (noise ±{noise:.1%})"
    return Figure("The server's speed while watched", measured, "within the noise", change > -noise)


def run() -> Iterator[Figure]:
    with real_server("dec") as server, tempfile.TemporaryDirectory() as folder:
        cards = Driver(Path(folder))
        cards.load("two-cards")
        *ours, peer = _shares_of_a_core(server, cards)
        for name, share in zip(("The Monitor tab", "llamakiln monitor"), ours, strict=True):
            yield Figure(f"{name}, share of a core", f"{share:.1%}", "under 3%", share < 0.03)
            against = f"{share / peer:.2f}× (llamastat {peer:.1%})"
            yield Figure(f"{name}, against llamastat", against, "at most 1×", share <= peer)
        yield _slowdown(server)
        held = psutil.Process(server.supervisor.pid).memory_info().rss / 1e6
        name = "The supervisor's resident memory, without NVIDIA's library"
        yield Figure(name, f"{held:.0f} MB", "under 40 MB", held < 40)
