"""Nests: a leaf, or dicts, lists and tuples of nests."""

from collections.abc import Callable, Iterator
from typing import Any

Nest = Any


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """A nest of the same shape that holds `function(leaf, *matching leaves of others)`."""
    if isinstance(nest, dict):
        if any(other.keys() != nest.keys() for other in others):
            raise ValueError(f"Nests differ in their keys: {[list(n) for n in (nest, *others)]}")
        return {
            key: map_leaves(function, value, *(other[key] for other in others))
            for key, value in nest.items()
        }
    if isinstance(nest, list | tuple):
        items = [map_leaves(function, *parts) for parts in zip(nest, *others, strict=True)]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest, *others)


def leaves(nest: Nest) -> Iterator[Any]:
    """The leaves, in insertion order."""
    if isinstance(nest, dict | list | tuple):
        for child in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(child)
    else:
        yield nest
