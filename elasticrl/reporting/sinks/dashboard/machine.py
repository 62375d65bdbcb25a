"""How much of the machine a peer uses, together with its workers."""

import contextlib
import subprocess
import sys
import time
from typing import NamedTuple

import psutil

from elasticrl.hardware.machine import available_cores


class Gpu(NamedTuple):
    #: The share of the time in which it ran a kernel, anyone's; None where that is not known.
    busy: float | None
    used_bytes: float
    total_bytes: float


class Usage(NamedTuple):
    busy_cores: float
    cores: int
    memory_bytes: float
    gpu: Gpu | None


class Meter:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._last = time.monotonic(), self._totals()[0]

    def read(self) -> Usage:
        """The CPU's figure is the mean since the last reading."""
        (then, before), now, (seconds, memory) = self._last, time.monotonic(), self._totals()
        self._last = now, seconds
        cores = available_cores()
        return Usage(max(0.0, seconds - before) / max(now - then, 1e-3), cores, memory, _gpu())

    def _totals(self) -> tuple[float, int]:
        """CPU seconds and resident bytes. Pages that workers share with the peer count once."""
        seconds, memory = 0.0, 0
        for process in (self._process, *self._process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])  # ended children's time included
                info = process.memory_info()
                memory += info.rss - (0 if process is self._process else getattr(info, "shared", 0))
        return seconds, memory


def _gpu() -> Gpu | None:
    """The one on which this process holds most memory: each thread has its own current device."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    index = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    properties = torch.cuda.get_device_properties(index)
    busy = gpu_busy_share(f"GPU-{properties.uuid}")
    return Gpu(busy, torch.cuda.memory_reserved(index), properties.total_memory)


def gpu_busy_share(uuid: str) -> float | None:
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={uuid}"]
    try:
        answer = subprocess.run(["nvidia-smi", *query], capture_output=True, timeout=2)
        return float(answer.stdout) / 100
    except (OSError, ValueError, subprocess.TimeoutExpired):  # a MIG slice answers "[N/A]"
        return None
