"""`detect` with five toolkits and two stand-in cards, beside two tools from PyPI that do less.

Whole processes, taking turns; the median of each one's wall time.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from devtools.figures import Figure
from devtools.lab import fetch
from llamakiln.toolbox.preferences import save_preferences
from support.nvml import Driver

_TOOLKITS = ("12.0", "12.4", "12.8", "13.2")  # and the one on PATH
_ROUNDS = 15


def _seconds(argv: list[object], env: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, argv)), env=env, capture_output=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - started


def run() -> Iterator[Figure]:
    save_preferences(toolkit_folders=tuple(str(fetch(f"nvcc-{version}")) for version in _TOOLKITS))
    commands = {
        "detect": [sys.executable, "-m", "llamakiln", "detect", "--json"],
        "oldiron": [fetch("peer-oldiron") / "bin/oldiron", "doctor"],
        "cuda-doctor": [fetch("peer-cuda-doctor") / "bin/cuda-doctor"],
    }
    with tempfile.TemporaryDirectory() as folder:
        driver = Driver(Path(folder))
        driver.load("two-cards")
        env = {**os.environ, **driver.env}
        found = json.loads(subprocess.check_output(commands["detect"], env=env))
        rounds = [[_seconds(argv, env) for argv in commands.values()] for _ in range(_ROUNDS)]
    ours, oldiron, doctor = map(statistics.median, zip(*rounds, strict=True))
    count = len(found["toolkits"])
    yield Figure(f"detect, {count} toolkits", f"{ours:.2f} s", "under 1 s", ours < 1 and count >= 5)
    for name, theirs, most in (("oldiron doctor", oldiron, 3), ("cuda-doctor", doctor, 1)):
        measured = f"{ours / theirs:.2f}× its {theirs:.2f} s"
        yield Figure(f"detect against {name}", measured, f"under {most}×", ours < most * theirs)
