"""What a server really allocated, read without the product's help."""

import re
from collections import Counter

import pynvml

MIB = 2**20
_BUFFER = re.compile(r"\bCUDA(\d+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_PARTS = {"model": "weights", "KV": "context", "RS": "context", "compute": "compute"}


def logged_buffers(log: str) -> Counter[tuple[int, str]]:
    """MiB by CUDA device and part. Only the last load counts: fitting tries one first."""
    sizes: Counter[tuple[int, str]] = Counter()
    for device, kind, mib in _BUFFER.findall(log.rpartition(" layers to GPU")[2]):
        key = int(device), _PARTS[kind]
        # A cache may come in several buffers; a compute buffer reserved again replaces the last.
        sizes[key] = float(mib) + (0 if kind == "compute" else sizes[key])
    return sizes


def used_mib(uuid: str) -> float | None:
    """All that is in use on a card. Containers hide the figure for a single process."""
    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used / MIB
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def is_close(predicted_mib: float, actual_mib: float) -> bool:
    """The product's promise for weights and context."""
    return abs(predicted_mib - actual_mib) <= max(2, 0.005 * actual_mib)
