"""What an environment observes and accepts, in the form that the pool's buffers hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space

from elasticrl.errors import UserError, suggestion

LONE_KEY = "state"


def keyed(observation: Any) -> Mapping[str, Any]:
    """With a lone array under the key that the pool gives it."""
    return observation if isinstance(observation, Mapping) else {LONE_KEY: observation}


@dataclass(frozen=True)
class Spaces:
    observation: Dict
    #: None for an environment that declares none; it is sent integers.
    action: Space | None
    #: Whether the environment's observations are dicts, and not lone arrays.
    keyed: bool

    def observation_formats(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """Each key's shape and dtype, for one environment."""
        return {
            key: (
                space.shape or (),
                np.dtype(np.int64 if isinstance(space, Discrete) else space.dtype),
            )
            for key, space in self.observation.items()
        }

    def action_format(self) -> tuple[tuple[int, ...], np.dtype]:
        if isinstance(self.action, Box):
            return self.action.shape, np.dtype(self.action.dtype)
        return getattr(self.action, "shape", ()), np.dtype(np.int64)

    def action_decoder(self) -> Callable[[np.ndarray], np.ndarray]:
        """Maps a policy's actions `[B, ...]` to a new array, which the environments may keep."""
        space = self.action
        if isinstance(space, Box):
            return lambda actions: np.minimum(np.maximum(actions, space.low), space.high)
        if isinstance(space, Discrete | MultiDiscrete) and np.any(space.start):
            return lambda actions: actions + space.start
        return np.ndarray.copy


def find_spaces(declared: Any, action: Any, observation: Any, keys: Sequence[str] | None) -> Spaces:
    """The spaces of one environment, given what it declares (or None) and a real observation.

    Where the two disagree the observation wins, since wrappers often forget to update a space.
    """
    is_keyed = isinstance(observation, Mapping)
    if is_keyed:
        values, parts = observation, declared if isinstance(declared, Mapping) else {}
    else:
        values, parts = {LONE_KEY: observation}, {LONE_KEY: declared}
    for key in keys or ():
        if key not in values:
            raise UserError(
                f"The environment has no observation '{key}'. It has: "
                f"{', '.join(map(str, values))}.{suggestion(key, map(str, values))}"
            )
    chosen = values if keys is None else keys
    spaces = {key: _observation_space(key, parts.get(key), values[key]) for key in chosen}
    return Spaces(Dict(spaces), _action_space(action), is_keyed)


def _observation_space(key: str, declared: Any, value: Any) -> Space:
    supported = isinstance(declared, Box | Discrete | MultiDiscrete | MultiBinary)
    if isinstance(declared, Space) and not supported:
        raise _unsupported_observation(key, f"{type(declared).__name__} space")
    try:
        array = np.asarray(value)
    except ValueError:
        raise _unsupported_observation(key, f"ragged {type(value).__name__}") from None
    if array.dtype.kind not in "biuf":
        raise _unsupported_observation(key, type(value).__name__)
    if supported and declared.shape == array.shape:
        would_round = array.dtype.kind == "f" and declared.dtype.kind != "f"
        if not would_round:
            return declared
    if array.dtype.kind == "f":
        return Box(-np.inf, np.inf, array.shape, array.dtype.type)
    if array.dtype.kind == "b":
        return Box(0, 1, array.shape, array.dtype.type)
    limits = np.iinfo(array.dtype)
    return Box(limits.min, limits.max, array.shape, array.dtype.type)


def _unsupported_observation(key: str, kind: str) -> UserError:
    return UserError(
        f"The observation '{key}' is a {kind}, which is not supported. Observations are Box, "
        "Discrete, MultiDiscrete or MultiBinary, or one Dict of these: convert it with a wrapper "
        "such as gymnasium.wrappers.FlattenObservation."
    )


def _action_space(space: Any) -> Space | None:
    kind = type(space).__name__
    if not isinstance(space, Space):
        # The old Gym's spaces have the same names and fields, in other classes.
        if kind == "Discrete":
            return Discrete(space.n, start=getattr(space, "start", 0))
        if kind == "MultiDiscrete":
            return MultiDiscrete(space.nvec)
        if kind != "Box":
            return None
        space = Box(space.low, space.high, dtype=space.dtype)
    if isinstance(space, Discrete | MultiDiscrete):
        return space
    if isinstance(space, Box):
        if np.dtype(space.dtype).kind == "f":
            return space
        kind = f"Box of {space.dtype}"
    raise UserError(
        f"The action space is a {kind}, which is not supported. "
        "Wrap the environment so that it takes Discrete, MultiDiscrete or floating-point Box."
    )
