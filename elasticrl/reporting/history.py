"""Merges the `metrics.jsonl` of all the peers of a run into one history."""

import contextlib
import itertools
import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from elasticrl.errors import UserError
from elasticrl.files import as_path
from elasticrl.reporting.lives import OFFSET, Life, Moment, View, read_lives
from elasticrl.reporting.sink import EVALUATED, STEPS, Row
from elasticrl.run.evaluations import EVALUATIONS, evaluations_in, peers_files
from elasticrl.run.folder import newest_header
from elasticrl.run.identity import identity_of
from elasticrl.run.tenancy import has_live_peer

RATE = "global/SPS"
_METRICS = "metrics.jsonl"
ALWAYS_READ = frozenset({"time", "joined_time", "joined_steps", "num_peers", STEPS, RATE})
#: The usual time between rows is judged from this many of each peer's first.
_ROWS_FOR_INTERVAL = 10_000


class NoRows(UserError):
    """There is nothing to read, or not yet."""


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


class Series(NamedTuple):
    """The rows of a run, in order of steps. A value is NaN where a row has none."""

    steps: np.ndarray
    times: np.ndarray
    values: np.ndarray


class Curves:
    """The same history by column, for a few keys of any number of rows."""

    def __init__(self, run: str | Path, keys: Collection[str], only_saved: bool = False) -> None:
        """With `only_saved`, a run that has stopped ends at its checkpoint."""
        files, view = _files(run := as_path(run)), _view(run, only_saved)
        lives = [life for file in files for life in read_lives(file, list(keys), view)]
        if not lives:
            raise NoRows(f"{run} has no rows of metrics yet. The first comes after log_interval.")
        lives.sort(key=lambda life: life.start)
        gaps = np.concatenate([np.diff(life["time"][:_ROWS_FOR_INTERVAL]) for life in lives])
        interval = float(np.sort(gaps)[len(gaps) // 2]) if len(gaps) else 0.0
        for life in lives:
            _forget_hasty_rate(life, interval)
        ends = [life.moment(-1) for life in lives]
        newest = max(ends)
        # In a run that is still going, each peer's last row is up to an interval old.
        gone = (end for end in ends if end.time < newest.time - 1.5 * interval)
        self.departures = sorted(end for end in gone if end.steps != newest.steps)
        self.joins = [life.start for life in lives[1:]]
        self.start_time = lives[0].start.time
        beside = {file.with_name(EVALUATIONS) for file in files}
        self.evaluations = evaluations_in(
            sorted({*beside, *peers_files(run, EVALUATIONS)}), view.run if view else None
        )
        self.stretches = _one_at_a_time(_without_lost_work(lives))
        self.first_steps = self.stretches[0][0].start.steps
        self.steps, self.times = self.column(STEPS), self.column("time")

    def __contains__(self, key: str) -> bool:
        is_evaluated = key == EVALUATED and bool(self.evaluations)
        return is_evaluated or any(key in life for life, _ in self.stretches)

    def column(self, key: str) -> np.ndarray:
        parts = [life[key][rows] for life, rows in self.stretches]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def series(self, key: str) -> Series:
        if key == EVALUATED and self.evaluations:
            # Before `evaluations.jsonl`, a score was logged in the row after its evaluation.
            logged = np.stack([self.steps, self.column(key)], 1)
            logged = logged[~np.isnan(logged[:, 1]) & (self.steps < self.evaluations[0]["steps"])]
            recorded = [(each["steps"], each["mean_return"]) for each in self.evaluations]
            steps, scores = np.concatenate([logged, recorded]).T
            return Series(steps, np.interp(steps, self.steps, self.times), scores)
        return Series(self.steps, self.times, self.column(key))


def read_history(run: str | Path, keys: Collection[str] | None = None) -> History:
    """`run` is a savedir, a peer's folder or a `metrics.jsonl`. `keys` are the ones to keep."""
    curves = Curves(run, [OFFSET, RATE])
    seen: set[str] = set()
    rows = []
    for row in _with_evaluations(_rows(curves), curves):
        seen.update(row)
        kept = row if keys is None else (*ALWAYS_READ, *keys)
        rows.append({key: row[key] for key in kept if key in row})
    return History(rows, curves.joins, curves.departures, curves.start_time, frozenset(seen))


def sample_keys(run: Path) -> set[str]:
    """Those of each peer's first rows."""
    keys: set[str] = set()
    for path in _files(run):
        with path.open("rb") as file, contextlib.suppress(ValueError, TypeError):
            for line in itertools.islice(file, 1000):
                keys.update(json.loads(line))
    return keys


def _files(run: Path) -> list[Path]:
    if run.is_file():
        return [run]
    own = [run / _METRICS] if (run / _METRICS).exists() else []
    if files := own + peers_files(run, _METRICS):
        return files
    cause = "holds no metrics.jsonl" if run.exists() else "does not exist"
    raise NoRows(f"{run} {cause}. Give a run's savedir, such as runs/elasticrl/cartpole.")


def _view(savedir: Path, only_saved: bool) -> View | None:
    if not savedir.is_dir() or (header := newest_header(savedir)) is None:
        return None
    is_cut = only_saved and not has_live_peer(savedir)
    return View(identity_of(header), None if is_cut else header["time"] or 0.0)


def _rows(curves: Curves) -> Iterator[Row]:
    """Every number of each row."""
    for life, rows in curves.stretches:
        with life.file.open("rb") as file:
            for offset, rate in zip(life[OFFSET][rows], life[RATE][rows], strict=True):
                file.seek(int(offset))
                row = json.loads(file.readline()) | ({RATE: None} if math.isnan(rate) else {})
                yield {key: value for key, value in row.items() if isinstance(value, int | float)}


def _with_evaluations(rows: Iterator[Row], curves: Curves) -> Iterator[Row]:
    """Each score in the row of the weights that were played, which is made if none was logged."""
    if not curves.evaluations:
        yield from rows
        return
    waiting = [
        {"time": float(time), STEPS: int(steps), EVALUATED: float(score)}
        for steps, time, score in zip(*curves.series(EVALUATED), strict=True)
    ][::-1]
    for row in itertools.chain(rows, [{STEPS: math.inf}]):
        if row[STEPS] >= curves.evaluations[0]["steps"]:
            row.pop(EVALUATED, None)
        while waiting and waiting[-1][STEPS] < row[STEPS]:
            yield waiting.pop()
        if row[STEPS] < math.inf:
            yield waiting.pop() | row if waiting and waiting[-1][STEPS] == row[STEPS] else row


def _forget_hasty_rate(life: Life, interval: float) -> None:
    """The row at exit may cover a moment, over which a rate means nothing."""
    times = life["time"]
    if RATE in life and len(times) > 1 and times[-1] - times[-2] < interval / 2:
        life[RATE][-1] = math.nan


def _without_lost_work(lives: list[Life]) -> dict[Life, int]:
    """How many rows of each count. Where no checkpoint and no line says so, the clock must: a run
    went back if a later peer began at fewer steps.
    """
    counts, unplaced = {}, [life for life in lives if not life.is_placed]
    for life in lives:
        ended = math.inf if life.is_placed else life.moment(-1).time
        limit = min(
            (each.start.steps for each in unplaced if each.start.time > ended), default=math.inf
        )
        if count := int(np.searchsorted(life[STEPS], limit, "right")):
            counts[life] = count
    return counts


def _one_at_a_time(counts: dict[Life, int]) -> list[tuple[Life, slice]]:
    """Peers log the same global curve. Follow one to its end, then the one that goes furthest."""
    ends = {life: life.moment(count - 1).steps for life, count in counts.items()}
    stretches = []
    reached = -1.0
    while ahead := [life for life, end in ends.items() if end > reached]:
        life = min(ahead, key=lambda each: (max(each.start.steps, reached), -ends[each]))
        first = int(np.searchsorted(life[STEPS], reached, "right"))
        stretches.append((life, slice(first, counts[life])))
        reached = ends[life]
    return stretches
