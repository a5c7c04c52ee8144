"""Print the forecast's constants for models/speed.py, fitted to tests/data/speed."""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path

from devtools.speed.constants import fitted
from devtools.speed.measurements import measurements
from devtools.speed.processor import thread_rates
from devtools.table import table
from llamakiln.models import speed

parser = argparse.ArgumentParser(prog="scripts/refit-speed", description=__doc__)
parser.add_argument("--processor", action="store_true", help="measure those of one thread instead")
with tempfile.TemporaryDirectory() as folder:
    if parser.parse_args().processor:
        now, new = vars(speed), thread_rates(Path(folder))
    else:
        now, new = asdict(speed.FITTED), asdict(fitted(measurements(Path(folder))))
print(table(("Constant", "Now", "Refitted"), [(k, f"{now[k]:g}", f"{new[k]:.3g}") for k in new]))
