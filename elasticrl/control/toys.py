"""Two made-up tasks that a CPU learns in minutes: `env.name=elasticrl.control.toys:Reach-v0`."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 20


class Point(gymnasium.Env):
    """A point in the square from -1 to 1. An action is its velocity."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    SPEED = 0.2

    position: np.ndarray
    goal: np.ndarray

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._place()
        return self._observe(), self._info()

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.position = (self.position + self.SPEED * np.clip(action, -1, 1)).clip(-1, 1)
        info = self._info()
        return self._observe(), self._reward(info["distance"]), False, False, info

    def _info(self) -> dict[str, Any]:
        distance = math.dist(self.position, self.goal)
        return {"position": self.position, "goal": self.goal, "distance": distance}

    def _place(self) -> None:
        raise NotImplementedError

    def _observe(self) -> Any:
        raise NotImplementedError

    def _reward(self, distance: float) -> float:
        raise NotImplementedError


class Reach(Point):
    """Steer the red spot to the green one. A step pays 1 there, falling to 0 at a distance of 1.

    With `vector`, the point's own position is given as numbers instead of being drawn.
    """

    SPOT_RADIUS = 0.2
    #: The image shows this far from the centre, so that a shift does not push a spot out of it.
    VIEW = 1.3

    def __init__(self, size: int = 24, vector: bool = False) -> None:
        parts: dict[str, spaces.Space] = {"pixels": spaces.Box(0, 255, (size, size, 3), np.uint8)}
        if vector:
            parts["position"] = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(parts)
        self._vector = vector
        self._axis = np.linspace(-self.VIEW, self.VIEW, size)

    def _place(self) -> None:
        self.position, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 2))

    def _observe(self) -> dict[str, np.ndarray]:
        pixels = np.zeros((len(self._axis), len(self._axis), 3), np.uint8)
        pixels[..., 1] = self._spot(self.goal)
        if self._vector:
            return {"pixels": pixels, "position": self.position.astype(np.float32)}
        pixels[..., 0] = self._spot(self.position)
        return {"pixels": pixels}

    def _spot(self, centre: np.ndarray) -> np.ndarray:
        across, up = np.exp(-(((self._axis - centre[:, None]) / self.SPOT_RADIUS) ** 2) / 2)
        return 255 * np.outer(up[::-1], across)

    def _reward(self, distance: float) -> float:
        return max(0.0, 1 - distance)


class HiddenGoal(Point):
    """From near the centre, go to an unseen goal, `angle` degrees round a circle of radius 0.8.

    The reward, minus the distance to the goal, is all that tells where it is.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, angle: float = 0.0) -> None:
        self.goal = 0.8 * np.array([math.cos(math.radians(angle)), math.sin(math.radians(angle))])

    def _place(self) -> None:
        self.position = self.np_random.uniform(-0.1, 0.1, 2)

    def _observe(self) -> np.ndarray:
        return self.position.astype(np.float32)

    def _reward(self, distance: float) -> float:
        return -distance


gymnasium.register("Reach-v0", f"{__name__}:Reach", max_episode_steps=EPISODE_STEPS)
gymnasium.register("HiddenGoal-v0", f"{__name__}:HiddenGoal", max_episode_steps=EPISODE_STEPS)
