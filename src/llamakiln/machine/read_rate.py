"""How fast this machine's processor reads its memory, measured once and then remembered."""

import ctypes
import functools
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from llamakiln import paths
from llamakiln.machine.model import System
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.text import GIB, MIB
from llamakiln.values import Value

_SECONDS, _ROUNDS = 0.5, 5
_LEAST_BYTES, _BYTES_PER_THREAD = GIB // 2, 64 * MIB
"""Several times any processor's caches."""
_GLANCE_SECONDS, _QUIET_PERCENT = 0.1, 30

_measuring = threading.Lock()


class _ReadRate(Value):
    format: int = 1
    gbs: float


def known_read_rate(system: System) -> float | None:
    stored = try_read(_path(system), _ReadRate)
    return stored.gbs if stored and stored.gbs > 0 else None


def read_rate(system: System) -> float:
    """In GB/s. One that was measured beside other work is too low to keep."""
    with _measuring:
        if known := known_read_rate(system):
            return known
        threads = system.physical_cores or system.cores
        wanted = max(_LEAST_BYTES, threads * _BYTES_PER_THREAD)
        gbs, was_quiet = _measured(threads, min(wanted, system.memory_mib * MIB // 8))
        if was_quiet:
            try_write(_path(system), _ReadRate(gbs=gbs))
        return gbs


def _path(system: System) -> Path:
    hardware = short_hash(system.cpu, system.cores, round(system.memory_mib / 1024))
    return paths.cache_dir() / "read-rates" / f"{hardware}.json"


@functools.cache
def _measured(threads: int, total: int) -> tuple[float, bool]:
    was_quiet = psutil.cpu_percent(_GLANCE_SECONDS) < _QUIET_PERCENT
    together = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        readers = [pool.submit(_read, total // threads, together) for _ in range(threads)]
    rounds = zip(*(reader.result() for reader in readers), strict=True)
    return round(max(map(sum, rounds)) / 1e9, 1), was_quiet


def _read(count: int, together: threading.Barrier) -> list[float]:
    """Bytes a second in each round. The C library scans at full speed, and without the GIL."""
    scan = ctypes.CDLL(None).memchr
    scan.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)
    with mmap.mmap(-1, count, mmap.MAP_PRIVATE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.memset(start, 1, count)  # untouched pages would all be the same page of zeros
        rates = []
        for _ in range(_ROUNDS):
            together.wait()
            began, passes = time.perf_counter(), 0
            while (spent := time.perf_counter() - began) < _SECONDS / _ROUNDS or not passes:
                scan(start, 0, count)
                passes += 1
            rates.append(passes * count / spent)
    return rates
