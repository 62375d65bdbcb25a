"""What the run's processes hold: memory, descriptors, threads, shared memory and disk."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from . import require
from .processes import Process


class Usage:
    """Appends a line of JSON to `record` for each sample."""

    def __init__(self, record: Path, savedir: Path) -> None:
        self._record, self._savedir = record, savedir
        self._shared_files: set[str] = set()

    def sample(self, processes: Iterable[Process], **facts: int) -> None:
        line = {
            "time": time.time(),
            **facts,
            "savedir_bytes": _size_of(self._savedir),
            "checkpoint_bytes": sum(map(_size_of, self._savedir.glob("*.tar*"))),
            "processes": {process.name: self._held_by(process.family()) for process in processes},
        }
        with self._record.open("a") as file:
            print(json.dumps(line), file=file)

    def check_nothing_is_left(self) -> None:
        """Other programs use /dev/shm too, so only files that the run was seen to map count."""
        left = sorted(filter(os.path.exists, self._shared_files))
        require(not left, f"shared memory was left behind: {left}")

    def _held_by(self, pids: list[int]) -> dict[str, int]:
        held = dict.fromkeys(("pss_bytes", "descriptors", "threads", "processes"), 0)
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                held["pss_bytes"] += process.memory_full_info().pss
                held["descriptors"] += process.num_fds()
                held["threads"] += process.num_threads()
                held["processes"] += 1
                maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
                self._shared_files.update(re.findall(r" (/dev/shm/.*)", maps))
        return held


def _size_of(path: Path) -> int:
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    size = 0
    for file in inside if path.is_dir() else [path]:
        with contextlib.suppress(FileNotFoundError):
            size += file.lstat().st_size
    return size
