"""A small tanh MLP and its heads as one compiled call, since calls would be most of its time."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from elasticrl.models.arrays import Perceptron


class PerceptronWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, hidden: int, *parameters: Tensor) -> Tensor:
        ctx.mlp = mlp = Perceptron([each.detach().numpy() for each in parameters], hidden)
        ctx.head_ends = np.cumsum([0, *map(len, parameters[2 * hidden :: 2])]).tolist()
        kept = x.new_empty(len(x), mlp.compiled.kept_width)
        ctx.save_for_backward(x, kept)
        return torch.from_numpy(mlp(x.detach().numpy(), kept.numpy()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, kept = (each.detach().numpy() for each in ctx.saved_tensors)
        d_x = np.empty(x.shape, np.float32) if ctx.needs_input_grad[0] else None
        grads = [np.empty(shape, np.float32) for shape in ctx.mlp.shapes]
        ctx.mlp.compiled.backward(x, kept, d_y.numpy(), d_x, [each.reshape(-1) for each in grads])
        if heads := [slice(*pair) for pair in pairwise(ctx.head_ends)]:
            grads[-2:] = [joined[rows] for rows in heads for joined in grads[-2:]]
        return None if d_x is None else torch.from_numpy(d_x), None, *map(torch.from_numpy, grads)
