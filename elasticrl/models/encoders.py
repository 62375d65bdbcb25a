"""Generic encoders: each maps one observation array `[N, ...]` to features `[N, width]`."""

import math

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.errors import UserError
from elasticrl.models.nature import SMALLEST_SIDE, NatureCNN

MOST_SYMBOLS = 8192
SYMBOL_WIDTH = 8


class Numbers(nn.Module):
    """Passes values on as they are."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.width = math.prod(space.shape or ())

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), self.width).float()

    def on_array(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), self.width).astype(np.float32, copy=False)


class Symbols(nn.Module):
    """Embeds integers that name things, such as the characters of a map."""

    def __init__(self, first: int, count: int, cells: int) -> None:
        super().__init__()
        self.first = first
        self.table = nn.Embedding(count, SYMBOL_WIDTH if cells > 1 else min(count, 64))
        # Small at first, or the many background cells drown the few that matter.
        nn.init.normal_(self.table.weight, std=1 / cells)
        self.width = cells * self.table.embedding_dim

    def forward(self, symbols: Tensor) -> Tensor:
        return self.table(symbols.long() - self.first).reshape(len(symbols), self.width)


def encoder_for(key: str, space: spaces.Space) -> Numbers | Symbols | NatureCNN:
    if isinstance(space, spaces.Discrete):
        return Symbols(int(space.start), int(space.n), cells=1)
    if isinstance(space, spaces.MultiBinary | spaces.MultiDiscrete):
        return Numbers(space)
    if not isinstance(space, spaces.Box):
        raise UserError(f"model=auto cannot read the observation '{key}', which is a {space}.")
    if len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= SMALLEST_SIDE:
        return NatureCNN(space)
    if len(space.shape) == 2 and np.issubdtype(space.dtype, np.integer):
        first, last = int(space.low.min()), int(space.high.max())
        if last - first < MOST_SYMBOLS:
            return Symbols(first, last - first + 1, math.prod(space.shape))
    return Numbers(space)
