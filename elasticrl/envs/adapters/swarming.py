"""Swarming: once a few environments get further than any before, all start from there.

An environment takes part by having three methods: `progress() -> int`, `save_state() -> bytes`,
and `load_state(state) -> observation`, which is called just after a reset.
"""

import logging
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from elasticrl.envs.pool.env_pool import EnvPool
from elasticrl.errors import UserError

log = logging.getLogger(__name__)

HOOKS = ("progress", "save_state", "load_state")
SwarmStatus = tuple[int, bytes]


class Swarming(gymnasium.Wrapper):
    """Remembers the furthest state that the environment has been in, and starts where told."""

    def __init__(self, create_env: Callable[[], gymnasium.Env]) -> None:
        super().__init__(create_env())
        if missing := [hook for hook in HOOKS if not self.env.has_wrapper_attr(hook)]:
            raise UserError(
                f"Swarming needs the environment to have the methods {', '.join(missing)}. "
                "Add them, or set swarm_states=0."
            )
        self._progress, self._save, self._load = map(self.env.get_wrapper_attr, HOOKS)
        self._furthest: int | None = None
        self._news: SwarmStatus | None = None
        self._start: bytes | None = None
        self._must_move = False

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._must_move = False
        if self._start is not None:
            observation = self._load(self._start)
        if self._furthest is None or self._progress() > self._furthest:
            self._furthest = self._progress()
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated and (progress := self._progress()) > self._furthest:
            self._furthest, self._news = progress, (progress, self._save())
        # A move cuts the episode short like a time limit, so nothing is learned across the jump.
        return observation, reward, terminated, truncated or self._must_move, info

    def take_news(self) -> SwarmStatus | None:
        news, self._news = self._news, None
        return news

    def start_from(self, states: list[bytes]) -> None:
        self._start, self._must_move = states[self.np_random.integers(len(states))], True


class Swarm:
    """Gathers the reports of one pool of `Swarming` environments, and moves them on."""

    def __init__(self, pool: EnvPool, states_needed: int) -> None:
        self._pool = pool
        self._needed = states_needed
        self._level = -np.inf
        self._found: dict[int, dict[bytes, None]] = {}

    def gather(self) -> None:
        for level, state in filter(None, self._pool.call("take_news")):
            if level > self._level:
                self._found.setdefault(level, {})[state] = None
        ready = [level for level, states in self._found.items() if len(states) >= self._needed]
        if ready:
            self._level = level = max(ready)
            states = list(self._found[level])[: self._needed]
            self._pool.call("start_from", states)
            self._found = {key: found for key, found in self._found.items() if key > level}
            log.info("Swarming to %d states with progress %d", len(states), level)
