"""Plays one environment by hand, to keep what a pool does not: every frame and every position."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from elasticrl.algorithms.ring import NONE, Arrays, Layout, Ring, Segment
from elasticrl.envs.spaces.masks import keyed

#: (observation, reward, is it an episode's first?) to an action.
Player = Callable[[Arrays, float, bool], Any]


class Episode(NamedTuple):
    #: As the replay has them, from the first observation to the last.
    frames: list[Arrays]
    terminated: bool
    #: `info["position"]`, wherever the environment gave one.
    positions: list[np.ndarray]
    #: The last `info["goal"]`, if there was one.
    goal: np.ndarray | None

    @property
    def total_reward(self) -> float:
        return sum(float(frame["reward"]) for frame in self.frames)


def play(env: gymnasium.Env, player: Player, count: int, seed: int) -> list[Episode]:
    """With one `seed`, every player gets the same beginnings."""
    return [_play_one(env, player, seed + index) for index in range(count)]


def as_replay(episodes: list[Episode], layout: Layout) -> Ring:
    replay = Ring(layout, sum(len(episode.frames) for episode in episodes))
    for episode in episodes:
        frames = {key: np.stack([frame[key] for frame in episode.frames]) for key in layout}
        previous = np.arange(len(episode.frames)) + replay.end - 1
        previous[0] = NONE
        terminal = np.zeros(len(previous), bool)
        terminal[-1] = episode.terminated
        replay.load(Segment(replay.end, frames, previous, terminal))
    return replay


def _play_one(env: gymnasium.Env, player: Player, seed: int) -> Episode:
    space: Any = env.action_space
    observation, info = env.reset(seed=seed)
    action, reward, terminated, truncated = np.zeros(space.shape, space.dtype), 0.0, False, False
    frames: list[Arrays] = []
    positions, goal = [], None
    while True:
        seen = {key: np.array(value) for key, value in keyed(observation).items()}
        frames.append(seen | {"prev_action": action, "reward": np.array(reward)})
        if "position" in info:
            positions.append(np.array(info["position"], float).ravel())
        if "goal" in info:
            goal = np.array(info["goal"], float).ravel()
        if terminated or truncated:
            return Episode(frames, bool(terminated), positions, goal)
        action = player(seen, reward, len(frames) == 1)
        if isinstance(space, gymnasium.spaces.Box):
            action = action.clip(space.low, space.high).astype(space.dtype)
        observation, paid, terminated, truncated, info = env.step(action)
        reward = float(np.asarray(paid).item())
