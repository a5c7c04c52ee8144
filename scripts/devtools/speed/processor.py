"""What one thread of this processor does in a second, by a real server on models of real shape."""

import os
import statistics
from pathlib import Path

import gguf
import numpy as np

from devtools import lab
from devtools.speed.measurements import sparse_models
from devtools.speed.serving import timings_of
from llamakiln.models.placement import Moves
from llamakiln.models.setup import Setup
from llamakiln.models.shape import read_shape
from llamakiln.models.work import parts_by_layer, total
from llamakiln.profiles.profile import Profile
from llamakiln.store.adopt import adopt
from llamakiln.store.manifest import Build

_MODELS = ("qwen3-0.6b-Q8_0", "smollm2-1.7b-Q4_K_M")
_SHORT, _LONG = 128, 2048
_DEPTH = _LONG - _SHORT


def _with_a_vocabulary(model: Path) -> Path:
    """A server cannot answer without one. The weights stay zeros, which cost as much as any."""
    reader, path = gguf.GGUFReader(model), model.with_suffix(".speaking.gguf")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    count = read_shape(model).vocabulary
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{n:02X}>" if n < 256 else f"w{n}" for n in range(count)])
    for tensor in reader.tensors:
        shape = tensor.shape[::-1].tolist()
        writer.add_tensor_info(tensor.name, shape, np.float32, tensor.n_bytes, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + model.stat().st_size)
    return path


def _rates(model: Path, build: Build) -> dict[str, float]:
    profile = Profile(model=str(_with_a_vocabulary(model)), context=4096, parallel=1, threads=1)
    _, short, long = timings_of(profile, build, [_SHORT, _SHORT, _LONG], answer=32)
    generating = [one["predicted_per_token_ms"] / 1000 for one in (short, long)]
    reading = [one["prompt_per_token_ms"] / 1000 for one in (short, long)]
    shape = read_shape(model)
    *blocks, output = (parts[0][1] for parts in parts_by_layer(shape, Moves.of(Setup(1))))
    values = _DEPTH * sum(one.heads * (one.key_length + one.value_length) for one in shape.layers)
    return {
        "_THREAD_BYTES": total(*blocks, output).read / generating[0],
        "_THREAD_ATTENTION": values / (generating[1] - generating[0]),
        "_THREAD_PROMPT_WEIGHTS": total(*blocks).weights / reading[0],
        "_THREAD_PROMPT_ATTENTION": values / 2 / (reading[1] - reading[0]),
    }


def thread_rates(folder: Path) -> dict[str, float]:
    models = [path for name, path in sparse_models(folder).items() if name.startswith(_MODELS)]
    os.environ["LLAMAKILN_HOME"] = str(folder)
    build = adopt(lab.fetch("server-dec") / "bin" / "llama-server")
    each = [_rates(model, build) for model in models]
    return {name: statistics.geometric_mean(rates[name] for rates in each) for name in each[0]}
