"""What is drawn of a run: its curves cut down to what a figure can show, and bands over seeds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from elasticrl.reporting.history import Curves
from elasticrl.reporting.lives import Moment
from elasticrl.reporting.scores import interval

#: A longer curve is drawn faintly, under the means of this many stretches.
MOST_POINTS = 150
#: And the faint one has at most this many: the extremes of shorter stretches.
MOST_FAINT_POINTS = 3000
_BAND_RESAMPLES = 2000


class Trace(NamedTuple):
    """Arrays `[N, 2]` of x and y. x is steps, or seconds since the first peer joined."""

    points: np.ndarray
    smooth: np.ndarray


class DrawnRun(NamedTuple):
    #: By key, for those that have a value.
    traces: dict[str, Trace]
    joins: list[float]
    departures: list[float]
    #: The x of its last row.
    end: float


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_run(run: Path, keys: Sequence[str], by_time: bool) -> DrawnRun:
    curves = Curves(run, keys)
    origin = curves.start_time if by_time else 0.0

    def place(moment: Moment) -> float:
        return (moment.time if by_time else moment.steps) - origin

    traces = {}
    for key in filter(curves.__contains__, keys):
        steps, times, values = curves.series(key)
        # A peer that has left counts no members.
        is_known = values > 0 if key == "num_peers" else np.isfinite(values)
        trace = _trace(times if by_time else steps, values, is_known)
        if len(trace.points):
            traces[key] = Trace(*(each - (origin, 0) for each in trace))
    end = place(Moment(curves.times[-1], curves.steps[-1]))
    return DrawnRun(
        traces, list(map(place, curves.joins)), list(map(place, curves.departures)), end
    )


def band_of(traces: Sequence[Trace]) -> Band:
    """Only where every run has values, since a mean that lost a seed would jump."""
    lines = [each.smooth[each.smooth[:, 0].argsort(kind="stable")].T for each in traces]
    x = np.array(sorted({value for xs, _ in lines for value in xs.tolist()}))
    x = x[(x >= max(xs[0] for xs, _ in lines)) & (x <= min(xs[-1] for xs, _ in lines))]
    ys = np.stack([np.interp(x, *line) for line in lines], 1)
    ends = np.array([interval(each, resamples=_BAND_RESAMPLES) for each in ys]).reshape(-1, 2)
    return Band(x, ys.mean(1), *ends.T)


def _trace(xs: np.ndarray, ys: np.ndarray, is_known: np.ndarray) -> Trace:
    """A stretch at a time, so that no long column is copied."""

    def stretches(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts = zip(*(np.array_split(each, count) for each in (xs, ys, is_known)), strict=True)
        return ((x[has], y[has]) for x, y, has in parts if has.any())

    known = int(np.count_nonzero(is_known))
    if known <= MOST_FAINT_POINTS:
        xs, ys, is_known = xs[is_known], ys[is_known], is_known[is_known]
        points = np.stack([xs, ys], 1)
    else:
        extremes = []
        for x, y in stretches(MOST_FAINT_POINTS // 2):
            extremes += [(x[at], y[at]) for at in sorted([y.argmin(), y.argmax()])]
        points = np.array(extremes)
    if known <= MOST_POINTS:
        return Trace(points, points)
    parts = stretches(min(MOST_POINTS, known // 3))
    return Trace(points, np.array([(x.mean(), y.mean()) for x, y in parts]))
