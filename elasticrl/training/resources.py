"""Fits a peer to its machine: the cores and the allocator."""

import ctypes
import gc
import math
import os
import platform
import time
from typing import NamedTuple

import torch

from elasticrl.config.peer import PeerConfig

# Below this, two threads lose more to the GIL than they gain.
SMALLEST_MODEL_WORTH_A_THREAD = 1_000_000
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
SECONDS_BETWEEN_SWEEPS = 60.0
TRIMS_FOR_EACH_SWEEP = 12


class CorePlan(NamedTuple):
    workers: int
    threads: int
    overlap_acting: bool


def plan_cores(config: PeerConfig, cores: int, device: torch.device, model_size: int) -> CorePlan:
    """A thread pool collapses if it has to share cores."""
    on_cpu = device.type == "cpu"
    workers = config.num_actor_cpus
    if workers == "auto":
        workers = min(max(1, cores // 4 if on_cpu else cores - 1), config.actor_batch_size)
    elif workers == "all":
        workers = min(cores, config.actor_batch_size) if cores > 1 else 0
    overlap = config.overlap_acting
    if overlap == "auto":
        overlap = cores > 1 and model_size >= SMALLEST_MODEL_WORTH_A_THREAD
    threads = config.num_threads
    if threads == "auto":
        worth_threads = on_cpu and model_size >= SMALLEST_MODEL_WORTH_A_THREAD
        threads = max(1, cores - workers - overlap) if worth_threads else 1
    return CorePlan(workers, threads, overlap)


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, whose pages every batch would fault in again.

    Anyone who sets glibc's own variables has chosen otherwise.
    """
    if platform.libc_ver()[0] != "glibc" or any(key.startswith("MALLOC_") for key in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(M_ARENA_MAX, 1)  # other arenas map large blocks whatever the settings above say


class MemorySweeper:
    """Now and then, hands back the memory that is free, and more rarely collects garbage first.

    The allocator keeps whatever is freed, and batches of ever other sizes fit ever worse into it.
    Without this, each new peak would stay resident for good.
    """

    def __init__(self, interval: float = SECONDS_BETWEEN_SWEEPS) -> None:
        self._interval = interval
        self._collected, self._trimmed = time.monotonic(), -math.inf
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    def sweep_if_due(self) -> None:
        now = time.monotonic()
        if now - self._collected >= self._interval:
            gc.collect()
            self._collected = now
        if self._libc and now - self._trimmed >= self._interval / TRIMS_FOR_EACH_SWEEP:
            self._libc.malloc_trim(0)
            self._trimmed = time.monotonic()
