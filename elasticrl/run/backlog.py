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

from elasticrl.errors import StorageError
from elasticrl.files import CHECKPOINT, Spool, entries, remove
from elasticrl.run.config import CheckpointConfig
from elasticrl.run.evaluations import read_evaluations
from elasticrl.run.fencing import write_fenced
from elasticrl.run.folder import saved_identity
from elasticrl.run.identity import Identity
from elasticrl.run.retrying import patiently
from elasticrl.run.writer import Writer

log = logging.getLogger(__name__)

MOST_HELD_BYTES = 256 << 20
SECONDS_BETWEEN_LOOKS = 2.0


class Waiting(NamedTuple):
    steps: int
    run_id: str
    line: str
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
        self._held: dict[Waiting, Spool] = {}
        self._unwritten: set[Waiting] = set()
        self._taken = 0
        self._next_look = 0.0

    # For the training loop, which leaves the storage to `writer`.

    def look_again(self) -> None:
        if self._interval:
            self.news.set()

    def is_due(self, steps: int) -> bool:
        """True in an interval that this peer has just entered, by a join or a resume too."""
        return self._period(steps) > self._taken and steps < self._total_steps

    def follow(self, run: Identity) -> None:
        """After this peer's line was discarded for `run`, which needs its own snapshots."""
        self._held = {k: v for k, v in self._held.items() if run.passed(k.run_id, k.line, k.steps)}
        self._taken = 0

    def hold(self, identity: Identity, snapshot: Spool) -> None:
        self._taken = self._period(identity.steps)
        self._held[self._place_of(identity)] = snapshot
        held = list(self._held.copy().items())
        while len(held) > self._limit or sum(len(each) for _, each in held[1:]) > MOST_HELD_BYTES:
            self._held.pop(held.pop(0)[0], None)

    def let_go(self, writer: Writer, scored_steps: Callable[[], int]) -> None:
        """As a follower. A leader on another disk can only say how far it has scored."""
        for held in self._held.copy():
            if self._period(held.steps) > self._period(scored_steps()):
                break
            self._held.pop(held, None)
        if self._held and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            writer.submit("snapshots", self._forget_covered)

    def publish(self, writer: Writer, save: Callable[[], None] = lambda: None) -> None:
        """As the leader. It saves first, since only what `checkpoint.tar` came through counts."""
        for held, snapshot in self._held.copy().items():
            self._held.pop(held, None)
            if len(self._unwritten) >= self._limit:
                self._warn_of_skipping(held)
                continue
            save()
            self._unwritten.add(held)
            writer.submit(f"the snapshot of {held.steps}", partial(self._add_new, held, snapshot))

    # These wait for the storage.

    def add_last(self) -> bool:
        """Add a finished run's checkpoint, whatever waits. Returns whether any is to be played."""
        run = saved_identity(self._savedir) if self._interval else None
        if run is None or run.steps < self._total_steps:
            return False
        if run.steps not in self._known():
            latest = self._savedir / CHECKPOINT
            self._add(self._place_of(run), patiently(latest.read_bytes, "read", latest))
        return bool(self.waiting())

    def waiting(self) -> list[Waiting]:
        """Oldest first."""
        return patiently(self._survey, "list", self._folder)[0]

    def _add_new(self, held: Waiting, snapshot: Spool) -> None:
        try:
            if self._period(held.steps) in map(self._period, self._known()):
                return
            if len(self.waiting()) < self._limit:
                self._add(held, snapshot)
            else:
                self._warn_of_skipping(held)
        except (OSError, StorageError) as error:
            log.warning("There will be no evaluation at %s steps: %s", f"{held.steps:,}", error)
        finally:
            self._unwritten.discard(held)

    def _add(self, held: Waiting, snapshot: Spool | bytes) -> None:
        write_fenced(held.path, snapshot, held.path.exists)
        self.news.set()

    def _forget_covered(self) -> None:
        with contextlib.suppress(OSError, StorageError):
            covered = set(map(self._period, self._known()))
            for held in self._held.copy():
                if self._period(held.steps) in covered:
                    self._held.pop(held, None)

    def _warn_of_skipping(self, held: Waiting) -> None:
        log.warning(
            "Evaluation cannot keep up: eval_backlog=%d snapshots wait, so there will be none for "
            "%s steps. Raise eval_interval, or lower eval_episodes.",
            *(self._limit, f"{held.steps:,}"),
        )

    def _period(self, steps: int) -> int:
        return self._interval and steps // self._interval

    def _place_of(self, state: Identity) -> Waiting:
        name = "-".join(filter(None, (str(state.steps), state.run_id, state.line)))
        return Waiting(state.steps, state.run_id, state.line, self._folder / f"{name}.tar")

    def _known(self) -> set[int]:
        waiting, scored = patiently(self._survey, "list", self._folder)
        return {each.steps for each in waiting} | scored

    def _survey(self) -> tuple[list[Waiting], set[int]]:
        """Files first and scores second, so that one that is just being recorded is in either."""
        files, waiting = entries(self._folder), []
        if (run := saved_identity(self._savedir)) is None:
            return [], set()
        scored = {row["steps"] for row in read_evaluations(self._savedir, run)}
        for path in files:
            match = re.fullmatch(r"(\d+)-(\w+)-?(\w*)\.tar", path.name)
            if match and run.passed(match[2], match[3], steps := int(match[1])):
                if steps in scored:
                    remove(path)
                else:
                    waiting.append(Waiting(steps, match[2], match[3], path))
        return sorted(waiting), scored
