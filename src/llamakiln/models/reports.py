"""llama.cpp's own accounts of its memory: a server's log, its status events, llama-fit-params."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from llamakiln.models.estimate import Estimate, Use
from llamakiln.toolbox.text import MIB

HOST = "Host"

_BUFFER = re.compile(
    r"(\S{1,200}) (model|KV|RS|rotation|compute) buffer size = +([0-9]{1,9}\.[0-9]{1,4}) MiB"
)
_OLD_WEIGHTS = re.compile(r"^(llm_load_tensors: +\S+)( buffer size)", re.MULTILINE)
_RESERVING = ("llama_context:", "sched_reserve:", "llama_init_from_model:")
_PART = {"model": "weights", "KV": "context", "RS": "context", "rotation": "context"}
_LOAD_STARTS = ("load_model: loading model", "fitting params to free memory took", "] build info |")
_FIT_ROW = re.compile(r"^(\S+) ([0-9]{1,9}) ([0-9]{1,9}) ([0-9]{1,9}) *$", re.MULTILINE)
_DEVICE = re.compile(r"(CUDA|RPC)[0-9]+(?=$|_Split)|RPC[0-9]*\[.*\]")

_Parts = defaultdict[str, Counter[str]]


def place_name(buffer: str) -> str:
    """The device that holds a kind of buffer. Mapped, repacked and pinned ones are the host's."""
    device = _DEVICE.match(buffer)
    return device[0].replace("RPC[", "RPC0[") if device else HOST


def worker_buffer(address: str, index: int) -> str:
    """A worker's buffers are numbered within the worker, though its devices are not."""
    return f"RPC{index}[{address}]"


def _uses(parts: _Parts) -> tuple[Use, ...]:
    return tuple(
        Use(name=name, weights=own["weights"], context=own["context"], compute=own["compute"])
        for name, own in parts.items()
    )


def from_log(text: str) -> tuple[Use, ...]:
    """The main model's buffers in the latest load that a log shows. Empty if it hides them."""
    parts: _Parts = defaultdict(Counter)
    compute: dict[str, int] = {}
    latest = text[max(0, *(text.rfind(start) for start in _LOAD_STARTS)) :]
    if " CUDA_Split " in latest:  # one figure for all the cards
        return ()
    for line in _OLD_WEIGHTS.sub(r"\1 model\2", latest).splitlines():
        found = _BUFFER.search(line[:400]) if " buffer size = " in line else None
        if not found:
            continue
        buffer, kind, count = found[1], found[2], round(float(found[3]) * MIB)
        if kind == "compute":
            if line[: found.start()].strip().endswith(_RESERVING):
                compute[buffer] = count  # it may be reserved again, in place of the first
        elif compute:
            break  # a draft model's buffers begin
        else:
            parts[place_name(buffer)][_PART[kind]] += count
    for buffer, count in compute.items():
        parts[place_name(buffer)]["compute"] += count
    return _uses(parts) if compute else ()


def from_event(memory: Mapping[str, Any]) -> tuple[Use, ...]:
    """The `memory` object of a status event on /models/sse."""
    parts: _Parts = defaultdict(Counter)
    rows = memory.get("devices")
    for row in rows if isinstance(rows, list) else ():
        counts = [row.get(k) for k in ("model", "context", "compute")] if type(row) is dict else []
        if not counts or not all(isinstance(count, int) and count >= 0 for count in counts):
            return ()
        own = dict(zip(("weights", "context", "compute"), counts, strict=True))
        parts[place_name(str(row.get("name")))].update(own)
    return _uses(parts)


def from_fit_params(stdout: str) -> tuple[Use, ...]:
    """What `llama-fit-params --fit-print on` prints: whole MiB, ending with the host."""
    return tuple(
        Use(name=name, weights=int(w) * MIB, context=int(c) * MIB, compute=int(s) * MIB)
        for name, w, c, s in _FIT_ROW.findall(stdout)
    )


def lined_up(reported: Sequence[Use], predicted: Estimate) -> tuple[Use, ...] | None:
    """A report's figures for each predicted place, the host last. None if it has other places."""
    by_name = {use.name: use for use in reported}
    aligned: list[Use] = []
    for use in (*predicted.devices, predicted.host):
        buffer = worker_buffer(use.label, sum(other.label == use.label for other in aligned))
        found = by_name.pop(use.name, None) or by_name.pop(buffer, None)
        figures = found or Use(name=use.name)
        aligned.append(figures.replace(name=use.name, label=use.label, uuid=use.uuid))
    return tuple(aligned) if reported and not by_name else None


def amended(
    whole: Estimate, predicted: Sequence[Use], actual: Sequence[Use], parts: Sequence[str]
) -> Estimate:
    """An estimate whose figures for the main model are replaced by reported ones."""
    uses = []
    for use, old, new in zip((*whole.devices, whole.host), predicted, actual, strict=True):
        others = {part: max(getattr(use, part) - getattr(old, part), 0) for part in parts}
        uses.append(use.replace(**{part: others[part] + getattr(new, part) for part in parts}))
    *devices, host = uses
    return whole.replace(devices=devices, host=host)
