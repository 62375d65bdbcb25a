"""`model=auto`: a CNN for each image, an MLP for everything else, and optionally an LSTM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.config import ModelConfig
from elasticrl.models.contract import Model, Policy, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.distributions import Gaussian, distribution_for
from elasticrl.models.encoders import Numbers, encoder_for
from elasticrl.models.initial import orthogonal
from elasticrl.models.mlp import TanhMlp, affine
from elasticrl.models.native import runs_fast
from elasticrl.models.nature import NatureCNN
from elasticrl.models.normalising import ObservationNormaliser
from elasticrl.models.paths import FastPath, PlainPath

Layer = Callable[[Tensor], Tensor]


class Trunk(nn.Module):
    """Observations `[T, B, ...]` to features `[T * B, width]`."""

    def __init__(self, observations: spaces.Dict, config: ModelConfig) -> None:
        super().__init__()
        encoders: dict[str, Any] = {
            key: encoder_for(key, each) for key, each in observations.items()
        }
        for key, encoder in encoders.items():
            if config.normalize_observations and type(encoder) is Numbers:
                encoders[key] = ObservationNormaliser(key, encoder.width)
        # A list and not a ModuleDict, whose keys cannot be "type" or hold a dot.
        self.encoders = nn.ModuleList(encoders.values())
        self._images = [(key, each) for key, each in encoders.items() if type(each) is NatureCNN]
        self._others = [pair for pair in encoders.items() if pair not in self._images]

        inputs = sum(encoder.width for _, encoder in self._others)
        self.mlp = TanhMlp(inputs, config.hidden_size, config.hidden_layers if inputs else 0)
        self.width = (config.hidden_size if inputs else 0) + NatureCNN.width * len(self._images)

    def forward(self, inputs: Tensors, path: PlainPath) -> Tensor:
        parts = [encoder(inputs[key].flatten(0, 1), path) for key, encoder in self._images]
        if self._others:
            others = [each.forward(inputs[key].flatten(0, 1)) for key, each in self._others]
            parts.append(self._mlp_on(path)(_joined(others)))
        return _joined(parts)

    def _mlp_on(self, path: PlainPath) -> Layer:
        if isinstance(path, FastPath) and path.reused:
            return path.once(self, self.mlp.without_gradients)
        return partial(self.mlp, fast=isinstance(path, FastPath))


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
        path = FastPath() if runs_fast(self.policy.weight) else PlainPath()
        return self._run(path, self.policy, self.baseline, inputs, state)

    def for_acting(self) -> Policy:
        if not runs_fast(self.policy.weight):
            return self.forward  # no layer here depends on the training mode
        return partial(self._run, FastPath(reused=True), affine(self.policy), affine(self.baseline))

    def _run(
        self, path: PlainPath, policy: Layer, baseline: Layer, inputs: Tensors, state: State
    ) -> tuple[Tensors, State]:
        done = inputs["done"]
        path.begin_frames(done.numel())
        features = self.trunk.forward(inputs, path)
        if self.core is not None:
            features, state = self.core.unroll(features.view(*done.shape, -1), done, state)
            features = features.flatten(0, 1)
        logits = policy(features).view(*done.shape, -1)
        if self.log_std is not None:
            logits = torch.cat([logits, self.log_std.expand_as(logits)], -1)
        if self.baseline_trunk is not None:
            features = self.baseline_trunk.forward(inputs, path)
        return {"policy_logits": logits, "baseline": baseline(features).view_as(done)}, state


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
