"""The rivals' environments, batched by hand, which is faster than their per-environment wrappers.

A step gives observations, rewards, terminations and truncations, and resets whatever has ended.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from .job import Job

SCREEN = ("tty_chars", "tty_colors", "tty_cursor")
SYMBOLS = ("crop", "directions", "status", "words", "inventory", "action_mask")


class Ordinary:
    """One Python environment in each slot."""

    def __init__(self, job: Job, count: int) -> None:
        bare = replace(gym.spec(job.env), order_enforce=False, disable_env_checker=True)
        self.envs = [gym.make(bare) for _ in range(count)]
        self.observation_space = self.envs[0].observation_space
        self.action_space = self.envs[0].action_space

    def reset(self) -> Any:
        return self._stack([env.reset()[0] for env in self.envs])

    def step(self, actions: np.ndarray) -> tuple:
        results = []
        self.timed_out = {}  # last observations, by slot
        for env, action in zip(self.envs, actions.tolist(), strict=True):
            observation, reward, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                if not terminated:
                    self.timed_out[len(results)] = observation
                observation, _ = env.reset()
            results.append((observation, reward, terminated, truncated))
        observations, rewards, *ends = zip(*results, strict=True)
        return self._stack(observations), np.array(rewards, np.float32), *map(np.array, ends)

    def _stack(self, observations: Any) -> Any:
        return np.array(observations)


class NetHack(Ordinary):
    """Our NetHack task: the arrays that the model reads, and the previous action."""

    def __init__(self, job: Job, count: int) -> None:
        from elasticrl.envs.adapters.wrappers import find_wrapper
        from elasticrl.nethack.environment import nethack_factory

        env, config = job.flags["env"], SimpleNamespace(**job.flags)
        create = nethack_factory(job.env, config, env["max_episode_steps"], env["kwargs"])
        self.envs = [create() for _ in range(count)]
        for name in env["wrappers"]:
            self.envs = list(map(find_wrapper(name), self.envs))
        self.action_space = self.envs[0].action_space
        self._keys = SYMBOLS if job.is_symbolic else SCREEN
        spaces = {key: _as_box(self.envs[0].observation_space[key]) for key in self._keys}
        previous = gym.spaces.Box(0, int(self.action_space.n), (1,), np.uint8)
        self.observation_space = gym.spaces.Dict(spaces | {"prev_action": previous})
        self._previous = np.zeros((count, 1), np.uint8)

    def step(self, actions: np.ndarray) -> tuple:
        self._previous[:, 0] = actions
        return super().step(actions)

    def _stack(self, observations: Any) -> Any:
        stacked = {key: np.array([each[key] for each in observations]) for key in self._keys}
        return stacked | {"prev_action": self._previous.copy()}


def _as_box(space: gym.Space) -> gym.spaces.Box:
    if isinstance(space, gym.spaces.Box):
        return space
    return gym.spaces.Box(0, np.iinfo(space.dtype).max, space.shape, space.dtype)


class Atari:
    """ale-py's C++ vector environment, as we use it."""

    def __init__(self, job: Job, count: int) -> None:
        from elasticrl.atari.environment import atari_factory
        from elasticrl.envs.config import EnvConfig

        config = EnvConfig(**job.flags["env"])
        config.kwargs = config.kwargs | {"num_threads": job.env_threads}
        self._env = atari_factory(config)(count)
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space

    def reset(self) -> np.ndarray:
        return self._env.reset()[0]

    def step(self, actions: np.ndarray) -> tuple:
        observations, rewards, terminated, truncated, _ = self._env.step(actions)
        return observations, rewards.astype(np.float32), terminated, truncated


class Vectorized:
    """The environment's own vector version, where our config uses it. It resets a step late."""

    def __init__(self, job: Job, count: int) -> None:
        self._env = gym.make_vec(job.env, count, "vector_entry_point")
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space

    def reset(self) -> np.ndarray:
        return np.ascontiguousarray(self._env.reset()[0])

    def step(self, actions: np.ndarray) -> tuple:
        observations, rewards, terminated, truncated, _ = self._env.step(actions)
        self.timed_out = {slot: observations[slot] for slot in np.flatnonzero(truncated)}
        return np.ascontiguousarray(observations), rewards, terminated, truncated


def make_games(job: Job, count: int) -> Ordinary | Atari | Vectorized:
    if job.flags["env"]["vectorized"] and not job.is_atari:
        return Vectorized(job, count)
    return (Atari if job.is_atari else NetHack if job.is_nethack else Ordinary)(job, count)


class Returns:
    """Sums rewards by episode, for the rivals that leave that to their environments."""

    def __init__(self, count: int) -> None:
        self._running = np.zeros(count)

    def finished(self, rewards: np.ndarray, done: np.ndarray) -> list[float]:
        self._running += rewards
        returns = self._running[done].tolist()
        self._running[done] = 0
        return returns


def scale_pixels(model: Any, job: Job) -> None:
    """For the rivals that have no such setting, and whose images are divided by 255."""
    from torch import nn

    first = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    gain, shift = 255 / job.pixel_scale, job.pixel_mean / job.pixel_scale
    if (gain, shift) != (1, 0):
        first.register_forward_pre_hook(lambda _, images: images[0].mul_(gain).sub_(shift))
