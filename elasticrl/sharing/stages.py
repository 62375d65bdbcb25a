"""One environment that can be watched, for each kind of task."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from elasticrl.atari.environment import is_atari
from elasticrl.catalog import find_task
from elasticrl.control.config import listed_tasks
from elasticrl.control.tasks import TaskList
from elasticrl.envs import protocols
from elasticrl.envs.builder import summary
from elasticrl.envs.config import EnvConfig
from elasticrl.envs.factory import gymnasium_factory
from elasticrl.envs.protocols import OneSlot, Step
from elasticrl.errors import RunError, UserError
from elasticrl.nethack.config import TASK_NAMES
from elasticrl.saved import Agent

DEFAULT_FPS = 30
ATARI_FPS = 60
ATARI_SCREEN = (("img_height", 210), ("img_width", 160), ("grayscale", False), ("stack_num", 1))
# Frames are drawn in memory. Otherwise pygame looks for a screen and speakers, greets the user
# on standard output, and takes SIGTERM for itself.
_HEADLESS_PYGAME = (
    ("SDL_VIDEODRIVER", "dummy"),
    ("SDL_AUDIODRIVER", "dummy"),
    ("SDL_NO_SIGNAL_HANDLERS", "1"),
    ("PYGAME_HIDE_SUPPORT_PROMPT", "1"),
)


@contextlib.contextmanager
def open_stage(agent: Agent) -> Iterator[Any]:
    """A plain environment that draws `rgb_array` frames, and plays as the agent's own does."""
    env = _stage(agent)
    try:
        yield env
    finally:
        protocols.close(env)


def frames_per_second(env: Any) -> float:
    return env.metadata.get("render_fps") or DEFAULT_FPS


def draw(env: Any, name: str) -> np.ndarray:
    """uint8 `[height, width, 3]`."""
    try:
        drawn = env.render()
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UserError(
            f"{name} needs a package to draw itself ({summary(error)}). For pygame, install the "
            "'video' extra from the elasticrl checkout with: pip install '.[video]'"
        ) from error
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"{name} failed to draw itself: {summary(error)}") from error
    frame = np.atleast_3d(drawn)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (1, 3, 4):
        raise UserError(f"For a video, {name}'s render() must return uint8 [height, width, 3].")
    return frame.repeat(3, 2) if frame.shape[2] == 1 else frame[..., :3]


def _stage(agent: Agent) -> Any:
    config, name = agent.config, agent.config.env.name
    if config.tasks:
        stages = {
            label: partial(_stage_of_one, agent, env)
            for label, env in listed_tasks(config, config.env).items()
        }
        return TaskList(stages, (agent.task.observations, agent.task.actions), config.rotate_tasks)
    if is_atari(name):
        return _AtariInColour(agent)
    if name in TASK_NAMES and config.compact_observations:  # which come without the terminal
        from elasticrl.nethack.environment import OBSERVATION_KEYS

        keys = {*OBSERVATION_KEYS, *config.env.kwargs.get("observation_keys", ())}
        return agent.whole_games(observation_keys=sorted(keys))()
    if name in TASK_NAMES or name.startswith(("MiniHack-", "dm_control/")):
        return agent.task.create_env()
    return _gymnasium_stage(agent)


def _stage_of_one(agent: Agent, env: EnvConfig) -> Any:
    config = dataclasses.replace(agent.config, env=env, tasks=None)
    return _stage(Agent(config, find_task(config), agent.model))


def _gymnasium_stage(agent: Agent) -> gymnasium.Env:
    for variable, value in _HEADLESS_PYGAME:
        os.environ.setdefault(variable, value)
    config = dataclasses.replace(agent.config.env, vectorized=False)
    with gymnasium_factory(config)() as probe:
        modes = probe.metadata.get("render_modes", ())
    if "rgb_array" not in modes:
        raise UserError(
            f"{config.name} cannot be filmed, as 'rgb_array' is not among its render_modes."
        )
    if probe.render_mode != "rgb_array":
        config.kwargs = config.kwargs | {"render_mode": "rgb_array"}
    return gymnasium_factory(config)()


class _AtariInColour:
    """ale-py's vector environment cannot draw. So a twin, with the same seed and the same
    actions, plays the same game and observes it at full size and in colour.
    """

    def __init__(self, agent: Agent) -> None:
        self._game = OneSlot(agent.whole_games()(1))
        self._twin = agent.whole_games(**dict(ATARI_SCREEN))(1)
        self._screen = np.empty(0)
        self.metadata = {"render_fps": ATARI_FPS / agent.config.env.kwargs.get("frameskip", 4)}

    def reset(self, *, seed: int) -> tuple[Any, Mapping]:
        self._screen = self._twin.reset(seed=seed)[0][0, 0]
        return self._game.reset(seed=seed)

    def step(self, action: Any) -> Step:
        screens, *_, info = self._twin.step(np.asarray([action]))
        self._screen = info.get("final_obs", screens)[0, 0]
        return self._game.step(action)

    def render(self) -> np.ndarray:
        return self._screen.repeat(2, 0).repeat(2, 1)

    def close(self) -> None:
        self._game.close()
        self._twin.close()
