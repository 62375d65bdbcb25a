"""Scores a snapshot of the weights now and then, in a process beside training."""

import json
import logging
import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path

import cloudpickle

from elasticrl.checkpoint.checkpointer import Checkpointer
from elasticrl.config import Config
from elasticrl.errors import UserError
from elasticrl.evaluation import standard_error
from elasticrl.reporting.files import EVALUATIONS, LineFile
from elasticrl.signals import dying_with_this_process

log = logging.getLogger(__name__)


class Evaluator:
    """One evaluation runs at a time, so a slow one delays the next and never training."""

    def __init__(
        self, checkpointer: Checkpointer, folder: Path, config: Config, device: str
    ) -> None:
        self._checkpointer = checkpointer
        self._config = config
        self._snapshot, self._answer, self._errors = (
            folder / f"evaluating.{suffix}" for suffix in ("tar", "json", "log")
        )
        self._record = LineFile(folder / EVALUATIONS)
        try:
            given = dict(config.given) if config.eval_interval else {}
            job = self._snapshot, self._answer, config.eval_episodes, device, given
            self._job = cloudpickle.dumps(job)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"eval_interval must send the environment and the model's class to another "
                f"process, and cannot: {error}."
            ) from error
        self._steps: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def start_if_due(self, trained_steps: int) -> None:
        interval = self._config.eval_interval
        if self._steps is None:
            self._steps = trained_steps
        if not interval or self._process or trained_steps // interval == self._steps // interval:
            return
        self._steps = trained_steps
        try:
            self._checkpointer.save_snapshot(self._snapshot)
            with self._errors.open("wb") as errors:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "elasticrl.training.evaluation_worker"],
                    stdin=subprocess.PIPE,
                    stdout=errors,
                    stderr=errors,
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,
                    preexec_fn=dying_with_this_process(),
                )
            assert self._process.stdin
            with self._process.stdin as pipe:
                pipe.write(self._job)
        except OSError as error:
            log.warning("Cannot start an evaluation, and training goes on: %s", error)

    def collect(self) -> list[float]:
        """The returns of an evaluation that has just finished, which may earn the best file."""
        if self._process is None or self._process.poll() is None:
            return []
        try:
            returns: list[float] = json.loads(self._answer.read_text())
        except (OSError, ValueError):
            cause = self._errors.read_text(errors="replace")[-500:].strip()
            log.warning("An evaluation failed, and training goes on: %s", cause)
            return []
        else:
            score = statistics.fmean(returns)
            row = {"steps": self._steps, "episodes": len(returns), "mean_return": score}
            self._record.append(json.dumps(row | {"stderr": standard_error(returns)}))
            log.info("Evaluation at %s steps: mean return %.4g", f"{self._steps:,}", score)
            self._checkpointer.save_if_best_evaluated(self._snapshot, score)
            return returns
        finally:
            self.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            for path in (self._snapshot, self._answer, self._errors):
                path.unlink(missing_ok=True)
