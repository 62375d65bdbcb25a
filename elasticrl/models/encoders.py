"""Generic encoders: each maps one observation array `[N, ...]` to features `[N, width]`."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.errors import UserError

SMALLEST_IMAGE_SIDE = 36  # what the Nature CNN's strides need
MOST_SYMBOLS = 8192
SYMBOL_WIDTH = 8


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Numbers(nn.Module):
    """Passes values on as they are."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.width = math.prod(space.shape or ())

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), self.width).float()


class Symbols(nn.Module):
    """Embeds integers that name things, such as the characters of a map."""

    def __init__(self, first: int, count: int, cells: int) -> None:
        super().__init__()
        self.first = first
        self.table = nn.Embedding(count, SYMBOL_WIDTH if cells > 1 else min(count, 64))
        self.width = cells * self.table.embedding_dim

    def forward(self, symbols: Tensor) -> Tensor:
        return self.table(symbols.long() - self.first).reshape(len(symbols), self.width)


class NatureCNN(nn.Module):
    """The network of Mnih et al. (2015), for images with their channels first or last, or none."""

    width = 512

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.channels_last = len(space.shape) == 3 and space.shape[2] < space.shape[0]
        self.scale = 1 / 255 if space.dtype == np.uint8 else 1.0
        blank = self._as_image(torch.zeros(1, *space.shape))
        self.convolutions = nn.Sequential(
            orthogonal(nn.Conv2d(blank.shape[1], 32, 8, stride=4)),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(32, 64, 4, stride=2)),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(64, 64, 3)),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        self.linear = orthogonal(nn.Linear(self.convolutions(blank).shape[1], self.width))

    def _as_image(self, pixels: Tensor) -> Tensor:
        if pixels.dim() == 3:
            pixels = pixels.unsqueeze(1)
        elif self.channels_last:
            pixels = pixels.permute(0, 3, 1, 2)
        return pixels.contiguous(memory_format=torch.channels_last) * self.scale

    def forward(self, pixels: Tensor) -> Tensor:
        return self.linear(self.convolutions(self._as_image(pixels).float())).relu()


def encoder_for(key: str, space: spaces.Space) -> Numbers | Symbols | NatureCNN:
    if isinstance(space, spaces.Discrete):
        return Symbols(int(space.start), int(space.n), cells=1)
    if isinstance(space, spaces.MultiBinary | spaces.MultiDiscrete):
        return Numbers(space)
    if not isinstance(space, spaces.Box):
        raise UserError(f"model=auto cannot read the observation '{key}', which is a {space}.")
    if len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= SMALLEST_IMAGE_SIDE:
        return NatureCNN(space)
    if len(space.shape) == 2 and np.issubdtype(space.dtype, np.integer):
        first, last = int(space.low.min()), int(space.high.max())
        if last - first < MOST_SYMBOLS:
            return Symbols(first, last - first + 1, math.prod(space.shape))
    return Numbers(space)
