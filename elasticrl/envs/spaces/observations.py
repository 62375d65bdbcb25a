"""Observations of any nesting as flat keys, each an array that arrives whole or not at all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from elasticrl.envs.spaces.actions import options_of
from elasticrl.envs.spaces.masks import LONE_KEY, MASK_KEY, flat_mask, keyed
from elasticrl.envs.spaces.text import Words, hashed_words
from elasticrl.errors import UserError, suggestion

Path = tuple[Any, ...]
_OF_NO_FIXED_SHAPE = (spaces.Graph, spaces.Sequence, spaces.OneOf)


class Misfit(UserError):
    """A value that its buffer would change. The space is wrong, so trying again is no cure."""


class Leaf:
    """One array of an observation."""

    def __init__(self, path: Path, space: Space, convert: Callable | None = None) -> None:
        #: Leads to it from `keyed(observation)`.
        self.path = path
        self.key = key_of(path)
        self.space = space
        self.shape = space.shape or ()
        self.dtype = np.dtype(np.int64 if isinstance(space, Discrete) else space.dtype)
        self.convert = convert
        self._largest = float(np.finfo(self.dtype.name).max) if self.dtype.kind == "f" else None
        is_one_int64 = self.dtype == np.int64 and not self.shape
        self._integers = range(-(2**63), 2**63) if is_one_int64 else range(0)

    def read(self, observation: Any, rows: int | None = None) -> Any:
        """From one environment's observation, or from a vector environment's `rows`."""
        if type(observation) is np.ndarray and self.path == (LONE_KEY,):
            return self.fitted(observation, rows)
        value = keyed(observation)
        for step in self.path:
            value = value[step]
        return self.fitted(value, rows)

    def fitted(self, value: Any, rows: int | None = None) -> Any:
        """ValueError for another shape, and Misfit for numbers that `dtype` cannot hold."""
        if type(value) is int and rows is None and value in self._integers:
            return value
        shape = self.shape if rows is None else (rows, *self.shape)
        try:
            array = np.asarray(self.convert(value, rows) if self.convert else value)
        except OverflowError as error:
            raise Misfit(f"The observation '{self.key}' {error}.") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"The observation '{self.key}' cannot be read: {error}") from None
        if array.shape != shape:
            if array.squeeze().shape != tuple(size for size in shape if size != 1):
                raise ValueError(f"The observation '{self.key}' is {array.shape}, not {shape}")
            array = array.reshape(shape)
        return array if array.dtype == self.dtype else self._cast(array)

    def _cast(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "biuf":
            raise ValueError(f"The observation '{self.key}' holds {array.dtype}, not numbers")
        # The quick way for the usual case, float64 under a float32 space.
        if self._largest and (
            array.dtype.kind == "f" and float(np.vdot(array, array)) < self._largest
        ):
            return array.astype(self.dtype)
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
        changed = np.isinf(cast) & np.isfinite(array) if self._largest else cast != array
        if changed.any():
            raise Misfit(
                f"The observation '{self.key}' has the value {array[changed][0]}, which its "
                f"{self.dtype} cannot hold. Declare an observation_space with a dtype that can."
            )
        return cast


def key_of(path: Path) -> Any:
    return path[0] if len(path) == 1 else "/".join(map(str, path))


def find_leaves(
    declared: Any, observation: Any, actions: Space | None, keys: Sequence[str] | None
) -> list[Leaf]:
    """Those in or under `keys`, or all, given the declared space (or None) and a real observation.

    Where the two disagree the observation wins, since wrappers often forget to update a space.
    """
    if not isinstance(observation, Mapping):
        declared = keyed(None if isinstance(declared, Mapping) else declared)
    found: dict[Any, tuple[Path, Any, Any]] = {}
    for entry in _entries((), declared, keyed(observation)):
        if found.setdefault(key := key_of(entry[0]), entry) is not entry:
            raise UserError(f"Two parts of the observation are called '{key}'. Rename one.")
    for key in keys or ():
        if not any(is_under(each, key) for each in found):
            names = list(map(str, found))
            raise UserError(
                f"The environment has no observation '{key}'. "
                f"It has: {', '.join(names)}.{suggestion(key, names)}"
            )
    chosen = [key for key in found if keys is None or any(is_under(key, each) for each in keys)]
    leaves = {key: _leaf(*found[key], actions) for key in chosen}
    for key, leaf in leaves.items():
        if leaf is None:
            raise _unreadable(*found[key], [str(key) for key in leaves if leaves[key]])
    return list(filter(None, leaves.values()))


def is_under(key: Any, branch: Any) -> bool:
    return key == branch or str(key).startswith(f"{branch}/")


def _entries(path: Path, declared: Any, value: Any) -> Iterator[tuple[Path, Any, Any]]:
    if path == (MASK_KEY,) or isinstance(declared, _OF_NO_FIXED_SHAPE):
        yield path, declared, value
    elif isinstance(value, Mapping):
        for key, child in value.items():
            space = declared.get(key) if isinstance(declared, Mapping) else None
            yield from _entries((*path, key), space, child)
    elif isinstance(declared, spaces.Tuple) and _has_length(value, len(declared)):
        for index, child in enumerate(value):
            yield from _entries((*path, index), declared[index], child)
    elif isinstance(value, tuple | list) and _as_numbers(value) is None:
        for index, child in enumerate(value):
            yield from _entries((*path, index), None, child)
    else:
        yield path, declared, value


def _has_length(value: Any, length: int) -> bool:
    is_sequence = isinstance(value, tuple | list) or bool(getattr(value, "shape", None))
    return is_sequence and len(value) == length


def _as_numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    return array if array.dtype.kind in "biuf" else None


def _leaf(path: Path, declared: Any, value: Any, actions: Space | None) -> Leaf | None:
    if isinstance(declared, _OF_NO_FIXED_SHAPE):
        return None
    if isinstance(value, str):
        words = Words.of(declared)
        return Leaf(path, words, partial(_read_text, words.shape[0]))
    array = _as_numbers(value)
    if path == (MASK_KEY,) and (array is None or isinstance(declared, spaces.Tuple)):
        return Leaf(path, Box(0, 1, flat_mask(value, actions).shape), partial(_read_mask, actions))
    if path == (MASK_KEY,) and _is_stacked(array, actions):
        return Leaf(path, Box(0, 1, np.shape(value)[1:]), _newest_frame)
    return None if array is None else Leaf(path, _space_of(declared, array))


def _space_of(declared: Any, array: np.ndarray) -> Space:
    is_plain = isinstance(declared, Box | Discrete | MultiDiscrete | MultiBinary)
    if is_plain and declared.shape == array.shape:
        would_round = array.dtype.kind == "f" and declared.dtype.kind != "f"
        if not would_round:
            return declared
    if array.dtype.kind == "f":
        return Box(-np.inf, np.inf, array.shape, array.dtype.type)
    if array.dtype.kind == "b":
        return Box(0, 1, array.shape, array.dtype.type)
    limits = np.iinfo(array.dtype)
    return Box(limits.min, limits.max, array.shape, array.dtype.type)


def _read_text(length: int, text: Any, rows: int | None) -> Any:
    if rows is None:
        return hashed_words(text, length)
    return [hashed_words(each, length) for each in text]


def _read_mask(actions: Space | None, mask: Any, rows: int | None) -> Any:
    if rows is None:
        return flat_mask(mask, actions)
    return [flat_mask(select(mask, row), actions) for row in range(rows)]


def _is_stacked(mask: np.ndarray | None, actions: Space | None) -> bool:
    if mask is None or actions is None:
        return False
    return mask.ndim == 2 and mask.shape[1] == sum(options_of(actions))


def _newest_frame(masks: Any, _rows: int | None) -> np.ndarray:
    return np.asarray(masks)[..., -1, :]


def select(observations: Any, rows: int | np.ndarray) -> Any:
    """Some rows of a vector environment's observations."""
    if isinstance(observations, Mapping):
        return {key: select(value, rows) for key, value in observations.items()}
    if not isinstance(observations, tuple):
        return observations[rows]
    if observations and isinstance(observations[0], str):  # Gymnasium's batch of texts
        return np.array(observations, object)[rows]
    return tuple(select(value, rows) for value in observations)


def _unreadable(path: Path, declared: Any, value: Any, others: list[str]) -> UserError:
    kind = f"{type(declared).__name__} space" if declared is not None else type(value).__name__
    cure = "Add a wrapper to env.wrappers that pads it into a Box of fixed shape."
    if isinstance(declared, spaces.OneOf):
        cure = "Flatten it, with env.wrappers=[FlattenObservation]."
    if others:
        cure += f" Or leave it out, with env.observation_keys=[{','.join(others)}]."
    return UserError(f"The observation '{key_of(path)}' is a {kind}, which cannot be read. {cure}")
