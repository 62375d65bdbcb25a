"""What a trainer's rows of progress say: its steady rate, or when it solved its task.

Rivals write rows under the names that our `metrics.jsonl` uses, so one reading serves them all.
"""

import json
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

STEPS = "global/env_train_steps"
EPISODES = "global/episodes_done"
MEAN_RETURN = "global/mean_episode_return"


class Goal(NamedTuple):
    """A mean `score` over so many `episodes`, to be reached within `seconds`."""

    score: float
    episodes: int
    seconds: float


class Window(NamedTuple):
    """From the end of one update to the end of a later one, in Unix seconds."""

    start: float
    end: float
    steps: int

    @property
    def rate(self) -> float:
        return self.steps / (self.end - self.start)


def steady_window(rows: Sequence[dict], cycle: int, seconds: float) -> Window | None:
    """The first window of at least `seconds` after the warm-up, or None if there is none yet.

    A cycle is the steps of one round of acting and its updates. Windows hold whole cycles, since
    updates come in bursts. The warm-up is two cycles, and a tenth of `seconds` if that is longer.
    """
    marks = [
        (row["time"], row[STEPS])
        for before, row in pairwise([{STEPS: 0}, *rows])
        if (row[STEPS] or 0) > (before[STEPS] or 0)
    ]
    warm = [
        (when, steps)
        for when, steps in marks
        if steps - marks[0][1] >= cycle and when - marks[0][0] >= seconds / 10
    ]
    for end, steps in warm:
        start, first = warm[0]
        if end - start >= seconds and (steps - first) % cycle == 0:
            return Window(start, end, int(steps - first))
    return None


def solved_row(rows: Sequence[dict], goal: Goal) -> dict | None:
    """The first row at which the fewest latest rows that hold enough episodes have the score."""
    intervals: list[tuple[float, float]] = []
    counted = 0
    for row in rows:
        if row[MEAN_RETURN] is None:
            continue
        intervals.append((row[EPISODES] - counted, row[MEAN_RETURN]))
        counted = row[EPISODES]
        episodes = total = 0.0
        for count, mean in reversed(intervals):
            episodes, total = episodes + count, total + count * mean
            if episodes >= goal.episodes:
                if total / episodes >= goal.score:
                    return row
                break
    return None


class Follower:
    """Reads the rows of a file that is still being written, or is not there yet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._rows: list[dict] = []

    def rows(self) -> list[dict]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole, end, _ = file.read().rpartition(b"\n")  # at once, since the file grows
            self._offset += len(whole + end)
            self._rows += map(json.loads, whole.splitlines())
        return self._rows


class Recorder:
    """Writes a rival's rows: one at the end of each round of updates."""

    def __init__(self, path: Path, parameters: int | None = None) -> None:
        self._file = path.open("a", buffering=1)
        self._parameters = parameters
        self._episodes = 0

    def record(self, steps: int, returns: list[float]) -> None:
        """Empties `returns`, those of the episodes that have ended since the last row."""
        self._episodes += len(returns)
        row = {
            "time": time.time(),
            "parameters": self._parameters,
            STEPS: steps,
            EPISODES: self._episodes,
            MEAN_RETURN: sum(returns) / len(returns) if returns else None,
        }
        returns.clear()
        self._file.write(json.dumps(row) + "\n")
