"""A score is the task's own reward, whatever wrappers make of the one that is learned from."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.wrappers import NormalizeReward

from elasticrl.envs.adapters.protocols import Step, as_reward

_SHAPING = (gymnasium.RewardWrapper, NormalizeReward)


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


def counting_own_reward(create_env: Callable[[], Any]) -> Any:
    """A function's own wrappers are part of its task, but for those that only change rewards."""
    env = layer = create_env()
    innermost = None
    while isinstance(layer, gymnasium.Wrapper):
        innermost, layer = layer if isinstance(layer, _SHAPING) else innermost, layer.env
    if innermost:
        innermost.env = OwnReward(innermost.env)
    return env
