"""Takes a snapshot for each `eval_interval`, and keeps those that wait to be played."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from elasticrl.checkpoint.config import CheckpointConfig
from elasticrl.checkpoint.fencing import write_fenced
from elasticrl.checkpoint.folder import read_header
from elasticrl.checkpoint.format import progress_of
from elasticrl.checkpoint.retrying import patiently
from elasticrl.checkpoint.writer import Writer
from elasticrl.cluster import Progress
from elasticrl.errors import StorageError
from elasticrl.files import CHECKPOINT, Spool, entries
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
        #: Set when the folder has a new snapshot.
        self.news = threading.Event()
        self._savedir = savedir
        self._folder = savedir / "evaluations"
        self._interval = config.eval_interval or 0
        self._limit = config.eval_backlog
        self._total_steps = total_steps
        self._held: dict[Progress, Spool] = {}
        self._unwritten: set[Progress] = set()
        self._taken = 0
        self._next_look = 0.0

    # For the training loop, which leaves the storage to `writer`.

    def look_again(self) -> None:
        if self._interval:
            self.news.set()

    def is_due(self, steps: int) -> bool:
        """True in an interval that this peer has just entered, by a join or a resume too."""
        return self._period(steps) > self._taken and steps < self._total_steps

    def hold(self, progress: Progress, snapshot: Spool) -> None:
        self._taken = self._period(progress.steps)
        self._held[progress] = snapshot
        held = list(self._held.copy().items())
        while len(held) > self._limit or sum(len(each) for _, each in held[1:]) > MOST_HELD_BYTES:
            self._held.pop(held.pop(0)[0], None)

    def let_go(self, writer: Writer, scored_steps: Callable[[], int]) -> None:
        """As a follower. A leader on another disk can only say how far it has scored."""
        for progress in self._held.copy():
            if self._period(progress.steps) > self._period(scored_steps()):
                break
            self._held.pop(progress, None)
        if self._held and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            writer.submit("snapshots", self._forget_covered)

    def publish(self, writer: Writer, save: Callable[[], None] = lambda: None) -> None:
        """As the leader. It saves first, so that no resume goes back behind an evaluation."""
        for progress, snapshot in self._held.copy().items():
            self._held.pop(progress, None)
            if len(self._unwritten) >= self._limit:
                self._warn_of_skipping(progress)
                continue
            save()
            self._unwritten.add(progress)
            writer.submit(
                f"the snapshot of {progress.steps}", partial(self._add_new, progress, snapshot)
            )

    # These wait for the storage.

    def add_last(self) -> str | None:
        """Add a finished run's checkpoint, whatever waits. The run's id, if any is to be played."""
        latest = self._savedir / CHECKPOINT
        if not self._interval or (header := read_header(latest)) is None:
            return None
        progress = progress_of(header)
        if progress.steps < self._total_steps:
            return None
        if progress.steps not in self._known(progress.run_id):
            self._add(progress, patiently(latest.read_bytes, f"read {latest}"))
        return progress.run_id if self.waiting(progress.run_id) else None

    def waiting(self, run_id: str) -> list[Waiting]:
        """Oldest first."""
        return patiently(partial(self._survey, run_id), f"list {self._folder}")[0]

    def _add_new(self, progress: Progress, snapshot: Spool) -> None:
        try:
            if self._is_covered(progress):
                return
            if len(self.waiting(progress.run_id)) < self._limit:
                self._add(progress, snapshot)
            else:
                self._warn_of_skipping(progress)
        except (OSError, StorageError) as error:
            log.warning("There will be no evaluation at %s steps: %s", f"{progress.steps:,}", error)
        finally:
            self._unwritten.discard(progress)

    def _add(self, progress: Progress, snapshot: Spool | bytes) -> None:
        path = self._folder / f"{progress.steps}-{progress.run_id}.tar"
        write_fenced(path, snapshot, path.exists)
        self.news.set()

    def _forget_covered(self) -> None:
        with contextlib.suppress(OSError, StorageError):
            for progress in filter(self._is_covered, self._held.copy()):
                self._held.pop(progress, None)

    def _warn_of_skipping(self, progress: Progress) -> None:
        log.warning(
            "Evaluation cannot keep up: eval_backlog=%d snapshots wait, so there will be none for "
            "%s steps. Raise eval_interval, or lower eval_episodes.",
            *(self._limit, f"{progress.steps:,}"),
        )

    def _period(self, steps: int) -> int:
        return self._interval and steps // self._interval

    def _is_covered(self, progress: Progress) -> bool:
        return self._period(progress.steps) in map(self._period, self._known(progress.run_id))

    def _known(self, run_id: str) -> set[int]:
        waiting, scored = patiently(partial(self._survey, run_id), f"list {self._folder}")
        return {each.steps for each in waiting} | scored

    def _survey(self, run_id: str) -> tuple[list[Waiting], set[int]]:
        """Files first and scores second, so that one that is just being recorded is in either."""
        files, waiting = entries(self._folder), []
        rows = read_evaluations(self._savedir)
        scored = {row["steps"] for row in rows if row.get("run_id", run_id) == run_id}
        for path in files:
            if match := re.fullmatch(rf"(\d+)-{re.escape(run_id)}\.tar", path.name):
                if int(match[1]) in scored:
                    path.unlink(missing_ok=True)
                else:
                    waiting.append(Waiting(int(match[1]), run_id, path))
        return sorted(waiting), scored
