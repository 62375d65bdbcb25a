"""The record of a run's periodic evaluations."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elasticrl.files import entries, in_each_folder
from elasticrl.run.identity import Identity

#: In a peer's folder: a line for each periodic evaluation.
EVALUATIONS = "evaluations.jsonl"


def peers_files(savedir: Path, name: str) -> list[Path]:
    """Each peer's file of this name. A leader's link leads to one that is kept elsewhere."""
    linked = [each / name for each in entries(savedir) if each.name.startswith("leader-")]
    files = [*in_each_folder(savedir / "peers", name), *(f for f in linked if f.exists())]
    return sorted({file.resolve() for file in files})


def read_evaluations(savedir: Path, run: Identity | None) -> list[dict[str, Any]]:
    """Of all the peers that have led."""
    return evaluations_in(peers_files(savedir, EVALUATIONS), run)


def evaluations_in(files: Iterable[Path], run: Identity | None) -> list[dict[str, Any]]:
    """Of the weights that `run` has come through, in order of steps. Torn lines are passed over."""
    rows: list[dict[str, Any]] = []
    for file in (each for each in files if each.exists()):
        for line in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    if run:
        marks = ((row.get("run_id", run.run_id), row.get("line", ""), row["steps"]) for row in rows)
        rows = [row for row, mark in zip(rows, marks, strict=True) if run.passed(*mark)]
    elif rows:  # with no checkpoint, logs are taken to be of the run that wrote last
        run_id = max(rows, key=lambda row: row.get("time", 0)).get("run_id")
        rows = [row for row in rows if row.get("run_id", run_id) == run_id]
    by_steps = {row["steps"]: row for row in rows}
    return [by_steps[steps] for steps in sorted(by_steps)]
