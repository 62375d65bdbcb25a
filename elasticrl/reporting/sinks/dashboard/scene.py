"""What the dashboard knows of the run."""

import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from elasticrl.reporting.sink import HEADLINES, STEPS, PeerStatus, Row
from elasticrl.reporting.sinks.dashboard.machine import Usage

RATE_SECONDS = 20.0
MOST_EVENTS = 50


class Event(NamedTuple):
    time: float
    level: int
    message: str

    @property
    def is_alarming(self) -> bool:
        return self.level >= logging.WARNING


class Trend:
    """A whole series in bounded memory: when it is full, neighbours are averaged."""

    MOST_POINTS = 1024

    def __init__(self) -> None:
        self._points: list[float] = []
        self._samples_per_point = 1
        self._samples_in_last = 0

    def add(self, value: float) -> None:
        points = self._points
        if points and self._samples_in_last < self._samples_per_point:
            self._samples_in_last += 1
            points[-1] += (value - points[-1]) / self._samples_in_last
            return
        if len(points) == self.MOST_POINTS:
            points[:] = [(a + b) / 2 for a, b in zip(points[::2], points[1::2], strict=True)]
            self._samples_per_point *= 2
        points.append(value)
        self._samples_in_last = 1

    def means(self, most: int) -> list[float]:
        """Of up to `most` equal stretches."""
        size, count = len(self._points), min(most, len(self._points))
        parts = (self._points[size * i // count : size * (i + 1) // count] for i in range(count))
        return [sum(part) / len(part) for part in parts]


class Scene:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self.flags = flags
        #: The last value of everything, since an interval that has just begun has none.
        self.values: Row = {}
        self.trends = {name: Trend() for name in HEADLINES}
        self.members: Sequence[PeerStatus] = ()
        self.events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self.usage: Usage | None = None
        self._progress: deque[tuple[float, int]] = deque()

    def take_in(self, row: Row) -> None:
        known = {key: value for key, value in row.items() if _is_known(value)}
        for key in known.keys() & self.values.keys():
            if key.startswith("time/"):  # smoothed, as an interval may have only just begun
                known[key] = 0.8 * self.values[key] + 0.2 * known[key]
        self.values |= known
        for name, trend in self.trends.items():
            if f"global/{name}" in known:
                trend.add(known[f"global/{name}"])
        if STEPS not in row:  # an evaluation's score
            return
        self._progress.append((row["time"], row[STEPS]))
        while len(self._progress) > 2 and row["time"] - self._progress[1][0] > RATE_SECONDS:
            self._progress.popleft()

    def headline(self) -> str:
        return next((name for name in HEADLINES if f"global/{name}" in self.values), HEADLINES[0])

    def rate(self) -> float:
        """The group's steps per second, of late."""
        (then, before), (now, steps) = self._progress[0], self._progress[-1]
        return max(0, steps - before) / (now - then) if now > then else 0.0


def _is_known(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None
