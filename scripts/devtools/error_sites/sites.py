"""The error sites of a tree, each as the line that it leaves in a log."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from devtools.error_sites.calls import Call, calls_in

# What the code that catches an exception prints, by where it was thrown.
_REQUEST = 'srv    operator(): got exception: {{"error":{{"code":500,"message":{json}}}}}'
_FLAG = 'error while handling argument "--flag": {text}'
_ARGUMENTS = "{text}"
_MODEL = "llama_model_load: error loading model: {text}"
_CONTEXT = "llama_init_from_model: failed to initialize the context: {text}"
_ADAPTER = "llama_adapter_lora_init: failed to apply lora adapter: {text}"
_PROJECTOR = "mtmd_init_from_file: error: {text}"
_GRAMMAR = "parse: error parsing grammar: {text}"
_ROUTER = "srv          main: failed to initialize router models: {text}"
_DOWNLOAD = "srv          main: failed to download model: {text}"
_UNCAUGHT = "terminate called after throwing an instance of 'std::runtime_error'\n  what():  {text}"

# The first row that matches a file holds it. Converters, quantizers and trainers are left out.
_FILES = (
    ("router", "common/preset.cpp", _ROUTER),
    ("router", "tools/server/server-models*.cpp", _REQUEST),
    ("downloader", "common/download.cpp common/hf-cache.cpp common/http.h", _DOWNLOAD),
    ("server", "common/arg.cpp", _FLAG),
    ("server", "src/llama-grammar.cpp", _GRAMMAR),
    ("server", "tools/server/*.[ch]pp common/chat*.cpp common/json-schema*.cpp", _REQUEST),
    ("server", "common/sampling.cpp", _REQUEST),
    ("server", "common/common.cpp common/speculative.cpp", _UNCAUGHT),
    ("loader", "src/llama.cpp src/llama-model.cpp src/llama-model-loader.*", _MODEL),
    ("loader", "src/llama-vocab.cpp src/llama-mmap.cpp src/models/*.cpp", _MODEL),
    ("loader", "ggml/src/gguf.cpp", _MODEL),
    ("loader", "src/llama-context.cpp", _CONTEXT),
    ("loader", "src/llama-adapter.cpp", _ADAPTER),
    ("media", "tools/mtmd/mtmd.cpp tools/mtmd/mtmd-model.cpp tools/mtmd/clip.cpp", _PROJECTOR),
    ("CUDA", "ggml/src/ggml-cuda/*.cu ggml/src/ggml-cuda/*.cuh", _UNCAUGHT),
)
AREAS = ("server", "router", "loader", "downloader", "CUDA", "media")


@dataclass(frozen=True)
class Site:
    area: str
    place: str
    log: str


def sites_in(tree: Path) -> Iterator[Site]:
    common = (tree / "common/common.cpp").read_text(encoding="utf-8")
    marks_levels = "common_log_set_prefix" in common
    seen: set[Path] = set()
    for area, patterns, caught in _FILES:
        files = {file for pattern in patterns.split() for file in tree.glob(pattern)}
        for file in sorted(files - seen):
            name = file.relative_to(tree)
            for call in calls_in(file.read_text(encoding="utf-8")):
                yield Site(area, f"{name}:{call.line}", _logged(call, name, caught, marks_levels))
        seen |= files


def _logged(call: Call, file: Path, caught: str, marks_levels: bool) -> str:
    mark = "0.00.100.000 E " if marks_levels else ""
    if call.kind == "aborted":
        return f"/src/{file}:{call.line}: {call.text}\nAborted (core dumped)"
    if call.kind == "answered":
        return f"{mark}srv    send_error: task id = 7, error: {call.text}"
    if call.kind == "logged":
        return mark + call.text
    if caught == _FLAG and call.text.startswith("error"):
        caught = _ARGUMENTS
    if caught in (_REQUEST, _FLAG, _ARGUMENTS, _UNCAUGHT):
        mark = ""
    return mark + caught.format(text=call.text, json=json.dumps(call.text))
