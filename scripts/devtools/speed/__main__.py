"""Fit the forecast's constants to tests/data/speed, and print them for models/speed.py."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from devtools.speed.constants import fitted
from devtools.speed.measurements import measurements
from devtools.table import table
from llamakiln.models.speed import FITTED

with tempfile.TemporaryDirectory() as folder:
    now, refitted = asdict(FITTED), asdict(fitted(measurements(Path(folder))))
print(
    table(("Constant", "Now", "Refitted"), [(k, f"{now[k]:g}", f"{refitted[k]:.3g}") for k in now])
)
