"""Keeps the checkpoints with the highest scores."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from elasticrl.checkpoint.config import EVAL_RETURN
from elasticrl.checkpoint.fencing import write_fenced
from elasticrl.checkpoint.folder import read_header, why_unwritten
from elasticrl.checkpoint.format import Checkpoint, read_checkpoint, serialised
from elasticrl.checkpoint.writer import Writer
from elasticrl.errors import StorageError, suggestion
from elasticrl.files import Spool

log = logging.getLogger(__name__)

BEST = "best_checkpoint.tar"
MOST_TIME_FOR_BEST_FILES = 0.02


class BestFiles:
    """The record to beat is in each file itself, so it outlives restarts and leaders."""

    def __init__(self, savedir: Path, metric: str) -> None:
        self._savedir = savedir
        self._metrics = {
            BEST: metric,
            "best_msdrr_checkpoint.tar": "mean_square_discounted_running_reward",
        }
        self._bests = dict.fromkeys(self._metrics, -math.inf)
        self._next_offer = 0.0
        self._warned = False

    def offer(
        self,
        row: Mapping[str, Any],
        make: Callable[[], Checkpoint],
        writer: Writer,
        *,
        is_last: bool = False,
    ) -> None:
        """With a short log interval, some rows are passed over to keep the cost down."""
        began = time.monotonic()
        if began < self._next_offer and not is_last:
            return
        self._warn_once_if_unknown(row)
        for name, metric in self._metrics.items():
            if (score := row.get(f"global/{metric}")) is not None and score > self._bests[name]:
                writer.submit(
                    name, partial(self._write, name, score, self._take(name, score, make()))
                )
        self._next_offer = began + (time.monotonic() - began) / MOST_TIME_FOR_BEST_FILES

    def offer_evaluated(self, snapshot: Path, score: float) -> None:
        """Not for the training loop, since it waits for the storage."""
        if self._metrics[BEST] == EVAL_RETURN and score > self._bests[BEST]:
            self._write(BEST, score, self._take(BEST, score, read_checkpoint(snapshot)))

    def _warn_once_if_unknown(self, row: Mapping[str, Any]) -> None:
        """Not an error, since a statistic from an environment's `info` may appear later."""
        metric = self._metrics[BEST]
        if not self._warned and metric != EVAL_RETURN and f"global/{metric}" not in row:
            names = [key.removeprefix("global/") for key in row if key.startswith("global/")]
            log.warning(
                "best_metric=%s is not a statistic so far.%s", metric, suggestion(metric, names)
            )
            self._warned = True

    def _take(self, name: str, score: float, checkpoint: Checkpoint) -> Spool:
        self._bests[name] = score
        checkpoint["learner_state"]["best"] = {self._metrics[name]: score}
        return serialised(checkpoint)

    def _write(self, name: str, score: float, data: Spool) -> None:
        path = self._savedir / name

        def is_superseded() -> bool:
            header = read_header(path)
            records = header["learner_state"].get("best", {}) if header else {}
            record = records.get(self._metrics[name], -math.inf)
            self._bests[name] = max(self._bests[name], record)
            return bool(record >= score)

        try:
            if not is_superseded():
                write_fenced(path, data, is_superseded)
        except (OSError, StorageError) as error:
            self._bests[name] = -math.inf
            log.error("%s", why_unwritten(self._savedir, error))
