"""What one thread of this processor does in a second, by llama-bench on models of real shape."""

import json
import subprocess
from pathlib import Path
from statistics import geometric_mean

from devtools import lab
from devtools.speed.measurements import sparse_models
from llamakiln.models.placement import Moves
from llamakiln.models.setup import Setup
from llamakiln.models.shape import read_shape
from llamakiln.models.work import parts_by_layer, total

_MODELS = ("qwen3-0.6b-Q8_0", "smollm2-1.7b-Q4_K_M")
_DEPTH = 2048


def _rates(model: Path) -> dict[str, float]:
    argv = [lab.fetch("server-apr") / "bin/llama-bench", "-m", model, "-o", "json", "-r", "2"]
    argv += ["-t", "1", "-fa", "1", "-p", "128", "-n", "16", "-d", f"0,{_DEPTH}"]
    rows = json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)
    seconds = {(bool(row["n_gen"]), bool(row["n_depth"])): 1 / row["avg_ts"] for row in rows}
    shape = read_shape(model)
    *blocks, output = (parts[0][1] for parts in parts_by_layer(shape, Moves.of(Setup(1))))
    values = _DEPTH * sum(one.heads * (one.key_length + one.value_length) for one in shape.layers)
    return {
        "_THREAD_BYTES": total(*blocks, output).read / seconds[True, False],
        "_THREAD_ATTENTION": values / (seconds[True, True] - seconds[True, False]),
        "_THREAD_PROMPT_WEIGHTS": total(*blocks).weights / seconds[False, False],
        "_THREAD_PROMPT_ATTENTION": values / (seconds[False, True] - seconds[False, False]),
    }


def thread_rates(folder: Path) -> dict[str, float]:
    models = [path for name, path in sparse_models(folder).items() if name.startswith(_MODELS)]
    each = list(map(_rates, models))
    return {name: geometric_mean(rates[name] for rates in each) for name in each[0]}
