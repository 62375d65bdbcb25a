"""Takes a snapshot for each `eval_interval`, and keeps those that wait to be played."""

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from elasticrl.checkpoint.config import CheckpointConfig
from elasticrl.checkpoint.folder import read_header, write_fenced
from elasticrl.checkpoint.format import progress_of
from elasticrl.cluster import Progress
from elasticrl.files import CHECKPOINT
from elasticrl.reporting.history import read_evaluations

log = logging.getLogger(__name__)

MOST_HELD_BYTES = 256 << 20
SECONDS_BETWEEN_LOOKS = 2.0


class Waiting(NamedTuple):
    steps: int
    run_id: str
    path: Path


class Backlog:
    """Every peer takes each snapshot, and holds it until the folder shows that the leader has."""

    def __init__(self, savedir: Path, config: CheckpointConfig, total_steps: int) -> None:
        #: Whether the folder may hold a snapshot that the evaluator has not seen.
        self.has_news = False
        self._savedir = savedir
        self._folder = savedir / "evaluations"
        self._interval = config.eval_interval or 0
        self._limit = config.eval_backlog
        self._total_steps = total_steps
        self._held: dict[Progress, bytes | memoryview] = {}
        self._taken = 0
        self._next_look = 0.0

    def look_again(self) -> None:
        self.has_news = bool(self._interval)

    def is_due(self, steps: int) -> bool:
        """True in an interval that this peer has just entered, by a join or a resume too."""
        return self._period(steps) > self._taken and steps < self._total_steps

    def pass_over(self, progress: Progress) -> bool:
        """Whether this interval has its snapshot already, and so is no longer due."""
        if is_covered := self._is_covered(progress):
            self._taken = self._period(progress.steps)
        return is_covered

    def hold(self, progress: Progress, snapshot: bytes | memoryview) -> None:
        self._taken = self._period(progress.steps)
        self._held[progress] = snapshot
        while len(self._held) > 1 and sum(map(len, self._held.values())) > MOST_HELD_BYTES:
            del self._held[next(iter(self._held))]

    def let_go(self) -> None:
        """For a follower's loop."""
        if self._held and time.monotonic() >= self._next_look:
            self._held = {at: each for at, each in self._held.items() if not self._is_covered(at)}
            self._held = dict(list(self._held.items())[-self._limit :])
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS

    def publish(self, save: Callable[[], None]) -> None:
        """For the leader. It saves first, so that no resume goes back behind an evaluation."""
        while self._held:
            progress = next(iter(self._held))
            snapshot = self._held.pop(progress)
            if self._is_covered(progress):
                continue
            if len(self.waiting(progress.run_id)) < self._limit:
                save()
                self._add(progress, snapshot)
            else:
                log.warning(
                    "Evaluation cannot keep up: eval_backlog=%d snapshots wait, so there will be "
                    "none for %s steps. Raise eval_interval, or lower eval_episodes.",
                    *(self._limit, f"{progress.steps:,}"),
                )

    def add_last(self) -> str | None:
        """Add a finished run's checkpoint, whatever waits. The run's id, if any is to be played."""
        latest = self._savedir / CHECKPOINT
        if not self._interval or (header := read_header(latest)) is None:
            return None
        progress = progress_of(header)
        if progress.steps < self._total_steps:
            return None
        if progress.steps not in self._known(progress.run_id):
            self._add(progress, latest.read_bytes())
        return progress.run_id if self.waiting(progress.run_id) else None

    def waiting(self, run_id: str) -> list[Waiting]:
        """Oldest first."""
        scored, found = self._scored(run_id), []
        for path in self._folder.glob("*.tar"):
            if (match := re.fullmatch(r"(\d+)-(.*)", path.stem)) and match[2] == run_id:
                if int(match[1]) in scored:  # its leader died before it could remove it
                    path.unlink(missing_ok=True)
                else:
                    found.append(Waiting(int(match[1]), run_id, path))
        return sorted(found)

    def remove(self, played: Waiting) -> None:
        played.path.unlink(missing_ok=True)

    def _add(self, progress: Progress, snapshot: bytes | memoryview) -> None:
        path = self._folder / f"{progress.steps}-{progress.run_id}.tar"
        try:
            self._folder.mkdir(exist_ok=True)
            write_fenced(path, snapshot, path.exists)
            self.has_news = True
        except OSError as error:
            log.warning("There will be no evaluation at %s steps: %s", f"{progress.steps:,}", error)

    def _period(self, steps: int) -> int:
        return self._interval and steps // self._interval

    def _is_covered(self, progress: Progress) -> bool:
        return self._period(progress.steps) in map(self._period, self._known(progress.run_id))

    def _known(self, run_id: str) -> set[int]:
        return {each.steps for each in self.waiting(run_id)} | self._scored(run_id)

    def _scored(self, run_id: str) -> set[int]:
        rows = read_evaluations(self._savedir)
        return {row["steps"] for row in rows if row.get("run_id", run_id) == run_id}
