"""A score is the task's own reward, whatever wrappers make of the one that is learned from."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers import NormalizeReward, vector

from elasticrl.envs.adapters.protocols import Step, as_reward, method_of

_SHAPING = (gymnasium.RewardWrapper, NormalizeReward, VectorRewardWrapper, vector.NormalizeReward)


class OwnReward(gymnasium.Wrapper):
    """Adds up the rewards as they are below it. The pool asks for the sum at an episode's end."""

    _total = 0.0

    def step(self, action: Any) -> Step:
        result = self.env.step(action)
        self._total += as_reward(result[1])
        return result

    def take_own_return(self) -> float:
        total, self._total = self._total, 0.0
        return total


class Scored(VectorWrapper):
    """The same for a vector environment, above all its wrappers. It counts below `shaping`."""

    def __init__(self, env: Any, shaping: Any = None) -> None:
        super().__init__(env)
        self._totals = np.zeros(env.num_envs)
        self._slots = getattr(env.unwrapped, "envs", ())
        if shaping:
            shaping.env = _Tally(shaping.env, self._totals)

    def take_own_return(self, row: int = 0) -> float:
        total, self._totals[row] = self._totals[row], 0.0
        own = method_of(self._slots[row], "take_own_return") if self._slots else None
        return float(own() if own else total)


class _Tally(VectorWrapper):
    def __init__(self, env: Any, totals: np.ndarray) -> None:
        super().__init__(env)
        self._totals = totals

    def step(self, actions: Any) -> Step:
        result = self.env.step(actions)
        self._totals += result[1]
        return result


def counting_own_reward(create_env: Callable[..., Any], *size: int) -> Any:
    """A function's own wrappers are part of its task, but for those that only change rewards."""
    return _counting(create_env(*size))


def clipping_rewards(env: Any) -> Scored:
    """To 1 either way, for learning alone."""
    clipped = vector.ClipReward(env, -1.0, 1.0)
    return Scored(clipped, clipped)


def _counting(env: Any) -> Any:
    innermost: Any = None
    layer = env
    while isinstance(layer, gymnasium.Wrapper | VectorWrapper):
        innermost, layer = layer if isinstance(layer, _SHAPING) else innermost, layer.env
    if isinstance(env, VectorEnv):
        slots = [
            method_of(_counting(each), "take_own_return") for each in getattr(layer, "envs", ())
        ]
        return Scored(env, innermost) if innermost or any(slots) else env
    if innermost:
        innermost.env = OwnReward(innermost.env)
    return env
