"""Warnings about an environment that runs, but probably not as its user thinks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

from elasticrl.envs.adapters.wrappers import layers_of
from elasticrl.envs.spaces.masks import MASK_KEY, has_mask
from elasticrl.envs.spaces.observations import Leaf

#: A value is far outside its bounds at this many times their distance.
FAR_OUTSIDE = 10


def doubts_about(env: Any, leaves: list[Leaf], observation: Any) -> Iterator[str]:
    """`env` has been reset once, and gave `observation`."""
    inner = (getattr(each, "observation_space", None) for each in layers_of(env))
    if not has_mask(observation) and any(isinstance(s, Dict) and has_mask(s.spaces) for s in inner):
        yield (
            f"A wrapper hides the observation's '{MASK_KEY}' and may change the actions, so the "
            "mask is not applied. If it should be, give the wrapper an action_masks() method."
        )
    for leaf in leaves:
        value = leaf.read(observation)
        if isinstance(leaf.space, Box) and not leaf.convert:
            low, high = leaf.space.low.astype(float), leaf.space.high.astype(float)
            with np.errstate(all="ignore"):
                is_far = np.maximum(low - value, value - high) > FAR_OUTSIDE * (high - low)
            if (is_far := is_far & (high > low)).any():
                yield (
                    f"The observation '{leaf.key}' has the value {np.asarray(value)[is_far][0]:g}, "
                    f"far outside its bounds ({low.min():g} to {high.max():g}), by which it is "
                    "scaled. Declare its real bounds."
                )
