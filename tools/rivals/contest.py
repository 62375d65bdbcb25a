"""Plans the runs of a comparison, and makes one."""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from . import job, ours
from .measure import STOCK_ALLOCATOR, TUNED_ALLOCATOR, BenchmarkError, Command, Trial
from .progress import Goal
from .workloads import OURS, RIVALS, WORKLOADS

TIMEOUT = 120.0


class Entry(NamedTuple):
    workload: str
    trainer: str
    #: `tuned` as we tune it, or glibc's `stock`.
    allocator: str


def entries(workloads: Sequence[str], trainers: Collection[str], allocators: str) -> list[Entry]:
    planned = []
    for name in workloads:
        workload = WORKLOADS[name]
        both = allocators == "both" or (allocators == "auto" and workload.allocator_matters)
        kinds = ("tuned", "stock") if both else ("stock" if allocators == "stock" else "tuned",)
        able = [each for each in (OURS, *workload.rivals) if each in trainers]
        planned += [Entry(name, trainer, kind) for kind in kinds for trainer in able]
    return planned


def interleaved(planned: Sequence[Entry], repeats: int, stock_repeats: int) -> Iterator[Entry]:
    """A workload at a time, in rounds that alternate in direction, so that drift favours no one."""
    for name in dict.fromkeys(entry.workload for entry in planned):
        field = [entry for entry in planned if entry.workload == name]
        for repeat in range(repeats):
            due = [each for each in field if each.allocator == "tuned" or repeat < stock_repeats]
            yield from reversed(due) if repeat % 2 else due


def play(schedule: Iterable[Entry], run_one: Callable[[Entry, dict], dict]) -> Iterator[dict]:
    """Every run's record. A rival's first turn tries all its settings, and the best is kept."""
    kept: dict[tuple[str, str], list[dict]] = {}
    for entry in schedule:
        workload, key = WORKLOADS[entry.workload], (entry.workload, entry.trainer)
        choices = kept.get(key) or workload.rivals.get(entry.trainer, [{}])
        records = [run_one(entry, choice) for choice in choices]
        sign = -1 if workload.is_timed else 1
        merits = [-math.inf if "error" in each else sign * each["value"] for each in records]
        best = merits.index(max(merits))
        kept[key] = [choices[best]]
        for index, record in enumerate(records):
            yield record | {"outdone": index != best}


def run(
    entry: Entry,
    python: Path | None,
    seconds: float | None,
    overrides: Sequence[str],
    rival_changes: dict[str, Any],
) -> dict:
    """One run's record. `python` is the rival's. A failure is recorded, as `error`."""
    workload = WORKLOADS[entry.workload]
    overrides = [*workload.overrides, *overrides]
    work, peers = ours.work_of(workload.config, overrides), 1
    tuned = entry.allocator == "tuned"
    if entry.trainer in RIVALS:
        work = replace(work, **rival_changes)
        module = f"rivals.train_{entry.trainer.replace('-', '_')}"
        variables = {"OMP_NUM_THREADS": str(work.threads)} | (TUNED_ALLOCATOR if tuned else {})
        command = Command([str(python), "-m", module, json.dumps(asdict(work))], variables)
        metrics = job.METRICS
        settings: Any = {key: value for key, value in asdict(work).items() if key != "flags"}
    else:
        goal = workload.measure
        rows = (
            [f"log_interval={goal.seconds / 1000}"] if isinstance(goal, Goal) else ours.FOR_A_RATE
        )
        settings = [*rows, *overrides]
        peers = ours.peers_of(work.flags)
        command = (ours.peer if peers == 1 else ours.local_peers)(workload.config, settings)
        command.variables = {} if tuned else STOCK_ALLOCATOR
        metrics = ours.METRICS if peers == 1 else ours.GROUP_METRICS

    with tempfile.TemporaryDirectory() as folder, Trial([command], Path(folder), metrics) as trial:
        try:
            if isinstance(workload.measure, Goal):
                result = trial.time_to_solve(workload.measure)
            else:
                result = trial.rate(work.cycle, seconds or workload.measure, TIMEOUT, peers)
        except BenchmarkError as error:
            print(f"{' '.join(entry)} failed. {error}", file=sys.stderr)
            result = {"error": str(error)}
    return entry._asdict() | result | {"settings": settings}
