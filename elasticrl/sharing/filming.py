"""Films an agent as it plays."""

import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from elasticrl.envs import protocols
from elasticrl.envs.builder import Recipe
from elasticrl.envs.masks import MASK_KEY, mask_of, with_mask
from elasticrl.envs.spaces import Spaces, keyed
from elasticrl.saved import Agent, Player
from elasticrl.sharing.stages import draw, frames_per_second, open_stage
from elasticrl.sharing.video import open_video


class Film(NamedTuple):
    frames: int
    seconds: float
    #: The raw return of each episode that it shows to the end.
    returns: list[float]
    #: Whether it stopped in the middle of an episode, at its limit of frames.
    is_cut: bool


def film(
    agent: Agent,
    path: Path,
    *,
    episodes: int = 1,
    most_frames: int | None = None,
    fps: float | None = None,
    seed: int | None = None,
    greedy: bool = False,
    on_frame: Callable[[], None] = lambda: None,
) -> Film:
    """A frame for each episode's beginning and for each step. `path` ends in .gif or .mp4."""
    seed = secrets.randbits(63) if seed is None else seed % 2**63
    # As a pool seeds its first environment, so that this is the game which `evaluate(1)` scores.
    env_seed = Recipe(agent.task.create_env, 1, (seed,)).derive_seed(0, 0, 0) or 0
    player, returns = agent.player(seed, greedy), []
    with open_stage(agent) as env:
        fps = fps or frames_per_second(env)
        with open_video(path, fps) as video:
            for episode_return in _moments(agent, env, player, env_seed):
                video.add(draw(env, agent.config.env.name))
                on_frame()
                if episode_return is not None:
                    returns.append(episode_return)
                if len(returns) == episodes or video.frames == most_frames:
                    break
    return Film(video.frames, video.frames / fps, returns, len(returns) < episodes)


def _moments(agent: Agent, env: Any, player: Player, seed: int) -> Iterator[float | None]:
    """Pauses whenever there is something new to see. At an episode's end it gives the return."""
    decode = Spaces(agent.task.observations, agent.task.actions, keyed=True).action_decoder()
    reward = 0.0
    while True:
        observation, info = env.reset(seed=seed)
        seed, total, first, done = seed + 1, 0.0, True, False
        while not done:
            yield None
            seen = _as_in_a_pool(agent, observation, info)
            (action,) = decode(np.asarray([player(seen, reward, first)]))
            step = env.step(action if action.ndim else action.item())
            observation, reward, done = step[0], protocols.as_reward(step[1]), step[2] or step[3]
            total, first, info = total + reward, False, step[4]
        yield total


def _as_in_a_pool(agent: Agent, observation: Any, info: Any) -> dict[str, np.ndarray]:
    values, spaces = keyed(observation), agent.task.observations
    if MASK_KEY in spaces.spaces and MASK_KEY not in values:
        values = with_mask(values, mask_of(info))
    return {key: np.array(values[key], space.dtype) for key, space in spaces.items()}
