"""Applies `env.wrappers`, and notices wrappers whose state no checkpoint holds."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium

from elasticrl import registry
from elasticrl.envs import protocols
from elasticrl.envs.builder import summary
from elasticrl.errors import UserError, suggestion


class Wrapper(NamedTuple):
    name: str
    build: Callable[..., Any]
    kwargs: dict[str, Any]


def find_wrapper(name: str) -> Callable[..., Any]:
    """One of Gymnasium's by its bare name, or `module:Class`."""
    if name.isidentifier():
        if name not in gymnasium.wrappers.__all__:
            raise UserError(
                f"Gymnasium has no wrapper '{name}'.{suggestion(name, gymnasium.wrappers.__all__)} "
                "For another package's, write module:Class."
            )
        return pkgutil.resolve_name(f"gymnasium.wrappers:{name}")
    return registry.load("wrappers", name if ":" in name else ":".join(name.rsplit(".", 1)))


def wrapped(create_env: Callable[[], Any], wrappers: Sequence[Wrapper]) -> Any:
    """A new environment, with the first of `wrappers` innermost."""
    env = create_env()
    for name, build, kwargs in wrappers:
        try:
            env = build(env, **_with_tuples(build, kwargs))
        except Exception as error:
            protocols.close(env)
            raise UserError(
                f"{name}, in env.wrappers, cannot be applied with the arguments {kwargs}: "
                f"{summary(error)}"
            ) from error
    return env


def _with_tuples(build: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Settings have only lists, and some of Gymnasium's wrappers insist on a tuple."""
    parameters = inspect.signature(build).parameters.items()
    wanted = {key: str(each.annotation).lower() for key, each in parameters}
    tuples = {key for key, kinds in wanted.items() if "tuple" in kinds and "list" not in kinds}
    return kwargs | {key: tuple(kwargs[key]) for key in tuples if isinstance(kwargs.get(key), list)}


def unsaved_statistics(env: Any) -> Iterator[str]:
    """A warning for each wrapper around `env` that keeps a running mean."""
    while hasattr(env, "__dict__"):
        for name, value in vars(env).items():
            if type(value).__name__ == "RunningMeanStd":  # each library has a class of that name
                about_rewards = "ret" in name or "rew" in name
                setting = "rms_reward_norm" if about_rewards else "normalize_observations"
                yield (
                    f"The wrapper {type(env).__name__} keeps running statistics, which differ "
                    "between environments and are in no checkpoint, so a resumed run and an "
                    f"evaluation see other values. Remove it, and set {setting}=true."
                )
        slots = vars(env).get("envs")
        env = slots[0] if isinstance(slots, list) and slots else vars(env).get("env")
