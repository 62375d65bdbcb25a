"""Lets a pool go on stepping without paying for environments that are no longer needed."""

import math
from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import TimeLimit

from elasticrl.envs.adapters.wrappers import layers_of

CUT = "cut_by_evaluation"


class Retiring:
    """A Gymnasium environment that, after `retire()`, stays at its episode's first frame.

    Unless it has a time limit of its own, its episodes are cut at `limit` steps, with `CUT` in
    their last `info`.
    """

    def __init__(self, create_env: Callable[[], Any], limit: float) -> None:
        self.env = create_env()
        is_limited = any(isinstance(each, TimeLimit) for each in layers_of(self.env))
        self._limit, self._steps = math.inf if is_limited else limit, 0
        self.action_space = self.env.action_space
        self._is_retired = False

    @property
    def observation_space(self) -> Any:
        return getattr(self.env, "observation_space", None)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def retire(self) -> None:
        """Call it between a reset and the next step."""
        self._is_retired = True

    def reset(self, **options: Any) -> tuple[Any, Any]:
        self._first, self._steps = self.env.reset(**options), 0
        return self._first

    def step(self, action: Any) -> tuple:
        if self._is_retired:
            return self._first[0], 0.0, False, False, self._first[1]
        result, self._steps = self.env.step(action), self._steps + 1
        if self._steps < self._limit or result[2]:
            return tuple(result)
        return *result[:2], False, True, {**(result[-1] or {}), CUT: 1}

    def close(self) -> None:
        self.env.close()
