"""`model=auto`: a CNN for each image, an MLP for everything else, and optionally an LSTM."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.config import ModelConfig
from elasticrl.models.contract import Model, Policy, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.distributions import Gaussian, distribution_for
from elasticrl.models.encoders import NatureCNN, Numbers, encoder_for, orthogonal
from elasticrl.models.normalising import ObservationNormaliser


class Trunk(nn.Module):
    """Observations `[T, B, ...]` to features `[T, B, width]`."""

    def __init__(self, observations: spaces.Dict, config: ModelConfig) -> None:
        super().__init__()
        # A list and not a ModuleDict, whose keys cannot be "type" or hold a dot.
        encoders: dict[str, Any] = {
            key: encoder_for(key, space) for key, space in observations.items()
        }
        for key, encoder in encoders.items():
            if config.normalize_observations and type(encoder) is Numbers:
                encoders[key] = ObservationNormaliser(key, encoder.width)
        self.encoders = nn.ModuleList(encoders.values())
        self._images = [(key, each) for key, each in encoders.items() if type(each) is NatureCNN]
        self._others = [pair for pair in encoders.items() if pair not in self._images]

        self.mlp = nn.Sequential()
        width = sum(encoder.width for _, encoder in self._others)
        for _ in range(config.hidden_layers if self._others else 0):
            self.mlp.append(orthogonal(nn.Linear(width, config.hidden_size))).append(nn.Tanh())
            width = config.hidden_size
        self.width = width + sum(encoder.width for _, encoder in self._images)

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [encoder(inputs[key].flatten(0, 1)) for key, encoder in self._images]
        if self._others:
            others = [encoder(inputs[key].flatten(0, 1)) for key, encoder in self._others]
            parts.append(self.mlp(_joined(others)))
        return _joined(parts).view(*inputs["done"].shape, self.width)


class AutoModel(Model):
    def __init__(
        self, observations: spaces.Dict, actions: spaces.Space, config: ModelConfig
    ) -> None:
        super().__init__()
        self.trunk = Trunk(observations, config)
        self.baseline_trunk = Trunk(observations, config) if config.separate_baseline else None
        width = self.trunk.width
        self.core = EpisodicLSTM(width, width) if config.use_lstm else None
        distribution = distribution_for(actions)
        outputs = distribution.num_logits
        self.log_std = None
        if isinstance(distribution, Gaussian):  # its spread is learned, but the same in all states
            outputs //= 2
            self.log_std = nn.Parameter(torch.zeros(outputs))
        self.policy = orthogonal(nn.Linear(width, outputs), gain=0.01)
        self.baseline = orthogonal(nn.Linear(width, 1), gain=1.0)

    def initial_state(self, batch_size: int) -> State:
        return () if self.core is None else self.core.initial_state(batch_size)

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        features = self.trunk(inputs)
        if self.core is not None:
            features, state = self.core.unroll(features, inputs["done"], state)
        logits = self.policy(features)
        if self.log_std is not None:
            logits = torch.cat([logits, self.log_std.expand_as(logits)], -1)
        if self.baseline_trunk is not None:
            features = self.baseline_trunk(inputs)
        return {"policy_logits": logits, "baseline": self.baseline(features).squeeze(-1)}, state

    def for_acting(self) -> Policy:
        return self.forward  # no layer here depends on the training mode


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
