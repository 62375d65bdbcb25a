"""`model=auto`: a CNN for each image, an MLP for everything else, and optionally an LSTM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.config import ModelConfig
from elasticrl.models.contract import Model, Policy, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.distributions import Gaussian, distribution_for
from elasticrl.models.encoders import Numbers, encoder_for
from elasticrl.models.fast.mlp import linear_on_arrays, tanh_layers_on_arrays
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.initial import orthogonal
from elasticrl.models.mlp import TanhMlp
from elasticrl.models.nature import NatureCNN
from elasticrl.models.normalising import ObservationNormaliser


class Trunk(nn.Module):
    """Observations `[T, B, ...]` to features `[T * B, width]`."""

    def __init__(self, observations: spaces.Dict, config: ModelConfig) -> None:
        super().__init__()
        encoders: dict[str, Any] = {
            key: encoder_for(key, each) for key, each in observations.items()
        }
        for key, encoder in encoders.items():
            if config.normalize_observations and type(encoder) is Numbers:
                encoders[key] = ObservationNormaliser(key, observations[key])
        # A list and not a ModuleDict, whose keys cannot be "type" or hold a dot.
        self.encoders = nn.ModuleList(encoders.values())
        self._images = [(key, each) for key, each in encoders.items() if type(each) is NatureCNN]
        self._others = [pair for pair in encoders.items() if pair not in self._images]

        inputs = sum(encoder.width for _, encoder in self._others)
        self.mlp = TanhMlp(inputs, config.hidden_size, config.hidden_layers if inputs else 0)
        self.width = (config.hidden_size if inputs else 0) + NatureCNN.width * len(self._images)
        self.reads_only_numbers = all(isinstance(each, Numbers) for each in self.encoders)

    def forward(self, inputs: Tensors, path: PlainPath) -> Tensor:
        parts = [encoder(inputs[key].flatten(0, 1), path) for key, encoder in self._images]
        if self._others:
            others = [each.forward(inputs[key].flatten(0, 1)) for key, each in self._others]
            parts.append(self.mlp(_joined(others), fast=isinstance(path, FastPath)))
        return _joined(parts)

    def on_arrays(self) -> Callable[[Tensors], np.ndarray]:
        """`forward` for one frame, with the present weights, if `reads_only_numbers`."""
        mlp = tanh_layers_on_arrays(self.mlp)

        def features(inputs: Tensors) -> np.ndarray:
            parts = [each.on_array(inputs[key].numpy()[0]) for key, each in self._others]
            return mlp(parts[0] if len(parts) == 1 else np.concatenate(parts, -1))

        return features


class AutoModel(Model):
    Settings = ModelConfig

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
        return self._run(path, inputs, state)

    def for_acting(self) -> Policy:
        if not runs_fast(self.policy.weight):
            return self.forward  # no layer here depends on the training mode
        if self.trunk.reads_only_numbers and self.core is None:
            return self._on_arrays()
        return partial(self._run, FastPath(reused=True))

    def _run(self, path: PlainPath, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        done = inputs["done"]
        path.begin_frames(done.numel())
        features = self.trunk.forward(inputs, path)
        if self.core is not None:
            features, state = self.core.unroll(features.view(*done.shape, -1), done, state)
            features = features.flatten(0, 1)
        logits = self._with_spread(self.policy(features).view(*done.shape, -1))
        if self.baseline_trunk is not None:
            features = self.baseline_trunk.forward(inputs, path)
        return {"policy_logits": logits, "baseline": self.baseline(features).view_as(done)}, state

    def _on_arrays(self) -> Policy:
        trunk = self.trunk.on_arrays()
        baseline_trunk = self.baseline_trunk.on_arrays() if self.baseline_trunk else None
        policy, baseline = linear_on_arrays(self.policy), linear_on_arrays(self.baseline)

        @np.errstate(all="ignore")  # as in torch: the learner reports what is not finite
        def act(inputs: Tensors, state: State) -> tuple[Tensors, State]:
            features = trunk(inputs)
            logits = self._with_spread(torch.from_numpy(policy(features)[None]))
            values = baseline(baseline_trunk(inputs) if baseline_trunk else features)
            return {"policy_logits": logits, "baseline": torch.from_numpy(values.T)}, state

        return act

    def _with_spread(self, logits: Tensor) -> Tensor:
        if self.log_std is None:
            return logits
        return torch.cat([logits, self.log_std.expand_as(logits)], -1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
