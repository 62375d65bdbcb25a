"""Warnings about an environment that runs, but probably not as its user thinks."""

import re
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
    layers = list(layers_of(env))
    for wrapper in layers[:-1]:
        yield from _unsaved_statistics(wrapper)
    inner = (getattr(each, "observation_space", None) for each in layers)
    if not has_mask(observation) and any(isinstance(s, Dict) and has_mask(s.spaces) for s in inner):
        yield (
            f"A wrapper hides the observation's '{MASK_KEY}', so illegal actions are not ruled "
            "out. Remove the wrapper: model=auto reads a Dict as it is."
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


def _unsaved_statistics(wrapper: Any) -> Iterator[str]:
    for name, holder in (("", wrapper), *vars(wrapper).items()):
        if name != "env" and _keeps_a_mean(holder):
            about_rewards = re.search("ret|rew", name or type(wrapper).__name__, re.IGNORECASE)
            setting = "rms_reward_norm" if about_rewards else "normalize_observations"
            yield (
                f"The wrapper {type(wrapper).__name__} keeps running statistics, which differ "
                "between environments and are in no checkpoint, so a resumed run and an "
                f"evaluation see other values. Remove it, and set {setting}=true."
            )


def _keeps_a_mean(holder: Any) -> bool:
    """A fixed mean has no count beside it."""
    words = {word for name in getattr(holder, "__dict__", ()) for word in str(name).split("_")}
    return bool(words & {"mean", "mu"} and words & {"count", "n"})
