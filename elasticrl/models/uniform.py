"""Random play, as a model."""

import torch
from gymnasium import spaces

from elasticrl.models.contract import Model, State, Tensors
from elasticrl.models.distributions import distribution_for


class Uniform(Model):
    """Takes each legal choice equally often. Its `distribution` draws evenly between bounds."""

    def __init__(self, actions: spaces.Space, observation_keys: tuple[str, ...] | None) -> None:
        super().__init__()
        self.observation_keys = observation_keys
        self.distribution = distribution_for(actions, at_random=True)

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        done = inputs["done"]
        logits = torch.zeros(*done.shape, self.distribution.num_logits, device=done.device)
        return {"policy_logits": logits, "baseline": logits[..., 0]}, state
