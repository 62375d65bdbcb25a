"""Small layers on a CPU, where torch's tanh and the cost of a call are most of the time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from elasticrl.models.fast.dense import SMALL_WEIGHT
from elasticrl.models.fast.native import loops

ArrayLayer = Callable[[np.ndarray], np.ndarray]


def tanh_layers_on_arrays(layers: nn.ModuleList) -> ArrayLayer:
    """With the present weights and no gradient. A call costs less in NumPy than in torch."""
    hidden = [_arrays_of(layer) for layer in layers]
    biased_tanh = loops().biased_tanh

    def run(x: np.ndarray) -> np.ndarray:
        for weight, bias in hidden:
            x = x.dot(weight)
            biased_tanh(x, bias)
        return x

    return run


def linear_on_arrays(layer: nn.Linear) -> ArrayLayer:
    weight, bias = _arrays_of(layer)
    return lambda x: x.dot(weight) + bias


def _arrays_of(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    """A small weight is quicker to multiply by as a copy. A large one is not worth its memory."""
    weight = layer.weight.detach().numpy().T
    return weight.copy() if weight.size < SMALL_WEIGHT else weight, layer.bias.detach().numpy()


class TanhLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = x.mm(weight.t())
        loops().biased_tanh(y.numpy(), bias.detach().numpy())
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        d_y = torch.ops.aten.tanh_backward(d_y, y)
        d_x = d_y.mm(weight) if ctx.needs_input_grad[0] else None
        d_weight = x.t().mm(d_y).t() if weight.numel() < SMALL_WEIGHT else d_y.t().mm(x)
        return d_x, d_weight, d_y.sum(0)
