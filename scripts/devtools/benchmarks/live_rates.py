"""Live tok/s against the server's own timings, on each generation, with one client and four.

A first short request sizes the measured ones to about ten seconds. `llamakiln monitor --json`
runs beside them. The figure is the mean of its non-zero generation rates while they were in
flight, over the server's own: the sum of each client's `predicted_per_second`, weighted by the
share of the whole span for which that client was generating.
"""

import statistics
import time
from collections.abc import Iterator

from devtools.benchmarks._watching import monitored, real_server
from devtools.figures import Figure
from llamakiln.server.client import Client
from llamakiln.server.servers import client_for
from support.serving import generate, together

SECONDS = 10


def _rates(client: Client, samples: list[dict], clients: int) -> tuple[float, float]:
    pace = together(clients, lambda: generate(client, 16))[0].predicted_per_second
    time.sleep(1.5)
    first = len(samples)
    tokens = round(pace * SECONDS * 0.9)
    answers = together(clients, lambda: (generate(client, tokens), time.monotonic()))
    began = min(ended - own.predicted_ms / 1000 for own, ended in answers)
    span = max(ended for _, ended in answers) - began
    generated = sum(own.predicted_per_second * own.predicted_ms / 1000 for own, _ in answers)
    live = [sample["generation_tps"] for sample in samples[first:] if sample["generation_tps"]]
    return statistics.mean(live), generated / span


def run() -> Iterator[Figure]:
    for generation in ("aug", "apr", "dec"):
        with real_server(generation) as server, monitored(server.profile) as samples:
            for clients, who in ((1, "one client"), (4, "four clients")):
                live, own = _rates(client_for(server), samples, clients)
                yield Figure(
                    f"Live tok/s against the server's timings ({generation}, {who})",
                    f"{live / own - 1:+.1%} ({live:.1f} against {own:.1f})",
                    "within 3%",
                    abs(live / own - 1) <= 0.03,
                )
