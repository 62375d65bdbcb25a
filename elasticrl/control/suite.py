"""The DeepMind Control suite through Gymnasium's interface: `env.name=dm_control/DOMAIN_TASK`."""

import ctypes.util
import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from elasticrl.envs.factory import build_with_kwargs
from elasticrl.envs.family import Family
from elasticrl.envs.pool.builder import summary
from elasticrl.errors import UserError, import_extra, suggestion

PREFIX = "dm_control/"
VIDEO_SIZE = 240
RENDERING_CURE = (
    "Install libosmesa6, or libegl1 and a driver for it, and choose between them with "
    "MUJOCO_GL=osmesa or MUJOCO_GL=egl."
)


class Suite(Family):
    def factory(self) -> Callable[[], gymnasium.Env]:
        env = self.config.env
        return partial(_make, env.name, dict(env.kwargs), env.max_episode_steps)


def _make(name: str, kwargs: dict[str, Any], time_limit: int | None) -> gymnasium.Env:
    env = build_with_kwargs(name, partial(ControlSuite, name, **kwargs), ControlSuite, kwargs)
    return TimeLimit(env, time_limit) if time_limit else env


class ControlSuite(gymnasium.Env):
    """Observes `pixels`, an image `size` square, or `state`, the task's own numbers, or both.

    A step repeats its action and sums the rewards, and only its last frame is rendered. Without
    `shadows`, there are no reflections and no multisampling either, which software renders slowly.
    """

    def __init__(
        self,
        name: str,
        pixels: bool = True,
        state: bool = False,
        size: int = 84,
        action_repeat: int = 2,
        camera: int | str | None = None,
        shadows: bool = False,
    ) -> None:
        if not (pixels or state):
            raise UserError("There is nothing to observe: set env.kwargs.pixels or .state to true.")
        for key, value in (("size", size), ("action_repeat", action_repeat)):
            if type(value) is not int or value < 1:
                raise UserError(f"env.kwargs.{key} must be a whole number above 0, not {value}.")
        suite = _import_suite()
        tasks = {f"{PREFIX}{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
        if name not in tasks:
            raise UserError(f"There is no environment '{name}'.{suggestion(name, tasks)}")
        self._env = suite.load(*tasks[name])
        self._action_repeat = action_repeat
        self._size = size
        self._camera = (2 if tasks[name][0] == "quadruped" else 0) if camera is None else camera
        self._shadows = shadows
        self.metadata = {"render_fps": 1 / (action_repeat * self._env.control_timestep())}

        bounds = self._env.action_spec()
        low, high = (np.broadcast_to(end, bounds.shape) for end in (bounds.minimum, bounds.maximum))
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        self._parts: dict[str, spaces.Space] = {}
        if pixels:
            self._parts["pixels"] = spaces.Box(0, 255, (size, size, 3), np.uint8)
        if state:
            width = sum(int(np.prod(part.shape)) for part in self._env.observation_spec().values())
            self._parts["state"] = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.observation_space = spaces.Dict(self._parts)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.task.random.seed(seed % 2**32)
        return self._observe(self._env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        reward = 0.0
        for _ in range(self._action_repeat):
            step = self._env.step(action)
            reward += step.reward
            if step.last():
                break
        terminated = bool(step.last() and step.discount == 0)
        return self._observe(step), reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self._render(VIDEO_SIZE)

    def close(self) -> None:
        self._env.physics.free()  # left to the interpreter's exit, OSMesa prints a traceback

    def _observe(self, step: Any) -> dict[str, np.ndarray]:
        observation = {}
        if "pixels" in self._parts:
            observation["pixels"] = self._render(self._size)
        if "state" in self._parts:
            parts = [np.ravel(part) for part in step.observation.values()]
            observation["state"] = np.concatenate(parts, dtype=np.float32)
        return observation

    def _render(self, size: int) -> np.ndarray:
        physics = self._env.physics
        if not self._shadows:  # read when the first frame is rendered
            physics.model.vis.quality.offsamples = physics.model.vis.quality.shadowsize = 0
        flags = {} if self._shadows else {"shadow": False, "reflection": False}
        try:
            return physics.render(size, size, self._camera, render_flag_overrides=flags)
        except ValueError as error:
            raise UserError(f"Change env.kwargs.camera or .size: {summary(error)}") from error
        except (ImportError, RuntimeError) as error:
            raise UserError(f"MuJoCo cannot render: {summary(error)}. {RENDERING_CURE}") from error


def _import_suite() -> ModuleType:
    """MuJoCo chooses its renderer as it is imported, and by default wants a display."""
    if "MUJOCO_GL" not in os.environ:
        os.environ["MUJOCO_GL"] = _headless_renderer()
    try:
        return import_extra("dm_control.suite", "control")
    except (ImportError, AttributeError, RuntimeError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"MuJoCo cannot start with MUJOCO_GL={os.environ['MUJOCO_GL']}: {summary(error)}. "
            + RENDERING_CURE
        ) from error


def _headless_renderer() -> str:
    has_gpu = os.path.exists("/dev/nvidiactl")
    libraries = ("EGL", "OSMesa") if has_gpu else ("OSMesa", "EGL")
    return next((name.lower() for name in libraries if ctypes.util.find_library(name)), "off")
