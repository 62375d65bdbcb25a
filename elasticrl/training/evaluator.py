"""Runs `elasticrl eval` on a snapshot of the weights now and then, beside training."""

import json
import logging
import subprocess
import sys
from pathlib import Path

from elasticrl.signals import dying_with_this_process
from elasticrl.training.archivist import Archivist
from elasticrl.training.config import CheckpointConfig

log = logging.getLogger(__name__)


class Evaluator:
    """One evaluation runs at a time, so a slow one delays the next and never training."""

    def __init__(
        self, archivist: Archivist, folder: Path, config: CheckpointConfig, device: str
    ) -> None:
        self._device = device
        self._archivist = archivist
        self._config = config
        self._snapshot, self._answer, self._errors = (
            folder / f"evaluating.{suffix}" for suffix in ("tar", "json", "log")
        )
        self._steps: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def start_if_due(self, trained_steps: int) -> None:
        interval = self._config.eval_interval
        if self._steps is None:
            self._steps = trained_steps
        if not interval or self._process or trained_steps // interval == self._steps // interval:
            return
        self._steps = trained_steps
        command = [sys.executable, "-m", "elasticrl", "eval", str(self._snapshot), "--json"]
        try:
            self._archivist.save_snapshot(self._snapshot)
            with self._answer.open("wb") as answer, self._errors.open("wb") as errors:
                self._process = subprocess.Popen(
                    [
                        *command,
                        "--episodes",
                        str(self._config.eval_episodes),
                        f"device={self._device}",
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=answer,
                    stderr=errors,
                    start_new_session=True,
                    preexec_fn=dying_with_this_process(),
                )
        except OSError as error:
            log.warning("Cannot start an evaluation, and training goes on: %s", error)

    def collect(self) -> list[float]:
        """The returns of an evaluation that has just finished, which may earn the best file."""
        if self._process is None or self._process.poll() is None:
            return []
        try:
            summary = json.loads(self._answer.read_text().splitlines()[-1])
        except (OSError, IndexError, ValueError):
            cause = self._errors.read_text(errors="replace")[-500:].strip()
            log.warning("An evaluation failed, and training goes on: %s", cause)
            return []
        else:
            score = summary["mean_return"]
            log.info("Evaluation at %s steps: mean return %.4g", f"{self._steps:,}", score)
            self._archivist.save_if_best_evaluated(self._snapshot, score)
            return list(summary["returns"])
        finally:
            self.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            for path in (self._snapshot, self._answer, self._errors):
                path.unlink(missing_ok=True)
