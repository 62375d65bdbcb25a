"""A convolution and its activation, on patches that are lists of a table's rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from elasticrl.models.fast.native import loops


class Convolution:
    """Of the present weights. Each tap multiplies a row once, however many patches share it."""

    def __init__(self, weight: Tensor, bias: Tensor, *, relu: bool) -> None:
        """`weight` is `[out, in, height, width]`. The activation is a ReLU or else an ELU."""
        self.height, self.width = weight.shape[2:]
        self.relu = relu
        self._weight, self._bias = weight.permute(0, 2, 3, 1).flatten(1, 2).contiguous(), bias
        self.compiled = loops().Convolution(self._weight.detach().numpy(), bias.detach().numpy())

    def __call__(self, table: Tensor, patches: np.ndarray) -> Tensor:
        """`[U, out]`, from a table `[rows, in]` and int32 patches `[U, height * width]`."""
        if torch.is_grad_enabled():
            return _WithGradients.apply(self, patches, table, self._weight, self._bias)
        y = np.empty((len(patches), len(self._bias)), np.float32)
        self.compiled.forward(table.numpy(force=True), patches, y, self.relu)
        return torch.from_numpy(y)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Convolution, patches: np.ndarray, table: Tensor, weight: Tensor, _: Tensor
    ) -> Tensor:
        y = layer(table, patches)
        ctx.layer, ctx.patches = layer, patches
        ctx.save_for_backward(table, weight, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        table, weight, y = ctx.saved_tensors
        if ctx.layer.relu:
            d_y = torch.ops.aten.threshold_backward(d_y, y, 0)
        else:
            d_y = torch.ops.aten.elu_backward(d_y, 1, 1, 1, True, y)
        d_table = table.new_zeros(table.shape) if ctx.needs_input_grad[2] else None
        d_weight = torch.empty_like(weight)
        tensors = weight, d_y, d_table, d_weight
        arrays = (None if each is None else each.numpy(force=True) for each in tensors)
        ctx.layer.compiled.backward(table.numpy(force=True), ctx.patches, *arrays)
        return None, None, d_table, d_weight, d_y.sum(0)
