"""A trial's progress, as its `metrics.jsonl` files tell it."""

from pathlib import Path
from typing import NamedTuple

from elasticrl.errors import UserError
from elasticrl.reporting.history import read_history
from elasticrl.reporting.sink import STEPS


class Stretch(NamedTuple):
    """The steps that one row covers, and the metric's value over them."""

    start: float
    end: float
    value: float


class Curve(NamedTuple):
    stretches: tuple[Stretch, ...] = ()
    steps: float = 0.0
    #: Of training: neither start-up nor the time between a kill and a resume counts.
    seconds: float = 0.0
    #: Every statistic that the trial has logged.
    keys: frozenset[str] = frozenset()

    def mean(self, start: float, end: float) -> float | None:
        """Over these steps. Where the metric has no sample there, its last value before them."""
        total = weight = 0.0
        last = None
        for stretch in self.stretches:
            if stretch.start < end:
                overlap = max(0.0, min(end, stretch.end) - max(start, stretch.start))
                total, weight = total + overlap * stretch.value, weight + overlap
                last = stretch.value
        return total / weight if weight else last

    def score(self, last_share: float) -> float | None:
        return self.mean(self.steps * (1 - last_share), self.steps)


def read_curve(savedir: Path, metric: str) -> Curve:
    try:
        history = read_history(savedir, [metric])
    except UserError:  # no row yet
        return Curve()
    stretches, steps, ends = [], 0.0, {}
    for row in history.rows:
        if metric in row:
            stretches.append(Stretch(steps, row[STEPS], row[metric]))
        steps = row[STEPS]
        ends[row.get("joined_time", history.start_time)] = row["time"]
    seconds = sum(end - start for start, end in ends.items())
    return Curve(tuple(stretches), steps, seconds, history.keys)
