"""Action spaces. A policy gives one array for each step, and an environment gets its own kind.

The parts of a Dict or a Tuple lie flat and end to end in that array, in the space's order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from gymnasium.vector.utils import batch_space, iterate

from elasticrl.errors import UserError

#: An integer Box with a wider range is steered like a continuous one, and rounded.
MOST_INTEGER_OPTIONS = 256


def parts_of(space: Space) -> list[Space]:
    if not isinstance(space, Dict | Tuple):
        return [space]
    children = space.values() if isinstance(space, Dict) else space.spaces
    return [part for child in children for part in parts_of(child)]


def size_of(part: Space) -> int:
    return math.prod(part.shape or ())


def options_of(space: Space) -> list[int]:
    """How many options each discrete choice in an action has. Continuous parts have no entry."""
    if isinstance(space, Dict | Tuple):
        return [count for part in parts_of(space) for count in options_of(part)]
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, MultiBinary):
        return [2] * size_of(space)
    if isinstance(space, Box) and np.dtype(space.dtype).kind in "biu":
        counts = space.high.astype(float) - space.low + 1
        if counts.max() <= MOST_INTEGER_OPTIONS:
            return np.ravel(counts).astype(int).tolist()
    return []


def action_format(space: Space | None) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of one action as a policy gives it. Choices are counted from 0."""
    if space is None:
        return (), np.dtype(np.int64)
    if is_floating(space):
        return space.shape or (), np.dtype(space.dtype)
    parts = parts_of(space)
    shape = (sum(map(size_of, parts)),) if isinstance(space, Dict | Tuple) else space.shape or ()
    return shape, np.dtype(np.int64 if all(map(options_of, parts)) else np.float32)


def batch_decoder(space: Space | None) -> Callable[[np.ndarray], Any]:
    """From a policy's actions `[B, ...]` to a vector environment's, in arrays that it may keep."""
    if space is None or (isinstance(space, Discrete) and not space.start):
        return np.ndarray.copy
    if not isinstance(space, Dict | Tuple):
        return _part_decoder(space)
    parts = parts_of(space)
    decoders, ends = list(map(_part_decoder, parts)), np.cumsum(list(map(size_of, parts)))

    def decode(actions: np.ndarray) -> Any:
        columns = zip(decoders, parts, np.split(actions, ends[:-1], 1), strict=True)
        decoded = (each(flat.reshape(-1, *(part.shape or ()))) for each, part, flat in columns)
        return _nested(space, decoded)

    return decode


def row_decoder(space: Space | None, rows: int) -> Callable[[np.ndarray], Sequence[Any]]:
    """From a policy's actions `[rows, ...]` to an action for each of as many environments."""
    decode: Any = batch_decoder(space)
    if isinstance(space, Dict | Tuple):
        split = partial(iterate, batch_space(space, rows))
        return lambda actions: list(split(decode(actions)))
    if getattr(space, "shape", None):
        return decode
    if decode is np.ndarray.copy:
        return np.ndarray.tolist
    return lambda actions: decode(actions).tolist()


def supported(space: Any) -> Space | None:
    """`space` in Gymnasium's classes; None if it is no space. UserError if no policy fits it."""
    if not isinstance(space, Space):
        space = _from_old_gym(space)
    if isinstance(space, Dict | Tuple) and len(space):
        for child in space.values() if isinstance(space, Dict) else space.spaces:
            supported(child)
    elif not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary | None):
        raise UserError(
            f"The action space is or holds {space}, which is not supported. Actions are Box, "
            "Discrete, MultiDiscrete and MultiBinary, in any Dict or Tuple: add a wrapper that "
            "takes these to env.wrappers."
        )
    return space


def _from_old_gym(space: Any) -> Space | None:
    """Its spaces have the same names and fields, in other classes."""
    match type(space).__name__:
        case "Discrete":
            return Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return MultiDiscrete(space.nvec)
        case "Box":
            return Box(space.low, space.high, dtype=space.dtype)
    return None


def is_floating(space: Space) -> bool:
    return isinstance(space, Box) and np.dtype(space.dtype).kind == "f"


def _part_decoder(part: Any) -> Callable[[np.ndarray], np.ndarray]:
    if is_floating(part):
        return lambda values: np.minimum(
            np.maximum(values.astype(part.dtype, copy=False), part.low), part.high
        )
    if not options_of(part):
        return lambda values: (
            values.astype(float).round().clip(part.low, part.high).astype(part.dtype)
        )
    first = np.asarray(part.low if isinstance(part, Box) else getattr(part, "start", 0), np.int64)
    return lambda indices: (indices.astype(np.int64) + first).astype(part.dtype, copy=False)


def _nested(space: Space, parts: Iterator[np.ndarray]) -> Any:
    if isinstance(space, Dict):
        return {key: _nested(child, parts) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(_nested(child, parts) for child in space.spaces)
    return next(parts)
