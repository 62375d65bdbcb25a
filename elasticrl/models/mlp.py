"""A tanh MLP. On a CPU it borrows NumPy's tanh, which can be eight times as fast as torch's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from elasticrl.models.initial import orthogonal


class TanhMlp(nn.ModuleList):
    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__(
            orthogonal(nn.Linear(width if n else inputs, width)) for n in range(layers)
        )

    def forward(self, x: Tensor, fast: bool = False) -> Tensor:
        for layer in self:
            x = _TanhInPlace.apply(layer(x)) if fast else layer(x).tanh()
        return x

    def without_gradients(self) -> Callable[[Tensor], Tensor]:
        """The fast form, less the cost of modules and autograd, which small batches feel."""
        layers = [affine(layer) for layer in self]

        def run(x: Tensor) -> Tensor:
            for layer in layers:
                x = _tanh_in_place(layer(x))
            return x

        return run


def affine(layer: Any) -> Callable[[Tensor], Tensor]:
    """A Linear on matrices, with no gradient and its present weights."""
    weight, bias = layer.weight.detach().t().contiguous(), layer.bias.detach()
    return lambda x: torch.addmm(bias, x, weight)


def _tanh_in_place(x: Tensor) -> Tensor:
    values = x.numpy()
    np.tanh(values, out=values)
    return x


class _TanhInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _tanh_in_place(x.detach())
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, ctx.saved_tensors[0])
