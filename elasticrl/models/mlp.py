"""A tanh MLP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from elasticrl.models.arrays import Perceptron
from elasticrl.models.fast.mlp import PerceptronWithGradients
from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.initial import orthogonal

#: With more weights in a layer, they leave the cache, and oneDNN is the faster. Acting has few
#: rows, so there the cost of torch's calls counts for more.
MOST_WEIGHTS_ACTING, MOST_WEIGHTS_LEARNING = 2**18, 2**16


class TanhMlp(nn.ModuleList):
    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__(
            orthogonal(nn.Linear(width if n else inputs, width)) for n in range(layers)
        )
        largest = max((each.numel() for each in self.parameters()), default=0)
        self.acts_compiled = largest <= MOST_WEIGHTS_ACTING
        self._learns_compiled = largest <= MOST_WEIGHTS_LEARNING

    def forward(self, x: Tensor, path: PlainPath, heads: Sequence[nn.Linear] = ()) -> Tensor:
        """The last layer's outputs, or those of `heads` on it, side by side."""
        if isinstance(path, FastPath):
            if path.reused and self.acts_compiled:
                mlp = path.once(self, lambda: Perceptron(self.arrays(heads), len(self)))
                return torch.from_numpy(mlp(x.numpy()))
            if self._learns_compiled:
                return PerceptronWithGradients.apply(x, len(self), *self._with(heads))
        layer: Any
        for layer in self:
            x = path.linear(x, layer.weight, layer.bias) if isinstance(path, FastPath) else layer(x)
            x = x.tanh()
        return torch.cat([head(x) for head in heads], -1) if heads else x

    def arrays(self, heads: Sequence[nn.Linear] = ()) -> list[np.ndarray]:
        """Each layer's weight and bias, and then each head's."""
        return [each.detach().numpy() for each in self._with(heads)]

    def _with(self, heads: Sequence[nn.Linear]) -> list[Any]:
        return [each for layer in (*self, *heads) for each in (layer.weight, layer.bias)]
