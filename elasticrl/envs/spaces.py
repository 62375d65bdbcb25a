"""What an environment observes and accepts, in the form that the pool's buffers hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space

from elasticrl.envs.observations import Leaf, find_leaves

#: A bound past this only says that there is none.
NO_REAL_BOUND = 2**31 - 2


@dataclass(frozen=True)
class Spaces:
    leaves: tuple[Leaf, ...]
    #: None for an environment that declares none; it is sent integers.
    action: Space | None
    #: Whether the environment's observations are mappings.
    keyed: bool
    #: The rows that one game of several agents takes; 0 for an ordinary environment.
    agents: int = 0

    @cached_property
    def observation(self) -> Dict:
        return Dict({leaf.key: leaf.space for leaf in self.leaves})

    def observation_formats(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """Each key's shape and dtype, for one environment."""
        formats = {leaf.key: (leaf.shape, leaf.dtype) for leaf in self.leaves}
        return {key: formats[key] for key in self.observation}


def find_spaces(env: Any, keys: Sequence[str] | None) -> Spaces:
    """Of a `Single`, a `Vector` or a `Team`."""
    observation = env.first_observation
    leaves = find_leaves(env.observation_space, observation, env.action_space, keys)
    return Spaces(tuple(leaves), env.action_space, isinstance(observation, Mapping), env.agents)
