"""Scores the snapshots that wait in a run's folder, in a process beside training.

A snapshot stays there until its score is recorded, so the next leader takes over where one died.
"""

import json
import logging
import pickle
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cloudpickle
import numpy as np

from elasticrl.checkpoint.best import BestFiles
from elasticrl.config import Config
from elasticrl.errors import RunError, UserError
from elasticrl.evaluation import standard_error
from elasticrl.reporting.files import EVALUATIONS, LineFile
from elasticrl.reporting.sink import EVALUATED, Sink
from elasticrl.signals import StopRequest
from elasticrl.training.backlog import Backlog, Waiting
from elasticrl.training.evaluation_worker import EvaluationWorker

log = logging.getLogger(__name__)

MOST_ATTEMPTS = 2
SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_BETWEEN_REMINDERS = 60.0


class Evaluator:
    """One evaluation runs at a time, so a slow one delays the next and never training."""

    def __init__(
        self, backlog: Backlog, best: BestFiles, sinks: Sequence[Sink], config: Config, device: str
    ) -> None:
        self._backlog = backlog
        self._best = best
        self._sinks = sinks
        self._config = config
        self._record = LineFile(Path(config.localdir, EVALUATIONS))
        try:
            given = dict(config.given) if config.eval_interval else {}
            self._setup = cloudpickle.dumps((config.eval_episodes, device, given))
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"eval_interval must send the environment and the model's class to another "
                f"process, and cannot: {error}."
            ) from error
        self._worker: EvaluationWorker | None = None
        self._playing: Waiting | None = None
        self._seed = 0
        self._failures: Counter[Waiting] = Counter()
        self._next_look = 0.0

    def attend(self, run_id: str) -> None:
        """For the leader's loop."""
        if (self._playing or self._backlog.has_news) and time.monotonic() >= self._next_look:
            self._advance(run_id, 0.0)
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS

    def finish(self, run_id: str, stop: StopRequest) -> bool:
        """Play all that wait. False if it was told to stop first."""
        reminded = -SECONDS_BETWEEN_REMINDERS
        self._advance(run_id, 0.0)
        while self._playing and not stop:
            if time.monotonic() - reminded >= SECONDS_BETWEEN_REMINDERS:
                reminded, left = time.monotonic(), len(self._backlog.waiting(run_id))
                log.info("Training has ended. Waiting for %d more evaluation(s).", left)
            self._advance(run_id, SECONDS_BETWEEN_LOOKS)
        return not self._playing

    def close(self) -> None:
        """What was being played goes on waiting."""
        worker, self._worker, self._playing = self._worker, None, None
        if worker:
            worker.close()

    def _advance(self, run_id: str, timeout: float) -> None:
        try:
            if self._playing and self._worker:
                if (answer := self._worker.answer(timeout)) is None:
                    return
                self._record_once(self._playing, answer)
        except (RunError, OSError) as error:
            self._fail(error)
        self._playing = None
        try:
            self._start_next(run_id)
        except OSError as error:
            self.close()
            log.warning("Cannot start an evaluation, and training goes on: %s", error)

    def _start_next(self, run_id: str) -> None:
        self._backlog.has_news = False
        waiting = self._backlog.waiting(run_id)
        if not (hopeful := [each for each in waiting if self._failures[each] < MOST_ATTEMPTS]):
            self.close()
            return
        self._playing, seed = hopeful[0], self._config.seed
        entropy = None if seed is None else [seed, self._playing.steps]
        self._seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        self._worker = self._worker or EvaluationWorker(
            self._setup, self._record.path.with_name("evaluating.log")
        )
        self._worker.start(self._playing.path, self._seed)

    def _record_once(self, played: Waiting, answer: dict) -> None:
        if played not in self._backlog.waiting(played.run_id):
            return  # another leader has, while this one was away
        returns = answer["returns"]
        score = statistics.fmean(returns)
        self._best.offer_evaluated(played.path, score)
        record = {
            "steps": played.steps,
            "episodes": len(returns),
            "mean_return": score,
            "stderr": standard_error(returns),
            "seed": self._seed,
            "run_id": played.run_id,
            "time": time.time(),
        }
        if not self._record.append(json.dumps(record)):
            raise RunError("its score cannot be written")
        self._backlog.remove(played)
        log.info("Evaluation at %s steps: mean return %.4g", f"{played.steps:,}", score)
        for sink in self._sinks if answer["row"] else ():
            sink.evaluated(answer["row"] | {EVALUATED: score, "evaluation": True})

    def _fail(self, error: Exception) -> None:
        played = self._playing
        self.close()
        if played and played.path.exists():
            self._failures[played] += 1
            is_last = self._failures[played] >= MOST_ATTEMPTS
            outlook = "waits for the next leader" if is_last else "is tried again"
            log.warning(
                "The evaluation at %s steps failed, and %s: %s", f"{played.steps:,}", outlook, error
            )
