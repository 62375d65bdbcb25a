"""Plays one environment by hand, with no pool."""

import warnings
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete

from elasticrl.envs.spaces.actions import is_floating, row_decoder
from elasticrl.envs.spaces.masks import MASK_KEY, flat_mask, has_mask, mask_path
from elasticrl.envs.spaces.observations import Leaf
from elasticrl.models.runner import Runner
from elasticrl.models.stepping import Stepper

NO_MASK = "With no action_mask, the player may take illegal actions. Pass it the step's info too."


class Player:
    """What `Agent.player` gives. Call it for each action; it holds one agent's memory."""

    def __init__(
        self,
        runner: Runner,
        leaves: tuple[Leaf, ...],
        generator: torch.Generator | None,
        always_in_space: bool = False,
    ) -> None:
        self._runner = runner
        self._generator = generator
        self._stepper = Stepper(runner, 1, generator)
        self._leaves = [leaf for leaf in leaves if leaf.key in runner.observation_keys]
        space = runner.actions
        is_plain = isinstance(space, Discrete | MultiDiscrete) or is_floating(space)
        self._decode = row_decoder(space, 1) if always_in_space or not is_plain else _as_drawn

    def in_space(self) -> "Player":
        """The same policy, with a memory of its own, whose every action is ready for `step`."""
        return Player(self._runner, tuple(self._leaves), self._generator, always_in_space=True)

    @torch.no_grad()
    def __call__(self, observation: Any, reward: float, first: bool, info: Any = None) -> Any:
        """An action. A lone Discrete or MultiDiscrete one counts from 0, and a lone Box of floats
        is not clipped; any other is in the environment's own space.

        Args:
            observation: as the environment gave it.
            reward: that came with it.
            first: whether it is an episode's first.
            info: the step's, for an environment whose action mask is there.
        """
        seen = {}
        for leaf in self._leaves:
            if leaf.key != MASK_KEY or has_mask(observation):
                seen[leaf.key] = leaf.read(observation)
            elif path := mask_path(told := info if has_mask(info) else observation):
                mask = reduce(getitem, path, told)
                seen[MASK_KEY] = leaf.fitted(flat_mask(mask, self._runner.actions))
            else:
                warnings.warn(NO_MASK, stacklevel=3)
        batch = {key: np.array([value]) for key, value in seen.items()}
        frame = self._stepper.step(batch, np.array([reward], np.float32), np.array([first]))
        return self._decode(frame["action"][0].numpy())[0]


def _as_drawn(actions: np.ndarray) -> Any:
    return actions.tolist() if actions.ndim == 1 else actions
