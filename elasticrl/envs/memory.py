"""Refuses sizes that cannot fit, before the kernel has to kill something."""

import os
from pathlib import Path, PurePosixPath

import psutil

from elasticrl.errors import UserError

_SMALLEST_TELLING_GROWTH = 128 << 20


def memory_limit() -> int:
    """Bytes of physical memory, or the limit of this job's control group if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        path = PurePosixPath(group.lstrip("/"))
        for folder in (path, *path.parents):
            text = _read(Path("/sys/fs/cgroup", controllers, folder, name)).strip()
            if text.isdigit():
                limits.append(int(text))
    return min(limits)


def require_memory(size: float, purpose: str) -> None:
    limit = memory_limit()
    if size > limit:
        raise UserError(
            f"{purpose} would take {gibibytes(size)}, and there is {gibibytes(limit)} of memory. "
            "Use fewer environments or smaller observations."
        )


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


class MemoryForecast:
    """Projects a whole pool's memory from the environments that this process has built."""

    def __init__(self, num_envs: int) -> None:
        """Make it after the first environment, which also pays for imports."""
        self._num_envs = num_envs
        self._process = psutil.Process()
        self._start = self._process.memory_info().rss
        self._built = 0
        self._next_check = 8

    def add(self, count: int) -> None:
        self._built += count
        if self._built >= self._next_check:
            self._next_check = 2 * self._built
            growth = self._process.memory_info().rss - self._start
            if growth > _SMALLEST_TELLING_GROWTH:
                total = growth / self._built * self._num_envs
                require_memory(total, f"{self._num_envs:,} environments")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
