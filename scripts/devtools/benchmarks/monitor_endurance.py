"""The Monitor over a long time, and in front of a server that misbehaves.

A day: a real server's recorded replies and log are replayed for 24 hours of a simulated clock,
two samples a second, through the parsers, the meter and the time line, which is also drawn once a
minute. The figure is the growth of the process's resident memory after the first hour.

Keys: the app runs in a terminal on a real server that is paused and then killed, and on a web
server that answers rubbish. The figure is the slowest of ten zoom keys, from the key to its effect.

Hard knocks: the supervisor of a shell script with children is killed at a hundred seeded moments.
"""

import http.server
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pexpect
import psutil

from devtools.benchmarks._watching import LLAMAKILN, drain, in_terminal, real_server
from devtools.figures import Figure
from llamakiln.monitor.poller import parse_metrics, parse_slots
from llamakiln.monitor.rates import Meter
from llamakiln.monitor.sample import Sample, Timeline
from llamakiln.server import servers
from llamakiln.server.supervisor.identity import processes_of_run
from llamakiln.server.supervisor.logs import LogReader
from llamakiln.tui.monitor.charts import STEPS, chart_rows
from support.recordings import recording
from support.serving import script_launch

HOUR = 3600
KILLS = 100


def _frames() -> Iterator[tuple]:
    """The recording over and over, with task numbers that keep rising as a real server's do."""
    recorded, reader = recording("dec"), LogReader()
    frames = [frame for work in ("one", "four", "short") for frame in recorded[work]["frames"]]
    for lap in itertools.count(1):
        for frame in frames:
            slots = [
                {**slot, "id_task": slot["id_task"] + lap * 10_000} if "id_task" in slot else slot
                for slot in frame["slots"]
            ]
            events = [event for line in frame["log"] if (event := reader.event(line))]
            events = [replace(event, task=event.task + lap * 10_000) for event in events]
            yield parse_slots(slots), parse_metrics(frame["metrics"]), events


def _a_day() -> Figure:
    meter, timeline, early = Meter(), Timeline(), 0
    for tick, (slots, counters, events) in enumerate(itertools.islice(_frames(), 48 * HOUR)):
        now = tick / 2
        meter.saw_slots(now, slots)
        meter.saw_counters(now, counters)
        for event in events:
            meter.saw_event(now, event)
        rates = {"generation_tps": meter.generation_tps(now), "prompt_tps": meter.prompt_tps(now)}
        timeline.add(sample := Sample(time=now, state="busy", **rates))
        if now % 60 == 0:
            chart_rows(sample, timeline, STEPS[tick // 120 % len(STEPS)], 120, 12)
        if now == HOUR:
            early = psutil.Process().memory_info().rss
    growth = (psutil.Process().memory_info().rss - early) / 1e6
    return Figure("Memory over a simulated day", f"{growth:+.2f} MB", "under 1 MB", growth < 1)


class _Rubbish(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + os.urandom(100_000))


def _slowest_key(app: pexpect.spawn, trouble: str) -> Figure:
    slowest = 0.0
    for key, effect in [("-", "column is 5 s"), ("+", "column is 1 s")] * 5:
        drain([app], 0.37)
        pressed = time.monotonic()
        app.send(key)
        app.expect_exact(effect)
        slowest = max(slowest, time.monotonic() - pressed)
    name = f"Slowest key while the server {trouble}"
    return Figure(name, f"{slowest * 1000:.0f} ms", "under 100 ms", slowest < 0.1)


def _keys() -> Iterator[Figure]:
    with real_server("dec") as server, in_terminal(LLAMAKILN) as app:
        app.expect("Monitor")
        app.send("5")
        app.expect("idle")
        os.kill(server.pid, signal.SIGSTOP)
        yield _slowest_key(app, "hangs")
        os.kill(server.pid, signal.SIGKILL)
        yield _slowest_key(app, "dies")
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Rubbish) as rubbish:
            threading.Thread(target=rubbish.serve_forever, daemon=True).start()
            app.send("a")
            app.expect("Watch a server")
            app.send(f"{rubbish.server_port}\r")
            app.expect("answer is not")
            yield _slowest_key(app, "talks nonsense")
            rubbish.shutdown()


def _hard_knocks() -> Figure:
    chance, orphans = random.Random(9), 0
    with tempfile.TemporaryDirectory() as folder:
        launch = script_launch(Path(folder), "trap '' TERM; sleep 99 & setsid sleep 99 & wait")
        for _ in range(KILLS):
            server = servers.start(launch)
            if chance.random() < 0.5:  # so that some kills land while it is stopping the server
                os.kill(server.supervisor.pid, signal.SIGTERM)
            time.sleep(chance.random() * 0.25)
            os.kill(server.supervisor.pid, signal.SIGKILL)
            server.supervisor.wait(10)
            orphans += not server.process.wait(5)
            orphans += len(servers.list_servers()) + len(processes_of_run(server.run.id))
    name = f"Processes left after {KILLS} kills of the supervisor"
    return Figure(name, str(orphans), "none", orphans == 0)


def run() -> Iterator[Figure]:
    yield _a_day()
    yield from _keys()
    yield _hard_knocks()
