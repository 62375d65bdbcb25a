"""Decides which checkpoints are written, and when."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from elasticrl.checkpoint.config import EVAL_RETURN, CheckpointConfig
from elasticrl.checkpoint.folder import history_files, read_header, write_fenced
from elasticrl.checkpoint.format import (
    Bookkeeping,
    Checkpoint,
    contents,
    progress_of,
    read_checkpoint,
    serialised,
)
from elasticrl.cluster import Accumulator, Progress
from elasticrl.errors import RunError, UserError, suggestion
from elasticrl.files import CHECKPOINT

log = logging.getLogger(__name__)

MOST_TIME_FOR_BEST_FILES = 0.02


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
        self._best_metrics = {
            "best_checkpoint.tar": config.best_metric,
            "best_msdrr_checkpoint.tar": "mean_square_discounted_running_reward",
        }
        self._bests = dict.fromkeys(self._best_metrics, -math.inf)
        self._next_best = 0.0
        self._warned = False

    def save_if_due(self) -> None:
        """A failure is reported and training goes on, since space may be freed in time."""
        is_due = time.monotonic() - self._last_attempt >= self._config.checkpoint_interval
        if is_due and self._accumulator.model_version():
            try:
                self._save()
            except OSError as error:
                log.error("%s Training goes on, and saving will be tried again.", self._why(error))
            self._last_attempt = time.monotonic()

    def save_last(self) -> None:
        try:
            self._save()
        except OSError as error:
            raise UserError(self._why(error)) from error

    def save_snapshot(self, path: Path) -> None:
        path.write_bytes(serialised(self._checkpoint()))

    def save_if_best(self, row: Mapping[str, Any], *, is_last: bool = False) -> None:
        """With a short log interval, some rows are passed over to keep the cost down."""
        began = time.monotonic()
        if began < self._next_best and not is_last:
            return
        self._warn_once_if_unknown(row)
        for name, metric in self._best_metrics.items():
            # An evaluation's score belongs to older weights than these.
            if metric != EVAL_RETURN and (score := row.get(f"global/{metric}")) is not None:
                self._save_if_better(name, score, self._checkpoint)
        self._next_best = began + (time.monotonic() - began) / MOST_TIME_FOR_BEST_FILES

    def save_if_best_evaluated(self, snapshot: Path, score: float) -> None:
        if self._config.best_metric == EVAL_RETURN:
            self._save_if_better("best_checkpoint.tar", score, lambda: read_checkpoint(snapshot))

    def _warn_once_if_unknown(self, row: Mapping[str, Any]) -> None:
        """Not an error, since a statistic from an environment's `info` may appear later."""
        metric = self._config.best_metric
        if not self._warned and metric != EVAL_RETURN and f"global/{metric}" not in row:
            names = [key.removeprefix("global/") for key in row if key.startswith("global/")]
            log.warning(
                "best_metric=%s is not a statistic so far.%s", metric, suggestion(metric, names)
            )
            self._warned = True

    def _save_if_better(self, name: str, score: float, make: Callable[[], Checkpoint]) -> None:
        """The record to beat is in the file itself, so it outlives restarts and leaders."""
        path, metric = self._savedir / name, self._best_metrics[name]

        def is_superseded() -> bool:
            header = read_header(path)
            record = header["learner_state"].get("best", {}) if header else {}
            return bool(record.get(metric, -math.inf) >= score)

        if score <= self._bests[name]:
            return
        self._bests[name] = score
        try:
            if not is_superseded():
                checkpoint = make()
                checkpoint["learner_state"]["best"] = {metric: score}
                write_fenced(path, serialised(checkpoint), is_superseded)
        except OSError as error:
            log.error("%s", self._why(error))

    def _save(self) -> None:
        progress, books = self._accumulator.progress(), self._replica.books
        if not progress.version or self._is_superseded():
            return
        history = history_files(self._savedir)
        keep = self._config.checkpoint_history_keep
        age = books.train_time - books.last_checkpoint_history
        history_is_due = keep and (not history or age >= self._config.checkpoint_history_interval)
        books.last_checkpoint = books.train_time
        if history_is_due:
            books.last_checkpoint_history = books.train_time

        data = serialised(self._checkpoint())
        if not write_fenced(self.latest, data, self._is_superseded):
            return
        log.info("Saved version %d (%d steps) to %s", progress.version, progress.steps, self.latest)
        if history_is_due:
            path = self._savedir / f"checkpoint_v{progress.version}.tar"
            write_fenced(path, data, path.exists)
            abandoned = self._savedir.glob("checkpoint_v*.tar.tmp.*")
            for old in (*history_files(self._savedir)[:-keep], *abandoned):
                old.unlink(missing_ok=True)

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

    def _checkpoint(self) -> Checkpoint:
        state = self._replica.learner_state(self._accumulator.progress())
        if not self._replica.is_finite():
            raise RunError(
                f"The weights are no longer finite, so {self.latest} was left as it was. "
                "Resume from it with a lower adam_learning_rate."
            )
        return contents(state, self._flags)

    def _why(self, error: OSError) -> str:
        return (
            f"Cannot write a checkpoint in {self._savedir}: {error.strerror or error}. "
            "Those already there are intact. Free some space, or choose another savedir."
        )
