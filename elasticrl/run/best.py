"""Keeps the checkpoints with the highest scores."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from elasticrl.errors import StorageError, suggestion
from elasticrl.run.config import EVAL_RETURN
from elasticrl.run.fencing import write_fenced
from elasticrl.run.folder import read_header, saved_identity, why_unwritten
from elasticrl.run.format import Checkpoint, read_file
from elasticrl.run.identity import Identity, identity_of
from elasticrl.run.saving import Copy

log = logging.getLogger(__name__)

BEST = "best_checkpoint.tar"
MOST_TIME_FOR_BEST_FILES = 0.02
_OF_LEARNED_REWARDS = "mean_square_discounted_running_reward"
#: Beside the task's own settings, these change what that statistic measures.
_SHAPING_KEYS = ("discounting", "reward_scale", "addons")


class BestFiles:
    """The record to beat is in each file itself, so it outlives restarts and leaders."""

    def __init__(self, savedir: Path, metric: str) -> None:
        self._savedir = savedir
        self._metrics = {BEST: metric, "best_msdrr_checkpoint.tar": _OF_LEARNED_REWARDS}
        self._next_offer = 0.0
        self._warned = False
        self.forget()

    def forget(self) -> None:
        """Ask the files again, since the records in memory may be another line's."""
        self._bests = dict.fromkeys(self._metrics, -math.inf)

    def belongs(self, run: Identity, name: str, header: Checkpoint) -> bool:
        """Whether a file is of the run's line; and if it has a record, of the run's measure."""
        if not run.is_in_line_with(theirs := identity_of(header)):
            return False
        if (metric := self._metrics.get(name)) is None:
            return True
        keys = _SHAPING_KEYS if metric == _OF_LEARNED_REWARDS else ()
        since = run.changes[len(theirs.changes) :]
        is_alike = not any(change.of_the_task or change.key in keys for change in since)
        return is_alike and metric in header["learner_state"].get("best", {})

    def offer(
        self, row: Mapping[str, Any], make: Callable[[], Checkpoint], *, is_last: bool = False
    ) -> dict[str, Copy]:
        """What to `write`, by name. With a short log interval, some rows are passed over."""
        began = time.monotonic()
        if began < self._next_offer and not is_last:
            return {}
        self._warn_once_if_unknown(row)
        copies = {
            name: self._take(name, score, make())
            for name, metric in self._metrics.items()
            if (score := row.get(f"global/{metric}")) is not None and score > self._bests[name]
        }
        self._next_offer = began + (time.monotonic() - began) / MOST_TIME_FOR_BEST_FILES
        return copies

    def offer_evaluated(self, snapshot: Path, score: float) -> None:
        """Not for the training loop, since it waits for the storage."""
        if self._metrics[BEST] == EVAL_RETURN and score > self._bests[BEST]:
            self.write(BEST, self._take(BEST, score, read_file(snapshot)))

    def write(self, name: str, copy: Copy) -> None:
        """Only if `checkpoint.tar` has come through that state, so that no kill can orphan it."""
        path, metric = self._savedir / name, self._metrics[name]

        def is_superseded() -> bool:
            run = saved_identity(self._savedir)
            if not (run and run.includes(copy.identity) and self.belongs(run, name, copy.header)):
                self._bests[name] = -math.inf
                return True
            if not ((header := read_header(path)) and self.belongs(run, name, header)):
                return False
            record = header["learner_state"]["best"][metric]
            self._bests[name] = max(self._bests[name], record)
            return bool(record >= copy.header["learner_state"]["best"][metric])

        try:
            if not is_superseded():
                write_fenced(path, copy.data, is_superseded)
        except (OSError, StorageError) as error:
            self._bests[name] = -math.inf
            log.error("%s", why_unwritten(self._savedir, error))

    def _warn_once_if_unknown(self, row: Mapping[str, Any]) -> None:
        """Not an error, since a statistic from an environment's `info` may appear later."""
        metric = self._metrics[BEST]
        if not self._warned and metric != EVAL_RETURN and f"global/{metric}" not in row:
            names = [key.removeprefix("global/") for key in row if key.startswith("global/")]
            log.warning(
                "best_metric=%s is not a statistic so far.%s", metric, suggestion(metric, names)
            )
            self._warned = True

    def _take(self, name: str, score: float, checkpoint: Checkpoint) -> Copy:
        self._bests[name] = score
        checkpoint["learner_state"]["best"] = {self._metrics[name]: score}
        return Copy(checkpoint)
