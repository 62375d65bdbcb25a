"""An intrinsic reward, with its own network and coefficient: `addons=examples.curiosity:Curiosity`.

It pays for transitions whose outcome a learned model fails to predict. It reads vector
observations and discrete actions.
"""

from dataclasses import dataclass

import torch
from torch import nn

import elasticrl


class Curiosity(elasticrl.Addon):
    @dataclass
    class Settings:
        #: The reward for a unit of squared prediction error.
        curiosity_reward: float = 0.1
        #: Width of the predictor's hidden layer.
        curiosity_size: int = 32

    def __init__(self, observations, actions, config):
        super().__init__()
        self.config = config
        size, width = observations["state"].shape[0], config.curiosity_size
        self.action = nn.Embedding(int(actions.n), width)
        self.state = nn.Linear(size, width)
        self.next_state = nn.Linear(width, size)

    def errors(self, frames):
        """`[T, B]`, and 0 where the next frame begins another episode."""
        states = frames["state"].float()
        hidden = torch.relu(self.state(states[:-1]) + self.action(frames["action"][:-1]))
        return (self.next_state(hidden) - states[1:]).square().mean(-1) * ~frames["done"][1:]

    def rewards(self, frames):
        return self.config.curiosity_reward * self.errors(frames)

    def losses(self, frames, outputs):
        return {"curiosity_loss": self.errors(frames)}
