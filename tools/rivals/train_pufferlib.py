"""PufferLib's PuffeRL on a job."""

import ast
import configparser
import contextlib
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pufferlib
import pufferlib.models
import pufferlib.vector
import torch
from pufferlib.pufferl import PuffeRL
from pufferlib.pytorch import layer_init
from torch import nn

from .games import Returns, make_games, scale_pixels
from .job import METRICS, Job
from .progress import Recorder


class Games(pufferlib.PufferEnv):
    """A batch of environments in its native form, which skips its emulation layer."""

    def __init__(self, job: Job, buf: dict | None = None, seed: int = 0) -> None:
        self.num_agents = job.envs // max(job.workers, 1)
        self._games = make_games(job, self.num_agents)
        self._sums = Returns(self.num_agents)
        self.single_observation_space = self._games.observation_space
        self.single_action_space = self._games.action_space
        super().__init__(buf)

    def reset(self, seed: int | None = None) -> tuple:
        self.observations[:] = self._games.reset()
        return self.observations, []

    def step(self, actions: np.ndarray) -> tuple:
        arrays = self.observations, self.rewards, self.terminals, self.truncations
        for array, values in zip(arrays, self._games.step(actions), strict=True):
            array[:] = values
        returns = self._sums.finished(self.rewards, self.terminals | self.truncations)
        return *arrays, [{"returns": returns}] if returns else []

    def close(self) -> None:
        pass


class MLP(nn.Module):
    def __init__(self, games: Games, job: Job) -> None:
        super().__init__()
        widths = [games.single_observation_space.shape[0], *job.hidden]
        self.trunks = nn.ModuleList(nn.Sequential() for _ in range(1 + job.separate_baseline))
        for trunk in self.trunks:
            for shape in zip(widths, job.hidden, strict=False):
                trunk.extend([layer_init(nn.Linear(*shape)), nn.Tanh()])
        self.policy = layer_init(nn.Linear(widths[-1], games.single_action_space.n), std=0.01)
        self.baseline = layer_init(nn.Linear(widths[-1], 1), std=1)

    def forward(self, observations: torch.Tensor, state: dict) -> tuple:
        features = [trunk(observations) for trunk in self.trunks]
        return self.policy(features[0]), self.baseline(features[-1])


class Trainer(PuffeRL):
    def print_dashboard(self, *_: object, **__: object) -> None:
        """Drawing it four times a second would slow the trainer."""


def settings(job: Job) -> dict:
    shipped = configparser.ConfigParser()
    shipped.read(Path(pufferlib.__file__).parent / "config/default.ini")
    defaults = dict(shipped["train"])
    for key, text in defaults.items():
        with contextlib.suppress(ValueError, SyntaxError):
            defaults[key] = ast.literal_eval(text)
    return defaults | {
        "env": job.env,
        "device": "cpu",
        "optimizer": "adam",
        "use_rnn": False,
        "total_timesteps": job.annealed_over,
        "max_grad_norm": job.gradient_limit or defaults["max_grad_norm"],
        "checkpoint_interval": 10**10,
        "batch_size": job.cycle,
        "bptt_horizon": job.unroll,
        "minibatch_size": job.batch,
        "update_epochs": job.epochs,
        "learning_rate": job.learning_rate,
        "gamma": job.discount,
        "gae_lambda": job.gae_lambda,
        "clip_coef": job.clip,
        "ent_coef": job.entropy,
        # Ordinary PPO's. Its own suit returns near 1, and cost the same.
        "vf_clip_coef": 100.0,
        "vf_coef": 0.5,
        "adam_beta1": 0.9,
        "prio_alpha": 0.0,
    }


def main(job: Job) -> None:
    warnings.resetwarnings()  # it turns every RuntimeWarning into an error
    torch.set_num_threads(job.threads)
    if job.workers:
        halves = {"num_envs": job.workers, "num_workers": job.workers, "batch_size": "auto"}
        games = pufferlib.vector.make(partial(Games, job), backend="Multiprocessing", **halves)
    elif job.in_c:
        from pufferlib.ocean.cartpole.cartpole import Cartpole

        games = Cartpole(job.envs, report_interval=job.unroll)
    else:
        games = Games(job)
    if job.is_atari:
        policy = pufferlib.models.Convolutional(games, framestack=4, flat_size=64 * 7 * 7)
        scale_pixels(policy, job)
    else:
        policy = MLP(games, job)
    policy.forward_eval = policy.forward
    if job.channels_last:
        policy.to(memory_format=torch.channels_last)
    trainer = Trainer(settings(job), games, policy)
    recorder = Recorder(Path(METRICS), trainer.model_size)
    while trainer.global_step < job.annealed_over:
        returns = trainer.evaluate().pop("returns", [])
        trainer.train()
        recorder.record(trainer.global_step, returns)


if __name__ == "__main__":
    main(Job.from_command_line())
