"""Linear layers through oneDNN, which on some processors is twice as fast as `torch.mm`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from elasticrl.models.fast.native import loops

#: Below this many multiplications oneDNN saves too little to pay for the code that it compiles.
SMALL_PRODUCT = 2**24
#: Below this many elements a weight is not worth rearranging.
SMALL_WEIGHT = 2**17


class Product:
    """`x @ weight.T + bias` for matrices, with no gradient.

    With `reused`, a large weight is rearranged once into the layout that oneDNN computes from.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, reused: bool = False) -> None:
        self._weight = weight.detach()
        self._bias = None if bias is None else bias.detach()
        self._fewest_rows = SMALL_PRODUCT // weight.numel()
        if reused and weight.numel() >= SMALL_WEIGHT:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 32)
            self._fewest_rows = 0

    def __call__(self, x: Tensor, elu: bool = False) -> Tensor:
        if x.shape[0] < self._fewest_rows:
            y = functional.linear(x, self._weight, self._bias)
        else:
            y = torch.ops.mkldnn._linear_pointwise.default(
                x, self._weight, self._bias, "none", [], ""
            )
        if elu:
            loops().elu(y.numpy())
        return y


def weight_gradient(d_y: Tensor, x: Tensor) -> Tensor:
    """`d_y.T @ x`: the gradient of the weight that took `x` to `y`."""
    return Product(x.t())(d_y.t())


class Dense:
    """`x @ weight.T + bias` for matrices, optionally followed by an ELU, with gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor, elu: bool = False) -> Tensor:
        return _Dense.apply(x, self._weight, self._bias, elu)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, elu: bool) -> Tensor:
        y = Product(weight, bias)(x, elu)
        ctx.save_for_backward(x, weight, y if elu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, activated = ctx.saved_tensors
        if activated is not None:
            d_y = torch.ops.aten.elu_backward(d_y, 1, 1, 1, True, activated)
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            Product(weight.t())(d_y) if needs_x else None,
            weight_gradient(d_y, x) if needs_weight else None,
            d_y.sum(0) if needs_bias else None,
            None,
        )
