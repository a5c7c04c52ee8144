"""Comparing twenty quants, and downloading one, from a hub on loopback.

The hub answers each request after 100 ms, and redirects each file to a second host, as the real
one does. The quants are sparse files of a dense 32B model, each with a vocabulary of 262,144
tokens and twice as many merges, which makes a header as large as any published. They are judged
for two unequal cards that hold only some of them whole, so the search has work to do. The figure
is the median of three runs of `llamakiln hub quants --json`, start-up included, each with an
empty cache. The hub runs on the same machine.

The download is 512 MiB with no latency, checksum and start-up included.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from devtools.figures import Figure
from devtools.product import Product
from support.hub import MIB, serving_hub, write_quant
from support.machines import machine_file

_LATENCY, _DOWNLOAD_MIB = 0.1, 512


def _table_seconds(product: Product) -> float:
    started = time.monotonic()
    rows = product.json("hub", "quants", "org/dense", "--machine", machine_file("two-cards"))
    if sum(bool(row["speed"]) for row in rows) != 20:
        raise AssertionError("Some quants were not judged.")
    return time.monotonic() - started


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch, serving_hub(Path(scratch, "hub")) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": f"{scratch}/hf", "HF_TOKEN": ""}
        env |= dict.fromkeys(("MODEL_ENDPOINT", "LLAMA_CACHE", "HF_HUB_CACHE"), "")
        products = [Product(Path(scratch, f"home{number}"), env) for number in range(3)]
        hub.add("org/dense").add_quants("32B", tokens=262_144)
        hub.latency = _LATENCY
        seconds = statistics.median(map(_table_seconds, products))
        yield Figure("A table of twenty quants", f"{seconds:.1f} s", "under 5 s", seconds < 5)
        yield Figure("Fetched for it, in all", f"{hub.bytes_sent / len(products) / MIB:.0f} MiB")
        yield Figure("The same table again", f"{_table_seconds(products[0]):.1f} s")

        hub.latency = 0
        model = write_quant(hub.add("org/one").folder / "one.gguf", "Q8_0", "tiny")
        os.truncate(model, _DOWNLOAD_MIB * MIB)
        products[0].json("hub", "quants", "org/one")  # the hub sums its file now, and not later
        started = time.monotonic()
        products[0].json("hub", "get", "org/one")
        yield Figure("A download", f"{_DOWNLOAD_MIB / (time.monotonic() - started):.0f} MiB/s")
