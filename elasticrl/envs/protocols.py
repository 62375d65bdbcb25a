"""Makes every kind of environment step like a Gymnasium one that resets only when told to."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from elasticrl.envs.masks import MASK_KEY, MaskFromInfo, has_mask, mask_of, with_mask
from elasticrl.envs.spaces import LONE_KEY
from elasticrl.errors import UserError

logger = logging.getLogger(__name__)

Step = tuple[Any, Any, Any, Any, Any]


class Single:
    """One environment of either protocol, already reset."""

    def __init__(self, env: Any, seed: int | None, wants_mask: bool = False) -> None:
        """With `wants_mask`, an action mask in `info` is added to the observations."""
        self.env = env
        self.declared = getattr(env, "observation_space", None), getattr(env, "action_space", None)
        first = _seeded_reset(env, seed)
        self._old = not (isinstance(first, tuple) and len(first) == 2 and type(first[1]) is dict)
        self.first_observation = first if self._old else first[0]
        inner, self.time_limit = _without_bookkeeping(env)
        #: Ignores `time_limit`, which is the caller's to keep.
        self.step: Callable[[Any], Step] = self._old_step if self._old else inner.step
        self._inner = inner
        self._adds_mask = wants_mask and not self._old and _masks_by_info(*first)
        if self._adds_mask:
            self._mask = mask_of(first[1])
            self.first_observation = with_mask(first[0], self._mask)
            self.step = self._masked_step
            space, actions = self.declared
            parts = space.spaces if isinstance(space, Dict) else {LONE_KEY: space}
            self.declared = {**parts, MASK_KEY: MaskFromInfo(0, 1, self._mask.shape)}, actions

    def reset(self) -> Any:
        if self._old:
            return self.env.reset()
        observation, info = self.env.reset()
        return with_mask(observation, mask_of(info)) if self._adds_mask else observation

    def _masked_step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self._inner.step(action)
        mask = self._mask if terminated or truncated else mask_of(info)  # no action follows an end
        return with_mask(observation, mask), reward, terminated, truncated, info

    def _old_step(self, action: Any) -> Step:
        observation, reward, done, *rest = self._inner.step(action)
        if len(rest) == 2 and isinstance(rest[1], Mapping):
            return observation, reward, done, rest[0], rest[1]
        info = rest[0] if rest and isinstance(rest[0], Mapping) else {}
        truncated = done and info.get("TimeLimit.truncated", False)
        return observation, reward, done and not truncated, truncated, info


def _masks_by_info(observation: Any, info: Any) -> bool:
    return has_mask(info) and not has_mask(observation)


def _seeded_reset(env: Any, seed: int | None) -> Any:
    if seed is None:
        return env.reset()
    try:
        return env.reset(seed=seed)
    except TypeError as error:
        if "seed" not in str(error):
            raise
    if hasattr(env, "seed"):
        with contextlib.suppress(RuntimeError, NotImplementedError):  # some refuse to be seeded
            env.seed(seed)
    return env.reset()


def _without_bookkeeping(env: Any) -> tuple[Any, float]:
    """What lies under the wrappers that `gymnasium.make` adds, and their time limit.

    Each costs a Python call on every step, for checks that the pool makes needless.
    """
    limit = math.inf
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        if type(env) is TimeLimit:
            limit = min(limit, env._max_episode_steps)
        env = env.env
    return env, limit


class Vector:
    """A Gymnasium vector environment, already reset."""

    def __init__(self, env: Any, size: int, seed: int | None) -> None:
        if getattr(env, "num_envs", None) != size:
            raise UserError(
                f"With vectorized=True, create_env({size}) must return a Gymnasium vector "
                f"environment of {size} slots, but it returned {env}."
            )
        self.env = env
        self.declared = env.single_observation_space, env.single_action_space
        # Environments share `metadata` through their class, so the attribute is more reliable.
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))
        options = _WatchedOptions()
        self.first_observations, info = env.reset(seed=seed, options=options)
        self.masks_by_info = _masks_by_info(self.first_observations, info)
        self.first_observation = select(self.first_observations, 0)
        #: Whether a step that ends an episode also starts the next.
        self.resets_itself = mode is AutoresetMode.SAME_STEP
        #: Resets the given rows alone and returns their observations; None if that is impossible.
        self.reset_rows: Callable[[np.ndarray], Any] | None = None
        if options.asked_for_mask or mode is AutoresetMode.DISABLED:
            self.reset_rows = self._reset_by_mask
        elif _class_path(env) == "gymnasium.envs.classic_control.cartpole.CartPoleVectorEnv":
            self.reset_rows = self._reset_cart_poles

    def _reset_by_mask(self, rows: np.ndarray) -> Any:
        mask = np.zeros(self.env.num_envs, np.bool_)
        mask[rows] = True
        return select(self.env.reset(options={"reset_mask": mask})[0], rows)

    def _reset_cart_poles(self, rows: np.ndarray) -> np.ndarray:
        """Gymnasium's own vector class ignores `reset_mask`: do now what its next step would."""
        env = self.env
        states = env.np_random.uniform(env.low, env.high, (4, len(rows)))
        env.state[:, rows] = states
        env.steps[rows] = 0
        env.prev_done.fill(False)
        return states.T


class _WatchedOptions(dict):
    """Empty reset options that notice whether the environment looks for `reset_mask`.

    Nothing else tells: one that does not know the option silently resets every slot.
    """

    asked_for_mask = False

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: object) -> bool:
        self.asked_for_mask |= key == "reset_mask"
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, default: Any = None) -> Any:
        return super().pop(key) if key in self else default


class OneSlot:
    """A vector environment of one slot as a plain environment: it can always be reset alone."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, seed: int | None = None) -> tuple[Any, dict]:
        observations, info = self._env.reset(seed=seed)
        return select(observations, 0), info_of(info, 0)

    def step(self, action: Any) -> Step:
        observations, reward, terminated, truncated, info = self._env.step(np.asarray([action]))
        return select(observations, 0), reward[0], terminated[0], truncated[0], info_of(info, 0)


def as_reward(reward: Any) -> float:
    """A reward that came inside an array or a list."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"A reward must be one number, not {reward!r}.")
    return float(array.item())


def select(observations: Any, rows: int | np.ndarray) -> Any:
    """Some rows of a vector environment's observations."""
    if isinstance(observations, Mapping):
        return {key: select(value, rows) for key, value in observations.items()}
    if isinstance(observations, tuple):
        return tuple(select(value, rows) for value in observations)
    return observations[rows]


def info_of(info: Mapping, row: int) -> dict:
    """One slot's part of a vector `info`, in which `_name` says which slots have `name`."""
    return {
        key: info_of(value, row) if isinstance(value, Mapping) else value[row]
        for key, value in info.items()
        if not str(key).startswith("_")
        and (isinstance(value, Mapping) or getattr(value, "ndim", 0) > 0)
        and (f"_{key}" not in info or info[f"_{key}"][row])
    }


def call(env: Any, method: str, args: tuple) -> Any:
    """Call a method of an environment or of one that it wraps; a plain attribute is returned."""
    while not hasattr(env, method) and hasattr(env, "env"):
        env = env.env
    found = getattr(env, method)
    return found(*args) if callable(found) else found


def close(env: Any) -> None:
    """Close an environment that may be broken, or have no `close`."""
    try:
        if hasattr(env, "close"):
            env.close()
    except Exception:
        logger.debug("An environment failed to close.", exc_info=True)


def _class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
