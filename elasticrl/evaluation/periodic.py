"""Scores the snapshots that wait in a run's folder, in a process beside training.

A snapshot stays there until its score is recorded, so the next leader takes over where one died.
"""

import json
import logging
import math
import pickle
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import cloudpickle
import numpy as np

from elasticrl.config import Config
from elasticrl.errors import RunError, UserError
from elasticrl.evaluation.episodes import standard_error
from elasticrl.evaluation.worker import EvaluationWorker
from elasticrl.reporting.sink import EVALUATED, Row, Sink
from elasticrl.reporting.sinks.files import LineFile
from elasticrl.reporting.sinks.run_directory import RunDirectory
from elasticrl.run.backlog import Backlog, Waiting
from elasticrl.run.best import BestFiles
from elasticrl.signals import StopRequest

log = logging.getLogger(__name__)

MOST_ATTEMPTS = 2
SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_BETWEEN_REMINDERS = 60.0


class Evaluator:
    """A thread plays one at a time, so a slow one delays the next and never training."""

    def __init__(
        self,
        backlog: Backlog,
        best: BestFiles,
        directory: RunDirectory,
        sinks: Sequence[Sink],
        config: Config,
        specs: Mapping[str, Any],
    ) -> None:
        self._backlog = backlog
        self._best = best
        self._directory = directory
        self._sinks = sinks
        self._config = config
        self._record = LineFile(directory.evaluations)
        try:
            given = dict(config.given) if config.eval_interval else {}
            options = {"given": given, "vouched": config.to_flags()}
            self._setup = cloudpickle.dumps(
                (config.eval_episodes, config.eval_device, options, dict(specs))
            )
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"eval_interval must send the environment and the model's class to another "
                f"process, and cannot: {error}."
            ) from error
        self._thread: threading.Thread | None = None
        self._dismissed = threading.Event()
        self._failures: Counter[Waiting] = Counter()
        self._rows: deque[Row] = deque()
        #: Of the last snapshot that this peer has scored.
        self.scored_steps = 0

    def attend(self) -> None:
        """For the leader's loop."""
        if self._backlog.news.is_set() and not self._is_busy():
            self._backlog.news.clear()
            self._dismissed = threading.Event()
            self._thread = threading.Thread(target=self._run, args=(self._dismissed,), daemon=True)
            self._thread.start()
        self._hand_over_rows()

    def finish(self, stop: StopRequest) -> bool:
        """Play all that wait. False if it was told to stop first."""
        reminded = -math.inf
        self._backlog.news.set()
        while (self._backlog.news.is_set() or self._is_busy()) and not stop:
            if time.monotonic() - reminded >= SECONDS_BETWEEN_REMINDERS:
                reminded, left = time.monotonic(), len(self._backlog.waiting())
                log.info("Training has ended. Waiting for %d more evaluation(s).", left)
            self.attend()
            time.sleep(SECONDS_BETWEEN_LOOKS / 4)
        self.close()
        return not (stop and self._backlog.waiting())

    def dismiss(self) -> None:
        """What is being played goes on waiting."""
        self._dismissed.set()

    def close(self) -> None:
        self.dismiss()
        if self._thread:
            self._thread.join(SECONDS_BETWEEN_REMINDERS)
        self._hand_over_rows()

    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _hand_over_rows(self) -> None:
        while self._rows:
            row = self._rows.popleft()
            for sink in self._sinks:
                sink.evaluated(row)

    def _run(self, dismissed: threading.Event) -> None:
        with ExitStack() as stack:
            worker = None
            while not dismissed.is_set() and (snapshot := self._next()):
                try:
                    output = self._directory.localdir / "evaluating.log"
                    worker = worker or stack.enter_context(
                        closing(EvaluationWorker(self._setup, output))
                    )
                    self._play(snapshot, worker, dismissed)
                except (RunError, OSError) as error:
                    worker = None
                    stack.close()
                    self._note_failure(snapshot, error)

    def _next(self) -> Waiting | None:
        try:
            waiting = self._backlog.waiting()
        except (RunError, OSError) as error:
            log.warning("Cannot look for snapshots to evaluate, and training goes on: %s", error)
            return None
        return next((each for each in waiting if self._failures[each] < MOST_ATTEMPTS), None)

    def _play(
        self, snapshot: Waiting, worker: EvaluationWorker, dismissed: threading.Event
    ) -> None:
        entropy = None if self._config.seed is None else [self._config.seed, snapshot.steps]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        worker.start(snapshot.path, seed)
        while (answer := worker.answer(SECONDS_BETWEEN_LOOKS)) is None:
            if dismissed.is_set():
                return
        if snapshot not in self._backlog.waiting():
            return  # another leader has recorded it, while this one was away
        returns = answer["returns"]
        score = statistics.fmean(returns)
        self._best.offer_evaluated(snapshot.path, score)
        record = {
            "steps": snapshot.steps,
            "episodes": len(returns),
            "mean_return": score,
            "stderr": standard_error(returns),
            "seed": seed,
            "run_id": snapshot.run_id,
            "line": snapshot.line,
            "time": time.time(),
        }
        self._record.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._record.append(json.dumps(record)):
            raise RunError("its score cannot be written")
        self._directory.upload()
        self.scored_steps = snapshot.steps
        log.info("Evaluation at %s steps: mean return %.4g", f"{snapshot.steps:,}", score)
        if answer["row"]:
            self._rows.append(answer["row"] | {EVALUATED: score, "evaluation": True})

    def _note_failure(self, snapshot: Waiting, error: Exception) -> None:
        self._failures[snapshot] += 1
        is_last = self._failures[snapshot] >= MOST_ATTEMPTS
        outlook = "waits for the next leader" if is_last else "is tried again"
        log.warning(
            "The evaluation at %s steps failed, and %s: %s", f"{snapshot.steps:,}", outlook, error
        )
