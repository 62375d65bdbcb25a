"""An NLE game as a Gymnasium environment that can be seeded and truncated."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from nle import nethack
from nle.env import NLE, tasks

from elasticrl.envs.spaces.masks import MASK_KEY
from elasticrl.errors import UserError
from elasticrl.nethack.actions import REPAIRED, keyboard
from elasticrl.nethack.commands import Commands
from elasticrl.nethack.compact.layout import compact_spaces
from elasticrl.nethack.compact.observer import new_observer
from elasticrl.nethack.config import GameConfig
from elasticrl.nethack.glyphs import draw_terminal
from elasticrl.nethack.native import SharedCode
from elasticrl.nethack.shaping import Shaping, step_penalty

#: Its place in NLE's `internal`.
NUTRITION = 7

Observation = dict[str, np.ndarray]


class NetHackEnv(gym.Env):
    """Seeds and limits are kept here, since NLE's lose the last observation.

    The next step overwrites an observation's arrays.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(
        self,
        game: NLE,
        max_episode_steps: int | None = None,
        no_progress_timeout: int | None = None,
        config: GameConfig | None = None,
    ) -> None:
        self.game = game
        self.max_episode_steps = max_episode_steps or game._max_episode_steps
        game._max_episode_steps = float("inf")
        self._no_progress_timeout = no_progress_timeout
        self._config = config = config or GameConfig()
        self._shaping = Shaping(config) if config.shapes_rewards else None
        self._code = SharedCode(game.nethack.dlpath)
        self._arrays = arrays = game.nethack._obs_buffers
        self._internal = arrays["internal"].data

        actions = REPAIRED if config.repaired_actions else keyboard(game.actions)
        self.actions = REPAIRED if config.repaired_actions else game.actions
        self.action_space = gym.spaces.Discrete(len(actions))
        self._observer: Any
        self._observer, seen = new_observer(arrays, actions) if config.observes else (None, {})
        added: dict[str, gym.Space] = {**compact_spaces()} if config.compact_observations else {}
        if config.action_masks:
            added[MASK_KEY] = gym.spaces.MultiBinary(len(actions))
        self.observation_space = gym.spaces.Dict({**game.observation_space, **added})
        self._added = {key: seen[key] for key in added}
        self._step: Callable[[int], tuple] = game.step
        if config.repaired_actions:
            self._step = Commands(game, self._observer.hear if self._observer else None).step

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
        self._code.share()
        self._steps = self._frozen_steps = 0
        self._own_return = 0.0
        self._stats = self._arrays["blstats"].tolist()
        self._logged_bytes = self._xlogfile().stat().st_size
        if self._observer:
            self._observer.reset()
        if self._shaping:
            self._shaping.reset(self._stats, self._internal[NUTRITION])
        return observation | self._added, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = self._step(action)
        self._own_return += reward
        discovered = self._observer.observe(action) if self._observer else 0
        observation = observation | self._added
        stats = self._arrays["blstats"].tolist()
        turns = max(0, stats[nethack.NLE_BL_TIME] - self._stats[nethack.NLE_BL_TIME])
        playing = stats[nethack.NLE_BL_TIME] > 0  # The statistics are zeroed when the game ends.
        if playing:
            self._stats = stats
            if self._shaping:
                reward = self._shaping.shape(reward, stats, self._internal[NUTRITION], discovered)
        self._steps += 1
        self._frozen_steps = self._frozen_steps + 1 if playing and not turns else 0
        config = self._config
        if config.penalty_step or config.penalty_time:
            reward += step_penalty(config, self._frozen_steps, turns)

        stalled = not terminated and self._frozen_steps == self._no_progress_timeout
        truncated = not (terminated or stalled) and self._steps >= self.max_episode_steps
        if not (terminated or stalled or truncated):
            return observation, reward, False, False, {}
        summary = self._summary(info, stalled, truncated)
        if not (truncated or summary.get("success")):
            # A penalty that is large from the first game on teaches only to dawdle.
            reward += config.reward_death * self._stats[nethack.NLE_BL_XP]
        if self.game.savedir and not terminated:  # A recording is listed only if its game ends.
            observation = {key: array.copy() for key, array in observation.items()}
            self.game._quit_game(self.game.last_observation, False)
        return observation, reward, not truncated, truncated, summary

    def take_own_return(self) -> float:
        """The task's rewards since the last call, with no shaping and no penalty."""
        total, self._own_return = self._own_return, 0.0
        return total

    def render(self) -> Any:
        if not {"tty_chars", "tty_colors"} <= self._arrays.keys():
            raise UserError(
                "To draw the game, add tty_chars and tty_colors to env.kwargs.observation_keys."
            )
        return draw_terminal(self._arrays["tty_chars"], self._arrays["tty_colors"])

    def close(self) -> None:
        self.game.close()

    def _summary(self, info: dict[str, Any], stalled: bool, truncated: bool) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "score": self._stats[nethack.NLE_BL_SCORE],
            "depth": self._stats[nethack.NLE_BL_DEPTH],
            "turns": self._stats[nethack.NLE_BL_TIME],
        }
        if self._no_progress_timeout:
            summary["stalled"] = int(stalled)
        if isinstance(self.game, tasks.NetHackStaircase):
            summary["success"] = int(info["end_status"] == self.game.StepStatus.TASK_SUCCESSFUL)
        survived = {"stalled": stalled, "step limit": truncated, "success": summary.get("success")}
        reasons = (f"alive ({reason})" for reason, holds in survived.items() if holds)
        return summary | {"death": next(reasons, None) or self._logged_death()}

    def _logged_death(self) -> str:
        with self._xlogfile().open("rb") as file:
            file.seek(self._logged_bytes)
            fields = file.read().decode(errors="replace").rstrip().split("\t")
        logged = {key: value for key, _, value in (each.partition("=") for each in fields)}
        return logged.get("death", "unknown")

    def _xlogfile(self) -> Path:
        if self.game.savedir:
            return Path(self.game._ttyrec_pattern.rpartition("%i")[0] + "xlogfile")
        return Path(self.game.nethack._vardir, "xlogfile")
