"""Merges the `metrics.jsonl` of all the peers of a run into one history."""

import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from elasticrl.errors import UserError
from elasticrl.reporting.files import EVALUATIONS
from elasticrl.reporting.sink import STEPS, Row

RATE = "global/SPS"
ALWAYS_READ = frozenset({"time", "joined_time", "joined_steps", "num_peers", STEPS, RATE})


class NoRows(UserError):
    """There is nothing to read, or not yet."""


class Moment(NamedTuple):
    time: float
    steps: float


@dataclasses.dataclass
class Life:
    """The rows of one peer, from a start to its exit or death."""

    rows: list[Row]

    @property
    def start(self) -> Moment:
        first = self.rows[0]
        if "joined_time" in first and "joined_steps" in first:
            return Moment(first["joined_time"], first["joined_steps"])
        return Moment(first["time"], first[STEPS])

    @property
    def end(self) -> Moment:
        return Moment(self.rows[-1]["time"], self.rows[-1][STEPS])


class History(NamedTuple):
    #: In order of steps, without null values. Each stretch of the run comes from one peer.
    rows: list[Row]
    #: Of every peer but the first.
    joins: list[Moment]
    #: The last rows of the peers that the run went on without.
    departures: list[Moment]
    #: Unix time at which the first peer joined.
    start_time: float
    #: Every key that had a number, read or not.
    keys: frozenset[str]


def read_history(run: str | Path, keys: Collection[str] | None = None) -> History:
    """`run` is a savedir, a peer's folder or a `metrics.jsonl`. `keys` are the ones to keep."""
    seen: set[str] = set()
    lives = [life for path in _files(Path(run)) for life in _lives(path, keys, seen)]
    if not lives:
        raise NoRows(f"{run} has no rows of metrics yet. The first comes after log_interval.")
    lives.sort(key=lambda life: life.start)
    gaps = [b["time"] - a["time"] for life in lives for a, b in pairwise(life.rows)]
    interval = statistics.median(gaps or [0.0])
    for life in lives:
        _forget_hasty_rate(life, interval)
    newest = max(life.end for life in lives)
    departures = [
        life.end
        for life in lives
        # In a run that is still going, each peer's last row is up to an interval old.
        if life.end.time < newest.time - 1.5 * interval and life.end.steps != newest.steps
    ]
    joins = [life.start for life in lives[1:]]
    rows = _one_at_a_time(_without_lost_work(lives))
    return History(rows, joins, sorted(departures), lives[0].start.time, frozenset(seen))


def read_evaluations(savedir: Path) -> list[Row]:
    """Of all the peers that have led, in order of steps. Torn lines are passed over."""
    rows = []
    for path in sorted(savedir.glob(f"peers/*/{EVALUATIONS}")):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return sorted(rows, key=lambda row: row["steps"])


def _files(run: Path) -> list[Path]:
    if run.is_file():
        return [run]
    patterns = ("metrics.jsonl", "peers/*/metrics.jsonl", "leader-*/metrics.jsonl")
    if files := sorted({path.resolve() for each in patterns for path in run.glob(each)}):
        return files
    cause = "holds no metrics.jsonl" if run.exists() else "does not exist"
    raise NoRows(f"{run} {cause}. Give a run's savedir, such as runs/elasticrl/cartpole.")


def _lives(path: Path, keys: Collection[str] | None, seen: set[str]) -> list[Life]:
    """A peer that is restarted under its old name goes on in its old file."""
    lives: list[Life] = []
    for row in _rows(path):
        seen.update(row)
        if keys is not None:
            row = {key: row[key] for key in (*ALWAYS_READ, *keys) if key in row}
        last = lives[-1].rows[-1] if lives else None
        if (
            not last
            or row[STEPS] < last[STEPS]
            or row.get("joined_time") != last.get("joined_time")
        ):
            lives.append(Life([]))
        lives[-1].rows.append(row)
    return lives


def _rows(path: Path) -> Iterator[Row]:
    """The numbers of each log interval. Torn lines and audit lines are passed over."""
    try:
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and "lineage" not in row:
                    row = {key: value for key, value in row.items() if _is_number(value)}
                    if "time" in row and STEPS in row:
                        yield row
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _forget_hasty_rate(life: Life, interval: float) -> None:
    """The row at exit may cover a moment, over which a rate means nothing."""
    if len(life.rows) > 1 and life.end.time - life.rows[-2]["time"] < interval / 2:
        life.rows[-1].pop(RATE, None)


def _without_lost_work(lives: list[Life]) -> list[Life]:
    """If a later peer began at fewer steps than an earlier one ended with, the run went back."""
    kept = []
    for life in lives:
        later = (each.start for each in lives if each.start.time > life.end.time)
        limit = min((start.steps for start in later), default=math.inf)
        if rows := [row for row in life.rows if row[STEPS] <= limit]:
            kept.append(Life(rows))
    return kept


def _one_at_a_time(lives: list[Life]) -> list[Row]:
    """Peers log the same global curve. Follow one to its end, then the one that goes furthest."""
    rows: list[Row] = []
    reached = -1.0
    while ahead := [life for life in lives if life.end.steps > reached]:
        life = min(ahead, key=lambda each: (max(each.start.steps, reached), -each.end.steps))
        rows += [row for row in life.rows if row[STEPS] > reached]
        reached = life.end.steps
    return rows
