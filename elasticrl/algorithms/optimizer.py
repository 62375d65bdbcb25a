"""Gradient clipping and Adam in one pass over the parameters."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim.adam import adam

from elasticrl.algorithms.config import OptimizerConfig


class ClippedAdam:
    """`clip_grad_norm_` and then `torch.optim.Adam`, whose state dict it reads and writes.

    It calls torch's fused kernel itself because building any torch optimizer imports the
    compiler, which takes over a second. Settings come from the config, never from a state dict.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], config: OptimizerConfig) -> None:
        every = list(parameters)
        self._config = config
        self._num_parameters = len(every)
        self._indices = [index for index, each in enumerate(every) if each.requires_grad]
        self._parameters: list[Tensor] = [every[index] for index in self._indices]
        self._state = {
            "step": [each.new_zeros((), dtype=torch.float32) for each in self._parameters],
            "exp_avg": [torch.zeros_like(each) for each in self._parameters],
            "exp_avg_sq": [torch.zeros_like(each) for each in self._parameters],
        }

    def learning_rate(self, trained_steps: int) -> float:
        config = self._config
        left = max(0.0, 1 - trained_steps / config.total_steps)
        return config.adam_learning_rate * (left if config.anneal_learning_rate else 1.0)

    @torch.no_grad()
    def step(self, trained_steps: int) -> Tensor:
        """Returns the gradient's norm before clipping, without reading it from the device."""
        config = self._config
        gradients = [_gradient_laid_out_like(parameter) for parameter in self._parameters]
        # Flat views, since the norm of a strided tensor depends on the number of threads.
        norm = nn.utils.get_total_norm([g.as_strided((g.numel(),), (1,)) for g in gradients])
        limit = config.grad_norm_clipping
        adam(
            self._parameters,
            gradients,
            self._state["exp_avg"],
            self._state["exp_avg_sq"],
            [],
            self._state["step"],
            fused=True,
            grad_scale=(norm.float() / limit).clamp_(min=1.0) if limit else None,
            lr=self.learning_rate(trained_steps),
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            eps=config.adam_eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        return norm

    def moments(self) -> list[Tensor]:
        return [tensor for tensors in self._state.values() for tensor in tensors]

    def state_dict(self) -> dict[str, Any]:
        config = self._config
        group = {
            "lr": config.adam_learning_rate,
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_eps,
            "weight_decay": 0,
            "params": list(range(self._num_parameters)),
        }
        state = {
            index: {key: tensors[place] for key, tensors in self._state.items()}
            for place, index in enumerate(self._indices)
        }
        return {"state": state, "param_groups": [group]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A parameter with no entry, which was frozen or never had a gradient, starts afresh."""
        lists_frozen = len(saved["param_groups"][0]["params"]) == self._num_parameters
        for place, index in enumerate(self._indices):
            entry = saved["state"].get(index if lists_frozen else place, {})
            for key, tensors in self._state.items():
                tensors[place].copy_(torch.as_tensor(entry.get(key, 0.0)))


def _gradient_laid_out_like(parameter: Tensor) -> Tensor:
    """The fused kernel walks raw memory, so the strides must agree."""
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    if gradient.stride() != parameter.stride():
        return torch.empty_like(parameter).copy_(gradient)
    return gradient


def arithmetic_fingerprint(device: torch.device) -> str:
    """A hash of a few steps on a fixed probe: peers that share it compute updates alike."""
    random = np.random.RandomState(0)

    def draw(size: int) -> Tensor:
        return torch.from_numpy(random.uniform(-1, 1, size).astype(np.float32)).to(device)

    probe = [nn.Parameter(draw(size)) for size in (70_001, 131, 3)]
    optimizer = ClippedAdam(probe, OptimizerConfig(adam_learning_rate=0.1))
    digest = xxhash.xxh3_64()
    for _ in range(4):
        for parameter in probe:
            parameter.grad = draw(len(parameter))
        for tensor in (optimizer.step(0), *probe, *optimizer.moments()):
            digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
