"""Finds the environment and the model that a config names."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gymnasium import spaces
from torch import nn

from elasticrl.atari.models import ImpalaResNet
from elasticrl.config import Config
from elasticrl.control.config import listed_tasks
from elasticrl.control.model import DrqModel
from elasticrl.control.tasks import TaskList
from elasticrl.envs.factory import describe, find_spec, gymnasium_factory
from elasticrl.envs.masks import observed
from elasticrl.errors import UserError, suggestion
from elasticrl.models.auto import AutoModel
from elasticrl.models.contract import Model
from elasticrl.nethack.config import TASK_NAMES


class Task(NamedTuple):
    """An environment that is ready for a pool."""

    create_env: Callable[..., Any]
    vectorized: bool
    observations: spaces.Dict
    actions: spaces.Space


def find_task(config: Config) -> Task:
    """Builds one environment here, so that a mistake shows before any worker starts."""
    if config.tasks:
        return _task_list(config)
    env = config.env
    create_env: Callable[..., Any]
    vectorized = False
    # Each domain is imported only when it is asked for: start-up time matters.
    if env.name in TASK_NAMES or env.name.startswith("MiniHack-"):
        from elasticrl.nethack.environment import minihack_factory, nethack_factory

        if env.vectorized:
            raise UserError(f"{env.name} has no vector version: set env.vectorized=false.")
        if env.name in TASK_NAMES:
            create_env = nethack_factory(env.name, config, env.max_episode_steps, env.kwargs)
        else:
            create_env = minihack_factory(env.name, env.max_episode_steps, env.kwargs)
    elif env.name.startswith("ALE/"):
        from elasticrl.atari.environment import atari_factory

        create_env, vectorized = atari_factory(env), True
    elif env.name.startswith("dm_control/"):
        from elasticrl.control.suite import suite_factory

        create_env = suite_factory(env)
    else:
        _refuse_misspelt_task(env.name)
        create_env, vectorized = gymnasium_factory(env), env.vectorized
    return Task(create_env, vectorized, *describe(create_env, vectorized))


def build_model(config: Config, task: Task) -> Model:
    is_drq = (config.model, config.algorithm) == ("auto", "drq")
    model = DrqModel if is_drq else _model_class(config.model)
    missing = set(model.observation_keys or ()) - set(task.observations.keys())
    if missing:
        raise UserError(
            f"model={config.model} reads {', '.join(sorted(missing))}, which "
            f"env.name={config.env.name} does not give. Use model=auto."
        )
    return model(observed(task.observations), task.actions, config)


def _task_list(config: Config) -> Task:
    tasks = {
        label: find_task(dataclasses.replace(config, env=env, tasks=None))
        for label, env in listed_tasks(config, config.env).items()
    }
    first_label, first = next(iter(tasks.items()))
    for label, task in tasks.items():
        if task.vectorized:
            raise UserError(f"The task '{label}' is a vector environment, which cannot be listed.")
        if (task.observations, task.actions) != (first.observations, first.actions):
            raise UserError(
                f"The task '{label}' has {task.observations} and {task.actions}, but "
                f"'{first_label}' has {first.observations} and {first.actions}. "
                "List only tasks with the same observations and actions."
            )
    factories = {label: task.create_env for label, task in tasks.items()}
    both_spaces = first.observations, first.actions
    return first._replace(create_env=partial(TaskList, factories, both_spaces, config.rotate_tasks))


def _refuse_misspelt_task(name: str) -> None:
    if ":" not in name and name.islower():
        try:
            find_spec(name)
        except UserError as error:
            if hint := suggestion(name, TASK_NAMES):
                raise UserError(f"There is no environment '{name}'.{hint}") from error


def _model_class(name: str) -> type[Model]:
    if name == "auto":
        return AutoModel
    if name == "ImpalaResNet":
        return ImpalaResNet
    if ":" in name:
        found = users_class("model", name, nn.Module)
        # A plain module gets the contract's defaults.
        return found if issubclass(found, Model) else type(found.__name__, (found, Model), {})
    from elasticrl.nethack.models import MODELS
    from elasticrl.nethack.models.symbolic import Symbolic

    models = {**MODELS, "Symbolic": Symbolic}
    if name not in models:
        known = ["auto", "ImpalaResNet", *models]
        raise UserError(
            f"There is no model '{name}'.{suggestion(name, known)} "
            f"Use one of {', '.join(known)}, or package.module:Class."
        )
    return models[name]


def users_class(key: str, name: str, base: type) -> Any:
    """The class that the setting `key` names as `package.module:Class`."""
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot load {key}={name}: {error}. Check the name, and PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}={name} is not a class derived from {base.__name__}.")
    return found
