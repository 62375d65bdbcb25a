"""Generic encoders: each maps one observation array `[N, ...]` to features `[N, width]`."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.errors import UserError
from elasticrl.models.arrays import Scaling

SYMBOL_WIDTH = 8
GRID_SYMBOL_WIDTH = 4
TEXT_ROWS, TEXT_WIDTH = 2039, 32  # a prime, so that all of a hash's bits count


class Numbers(nn.Module):
    """Passes values on as they are."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.width = math.prod(space.shape or ())

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), self.width).float()

    def scaling(self) -> Scaling | None:
        """What `forward` does to flat values."""
        return None


class Bounded(Numbers):
    """Scales values by their bounds, to within 1 of 0."""

    offset: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        dtype = torch.float64 if needs_float64(space) else torch.float32
        for name, values in zip(("offset", "scale"), offset_and_scale(space), strict=True):
            self.register_buffer(name, torch.tensor(values.ravel(), dtype=dtype), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return ((values.reshape(len(values), self.width) - self.offset) * self.scale).float()

    def scaling(self) -> Scaling:
        return Scaling(self.offset.numpy(), self.scale.numpy(), np.array(np.inf, np.float32))


def offset_and_scale(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """0 stays 0 wherever it is within the bounds."""
    low, high = space.low.astype(float), space.high.astype(float)
    offset = np.clip(0, low, high)
    reach = np.maximum(high - offset, offset - low)
    return offset, 1 / np.where(reach > 0, reach, 1)


def needs_float64(space: spaces.Space) -> bool:
    """Whether float32 could round its values."""
    return not np.can_cast(np.dtype(space.dtype), np.float32)


class Symbols(nn.Module):
    """Embeds integers that name things, such as the characters of a map."""

    def __init__(self, key: str, first: int, count: int, cells: int, each: int = 0) -> None:
        """`each` is the width of one symbol."""
        super().__init__()
        self.key, self.first = key, first
        self.table = nn.Embedding(count, each or (SYMBOL_WIDTH if cells > 1 else min(count, 64)))
        # Small at first, or the many background cells drown the few that matter.
        nn.init.normal_(self.table.weight, std=1 / cells)
        self.width = cells * self.table.embedding_dim

    def forward(self, symbols: Tensor) -> Tensor:
        try:
            return self.table(symbols.long() - self.first).flatten(1)
        except IndexError:
            self.check(symbols.long())
            raise

    def check(self, symbols: Tensor | np.ndarray) -> None:
        low, high = int(symbols.min()), int(symbols.max())
        last = self.first + self.table.num_embeddings - 1
        if low < self.first or high > last:
            raise UserError(
                f"The observation '{self.key}' has values from {low} to {high}, and its space "
                f"allows {self.first} to {last}. Correct the observation_space."
            ) from None


class Grid(Symbols):
    """Integers that may be a tiny picture's levels or a map's codes, so they are read as both."""

    def __init__(self, key: str, first: int, count: int, cells: int) -> None:
        super().__init__(key, first, count, cells, GRID_SYMBOL_WIDTH)
        nn.init.normal_(self.table.weight, std=cells**-0.5)
        self.width += cells

    def forward(self, symbols: Tensor) -> Tensor:
        levels = (symbols.flatten(1).float() - self.first) * (2 / self.table.num_embeddings)
        codes = super().forward(symbols).view(*levels.shape, -1)
        return torch.cat([codes, levels[..., None].to(codes.dtype)], -1).flatten(1)


class BagOfWords(nn.Module):
    """Sums a vector for each word, and for each pair of neighbours, which keeps the order.

    From fastText (Joulin et al. 2016, arXiv 1607.01759).
    """

    width = TEXT_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(1 + TEXT_ROWS, TEXT_WIDTH, mode="sum", padding_idx=0)

    def forward(self, hashes: Tensor) -> Tensor:
        words = hashes.long()
        pairs = words * 1_000_003 + functional.pad(words, (1, -1))
        is_word = (words != 0).repeat(1, 2)
        rows = (torch.cat([words, pairs], 1) % TEXT_ROWS + 1) * is_word
        return self.table(rows) * is_word.sum(1, keepdim=True).clamp(min=1).rsqrt()


def side_by_side(features: list[Tensor]) -> Tensor:
    """`torch.cat` would copy even a single one."""
    return features[0] if len(features) == 1 else torch.cat(features, -1)
