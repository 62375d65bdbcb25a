"""Several tasks or scenes as one environment, which reports a return for each."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from elasticrl.envs.adapters.protocols import method_of
from elasticrl.envs.spaces.masks import keyed


class TaskList(gymnasium.Env):
    """Begins with the task that its first seed picks.

    A pool's seeds are consecutive, so the tasks are dealt evenly. An episode's last `info` has
    `{"return": {label: value}}`, which the trainer logs as `env/return/<label>`.
    """

    def __init__(
        self, factories: Mapping[str, Callable[[], Any]], spaces: tuple[Any, Any], rotate: bool
    ) -> None:
        self.observation_space, self.action_space = spaces
        self._factories = factories
        self._labels = list(factories)
        self._rotate = rotate
        self._built: dict[str, gymnasium.Env] = {}
        self._own_rewards: dict[str, Callable[[], float] | None] = {}
        self._turn: int | None = None
        self._return = 0.0

    @property
    def label(self) -> str:
        return self._labels[(self._turn or 0) % len(self._labels)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._turn = seed
        elif self._turn is None:
            self._turn = int(self.np_random.integers(len(self._labels)))
        else:
            self._turn += self._rotate
        if is_new := self.label not in self._built:
            self._built[self.label] = self._factories[self.label]()
            self._own_rewards[self.label] = method_of(self._built[self.label], "take_own_return")
            self.observation_space = keyed(self._built[self.label].observation_space)  # type: ignore[assignment]
        own_seed = int(self.np_random.integers(2**31)) if is_new or seed is not None else None
        self._return = 0.0
        observation, info = self._built[self.label].reset(seed=own_seed, options=options)
        return keyed(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self._built[self.label].step(action)
        own = self._own_rewards[self.label]
        self._return += own() if own else np.asarray(reward).item()
        if terminated or truncated:
            info = {**info, "return": {self.label: self._return}}
        return keyed(observation), reward, terminated, truncated, info

    def take_own_return(self) -> float:
        return self._return

    def render(self) -> Any:
        return self._built[self.label].render()

    def close(self) -> None:
        while self._built:
            self._built.popitem()[1].close()
