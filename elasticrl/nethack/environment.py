"""NetHack's tasks and MiniHack's, as Gymnasium environments that can be seeded and truncated."""

import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from nle import nethack
from nle.env import NLE, tasks

from elasticrl.errors import UserError, import_extra, suggestion
from elasticrl.nethack.config import NetHackConfig
from elasticrl.nethack.glyphs import draw_terminal

#: NLE's own challenge class refuses seeds, so the same game is set up from the score task.
TASKS: dict[str, Callable[..., NLE]] = {
    "challenge": partial(
        tasks.NetHackScore,
        actions=nethack.ACTIONS,
        allow_all_yn_questions=True,
        allow_all_modes=True,
    ),
    "score": tasks.NetHackScore,
    "staircase": tasks.NetHackStaircase,
    "pet": tasks.NetHackStaircasePet,
    "oracle": tasks.NetHackOracle,
    "gold": tasks.NetHackGold,
    "eat": tasks.NetHackEat,
    "scout": tasks.NetHackScout,
}
OBSERVATION_KEYS = ("tty_chars", "tty_colors", "tty_cursor", "message", "blstats")
MAX_EPISODE_STEPS = 100_000
NO_PROGRESS_TIMEOUT = 150

Observation = dict[str, np.ndarray]


class Game(gym.Env):
    """An NLE game, whose seeds and limits are kept here since NLE's lose the last observation.

    Observation arrays are NLE's own, and the next step overwrites them.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(
        self,
        game: NLE,
        max_episode_steps: int | None = None,
        no_progress_timeout: int | None = None,
        penalty: Callable[[int, int], float] | None = None,
    ) -> None:
        self.game = game
        self.observation_space = game.observation_space
        self.action_space = game.action_space
        self.actions = game.actions
        self.max_episode_steps = max_episode_steps or game._max_episode_steps
        game._max_episode_steps = float("inf")
        self._no_progress_timeout = no_progress_timeout
        self._penalty = penalty

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        core, display, python = self.np_random.integers(2**63, size=3).tolist()
        self.game.seed(core, display, reseed=False)
        self.game._frozen_steps = 0
        outside = random.getstate()
        random.seed(python)  # Some MiniHack tasks pick their level with the global generator.
        try:
            observation, _ = self.game.reset(options=options or None)
        finally:
            random.setstate(outside)
        self._steps = self._frozen_steps = 0
        self._stats = self._raw("blstats").tolist()
        return observation, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = self.game.step(action)
        stats = self._raw("blstats").tolist()
        turns = max(0, stats[nethack.NLE_BL_TIME] - self._stats[nethack.NLE_BL_TIME])
        playing = stats[nethack.NLE_BL_TIME] > 0  # The statistics are zeroed when the game ends.
        if playing:
            self._stats = stats
        self._steps += 1
        self._frozen_steps = self._frozen_steps + 1 if playing and not turns else 0
        if self._penalty:
            reward += self._penalty(self._frozen_steps, turns)

        stalled = not terminated and self._frozen_steps == self._no_progress_timeout
        truncated = not (terminated or stalled) and self._steps >= self.max_episode_steps
        if not (terminated or stalled or truncated):
            return observation, reward, False, False, {}
        if self.game.savedir and not terminated:  # A recording is listed only if its game ends.
            observation = {key: array.copy() for key, array in observation.items()}
            self.game._quit_game(self.game.last_observation, False)
        return observation, reward, not truncated, truncated, self._summary(info, stalled)

    def render(self) -> Any:
        return draw_terminal(self._raw("tty_chars"), self._raw("tty_colors"))

    def close(self) -> None:
        self.game.close()

    def _raw(self, key: str) -> np.ndarray:
        return self.game.last_observation[self.game._observation_keys.index(key)]

    def _summary(self, info: dict[str, Any], stalled: bool) -> dict[str, float]:
        summary = {
            "score": self._stats[nethack.NLE_BL_SCORE],
            "depth": self._stats[nethack.NLE_BL_DEPTH],
            "turns": self._stats[nethack.NLE_BL_TIME],
        }
        if self._no_progress_timeout:
            summary["stalled"] = int(stalled)
        if isinstance(self.game, tasks.NetHackStaircase):
            summary["success"] = int(info["end_status"] == self.game.StepStatus.TASK_SUCCESSFUL)
        return summary


def step_penalty(mode: str, per_step: float, per_turn: float, frozen: int, turns: int) -> float:
    """What is added to a step's reward, when game time has stood still for `frozen` steps."""
    factors = {
        "constant": min(frozen, 1),
        "always": 1,
        "linear": frozen,
        "square": frozen**2,
        "exp": 2 ** min(frozen, 40),  # Capped, so that its square is finite in float32.
    }
    return factors[mode] * per_step + turns * per_turn


def nethack_factory(
    name: str, config: NetHackConfig, max_episode_steps: int | None, kwargs: dict[str, Any]
) -> Callable[[], Game]:
    """A picklable `create_env` for a task. `kwargs` go to NLE, but for `no_progress_timeout`."""
    if name not in TASKS:
        raise UserError(
            f"'{name}' is not a NetHack task ({', '.join(TASKS)}).{suggestion(name, TASKS)}"
        )
    options = {
        "character": config.character,
        "observation_keys": OBSERVATION_KEYS,
        "fix_moon_phase": True,  # Otherwise a seeded game depends on the date.
        "penalty_step": 0.0,
        **kwargs,
    }
    timeout = options.pop(
        "no_progress_timeout", NO_PROGRESS_TIMEOUT if name == "challenge" else None
    )
    penalty = None
    if config.penalty_step or config.penalty_time:
        penalty = partial(
            step_penalty, config.fn_penalty_step, config.penalty_step, config.penalty_time
        )
    limit = max_episode_steps or MAX_EPISODE_STEPS
    return partial(_create_nethack, name, options, limit, timeout, penalty)


def minihack_factory(
    name: str, max_episode_steps: int | None, kwargs: dict[str, Any]
) -> Callable[[], Game]:
    """A picklable `create_env` for a `MiniHack-...` id. With no limit, the task's own holds."""
    _minihack_spec(name)
    options = {"observation_keys": ("chars_crop",), "fix_moon_phase": True, **kwargs}
    return partial(_create_minihack, name, options, max_episode_steps)


def _create_nethack(name: str, options: dict[str, Any], *rules: Any) -> Game:
    return Game(_build(name, TASKS[name], options), *rules)


def _create_minihack(name: str, options: dict[str, Any], max_episode_steps: int | None) -> Game:
    spec = _minihack_spec(name)
    task = gym.envs.registration.load_env_creator(spec.entry_point)
    return Game(_build(name, task, spec.kwargs | options), max_episode_steps)


def _build(name: str, task: Callable[..., Any], options: dict[str, Any]) -> NLE:
    try:
        return task(**options)
    except ImportError as error:
        raise UserError(f"Cannot create '{name}'. {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"Cannot create '{name}' ({error}). Check env.kwargs.") from error


def _minihack_spec(name: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")
        import_extra("minihack", "minihack")
    if name not in gym.registry:
        raise UserError(f"'{name}' is not a MiniHack task.{suggestion(name, gym.registry)}")
    return gym.registry[name]
