"""Nests: a leaf, or dicts, lists and tuples of nests."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Nest = Any
BRANCHES = (dict, list, tuple)


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """A nest of the same shape that holds `function(leaf, *matching leaves of others)`."""
    if not isinstance(nest, BRANCHES):
        return function(nest, *others)
    items = [map_leaves(function, *children) for children in _children(nest, *others)]
    if isinstance(nest, dict):
        return dict(zip(nest, items, strict=True))
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)


def leaves(nest: Nest) -> Iterator[Any]:
    """The leaves, in insertion order."""
    return (leaf for leaf, _ in paired_leaves(nest, nest))


def paired_leaves(nest: Nest, other: Nest) -> list[tuple[Any, Any]]:
    """Each leaf of `nest`, with the matching one of `other`."""
    if not isinstance(nest, BRANCHES):
        return [(nest, other)]
    pairs: list[tuple[Any, Any]] = []
    for pair in _children(nest, other):
        pairs += paired_leaves(*pair) if isinstance(pair[0], BRANCHES) else [pair]
    return pairs


def _children(nest: Nest, *others: Nest) -> Iterable[tuple[Nest, ...]]:
    if not isinstance(nest, dict):
        return zip(nest, *others, strict=True)
    if any(other.keys() != nest.keys() for other in others):
        raise ValueError(f"Nests differ in their keys: {[list(n) for n in (nest, *others)]}")
    return zip(nest.values(), *(map(other.__getitem__, nest) for other in others), strict=True)
