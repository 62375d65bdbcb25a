"""Keeps the checkpoints with the highest scores."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from elasticrl.checkpoint.config import EVAL_RETURN
from elasticrl.checkpoint.folder import read_header, why_unwritten, write_fenced
from elasticrl.checkpoint.format import Checkpoint, read_checkpoint, serialised
from elasticrl.errors import suggestion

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
        self, row: Mapping[str, Any], make: Callable[[], Checkpoint], *, is_last: bool = False
    ) -> None:
        """With a short log interval, some rows are passed over to keep the cost down."""
        began = time.monotonic()
        if began < self._next_offer and not is_last:
            return
        self._warn_once_if_unknown(row)
        for name, metric in self._metrics.items():
            if (score := row.get(f"global/{metric}")) is not None:
                self._save_if_better(name, score, make)
        self._next_offer = began + (time.monotonic() - began) / MOST_TIME_FOR_BEST_FILES

    def offer_evaluated(self, snapshot: Path, score: float) -> None:
        if self._metrics[BEST] == EVAL_RETURN:
            self._save_if_better(BEST, score, lambda: read_checkpoint(snapshot))

    def _warn_once_if_unknown(self, row: Mapping[str, Any]) -> None:
        """Not an error, since a statistic from an environment's `info` may appear later."""
        metric = self._metrics[BEST]
        if not self._warned and metric != EVAL_RETURN and f"global/{metric}" not in row:
            names = [key.removeprefix("global/") for key in row if key.startswith("global/")]
            log.warning(
                "best_metric=%s is not a statistic so far.%s", metric, suggestion(metric, names)
            )
            self._warned = True

    def _save_if_better(self, name: str, score: float, make: Callable[[], Checkpoint]) -> None:
        path, metric = self._savedir / name, self._metrics[name]

        def is_superseded() -> bool:
            header = read_header(path)
            record = header["learner_state"].get("best", {}) if header else {}
            return bool(record.get(metric, -math.inf) >= score)

        if score <= self._bests[name]:
            return
        try:
            if not is_superseded():
                checkpoint = make()
                checkpoint["learner_state"]["best"] = {metric: score}
                write_fenced(path, serialised(checkpoint), is_superseded)
            self._bests[name] = score
        except OSError as error:
            log.error("%s", why_unwritten(self._savedir, error))
