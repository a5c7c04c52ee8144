"""Models of real shape that take no disk space: a true header, then a hole where weights go."""

import json
import math
import os
import shutil
from pathlib import Path

import gguf
import numpy as np

from llamakiln.launch.run import launch
from llamakiln.machine.specs import Specs
from llamakiln.models.placement import Cpu, Device, Hardware
from llamakiln.server.launch import spare_port
from llamakiln.server.servers import stop
from llamakiln.toolbox.text import GIB
from support.launches import save_profile

MEMORY = Path(__file__).parents[1] / "data" / "memory"
CASES = [json.loads(line) for line in (MEMORY / "cases.jsonl").read_text().splitlines()]
SAMPLES = sorted({case["header"].removesuffix("-a.header") for case in CASES})


def sample_model(folder, architecture, name=None):
    """One of the sample headers (llama, qwen3moe, muse-glimmer…) at its full size."""
    header = f"{architecture}-a.header"
    path = Path(folder) / (name or f"{architecture}.gguf")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(MEMORY / header, path)
    os.truncate(path, next(case["file_bytes"] for case in CASES if case["header"] == header))
    return path


def write_gguf(path, architecture, metadata, tensors):
    """Written by the gguf package. `tensors` maps a name to ggml's shape and type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        key = key.format(arch=architecture)
        if key in ("split.no", "split.count"):
            writer.add_uint16(key, value)
        else:
            adders = {
                bool: writer.add_bool,
                int: writer.add_int32 if key == "split.tensors.count" else writer.add_uint32,
                float: writer.add_float32,
                str: writer.add_string,
                list: writer.add_array,
            }
            adders[type(value)](key, value)
    data = 0
    for name, (shape, kind) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) * block_bytes // block
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), size, kind)
        data += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = path.stat().st_size
    os.truncate(path, header + -header % 32 + data)
    return path


def transformer(
    layers=4, width=512, heads=8, kv_heads=2, head=64, ff=1024, vocabulary=4096, experts=0,
    tied=False, norms=(), context=32768,
):  # fmt: skip
    """Metadata and tensors in Llama's layout. `norms` are the further norms of each block."""
    metadata = {
        "{arch}.block_count": layers,
        "{arch}.context_length": context,
        "{arch}.embedding_length": width,
        "{arch}.feed_forward_length": ff,
        "{arch}.attention.head_count": heads,
        "{arch}.attention.head_count_kv": kv_heads,
        "{arch}.attention.key_length": head,
        "{arch}.attention.value_length": head,
        "{arch}.attention.layer_norm_rms_epsilon": 1e-5,
        "{arch}.vocab_size": vocabulary,
        "tokenizer.ggml.model": "none",
    }
    tensors = {"token_embd": ((width, vocabulary), "Q8_0"), "output_norm": ((width,), "F32")}
    if not tied:
        tensors["output"] = ((width, vocabulary), "Q8_0")
    many, suffix = ((experts,), "_exps") if experts else ((), "")
    block = {
        "attn_q": ((width, heads * head), "Q5_0"),
        "attn_k": ((width, kv_heads * head), "Q5_0"),
        "attn_v": ((width, kv_heads * head), "Q8_0"),
        "attn_output": ((heads * head, width), "Q5_0"),
        f"ffn_gate{suffix}": ((width, ff, *many), "Q5_0"),
        f"ffn_up{suffix}": ((width, ff, *many), "Q5_0"),
        f"ffn_down{suffix}": ((ff, width, *many), "Q5_1"),
    }
    for norm in ("attn_norm", "ffn_norm", *norms):
        block[norm] = ((head if norm in ("attn_q_norm", "attn_k_norm") else width,), "F32")
    if experts:
        block["ffn_gate_inp"] = ((width, experts), "F32")
        metadata |= {"{arch}.expert_count": experts, "{arch}.expert_used_count": 2}
    tensors |= {f"blk.{i}.{name}": tensor for i in range(layers) for name, tensor in block.items()}
    return metadata, {f"{name}.weight": tensor for name, tensor in tensors.items()}


def write_model(path, architecture="llama", extra=None, **shape):
    metadata, tensors = transformer(**shape)
    return write_gguf(path, architecture, metadata | (extra or {}), tensors)


def write_shards(folder, stem, count=3, **shape):
    metadata, tensors = transformer(**shape)
    names, paths = list(tensors), []
    for number in range(count):
        split = {"split.no": number, "split.count": count, "split.tensors.count": len(names)}
        path = folder / f"{stem}-{number + 1:05}-of-{count:05}.gguf"
        own = {name: tensors[name] for name in names[number::count]}
        paths.append(write_gguf(path, "llama", split | ({} if number else metadata), own))
    return paths


def write_projector(path, width=512, mib=1, stated=None):
    metadata = {"clip.has_vision_encoder": True, "clip.vision.projection_dim": stated or width}
    tensors = {
        "v.blk.0.ffn_up.weight": ((1024, 512 * mib), "F16"),
        "mm.2.weight": ((96, width), "F16"),
    }
    return write_gguf(path, "clip", metadata, tensors)


def cards(*free_gib, speeds=(), host_gib=256):
    """Cards like an RTX 3060, or as many times as fast as `speeds` say."""
    devices = tuple(
        Device(
            f"CUDA{i}",
            f"card {i}",
            f"GPU-{i}",
            free=int(free * GIB),
            specs=Specs(360 * speed, round(3584 * speed), 1777, 31.5, threads=43008),
        )
        for i, (free, speed) in enumerate(zip(free_gib, [*speeds, *[1] * 16], strict=False))
    )
    return Hardware(devices, host_gib * GIB, host_gib * GIB, Cpu(lambda: 60, 90, 8, 16))


def launched_once(profile, build, name="measured"):
    """Predicted beside actual, from a real launch on one thread."""
    profile = profile.replace(port=spare_port(), threads=1, args=(*profile.args, "--no-warmup"))
    save_profile(name, profile)
    started = launch(name, build=build)
    stop(started.server)
    return started.measurement


def without_usual_folders(monkeypatch, home):
    """The library sees only what is put under `home`. Ask for lab components before this."""
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
