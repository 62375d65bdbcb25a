"""Applies `env.wrappers`."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from elasticrl import registry
from elasticrl.envs.adapters import protocols
from elasticrl.envs.adapters.scoring import OwnReward, count_agents_rewards
from elasticrl.envs.adapters.teams import is_team
from elasticrl.envs.pool.builder import summary
from elasticrl.errors import UserError, suggestion
from elasticrl.privacy import without_secrets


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
    if isinstance(env, gymnasium.Env) and not protocols.method_of(env, "take_own_return"):
        env = OwnReward(env)
    for name, build, kwargs in wrappers:
        is_parallel = is_team(env) and not hasattr(env, "agent_iter")
        if is_parallel and not protocols.method_of(env, "take_own_return"):
            count_agents_rewards(env)
        try:
            env = build(env, **kwargs | as_tuples(build, kwargs))
        except Exception as error:
            protocols.close(env)
            raise UserError(
                f"{name}, in env.wrappers, cannot be applied with the arguments "
                f"{without_secrets(kwargs)}: "
                f"{summary(error)}"
            ) from error
    return env


def signature_of(creator: Any) -> Mapping[str, inspect.Parameter]:
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    return inspect.signature(creator).parameters


def as_tuples(creator: Any, kwargs: dict[str, Any]) -> dict[str, tuple]:
    """Those of `kwargs` that are declared as tuples, since settings have only lists."""
    lists = [key for key, value in kwargs.items() if isinstance(value, list)]
    declared = signature_of(creator) if lists else {}
    wanted = {key: str(declared[key].annotation).lower() for key in lists if key in declared}
    tuples = (key for key, kinds in wanted.items() if "tuple" in kinds and "list" not in kinds)
    return {key: tuple(kwargs[key]) for key in tuples}


def layers_of(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the environment itself, or to a vector environment's first."""
    while hasattr(env, "__dict__"):
        yield env
        slots = vars(env).get("envs")
        env = slots[0] if isinstance(slots, list) and slots else vars(env).get("env")
