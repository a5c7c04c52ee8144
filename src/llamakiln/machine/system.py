"""The CPU, memory, C library and distribution, as far as this process may use them."""

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from llamakiln.machine.model import System
from llamakiln.toolbox.text import MIB
from llamakiln.values import Version


def probe_system(root: Path = Path("/")) -> System:
    cpu = _fields(root / "proc/cpuinfo")
    memory = _fields(root / "proc/meminfo")
    total, free = (_kib(memory.get(name)) for name in ("MemTotal", "MemAvailable"))
    allowed = os.sched_getaffinity(0)
    cores = len(allowed)
    for group in _control_groups(root):
        cores = min(cores, _cpu_quota(group) or cores)
        if limit := _memory_limit(group):
            total, free = min(total, limit), min(free, limit - _memory_held(group))
    release = _os_release()
    return System(
        arch=platform.machine(),
        glibc=_glibc(),
        cores=cores,
        memory_mib=total // MIB,
        free_mib=max(free, 0) // MIB,
        cpu_flags=tuple((cpu.get("flags") or cpu.get("Features", "")).split()),
        cpu=cpu.get("model name", ""),
        os=release.get("PRETTY_NAME", ""),
        distributions=tuple(f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()),
        wsl="microsoft" in _text(root / "proc/sys/kernel/osrelease").lower(),
        physical_cores=min(_physical_cores(root, allowed), cores),
    )


def _physical_cores(root: Path, allowed: set[int]) -> int:
    """Threads work in step, so one on an efficiency core would hold up the rest."""
    efficient: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", _text(root / "sys/devices/cpu_atom/cpus")):
        efficient.update(range(int(first), int(last or first) + 1))
    folder = root / "sys/devices/system/cpu"
    siblings = {
        _text(folder / f"cpu{number}/topology/thread_siblings_list") or number
        for number in allowed - efficient or allowed
    }
    return len(siblings)


def _text(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(1 << 14)  # /proc/cpuinfo repeats itself for each core, slowly
    except OSError:
        return ""


def _fields(path: Path, separator: str = ":") -> dict[str, str]:
    """A file of named values. The first of each name wins."""
    pairs = (line.partition(separator) for line in reversed(_text(path).splitlines()))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _kib(value: str | None) -> int:
    return int(value.split()[0]) * 1024 if value else 0


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _text(path).split() if word.isdecimal()]


def _control_groups(root: Path) -> Iterator[Path]:
    """Our control groups and their parents, in either version: any of them may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _cpu_quota(group: Path) -> int | None:
    quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
    return math.ceil(quota[0] / quota[1]) if len(quota) == 2 else None


def _memory_limit(group: Path) -> int | None:
    return min(_numbers(group / "memory.max", group / "memory.limit_in_bytes"), default=None)


def _memory_held(group: Path) -> int:
    """What the group cannot give back. Its file cache does not count."""
    stat = _fields(group / "memory.stat", " ")
    return int(stat.get("anon") or stat.get("total_rss") or 0)


def _glibc() -> Version | None:
    with contextlib.suppress(OSError, ValueError):
        return Version.parse((os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc"))
    return None


def _os_release() -> dict[str, str]:
    try:
        return platform.freedesktop_os_release()
    except OSError:
        return {}
