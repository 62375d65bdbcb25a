"""Action masks, which an environment gives in its observation or in its `info`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

from elasticrl.envs.spaces import keyed

MASK_KEY = "action_mask"


class MaskFromInfo(Box):
    """The space of a mask that travels with the observation, but that no model is shown."""


def observed(observations: Dict) -> Dict:
    """What the environment itself calls its observation."""
    if not isinstance(observations.get(MASK_KEY), MaskFromInfo):
        return observations
    return Dict([pair for pair in observations.items() if pair[0] != MASK_KEY])


def has_mask(mapping: Any) -> bool:
    return isinstance(mapping, Mapping) and MASK_KEY in mapping


def mask_of(info: Any) -> np.ndarray:
    """Flat. Gymnasium gives a mask of several choices as a tuple, with an array for each."""
    if not has_mask(info):
        raise ValueError(f"the first info had an '{MASK_KEY}', so each that is acted on needs one")
    mask = info[MASK_KEY]
    return np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)


def with_mask(observation: Any, mask: np.ndarray) -> dict[str, Any]:
    return {**keyed(observation), MASK_KEY: mask}
