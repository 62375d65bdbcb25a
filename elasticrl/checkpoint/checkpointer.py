"""Decides which checkpoints are written, and when."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from elasticrl.checkpoint.best import BestFiles
from elasticrl.checkpoint.config import CheckpointConfig
from elasticrl.checkpoint.fencing import write_fenced
from elasticrl.checkpoint.folder import history_files, prune_history, read_header, why_unwritten
from elasticrl.checkpoint.format import Bookkeeping, Checkpoint, contents, progress_of, serialised
from elasticrl.checkpoint.writer import Writer
from elasticrl.cluster import Accumulator, Progress
from elasticrl.errors import RunError, StorageError, UserError
from elasticrl.files import CHECKPOINT, Spool

log = logging.getLogger(__name__)

LONGEST_WAIT_AFTER_FAILURE = 30.0


class Copy(NamedTuple):
    """A state on its way to `checkpoint.tar`."""

    progress: Progress
    data: Spool
    is_for_history: bool


class Saveable(Protocol):
    books: Bookkeeping

    def learner_state(self, progress: Progress) -> dict[str, Any]: ...

    def is_finite(self) -> bool: ...


class Checkpointer:
    """The loop pays for a copy of the state, and `writer` for the rest."""

    def __init__(
        self,
        savedir: Path,
        localdir: Path,
        replica: Saveable,
        accumulator: Accumulator,
        config: CheckpointConfig,
        flags: dict[str, Any],
    ) -> None:
        self.latest = savedir / CHECKPOINT
        self.writer = Writer()
        self.best = BestFiles(savedir, config.best_metric)
        self._savedir = savedir
        self._localdir = localdir
        self._replica = replica
        self._accumulator = accumulator
        self._config = config
        self._flags = flags
        # A new run is saved after its first update, so that peers that start late can find it.
        self._due_at = -math.inf
        if read_header(self.latest):
            self._due_at = time.monotonic() + config.checkpoint_interval
        self._saved: Progress | None = None
        self._is_leaving = threading.Event()

    def save_soon(self) -> None:
        """What was saved has gone. Any thread may call this."""
        self._due_at, self._saved = -math.inf, None

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due_at and not self.writer.has(CHECKPOINT):
            self.save()

    def save(self) -> None:
        progress = self._accumulator.progress()
        if progress.version and progress != self._saved:
            self._due_at = time.monotonic() + self._config.checkpoint_interval
            self._saved = progress
            self.writer.submit(CHECKPOINT, partial(self._write_or_report, self._copy()))

    def save_last(self, row: Mapping[str, Any]) -> bool:
        """Whether this peer was the one to write it. It waits for no write that is under way."""
        if not self._accumulator.model_version():
            return False
        copy = self._copy(row=dict(row))
        self._is_leaving.set()
        try:
            is_written = self._write(copy)
        except OSError as error:
            raise UserError(why_unwritten(self._savedir, error)) from error
        self.best.offer(row, self._checkpoint, self.writer, is_last=True)
        return is_written

    def save_if_best(self, row: Mapping[str, Any]) -> None:
        self.best.offer(row, self._checkpoint, self.writer)

    def snapshot(self, row: Mapping[str, Any]) -> Spool:
        """With the row of metrics that describes it, which its evaluation will complete."""
        return serialised(self._checkpoint(row=dict(row)))

    def close(self) -> None:
        self.writer.drain()

    def _copy(self, **more: Any) -> Copy:
        books = self._replica.books
        age = books.train_time - books.last_checkpoint_history
        books.last_checkpoint = books.train_time
        if is_for_history := age >= self._config.checkpoint_history_interval:
            books.last_checkpoint_history = books.train_time
        data = serialised(self._checkpoint(**more))
        return Copy(self._accumulator.progress(), data, is_for_history)

    def _write_or_report(self, copy: Copy) -> None:
        """Training goes on, since space may be freed and a server may come back."""
        try:
            if not self._is_leaving.is_set():
                self._write(copy, self._is_leaving)
        except (OSError, StorageError) as error:
            why = why_unwritten(self._savedir, error)
            log.error("%s Training goes on, and saving will be tried again.", why)
            wait = min(self._config.checkpoint_interval, LONGEST_WAIT_AFTER_FAILURE)
            self._due_at, self._saved = time.monotonic() + wait, None

    def _write(self, copy: Copy, abandoned: threading.Event | None = None) -> bool:
        is_superseded, progress = partial(self._is_superseded, copy), copy.progress
        if is_superseded() or not write_fenced(self.latest, copy.data, is_superseded, abandoned):
            return False
        log.info("Saved version %d (%d steps) to %s", progress.version, progress.steps, self.latest)
        keep = self._config.checkpoint_history_keep
        if keep and (copy.is_for_history or not history_files(self._savedir)):
            path = self._savedir / f"checkpoint_v{progress.version}.tar"
            write_fenced(path, copy.data, path.exists)
            prune_history(self._savedir, keep)
        return True

    def _is_superseded(self, copy: Copy) -> bool:
        if (header := read_header(self.latest)) is None:
            return False
        own, saved = copy.progress, progress_of(header)
        if saved.run_id != own.run_id and saved.steps:
            refuge = self._localdir / CHECKPOINT
            write_fenced(refuge, copy.data, lambda: False)
            raise UserError(
                f"Another run is saving to {self._savedir}, so this one was saved to {refuge}. "
                "Give each run its own savedir or group, or join them with connect=HOST:PORT."
            )
        return (saved.steps, saved.version) >= (own.steps, own.version)

    def _checkpoint(self, **more: Any) -> Checkpoint:
        state = self._replica.learner_state(self._accumulator.progress())
        if not self._replica.is_finite():
            raise RunError(
                f"The weights are no longer finite, so {self.latest} was left as it was. "
                "Resume from it with a lower adam_learning_rate."
            )
        return contents(state | more, self._flags)
