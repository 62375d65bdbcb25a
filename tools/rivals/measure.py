"""Starts a trainer's processes, watches them until a figure can be read, and ends them."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil

from elasticrl.errors import RunError

from .progress import STEPS, Follower, Goal, solved_row, steady_window

Found = TypeVar("Found")

POLL_SECONDS = 0.2
TOOLS = Path(__file__).resolve().parents[1]
#: What `elasticrl.training.resources.keep_freed_memory` asks of glibc.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_ARENA_MAX": "1",
}
#: glibc's own default. That it is set at all stops our trainer's tuning.
STOCK_ALLOCATOR = {"MALLOC_PERTURB_": "0"}
NO_TELEMETRY = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
#: These remove a dead trainer's shared memory, so they must outlive it.
JANITORS = ("torch_shm_manager", "resource_tracker")


class BenchmarkError(RunError):
    pass


@dataclass
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    #: The cores that it is pinned to, if any.
    cores: Sequence[int] = ()


class Trial:
    """The commands of one run, which work in `folder` and write rows to `metrics` there."""

    def __init__(self, commands: Sequence[Command], folder: Path, metrics: str) -> None:
        self._commands = commands
        self._folder = folder
        self._follower = Follower(folder / metrics)
        self._log = folder / "output.log"
        self._processes: list[subprocess.Popen] = []
        self._cpu_by_process: dict[int, float] = {}
        self._cpu_history: list[tuple[float, float]] = []

    def __enter__(self) -> "Trial":
        self._launched = time.time()
        try:
            self._processes.extend(map(self._start, self._commands))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        family = self._family()
        for member in family:
            with contextlib.suppress(psutil.Error):
                if not any(name in " ".join(member.cmdline()) for name in JANITORS):
                    member.kill()
        deadline = time.monotonic() + 3
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def rate(self, cycle: int, seconds: float, timeout: float, peers: int = 1) -> dict:
        """Trained steps a second, without start-up, and memory at the end of that window."""

        def find(rows: list[dict]):
            whole_group = [row for row in rows if row.get("num_peers", 1) == peers]
            return steady_window(whole_group, cycle, seconds)

        window = self._wait_for(find, timeout + seconds)
        if window is None:
            raise BenchmarkError(f"No steady rate within {timeout:.0f} s:\n{self._last_words()}")
        cpu_seconds = self._cpu_at(window.end) - self._cpu_at(window.start)
        rows = self._follower.rows()
        return {
            "value": window.rate,
            "steps": window.steps,
            "seconds": window.end - window.start,
            "cores_used": cpu_seconds / (window.end - window.start),
            "steps_per_cpu_second": window.steps / cpu_seconds if cpu_seconds else None,
            "first_update_seconds": next(r["time"] for r in rows if r[STEPS]) - self._launched,
            "pss_bytes": self._pss(),
            "parameters": rows[-1].get("parameters") or self._logged_parameters(),
        }

    def time_to_solve(self, goal: Goal) -> dict:
        """Seconds from launch; infinite if the trainer finishes or runs out of time unsolved."""
        row = self._wait_for(lambda rows: solved_row(rows, goal), goal.seconds)
        if row is None:
            return {"value": float("inf")}
        return {
            "value": row["time"] - self._launched,
            "steps": row[STEPS],
            "cpu_seconds": self._cpu_at(row["time"]),
        }

    def _start(self, command: Command) -> subprocess.Popen:
        chosen_here = ("MALLOC_", "OMP_", "MKL_", "OPENBLAS_")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(chosen_here)}
        pin = ["taskset", "-c", ",".join(map(str, command.cores))] if command.cores else []
        with self._log.open("a") as log:
            return subprocess.Popen(
                [*pin, *command.words],
                env={**inherited, **NO_TELEMETRY, "PYTHONPATH": str(TOOLS), **command.variables},
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _wait_for(self, find: Callable[[list[dict]], Found | None], timeout: float) -> Found | None:
        while True:
            statuses = [process.poll() for process in self._processes]
            found = find(self._follower.rows())
            self._note_cpu()
            if found is not None:
                return found
            if any(statuses):
                raise BenchmarkError(f"It exited with {statuses}:\n{self._last_words()}")
            if 0 in statuses or time.time() - self._launched > timeout:
                return None
            time.sleep(POLL_SECONDS)

    def _family(self) -> list[psutil.Process]:
        members = []
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    members += [parent, *parent.children(recursive=True)]
        return members

    def _note_cpu(self) -> None:
        for member in self._family():
            with contextlib.suppress(psutil.Error):
                self._cpu_by_process[member.pid] = sum(member.cpu_times()[:2])
        self._cpu_history.append((time.time(), sum(self._cpu_by_process.values())))

    def _cpu_at(self, when: float) -> float:
        return float(np.interp(when, *zip(*self._cpu_history, strict=True)))

    def _pss(self) -> int:
        total = 0
        for member in self._family():
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
        return total

    def _logged_parameters(self) -> int | None:
        found = re.search(r"\(([\d,]+) parameters\)", self._log.read_text(errors="replace"))
        return int(found[1].replace(",", "")) if found else None

    def _last_words(self) -> str:
        return self._log.read_text(errors="replace")[-2500:]


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
