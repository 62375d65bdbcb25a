"""Decides which checkpoints are written, and when."""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from elasticrl.checkpoint.best import BestFiles
from elasticrl.checkpoint.config import CheckpointConfig
from elasticrl.checkpoint.folder import history_files, read_header, why_unwritten, write_fenced
from elasticrl.checkpoint.format import (
    Bookkeeping,
    Checkpoint,
    contents,
    progress_of,
    serialised,
)
from elasticrl.cluster import Accumulator, Progress
from elasticrl.errors import RunError, UserError
from elasticrl.files import CHECKPOINT

log = logging.getLogger(__name__)


class Saveable(Protocol):
    books: Bookkeeping

    def learner_state(self, progress: Progress) -> dict[str, Any]: ...

    def is_finite(self) -> bool: ...


class Checkpointer:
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
        self._savedir = savedir
        self._localdir = localdir
        self._replica = replica
        self._accumulator = accumulator
        self._config = config
        self._flags = flags
        # A new run is saved after its first update, so that peers that start late can find it.
        self._last_attempt = time.monotonic() if self.latest.exists() else -math.inf
        self.best = BestFiles(savedir, config.best_metric)

    def save_if_due(self) -> None:
        is_due = time.monotonic() - self._last_attempt >= self._config.checkpoint_interval
        if is_due and self._accumulator.model_version():
            self.save()

    def save(self) -> None:
        """A failure is reported and training goes on, since space may be freed in time."""
        try:
            self._save()
        except OSError as error:
            why = why_unwritten(self._savedir, error)
            log.error("%s Training goes on, and saving will be tried again.", why)
        self._last_attempt = time.monotonic()

    def save_last(self, row: Mapping[str, Any]) -> bool:
        """Whether this peer was the one to write it."""
        try:
            is_written = self._save(row=dict(row))
        except OSError as error:
            raise UserError(why_unwritten(self._savedir, error)) from error
        self.best.offer(row, self._checkpoint, is_last=True)
        return is_written

    def save_if_best(self, row: Mapping[str, Any]) -> None:
        self.best.offer(row, self._checkpoint)

    def snapshot(self, row: Mapping[str, Any]) -> memoryview:
        """With the row of metrics that describes it, which its evaluation will complete."""
        return serialised(self._checkpoint(row=dict(row)))

    def _save(self, **more: Any) -> bool:
        progress, books = self._accumulator.progress(), self._replica.books
        if not progress.version or self._is_superseded():
            return False
        history = history_files(self._savedir)
        keep = self._config.checkpoint_history_keep
        age = books.train_time - books.last_checkpoint_history
        history_is_due = keep and (not history or age >= self._config.checkpoint_history_interval)
        books.last_checkpoint = books.train_time
        if history_is_due:
            books.last_checkpoint_history = books.train_time

        data = serialised(self._checkpoint(**more))
        if not write_fenced(self.latest, data, self._is_superseded):
            return False
        log.info("Saved version %d (%d steps) to %s", progress.version, progress.steps, self.latest)
        if history_is_due:
            path = self._savedir / f"checkpoint_v{progress.version}.tar"
            write_fenced(path, data, path.exists)
            abandoned = self._savedir.glob("checkpoint_v*.tar.tmp.*")
            for old in (*history_files(self._savedir)[:-keep], *abandoned):
                old.unlink(missing_ok=True)
        return True

    def _is_superseded(self) -> bool:
        if (header := read_header(self.latest)) is None:
            return False
        own, saved = self._accumulator.progress(), progress_of(header)
        if saved.run_id != own.run_id and saved.steps:
            refuge = self._localdir / CHECKPOINT
            write_fenced(refuge, serialised(self._checkpoint()), lambda: False)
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
