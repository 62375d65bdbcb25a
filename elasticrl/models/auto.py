"""`model=auto`: a CNN for each image, an MLP for everything else, and optionally an LSTM."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.arrays import ArrayModel, Tower
from elasticrl.models.config import AUTO_VERSION, AutoConfig
from elasticrl.models.contract import Model, Policy, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.distributions import distribution_for, middle_and_reach
from elasticrl.models.encoders import Numbers, side_by_side
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.images import SmallCNN
from elasticrl.models.initial import orthogonal
from elasticrl.models.mlp import TanhMlp
from elasticrl.models.nature import NatureCNN
from elasticrl.models.readings import reading_of

#: Adam moves a parameter by about the learning rate. A mean has many parameters and its spread
#: only one, which would lag far behind.
SPREAD_GAIN = 3.0


class Trunk(nn.Module):
    """Observations `[T, B, ...]` to features `[T * B, width]`."""

    def __init__(self, observations: spaces.Dict, config: AutoConfig) -> None:
        super().__init__()
        choose = partial(reading_of, normalise=config.normalize_observations)
        readings, latest = (
            {key: choose(key, space, version=version) for key, space in observations.items()}
            for version in (config.auto_version, AUTO_VERSION)
        )
        #: How each key is read, in words.
        self.readings = {key: reading.words for key, reading in readings.items()}
        #: Whether the latest `auto_version` would read any of them in another way.
        self.is_outdated = any(latest[key].words != self.readings[key] for key in latest)
        encoders: dict[str, Any] = {key: reading.build() for key, reading in readings.items()}
        # A list and not a ModuleDict, whose keys cannot be "type" or hold a dot.
        self.encoders = nn.ModuleList(encoders.values())
        self._images = [
            pair for pair in encoders.items() if isinstance(pair[1], NatureCNN | SmallCNN)
        ]
        self._others = [pair for pair in encoders.items() if pair not in self._images]

        inputs = sum(encoder.width for _, encoder in self._others)
        self.mlp = TanhMlp(inputs, config.hidden_size, config.hidden_layers if inputs else 0)
        self.width = (config.hidden_size if inputs else 0) + sum(
            each.width for _, each in self._images
        )
        #: Then heads can be computed together with the MLP.
        self.is_only_mlp = not self._images
        self.runs_on_arrays = self.mlp.acts_compiled and all(
            isinstance(each, Numbers) for each in self.encoders
        )

    def forward(self, inputs: Tensors, path: PlainPath, heads: Sequence[nn.Linear] = ()) -> Tensor:
        """If it `is_only_mlp`, this may give the outputs of `heads` instead, side by side."""
        parts = [encoder(inputs[key].flatten(0, 1), path) for key, encoder in self._images]
        if self._others:
            others = [each.forward(inputs[key].flatten(0, 1)) for key, each in self._others]
            parts.append(self.mlp.forward(side_by_side(others), path, heads))
        return side_by_side(parts)

    def tower(self, heads: list[np.ndarray]) -> Tower:
        """With its present weights and those of `heads`, if it `runs_on_arrays`."""
        scalings = {key: encoder.scaling() for key, encoder in self._others}
        return Tower(scalings, self.mlp.arrays() + heads, len(self.mlp))


class AutoModel(Model):
    Settings = AutoConfig

    def __init__(
        self, observations: spaces.Dict, actions: spaces.Space, config: AutoConfig
    ) -> None:
        super().__init__()
        self.trunk = Trunk(observations, config)
        self.baseline_trunk = Trunk(observations, config) if config.separate_baseline else None
        width = self.trunk.width
        self.core = EpisodicLSTM(width, width) if config.use_lstm else None
        options = sum(distribution_for(actions).choices)
        middle, reach = middle_and_reach(actions)
        outputs = options + len(middle)
        # The spread of continuous actions is learned, but the same in all states.
        self.is_outdated = bool(len(middle)) and config.auto_version == 1
        self.scaling, spread = None, math.log(config.initial_deviation)
        if len(middle) and config.scale_actions and not self.is_outdated:
            self.scaling = ActionScaling(options, middle, reach)
            spread = math.log(2 * config.initial_deviation) / SPREAD_GAIN
        self.log_std = nn.Parameter(torch.full(middle.shape, spread)) if len(middle) else None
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
        if on_arrays := self.on_arrays():
            return partial(_act_on_arrays, on_arrays, tuple(self.trunk.readings))
        return partial(self._run, FastPath(reused=True))

    @torch.no_grad()
    def on_arrays(self) -> ArrayModel | None:
        """With the present weights, if it is a small MLP of numbers that runs fast."""
        if not (
            runs_fast(self.policy.weight) and self.trunk.runs_on_arrays and self._joins_heads()
        ):
            return None
        # The spread is outputs that have only a bias, and scaling actions is scaling their layer.
        bias = self._with_spread(self.policy.bias)
        weight = nn.functional.pad(self.policy.weight, (0, 0, 0, len(bias) - len(self.policy.bias)))
        if self.scaling is not None:
            weight *= self.scaling.gain[:, None]
        policy, baseline = (
            [each.detach().numpy() for each in head]
            for head in ((weight, bias), self.baseline.parameters())
        )
        if self.baseline_trunk is None:
            return ArrayModel([self.trunk.tower(policy + baseline)], len(bias))
        return ArrayModel(
            [self.trunk.tower(policy), self.baseline_trunk.tower(baseline)], len(bias)
        )

    def _run(self, path: PlainPath, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        done = inputs["done"]
        path.begin_frames(done.numel())
        if isinstance(path, FastPath) and self._joins_heads():
            joined = side_by_side(
                [trunk.forward(inputs, path, heads) for trunk, heads in self._towers()]
            )
            logits, values = joined.split([self.policy.out_features, 1], 1)
        else:
            features = self.trunk.forward(inputs, path)
            if self.core is not None:
                features, state = self.core.unroll(features.view(*done.shape, -1), done, state)
                features = features.flatten(0, 1)
            logits = self.policy(features)
            if self.baseline_trunk is not None:
                features = self.baseline_trunk.forward(inputs, path)
            values = self.baseline(features)
        logits = self._with_spread(logits.contiguous().view(*done.shape, -1))
        return {"policy_logits": logits, "baseline": values.contiguous().view_as(done)}, state

    def _joins_heads(self) -> bool:
        are_bare = _is_bare_linear(self.policy) and _is_bare_linear(self.baseline)
        return are_bare and self.trunk.is_only_mlp and self.core is None

    def _towers(self) -> list[tuple[Trunk, list[nn.Linear]]]:
        """Each trunk with its heads. The baseline is the last of all their outputs."""
        if self.baseline_trunk is None:
            return [(self.trunk, [self.policy, self.baseline])]
        return [(self.trunk, [self.policy]), (self.baseline_trunk, [self.baseline])]

    def _with_spread(self, logits: Tensor) -> Tensor:
        if self.log_std is None:
            return logits
        logits = torch.cat([logits, self.log_std.expand(*logits.shape[:-1], -1)], -1)
        return logits if self.scaling is None else self.scaling(logits)


@np.errstate(all="ignore")  # as in torch: the learner reports what is not finite
def _act_on_arrays(
    model: ArrayModel, keys: Sequence[str], inputs: Tensors, state: State
) -> tuple[Tensors, State]:
    outputs = model({key: inputs[key].numpy()[0] for key in keys})
    logits, values = (torch.from_numpy(each[None].copy()) for each in outputs)
    return {"policy_logits": logits, "baseline": values}, state


class ActionScaling(nn.Module):
    """Logits of 0 become a Gaussian in the middle of the bounds, with 95% of it inside them."""

    shift: Tensor
    gain: Tensor

    def __init__(self, options: int, middle: np.ndarray, reach: np.ndarray) -> None:
        super().__init__()
        shift = np.concatenate([np.zeros(options), middle, np.log(reach / 2)])
        gain = np.concatenate([np.ones(options), reach, np.full_like(reach, SPREAD_GAIN)])
        self.register_buffer("shift", torch.tensor(shift).float(), persistent=False)
        self.register_buffer("gain", torch.tensor(gain).float(), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        return torch.addcmul(self.shift, logits.float(), self.gain)


def is_outdated(model: nn.Module) -> bool:
    """Whether the latest `auto_version` would build another function."""
    return any(each.is_outdated for each in model.modules() if isinstance(each, Trunk | AutoModel))


def readings_in_words(model: nn.Module) -> str | None:
    """None for a model that reads observations in its own way."""
    trunk = next((each for each in model.modules() if isinstance(each, Trunk)), None)
    if trunk is None:
        return None
    return "; ".join(f"'{key}' as {words}" for key, words in trunk.readings.items())


def _is_bare_linear(head: nn.Module) -> bool:
    """A subclass may have put in a head of another kind, or hooks such as `spectral_norm`'s."""
    hooks = head._forward_pre_hooks, head._forward_hooks, head._backward_hooks
    return type(head) is nn.Linear and head.bias is not None and not any(hooks)
