"""Plays a whole unroll where the environments are. Nothing here imports torch.

To the peer's pool, an `Unroller` is one environment whose action is the weights and whose
observation is the unroll. So both travel in shared memory, and a crash is survived as any other.
"""

import contextlib
import copy
import json
import logging
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
from gymnasium import spaces

from elasticrl.envs import EnvPool, StepResult
from elasticrl.envs.spaces.actions import action_format
from elasticrl.errors import RunError
from elasticrl.models.arrays import ArrayModel
from elasticrl.training.tally import EpisodeTally

#: In a step's `info`: JSON with the unroll's `statistics`, its `log`, and any fatal `error`.
MESSAGE = "message"
#: The branch of the observation that holds the unroll.
UNROLL = "unroll"
#: An unroll's arrays, besides those of the environment's observation.
COLUMNS = ("reward", "done", "final_value", "prev_action", "action", "policy_logits", "baseline")


class Unroller:
    """Each step is an episode, and gives arrays `[length + 1, B, ...]`, as `Unrolls.frames`."""

    def __init__(
        self, open_pool: Callable[..., EnvPool], model: ArrayModel, length: int, in_worker: bool
    ) -> None:
        """`open_pool(seed=...)` has one batch, and no workers."""
        self.action_space = spaces.Box(-np.inf, np.inf, model.flat().shape, np.float64)
        self._open_pool, self._model, self._length = open_pool, copy.deepcopy(model), length
        self._log = BufferingHandler(sys.maxsize) if in_worker else None
        self._choose = import_module("elasticrl._layers").choose
        self._stack = contextlib.ExitStack()
        self._frames: dict[str, np.ndarray] = {}

    def reset(self, *, seed: int | None = None) -> tuple[dict, dict]:
        if not self._frames:
            self._begin(seed)
        return {UNROLL: self._frames}, {}

    def step(self, weights: np.ndarray) -> tuple:
        self._model.load(weights)
        message: dict[str, Any] = {}
        with self._keeping_log(message), np.errstate(all="ignore"):
            try:
                self._play()
            except RunError as error:
                message["error"] = error.exit_status, str(error)
        message["statistics"] = self._tally.take().to_payload()
        return {UNROLL: self._frames}, 0.0, True, False, {MESSAGE: json.dumps(message)}

    def close(self) -> None:
        self._stack.close()

    def _begin(self, seed: int | None) -> None:
        self._pool = self._stack.enter_context(self._open_pool(seed=seed))
        self._generator = np.random.default_rng(seed)
        self._tally = EpisodeTally(actions=self._pool.action_space)
        self._result = first = self._pool.step(0).arrays()
        shape, kind = action_format(self._pool.action_space)
        action = np.zeros((len(first.done), *shape), np.float32 if kind.kind == "f" else np.int64)
        logits, values = self._model(first.observation)
        columns = first.reward, first.done, values, action, action, logits, values
        self._frames = {
            key: np.zeros((self._length + 1, *like.shape), like.dtype)
            for key, like in (*first.observation.items(), *zip(COLUMNS, columns, strict=True))
        }
        self._note(-1, first)

    def _play(self) -> None:
        frames, actions = self._frames, self._frames["action"]
        for array in frames.values():
            array[0] = array[-1]
        frames["final_value"][1:] = 0
        is_choice = actions.dtype == np.int64
        draw = self._generator.random if is_choice else self._generator.standard_normal
        for time, noise in enumerate(draw(actions.shape, np.float32)):
            logits, action = frames["policy_logits"][time], actions[time]
            logits[...], frames["baseline"][time] = self._model(self._result.observation)
            if is_choice:
                self._choose(logits, noise, action)
            else:
                mean, log_std = logits.reshape(len(logits), 2, *noise.shape[1:]).swapaxes(0, 1)
                action[...] = mean + noise * np.exp(log_std)
            if time < self._length:  # the last frame is played again, with the next weights
                self._tally.add_actions(action, self._result)
                self._note(time + 1, self._pool.step(0, action).arrays())
        frames["prev_action"][1:] = actions[:-1]

    def _note(self, time: int, result: StepResult) -> None:
        frames = self._frames
        for key, array in result.observation.items():
            frames[key][time] = array
        frames["reward"][time], frames["done"][time] = result.reward, result.done
        if self._tally.add(result) and result.truncated.any():
            last = {key: each[result.truncated] for key, each in result.final_observation.items()}
            frames["final_value"][time, result.truncated] = self._model(last)[1]

    @contextlib.contextmanager
    def _keeping_log(self, message: dict[str, Any]) -> Iterator[None]:
        """A worker has no log of its own."""
        if self._log is None:
            yield
            return
        logger = logging.getLogger("elasticrl")
        logger.addHandler(self._log)
        try:
            yield
        finally:
            logger.removeHandler(self._log)
            message["log"] = [(each.levelno, each.getMessage()) for each in self._log.buffer]
            self._log.flush()
