"""Builds a peer's model and algorithm from its config, and from what the run has saved."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from elasticrl.algorithms.contract import Algorithm, Parts
from elasticrl.algorithms.impala import Impala
from elasticrl.algorithms.kickstarting import Teacher
from elasticrl.algorithms.ppo import Ppo
from elasticrl.catalog import Task, build_model, find_task, users_class
from elasticrl.config import Config
from elasticrl.control.drq import Drq
from elasticrl.errors import UserError
from elasticrl.machine import gibibytes, memory_limit
from elasticrl.models.contract import Model
from elasticrl.models.normalising import normalisers_of
from elasticrl.models.runner import Runner
from elasticrl.nethack.config import TASK_NAMES
from elasticrl.saved import config_of, load_agent, load_weights, without_sources
from elasticrl.stats import Statistics
from elasticrl.training.replica import Replica
from elasticrl.weights import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)

BYTES_OF_SCALARS_IN_A_FRAME = 40
Saved = tuple[Path, Checkpoint]


class Assembly(NamedTuple):
    #: After a warm start, with the settings that built the model.
    config: Config
    task: Task
    replica: Replica


def assemble(config: Config, resumed: Saved | None, device: torch.device) -> Assembly:
    """Weights come from the run's own checkpoint, else from a warm start, else are drawn."""
    source = resumed
    if config.warmstart_from_path:
        path = Path(config.warmstart_from_path)
        source = resumed or (path, read_checkpoint(path))
        config = dataclasses.replace(config, **config_of(source[1]).architecture())
    if config.seed is not None:
        torch.manual_seed(config.seed)
    task = find_task(config)
    model = build_model(without_sources(config) if source else config, task)
    if source:
        _load(model, config, source, resuming=source is resumed)
    _share_lstm(model, config, load=not resumed)

    runner = Runner(
        model,
        task.observations,
        task.actions,
        device,
        autocast=config.autocast,
        compiled=config.compile,
        environment=config.env.name,
    )
    _require_memory(config, task, runner)
    statistics = Statistics.from_payloads(each.prior() for each in normalisers_of(model) if source)
    replica = Replica(runner, _algorithm(config, task, runner, statistics), statistics)
    if resumed:
        replica.load_state_dict(resumed[1]["learner_state"])
    return Assembly(config, task, replica)


def _load(model: Model, config: Config, source: Saved, *, resuming: bool) -> None:
    path, checkpoint = source
    if not resuming:
        load_weights(model, checkpoint, path, "Use the environment that it was trained on.")
        log.info("Warm start: took all of %s's weights from %s", config.model, path)
        return
    then, now = (
        each.update_settings() | {"batch_size": each.batch_size}
        for each in (config_of(checkpoint), config)
    )
    changes = ", ".join(
        f"{key} was {then.get(key)} and is {now.get(key)}"
        for key in then | now
        if then.get(key) != now.get(key)
    )
    cure = f"({changes}.) " if changes else ""
    cure += "Use the settings that it was trained with, or another savedir for a new run."
    load_weights(model, checkpoint, path, cure)
    if changes:
        log.warning("Resuming with changed settings: %s.", changes)


def _require_memory(config: Config, task: Task, runner: Runner) -> None:
    """A lower bound, since it leaves out the activations."""
    if runner.device.type != "cpu":
        return
    shown = [task.observations[key] for key in runner.observation_keys]
    frame = sum(np.asarray(space.sample()).nbytes for space in shown)
    frame += 4 * runner.distribution.num_logits + BYTES_OF_SCALARS_IN_A_FRAME
    unrolls = config.num_envs + 2 * config.batch_size
    weights = sum(
        each.nbytes * (4 if each.requires_grad else 1) for each in runner.model.parameters()
    )
    needed = weights + unrolls * (config.unroll_length + 1) * frame
    if needed > memory_limit():
        raise UserError(
            f"The model and its unrolls need at least {gibibytes(needed)}, and there is "
            f"{gibibytes(memory_limit())} of memory. Lower unroll_length, batch_size or "
            "actor_batch_size."
        )


def _share_lstm(model: Model, config: Config, *, load: bool) -> None:
    if config.pt_lstm_hs or not config.lstm_hs_grad_on:
        from elasticrl.nethack import pretrained

        if config.pt_lstm_hs and config.pt_lstm_hs_path and load:
            pretrained.load_lstm(model, config.pt_lstm_hs_path)
        if not config.lstm_hs_grad_on:
            pretrained.freeze_lstm(model)


def _algorithm(config: Config, task: Task, runner: Runner, statistics: Statistics) -> Algorithm:
    parts = Parts(runner, statistics, config.num_envs)
    if ":" in config.algorithm:
        return users_class("algorithm", config.algorithm, Algorithm)(parts, config)
    if config.algorithm == "drq":
        source = {"name": config.env.name, "kwargs": config.env.kwargs, "tasks": config.tasks}
        return Drq(
            parts,
            config,
            savedir=Path(config.savedir),
            source=source,
            virtual_batch_size=config.virtual_batch_size,
            autocast=config.autocast,
        )
    kind = Ppo if config.algorithm == "ppo" else Impala
    reinforcement = kind(parts, config, _teacher(config, task, runner))
    return (
        _cloning(config, task, runner, reinforcement) if config.supervised_loss else reinforcement
    )


def _cloning(config: Config, task: Task, runner: Runner, reinforcement: Algorithm) -> Algorithm:
    if config.env.name not in TASK_NAMES:
        raise UserError("Cloning reads NetHack games: use a NetHack task, or supervised_loss=0.")

    if missing := [key for key in runner.model_keys if not key.startswith("tty_")]:
        raise UserError(
            f"model={config.model} reads {', '.join(missing)}, which recorded games do not hold. "
            "Use one of NetHack's models, or supervised_loss=0."
        )

    from elasticrl.nethack.cloning.algorithms import Cloning, WithCloning
    from elasticrl.nethack.cloning.demonstrations import Demonstrations
    from elasticrl.nethack.dataset import select_games

    games = select_games(config, config.character)
    with task.create_env() as game:
        keys = [int(key) for key in game.actions]
    demonstrations = Demonstrations(runner, games, keys, config, config, config.micro_batch_size)
    if config.behavioural_clone:
        return Cloning(
            reinforcement.optimizer, demonstrations, config.batch_size, config.cloning_env_steps
        )
    return WithCloning(reinforcement, demonstrations)


def _teacher(config: Config, task: Task, student: Runner) -> Teacher | None:
    if not (config.use_kickstarting and config.kickstarting_path):
        return None
    agent = load_agent(config.kickstarting_path)
    teacher = agent.runner(student.device)
    sees_the_same = all(
        key in student.observation_keys
        and agent.task.observations[key].shape == task.observations[key].shape
        for key in teacher.model_keys
    )
    if agent.task.actions != task.actions or not sees_the_same:
        raise UserError(
            f"The teacher {config.kickstarting_path} was trained on {agent.config.env.name} "
            f"({agent.task.actions}; reads {', '.join(teacher.model_keys)}), and the student "
            f"has {task.actions} and reads {', '.join(student.model_keys)}. "
            "Use a teacher with the student's actions and observations."
        )
    return Teacher(teacher, config.num_envs)
