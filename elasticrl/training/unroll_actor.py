"""`whole_unrolls`: sends the weights to the environments, and takes finished unrolls back."""

import json
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

import torch

from elasticrl.algorithms.actor_critic import ActorCritic
from elasticrl.algorithms.unrolls import Unrolls
from elasticrl.envs import EnvPool, StepFuture, StepResult
from elasticrl.errors import RunError, UserError
from elasticrl.models.arrays import ArrayModel
from elasticrl.models.auto import AutoModel
from elasticrl.models.distributions import Categorical, Gaussian
from elasticrl.stats import Statistics
from elasticrl.training.actor import LONGEST_WAIT_SECONDS
from elasticrl.training.assembly import Assembly
from elasticrl.training.timing import Stopwatch
from elasticrl.training.unroller import COLUMNS, MESSAGE, UNROLL, Unroller

log = logging.getLogger(__name__)


def missing_need(assembly: Assembly) -> str | None:
    """Workers run no torch, and nothing in the peer sees a single frame."""
    config, task, replica = assembly
    runner, algorithm = replica.runner, replica.algorithm
    needs = {
        "device=cpu": runner.device.type == "cpu",
        "autocast=false": not config.autocast,
        "first_ready=false": not config.first_ready,
        "swarm_states=0": not config.swarm_states,
        "a single task": not config.tasks,
        "an environment of one agent": not task.agents,
        "wrappers that keep no running statistics": not task.has_statistics,
        "an environment without action masks": not runner.masks,
        "actions that are one Discrete, or all continuous": (
            type(runner.distribution) in (Categorical, Gaussian)
        ),
        "the compiled auto model on numbers, with no LSTM and at most 262,144 weights a layer": (
            type(runner.model) is AutoModel and runner.model.on_arrays()
        ),
        "appo, impala or ppo, with no add-on that watches each frame": (
            isinstance(algorithm, ActorCritic) and algorithm.takes_whole_unrolls()
        ),
    }
    return next((need for need, holds in needs.items() if not holds), None)


class UnrollActor:
    """As an `Actor`. Each batch of environments lies whole in one worker."""

    def __init__(self, assembly: Assembly, workers: int, seed: int) -> None:
        """`assembly` must be one with no `missing_need`."""
        config, task, replica = assembly
        self.stopwatch = Stopwatch()
        self._algorithm = cast(ActorCritic, replica.algorithm)
        self._model = cast(AutoModel, replica.runner.model)
        self._keys = (*replica.runner.observation_keys, *COLUMNS)
        self._batch_size = config.actor_batch_size
        open_pool = partial(
            EnvPool,
            *(task.create_env, 0, self._batch_size, 1),
            observation_keys=replica.runner.observation_keys,
            vectorized=task.vectorized,
        )
        self._pool = EnvPool(
            partial(Unroller, open_pool, self._on_arrays(), config.unroll_length, workers > 0),
            *(workers, 1, config.num_actor_batches),
            seed=seed,
            step_timeout=config.env.step_timeout,
        )
        self._idle = list(range(config.num_actor_batches))
        self._busy: deque[tuple[int, int, StepFuture]] = deque()
        self._has_learned = False
        self._statistics = Statistics()

    def step(self, version: int, wants_more: Callable[[], bool] = lambda: False) -> bool:
        """Hand over one batch's unrolls, however many are wanted. False if they are slow."""
        self.stopwatch.skip()
        # While others are under way, a batch waits for the next gradient. So PPO stays on-policy.
        if self._idle and (self._has_learned or not self._busy):
            weights = self._on_arrays().flat()[None]
            self._busy += [(lane, version, self._pool.step(lane, weights)) for lane in self._idle]
            self._idle, self._has_learned = [], False
        is_ready = self._busy[0][2].wait(LONGEST_WAIT_SECONDS)
        self.stopwatch.lap("environments")
        if is_ready:
            lane, played_with, future = self._busy.popleft()
            self._idle.append(lane)
            self._take(lane, played_with, future.arrays())
            self.stopwatch.lap("acting")
        return is_ready

    def take_statistics(self) -> Statistics:
        """Of the unrolls since the last call, which comes with each gradient."""
        self._has_learned = True
        taken, self._statistics = self._statistics, Statistics()
        return taken

    def clear_non_finite_memory(self) -> None:
        """It has none."""

    def close(self) -> None:
        self._pool.close()

    def _on_arrays(self) -> ArrayModel:
        return cast(ArrayModel, self._model.on_arrays())

    def _take(self, lane: int, version: int, result: StepResult) -> None:
        if result.interrupted[0]:
            self._statistics.count("interrupted_episodes", self._batch_size)
        if result.interrupted[0] or not result.done[0]:  # it has only been built
            return
        message = json.loads(str(result.final_info[lane][MESSAGE]))
        for level, text in message.get("log", ()):
            log.log(level, "In batch %d: %s", lane, text)
        if "error" in message:
            status, text = message["error"]
            raise (UserError if status == UserError.exit_status else RunError)(text)
        self._statistics.merge(Statistics.from_payloads([message["statistics"]]))
        arrays = {key: result.observation[f"{UNROLL}/{key}"] for key in self._keys}
        frames = {key: torch.from_numpy(array[0].copy()) for key, array in arrays.items()}
        frames["version"] = torch.full(frames["done"].shape, version)
        env_ids = torch.arange(self._batch_size)[None] + lane * self._batch_size
        with torch.no_grad():
            self._algorithm.observe_unrolls(Unrolls(frames, (), env_ids))
