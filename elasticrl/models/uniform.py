"""Random play, as a model."""

import torch
from gymnasium import spaces

from elasticrl.models.contract import Model, State, Tensors
from elasticrl.models.distributions import distribution_for


class Uniform(Model):
    """Takes each legal choice equally often, and draws continuous actions from a unit normal."""

    def __init__(self, actions: spaces.Space, observation_keys: tuple[str, ...] | None) -> None:
        super().__init__()
        self.observation_keys = observation_keys
        self._num_logits = distribution_for(actions).num_logits

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        done = inputs["done"]
        logits = torch.zeros(*done.shape, self._num_logits, device=done.device)
        return {"policy_logits": logits, "baseline": logits[..., 0]}, state
