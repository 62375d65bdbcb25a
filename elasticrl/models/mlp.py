"""A tanh MLP."""

from torch import Tensor, nn

from elasticrl.models.fast.mlp import TanhLayer
from elasticrl.models.initial import orthogonal


class TanhMlp(nn.ModuleList):
    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__(
            orthogonal(nn.Linear(width if n else inputs, width)) for n in range(layers)
        )

    def forward(self, x: Tensor, fast: bool = False) -> Tensor:
        for layer in self:
            x = TanhLayer.apply(x, layer.weight, layer.bias) if fast else layer(x).tanh()
        return x
