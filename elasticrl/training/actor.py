"""Steps the environments with the current policy, and hands each frame to the algorithm."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from elasticrl.algorithms.contract import Frame
from elasticrl.algorithms.memory import PerEnvironment, Rows
from elasticrl.envs import EnvPool, StepResult
from elasticrl.models.runner import Runner
from elasticrl.stats import Statistics
from elasticrl.training.config import PeerConfig
from elasticrl.training.stepping import Stepper
from elasticrl.training.timing import Stopwatch

LONGEST_WAIT_SECONDS = 0.1


class Actor:
    """Serves the pool's batches in turn, so that the others step while the model acts in one."""

    def __init__(
        self,
        pool: EnvPool,
        runner: Runner,
        config: PeerConfig,
        seed: int,
        observe: Callable[[Frame], None],
    ) -> None:
        self.batch_size = config.actor_batch_size
        self.stopwatch = Stopwatch()
        self._pool = pool
        self._runner = runner
        self._observe = observe
        generator = torch.Generator(runner.device).manual_seed(seed)
        self._stepper = Stepper(runner, pool.action_space, self.batch_size, generator)
        self._memory = PerEnvironment(self._stepper.beginning, config.num_envs)
        self._first_ready = config.first_ready
        self._futures = [pool.step(lane) for lane in range(config.num_actor_batches)]
        self._lane = 0
        self._no_final_value = torch.zeros(1, self.batch_size, device=runner.device)
        self._tally = EpisodeTally()
        self._version = torch.zeros(1, self.batch_size, dtype=torch.int64, device=runner.device)

    @torch.no_grad()
    def step(self, version: int) -> bool:
        """One step in one batch of environments, with the weights that have this version.

        False if the environments are slow to answer, so that the caller can see to other things.
        """
        lane, stepper = self._lane, self._stepper
        self.stopwatch.skip()
        answered = self._futures[lane].wait(LONGEST_WAIT_SECONDS)
        self.stopwatch.lap("environments")
        if not answered:
            return False
        result = self._futures[lane].arrays()

        rows: Rows = slice(lane * self.batch_size, (lane + 1) * self.batch_size)
        if self._first_ready:
            rows = self._runner.upload(result.env_ids)
        stepper.state, stepper.action = self._memory.get(rows)
        final_value = self._no_final_value
        if self._tally.add(result) and result.truncated.any():
            cut_short = np.flatnonzero(result.truncated)
            final_value = stepper.values_of(result.final_observation, result.reward, cut_short)
        state = stepper.state
        frame = stepper.step(result.observation, result.reward, result.done)
        frame.update(final_value=final_value, version=self._version.fill_(version))
        self._memory.put(rows, (stepper.state, stepper.action))
        self._observe(Frame(rows, frame, state, result))
        action = stepper.action.cpu().numpy()[0]
        self.stopwatch.lap("acting")

        # Only now, since the step overwrites the arrays that the frame shows.
        self._futures[lane] = self._pool.step(lane, action)
        self._lane = (lane + 1) % len(self._futures)
        self.stopwatch.lap("environments")
        return True

    def take_statistics(self) -> Statistics:
        """Of the steps since the last call."""
        return self._tally.take()

    def clear_non_finite_memory(self) -> None:
        self._memory.clear_non_finite()


class EpisodeTally:
    """Gathers samples cheaply at each step, and leaves the arithmetic until they are taken."""

    STEPS_BETWEEN_LOOKS = 7  # at episodes in progress; a prime, so that every lane gets its turn

    def __init__(self) -> None:
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._calls = self._steps = self._interrupted = 0

    def add(self, result: StepResult) -> bool:
        """Returns whether any episode ended."""
        samples = self._samples
        self._steps += len(result.done)
        self._calls += 1
        if self._calls % self.STEPS_BETWEEN_LOOKS == 0:
            samples["running_reward"].append(result.episode_return.sum() / len(result.done))
            samples["running_step"].append(result.episode_length.sum() / len(result.done))
        (ended,) = result.done.nonzero()
        if not len(ended):
            return False
        whole = ended[~result.interrupted[ended]]
        self._interrupted += len(ended) - len(whole)
        samples["mean_episode_return"] += result.episode_return[whole].tolist()
        samples["mean_episode_step"] += result.episode_length[whole].tolist()
        for name, values in result.info.items():
            samples[f"env/{name}"] += values
        return True

    def take(self) -> Statistics:
        statistics = Statistics()
        statistics.count("env_act_steps", self._steps)
        statistics.count("steps_done", self._steps)
        statistics.count("episodes_done", len(self._samples["mean_episode_return"]))
        statistics.count("interrupted_episodes", self._interrupted)
        for name, values in self._samples.items():
            statistics.record_many(name, values)
        self._samples.clear()
        self._steps = self._interrupted = 0
        return statistics
