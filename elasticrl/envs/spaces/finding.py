"""What an environment observes and accepts, in the form that the pool's buffers hold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from gymnasium.spaces import Box, Dict, Space, Tuple

from elasticrl.envs.spaces.observations import Leaf, find_leaves

#: A bound past this only says that there is none.
NO_REAL_BOUND = 2**31 - 2
_MOST_SPELLED = 32
_BOUNDS = re.compile(r"Box\((\[.*?\]|\S+) to (\[.*?\]|[^\s,]+), ")


@dataclass(frozen=True)
class Spaces:
    leaves: tuple[Leaf, ...]
    #: None for an environment that declares none; it is sent integers.
    action: Space | None
    #: Whether the environment's observations are mappings.
    keyed: bool
    #: The rows that one game of several agents takes; 0 for an ordinary environment.
    agents: int = 0
    #: The Gymnasium ids that it was made from, if `probe` has looked.
    ids: tuple[str, ...] = ()
    #: Whether a wrapper keeps running statistics, if `probe` has looked.
    has_statistics: bool = False

    @cached_property
    def observation(self) -> Dict:
        return Dict({leaf.key: leaf.space for leaf in self.leaves})

    def observation_formats(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """Each key's shape and dtype, for one environment."""
        formats = {leaf.key: (leaf.shape, leaf.dtype) for leaf in self.leaves}
        return {key: formats[key] for key in self.observation}


def in_words(space: Space) -> str:
    """Its kind, keys, order, sizes and bounds, spelled alike by every release of Gymnasium."""
    if isinstance(space, Dict):
        return "{" + ", ".join(f"{key}: {in_words(each)}" for key, each in space.items()) + "}"
    if isinstance(space, Tuple):
        return f"({', '.join(map(in_words, space.spaces))})"
    if isinstance(space, Box):
        bounds = f"{_numbers(space.low)} to {_numbers(space.high)}"
        return f"Box({bounds}, {list(space.shape)}, {space.dtype})"
    parts = (getattr(space, name) for name in ("n", "nvec") if hasattr(space, name))
    start = getattr(space, "start", 0)
    first = f", from {_numbers(start)}" if np.any(start) else ""
    return f"{type(space).__name__}({', '.join(str(np.asarray(n).tolist()) for n in parts)}{first})"


def as_recorded(space: Space, words: str, *, bounds: bool = True) -> Space | None:
    """With the order of keys and the `bounds` that `words` tell. None if it differs in more."""
    recorded = iter(_BOUNDS.findall(words))

    def rebuilt(part: Space) -> Space:
        if isinstance(part, Dict):
            keys = sorted(part, key=lambda key: f" {words.replace('{', ' ')}".find(f" {key}: "))
            return Dict([(key, rebuilt(part[key])) for key in keys])
        if isinstance(part, Tuple):
            return Tuple(map(rebuilt, part.spaces))
        if not (isinstance(part, Box) and bounds):
            return part
        if (texts := next(recorded, ())) == (_numbers(part.low), _numbers(part.high)):
            return part
        kind: Any = part.dtype
        numbers = (np.array(text.strip("[]").split(","), float) for text in texts)
        low, high = (np.resize(each, part.shape).astype(kind) for each in numbers)
        return Box(low, high, dtype=kind)

    def outline(text: str) -> str:
        return re.sub(r"float\d+", "float", _BOUNDS.sub("Box(", text))

    try:
        found = rebuilt(space)
    except ValueError:  # its bounds were too many to spell out, or it was no Box
        return None
    return found if outline(in_words(found)) == outline(words) else None


def _numbers(values: Any) -> str:
    flat = np.ravel(values).astype(np.float64)
    if len(distinct := np.unique(flat)) == 1:
        return f"{distinct[0]:g}"
    if len(flat) > _MOST_SPELLED:
        return f"#{xxhash.xxh32_hexdigest(flat.astype(np.float32).tobytes())}"
    return f"[{', '.join(f'{each:g}' for each in flat)}]"


def find_spaces(env: Any, keys: Sequence[str] | None) -> Spaces:
    """Of a `Single`, a `Vector` or a `Team`."""
    observation = env.first_observation
    leaves = find_leaves(env.observation_space, observation, env.action_space, keys)
    return Spaces(tuple(leaves), env.action_space, isinstance(observation, Mapping), env.agents)
