"""Running statistics that wrappers keep, as `NormalizeObservation` does, for a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from elasticrl.envs.adapters.task_list import TaskList

#: Arrays as lists, by the path of wrappers that leads to each.
Kept = Mapping[str, Any]
_MEANS, _COUNTS = frozenset({"mean", "mu"}), frozenset({"count", "n"})
_SPREADS = frozenset({"var", "variance", "std", "m2", "s", "sum", "squares"})
_AS_BUILT = "_statistics_as_built"


def read_statistics(env: Any) -> dict[str, Any]:
    """A vector environment's last slot speaks for all. What has never moved is a setting."""
    found = {}
    for path, wrapper, holder, name in _numbers(env, ""):
        value = np.asarray(getattr(holder, name)).tolist()
        if value != vars(wrapper).get(_AS_BUILT, {}).get(path.rpartition("/")[2]):
            found[path] = value
    moving = {_holder(path) for path in found if _words(path) & _MEANS}
    return {path: value for path, value in found.items() if _holder(path) in moving}


def merged(kept: Kept, found: Kept) -> dict[str, Any]:
    """An environment that has been replaced has counted less, and is passed over."""
    counts = (path for path in kept.keys() & found.keys() if _words(path) & _COUNTS)
    behind = {_holder(path) for path in counts if np.any(np.less(found[path], kept[path]))}
    return {**kept, **{path: each for path, each in found.items() if _holder(path) not in behind}}


def follow_statistics(env: Any, kept: Kept) -> None:
    """So that all environments show a state alike. Another's wrapper may keep an episode's own."""
    for path, wrapper, holder, name in _numbers(env, ""):
        if _is_gymnasiums(wrapper):
            _put(holder, name, kept.get(path))


def with_statistics(kept: Kept, frozen: bool, env: Any, prefix: str = "") -> Any:
    """Puts them back. `frozen` stops them from moving, in wrappers that have Gymnasium's switch."""
    for layer, path in _layers(env, prefix):
        for label, create in layer.factories.items() if isinstance(layer, TaskList) else ():
            layer.factories[label] = partial(_built, kept, frozen, create, f"{path}{label}/")
    for path, wrapper, holder, name in _numbers(env, prefix):
        as_built = vars(wrapper).setdefault(_AS_BUILT, {})
        as_built.setdefault(path.rpartition("/")[2], np.asarray(getattr(holder, name)).tolist())
        if _put(holder, name, kept.get(path)) and frozen and _is_gymnasiums(wrapper):
            wrapper.update_running_mean = False
    return env


def _built(kept: Kept, frozen: bool, create_env: Callable[[], Any], prefix: str) -> Any:
    return with_statistics(kept, frozen, create_env(), prefix)


def _numbers(env: Any, prefix: str) -> Iterator[tuple[str, Any, Any, str]]:
    """Each one's path, its wrapper, and the object and attribute that hold it."""
    for wrapper, path in _layers(env, prefix):
        if "env" not in vars(wrapper):
            continue
        for attribute, holder in (("", wrapper), *vars(wrapper).items()):
            words = {name: _words(name) for name in getattr(holder, "__dict__", ())}
            every = set().union(*words.values())
            if attribute == "env" or not (every & _MEANS and every & _COUNTS):
                continue  # a fixed mean has no count beside it
            for name in (each for each in words if words[each] & (_MEANS | _COUNTS | _SPREADS)):
                if isinstance(getattr(holder, name), int | float | np.number | np.ndarray):
                    label = f"{path}{type(wrapper).__name__}.{attribute}.{name}"
                    yield label, wrapper, holder, name


def _put(holder: Any, name: str, value: Any) -> bool:
    own, saved = getattr(holder, name), np.asarray(value)
    if fits := saved.dtype.kind in "iuf" and np.shape(own) in ((), saved.shape):
        dtype = own.dtype if getattr(own, "ndim", 0) else None
        setattr(holder, name, np.array(saved, dtype) if saved.ndim else saved.item())
    return fits


def _is_gymnasiums(wrapper: Any) -> bool:
    return hasattr(type(wrapper), "update_running_mean")


def _holder(path: str) -> str:
    return path.rpartition(".")[0]


def _words(path: str) -> set[str]:
    return {*str(path).rpartition(".")[2].split("_")}


def _layers(env: Any, path: str) -> Iterator[tuple[Any, str]]:
    if not hasattr(env, "__dict__"):
        return
    yield env, path
    for label, task in env.built.items() if isinstance(env, TaskList) else ():
        yield from _layers(task, f"{path}{label}/")
    slots = vars(env).get("envs")
    for inner in slots if isinstance(slots, list) else [vars(env).get("env")]:
        yield from _layers(inner, path)
