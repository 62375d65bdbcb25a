"""Generic encoders: each maps one observation array `[N, ...]` to features `[N, width]`."""

import math
import sys
from typing import TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.errors import UserError
from elasticrl.models.paths import FastPath, PlainPath

SMALLEST_IMAGE_SIDE = 36  # what the Nature CNN's strides need
MOST_SYMBOLS = 8192
SYMBOL_WIDTH = 8
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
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
        # Small at first, or the many background cells drown the few that matter.
        nn.init.normal_(self.table.weight, std=1 / cells)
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
        blank = self._channels_first(torch.zeros(1, *space.shape))
        self.first = orthogonal(nn.Conv2d(blank.shape[1], 32, 8, stride=4))
        self.rest = nn.Sequential(
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(32, 64, 4, stride=2)),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(64, 64, 3)),
            nn.ReLU(inplace=True),
        )
        self.linear = orthogonal(nn.Linear(self.rest(self.first(blank)).numel(), self.width))

    def forward(self, pixels: Tensor, path: PlainPath) -> Tensor:
        image = self._channels_first(pixels)
        if isinstance(path, FastPath):
            weight = path.once(self, lambda: self.first.weight * self.scale)
            maps = functional.conv2d(_interleaved(image).float(), weight, self.first.bias, stride=4)
        else:
            maps = self.first(image.float() * self.scale)
        features = self.rest(maps).permute(0, 2, 3, 1).flatten(1)
        return path.linear(features, self.linear.weight, self.linear.bias).relu()

    def _channels_first(self, pixels: Tensor) -> Tensor:
        if pixels.dim() == 3:
            return pixels.unsqueeze(1)
        return pixels.permute(0, 3, 1, 2) if self.channels_last else pixels


def _interleaved(image: Tensor) -> Tensor:
    """With the channels last in memory, where convolutions are fastest."""
    if image.dtype != torch.uint8 or image.shape[1] != 4 or sys.byteorder != "little":
        return image.contiguous(memory_format=torch.channels_last)
    # Four stacked frames make a word a pixel, which is much quicker than moving single bytes.
    words = image[:, 0].int()
    for channel in range(1, 4):
        words |= image[:, channel].int() << 8 * channel
    return words.contiguous()[..., None].view(torch.uint8).permute(0, 3, 1, 2)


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
