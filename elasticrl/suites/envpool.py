"""envpool's environments, as Gymnasium vector environments that can be seeded."""

import math
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from elasticrl.envs.adapters.scoring import clipping_rewards
from elasticrl.envs.adapters.vectors import OneSlot
from elasticrl.envs.family import Family
from elasticrl.envs.pool.builder import summary
from elasticrl.errors import UserError, import_extra, suggestion
from elasticrl.nest import map_leaves

_PREFIX_LENGTH = len("envpool/")
_RESERVED = ("num_envs", "batch_size", "seed", "env_seed", "gym_reset_return_info")
_BOOKKEEPING = ("env_id", "players", "elapsed_step")
#: Not in a task's own config.
_TAKEN_BY_MAKE = ("from_pixels", "render_mode", "render_width", "render_height", "render_camera_id")


class Envpool(Family):
    vectorized = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.env.kwargs.get("episodic_life"):
            self.evaluation_kwargs = MappingProxyType({"episodic_life": False})

    def factory(self) -> Callable[..., Any]:
        envpool, env = import_extra("envpool", "envpool"), self.config.env
        task = env.name[_PREFIX_LENGTH:]
        if task not in (tasks := envpool.list_all_envs()):
            raise UserError(f"envpool has no environment '{task}'.{suggestion(task, tasks)}")
        valid = [*envpool.make_spec(task).config._fields, *_TAKEN_BY_MAKE]
        for key in env.kwargs:
            if key in _RESERVED:
                raise UserError(f"env.kwargs.{key} is set by the environment pool. Leave it out.")
            if key not in valid:
                raise UserError(
                    f"{env.name} has no setting env.kwargs.{key}.{suggestion(key, valid)}"
                )
        # Some of its tasks pass over a limit, or call an end on the last step a truncation.
        limit = env.max_episode_steps or env.kwargs.get("max_episode_steps")
        beyond = {"max_episode_steps": limit + 1} if limit else {}
        return partial(_make, task, {"num_threads": 1} | env.kwargs | beyond, limit or math.inf)

    def stage(self) -> Any:
        return OneSlot(self.with_kwargs(render_mode="rgb_array").factory()(1))


def _make(task: str, kwargs: dict[str, Any], limit: float, num_envs: int) -> VectorEnv:
    if not kwargs.get("reward_clip"):
        return Slots(task, kwargs, limit, num_envs)
    return clipping_rewards(Slots(task, kwargs | {"reward_clip": False}, limit, num_envs))


class Slots(VectorEnv):
    """envpool would spend the step after an episode's end on the reset, and pay 0 for it. The
    pool resets those slots itself, through `reset_mask`, so no such step is ever taken.
    """

    def __init__(self, task: str, kwargs: dict[str, Any], limit: float, num_envs: int) -> None:
        envpool = import_extra("envpool", "envpool")
        try:
            spec = envpool.make_spec(task, **kwargs)
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            cause = summary(error)[:200]
            raise UserError(f"envpool cannot build {task} with {kwargs}: {cause}") from error
        if spec.config.max_num_players > 1:
            raise UserError(
                f"envpool's {task} has several players, and only its single-player environments "
                "are supported. Use a PettingZoo parallel environment."
            )
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = spec.gymnasium_observation_space
        self.single_action_space = spec.gymnasium_action_space
        self._make = partial(envpool.make_gymnasium, task, num_envs=num_envs, **kwargs)
        self._limit, self._steps = limit, np.zeros(num_envs, np.int64)
        self._env: Any = None
        self._observations: Any = None

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        if (mask := (options or {}).get("reset_mask")) is not None:
            observations, info = self._env.reset(np.flatnonzero(mask))
            map_leaves(partial(_put, info["env_id"]), self._observations, observations)
            self._steps[mask] = 0
            return self._observations, {}
        if seed is not None or self._env is None:  # it takes a seed only as it is made
            self.close_extras()
            self._env = self._make(
                seed=int(self.np_random.integers(2**30)) if seed is None else seed
            )
        self._observations, info = self._env.reset()
        self._steps[:] = 0
        return self._observations, _about_the_game(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        self._observations, rewards, terminated, truncated, info = self._env.step(actions)
        self._steps += 1
        truncated = truncated | ((self._steps >= self._limit) & ~terminated)
        return self._observations, rewards, terminated, truncated, _about_the_game(info)

    def render(self) -> Any:
        return self._env.render()

    def close_extras(self, **_: Any) -> None:
        if getattr(self, "_env", None) is not None:
            self._env.close()


def _put(rows: np.ndarray, whole: np.ndarray, part: np.ndarray) -> None:
    whole[rows] = part


def _about_the_game(info: dict) -> dict:
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING}
