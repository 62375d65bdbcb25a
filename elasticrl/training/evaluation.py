"""Plays whole episodes with a fixed policy."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
import torch

from elasticrl.envs import EnvPool
from elasticrl.models.runner import Runner
from elasticrl.training.stepping import Stepper


@torch.no_grad()
def play_episodes(
    pool: EnvPool,
    runner: Runner,
    episodes: int,
    generator: torch.Generator | None,
    on_episode: Callable[[float], None] = lambda _: None,
) -> list[float]:
    """Raw returns from a new pool of one batch. Without `generator`, actions are greedy.

    Each environment has a fixed quota of its first episodes. Taking the first to finish overall
    would favour short ones.
    """
    size = pool.batch_size
    quotas = np.array([len(share) for share in np.array_split(range(episodes), size)])
    stepper = Stepper(runner, size, generator)
    returns: list[float] = []
    while quotas.any():
        result = pool.step(0, stepper.action[0].cpu()).arrays()
        for row in np.flatnonzero(result.done & ~result.interrupted & (quotas > 0)):
            quotas[row] -= 1
            returns.append(float(result.episode_return[row]))
            on_episode(returns[-1])
        stepper.step(result.observation, result.reward, result.done)
    return returns


def summarise(returns: Sequence[float]) -> dict[str, object]:
    count = len(returns)
    return {
        "episodes": count,
        "mean_return": statistics.fmean(returns),
        "median_return": statistics.median(returns),
        "stderr": statistics.stdev(returns) / count**0.5 if count > 1 else None,
        "returns": list(returns),
    }
