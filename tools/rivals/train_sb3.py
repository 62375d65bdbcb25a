"""Stable-Baselines3's PPO on a job."""

from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from .games import Returns, make_games, scale_pixels
from .job import METRICS, Job
from .progress import Recorder


class Games(VecEnv):
    def __init__(self, job: Job) -> None:
        self._games = make_games(job, job.envs)
        self._sums = Returns(job.envs)
        self._no_infos: list[dict] = [{} for _ in range(job.envs)]
        self.returns: list[float] = []
        super().__init__(job.envs, self._games.observation_space, self._games.action_space)

    def reset(self) -> np.ndarray:
        return self._games.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple:
        observations, rewards, terminated, truncated = self._games.step(self._actions)
        done = terminated | truncated
        self.returns += self._sums.finished(rewards, done)
        infos = self._no_infos.copy()
        for slot, last in getattr(self._games, "timed_out", {}).items():
            infos[slot] = {"TimeLimit.truncated": True, "terminal_observation": last}
        return observations, rewards, done, infos

    def get_attr(self, *_: object) -> list:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


class Progress(BaseCallback):
    def __init__(self, games: Games, recorder: Recorder) -> None:
        super().__init__()
        self._games = games
        self._recorder = recorder

    def _on_rollout_start(self) -> None:
        self._recorder.record(self.model.num_timesteps, self._games.returns)

    def _on_step(self) -> bool:
        return True


def network(job: Job) -> dict:
    if job.is_atari:
        return {}  # the default is the Nature CNN, shared by policy and baseline
    if job.separate_baseline:
        return {"net_arch": job.hidden}
    return {"net_arch": [], "features_extractor_class": lambda space: SharedTrunk(space, job)}


class SharedTrunk(nn.Sequential):
    def __init__(self, space, job: Job) -> None:
        super().__init__()
        self.features_dim = space.shape[0]
        for width in job.hidden:
            self.extend([nn.Linear(self.features_dim, width), nn.Tanh()])
            self.features_dim = width


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    games = Games(job)
    model = PPO(
        "CnnPolicy" if job.is_atari else "MlpPolicy",
        games,
        n_steps=job.cycle // job.envs,
        batch_size=job.batch,
        n_epochs=job.epochs,
        learning_rate=lambda left: job.learning_rate * left,
        max_grad_norm=job.gradient_limit or 0.5,
        gamma=job.discount,
        gae_lambda=job.gae_lambda,
        clip_range=job.clip,
        ent_coef=job.entropy,
        policy_kwargs=network(job) | {"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        device="cpu",
    )
    if job.is_atari:
        scale_pixels(model.policy, job)
    if job.channels_last:
        model.policy.to(memory_format=torch.channels_last)
    recorder = Recorder(Path(METRICS), sum(each.numel() for each in model.policy.parameters()))
    model.learn(job.annealed_over, callback=Progress(games, recorder), log_interval=None)


if __name__ == "__main__":
    main(Job.from_command_line())
