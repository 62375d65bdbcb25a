"""Atari as a family of environments."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import gymnasium
import numpy as np

from elasticrl.atari.environment import atari_factory
from elasticrl.defaults import IMAGES
from elasticrl.envs.adapters.protocols import Step
from elasticrl.envs.adapters.vectors import OneSlot
from elasticrl.envs.family import Family

ATARI_FPS = 60
ATARI_SCREEN = (("img_height", 210), ("img_width", 160), ("grayscale", False), ("stack_num", 1))


class Atari(Family):
    defaults = MappingProxyType(
        IMAGES
        | {
            "num_actor_cpus": "all",
            "rms_reward_norm": False,
            "reward_clip": 1.0,
            "entropy_cost": 0.025,
        }
    )
    evaluation_kwargs = MappingProxyType({"episodic_life": False})
    episode_name = "whole game"
    vectorized = True

    def factory(self) -> Callable[..., Any]:
        return atari_factory(self.config.env)

    def stage(self) -> Any:
        return InColour(self)


class InColour(gymnasium.Env):
    """ale-py's vector environment cannot draw. So a twin, with the same seed and the same
    actions, plays the same game and observes it at full size and in colour.
    """

    def __init__(self, family: Atari) -> None:
        self._game = OneSlot(family.factory()(1))
        self._twin = family.with_kwargs(**dict(ATARI_SCREEN)).factory()(1)
        self.observation_space = self._game.observation_space
        self.action_space = self._game.action_space
        self._screen = np.empty(0)
        self.metadata = {"render_fps": ATARI_FPS / family.config.env.kwargs.get("frameskip", 4)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self._screen = self._twin.reset(seed=seed)[0][0, 0]
        return self._game.reset(seed=seed)

    def step(self, action: Any) -> Step:
        screens, *_, info = self._twin.step(np.asarray([action]))
        self._screen = info.get("final_obs", screens)[0, 0]
        return self._game.step(action)

    def render(self) -> Any:
        return self._screen.repeat(2, 0).repeat(2, 1)

    def close(self) -> None:
        self._game.close()
        self._twin.close()
