"""Refuses sizes that cannot fit, before the kernel has to kill something."""

import psutil

from elasticrl.errors import UserError
from elasticrl.hardware.machine import gibibytes, memory_limit

_SMALLEST_TELLING_GROWTH = 128 << 20


def require_memory(size: float, purpose: str) -> None:
    limit = memory_limit()
    if size > limit:
        raise UserError(
            f"{purpose} would take {gibibytes(size)}, and there is {gibibytes(limit)} of memory. "
            "Use fewer environments or smaller observations."
        )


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
