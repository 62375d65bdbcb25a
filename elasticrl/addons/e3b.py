"""E3B (Henaff et al. 2022, arXiv 2210.05805): a bonus for what is new within the episode."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.addons.config import E3bConfig
from elasticrl.addons.features import Embedding
from elasticrl.algorithms.addons import Addon
from elasticrl.models.contract import State, Tensors
from elasticrl.models.distributions import distribution_for

BONUS = "e3b_bonus"
SMALLEST_DEVIATION = 1e-8


class E3b(Addon):
    """A frame with features f earns f' C^-1 f, where C sums f f' over its episode so far."""

    Settings = E3bConfig

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__()
        self.config, width = config, config.e3b_size
        self.embedding = Embedding(observations, width)
        self.inverse_dynamics = nn.Sequential(
            nn.Linear(2 * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, distribution_for(actions).num_logits),
        )

    def features(self, frames: Tensors) -> Tensor:
        return functional.layer_norm(self.embedding(frames), (self.config.e3b_size,))

    def initial_state(self, batch_size: int) -> State:
        """The inverse of each environment's C. In float32 it drifts off within 2,000 steps."""
        unit = torch.eye(self.config.e3b_size, dtype=torch.float64, device=self.runner.device)
        return ((unit / self.config.e3b_ridge).repeat(1, batch_size, 1, 1),)

    def watch(self, frame: Tensors, state: State) -> tuple[Tensors, State]:
        inverse = torch.where(frame["done"][..., None, None], self.initial_state(1)[0], state[0])
        features = self.features(frame)[..., None].double()
        solved = inverse @ features
        bonus = (features.mT @ solved).clamp(min=0)
        # Sherman and Morrison's formula adds this frame to C without inverting anything.
        inverse = torch.addcmul(inverse, solved / (1 + bonus), solved.mT, value=-1)
        return {BONUS: bonus[..., 0, 0].float() * ~frame["done"]}, (inverse,)

    def rewards(self, frames: Tensors) -> Tensor:
        bonus, known = frames[BONUS][1:], self.statistics[BONUS]
        # These count too, so that the run's first rewards have a scale.
        variance = ((bonus - known.mean).square().sum() + known.m2) / (bonus.numel() + known.n)
        return self.config.e3b_reward * bonus / variance.sqrt().clamp(min=SMALLEST_DEVIATION)

    def losses(self, frames: Tensors, outputs: Tensors) -> Tensors:
        features = self.features(frames)
        logits = self.inverse_dynamics(torch.cat([features[:-1], features[1:]], -1))
        surprise = -self.runner.distribution.log_prob(logits, frames["action"][:-1])
        return {"e3b_loss": self.config.e3b_cost * surprise * ~frames["done"][1:]}
