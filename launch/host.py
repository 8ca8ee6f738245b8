"""The memory and CPU time available on this host, within the cgroup limits of its container."""

import os
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
UNRECLAIMABLE = ("anon", "shmem", "total_rss")  # In memory.stat, of either version.


def host_memory() -> tuple[int, int]:
    """Return the total and free bytes. The page cache counts as free, since the system can reclaim it."""
    memory = psutil.virtual_memory()
    total = memory.total
    free = memory.available
    for group in _control_groups():
        limit = _memory_limit(group)
        if limit is not None:
            total = min(total, limit)
            free = min(free, limit - _memory_in_use(group))
    return total, free


def cpu_quota() -> float:
    """Return the CPU quota of this process's container, in cores."""
    cores = float(os.cpu_count() or 1)
    for group in _control_groups():
        words = _words(group / "cpu.max")
        if not words:
            words = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if words and words[0].isdigit():  # No limit is "max" or -1.
            quota, period = map(int, words)
            cores = min(cores, quota / period)
    return cores


def _control_groups() -> list[Path]:
    """Return the folders of this process's cgroups (v1 or v2) and of their ancestors."""
    groups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        inner = Path(name.lstrip("/"))
        groups += [CGROUPS / controllers / level for level in (inner, *inner.parents)]
    return groups


def _memory_limit(group: Path) -> int | None:
    words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
    return int(words[0]) if words and words[0].isdigit() else None


def _memory_in_use(group: Path) -> int:
    words = _words(group / "memory.stat")
    counters = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(counters.get(name, 0)) for name in UNRECLAIMABLE)


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
