"""How much of the machine this process may use."""

import ctypes
import os
from pathlib import Path, PurePosixPath


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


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


def memory_file(name: str) -> int:
    """`os.memfd_create`, which conda's builds of Python lack."""
    close_on_exec = 1
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(file)


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
