"""The convolutional network of Mnih et al. (2015), with two faster forms for CPUs."""

import sys
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.fast.rows import DistinctRows
from elasticrl.models.images import channels_first, height_axis
from elasticrl.models.initial import orthogonal

SMALLEST_SIDE = 36
#: The first stride. Squares of this side tile the image, and the first kernel covers 2 x 2.
CELL = 4
#: Looking for repeats pays if, in this many frames, at most this share of cells is distinct.
FRAMES_PROBED, MOST_DISTINCT = 16, 0.05


class NatureCNN(nn.Module):
    """Every axis but the height and the width counts as channels, stacked frames too."""

    width = 512

    def __init__(self, shape: tuple[int, ...], scale: float, levels: nn.Module | None = None):
        """Pixels pass through `levels`, if there is one, and are multiplied by `scale`."""
        super().__init__()
        self.scale, self.levels = scale, levels
        self._height = height_axis(shape)
        blank = channels_first(torch.zeros(1, *shape), self._height)
        self.first = orthogonal(nn.Conv2d(blank.shape[1], 32, 2 * CELL, stride=CELL))
        self.second = orthogonal(nn.Conv2d(32, 64, 4, stride=2))
        self.third = orthogonal(nn.Conv2d(64, 64, 3))
        self.linear = orthogonal(nn.Linear(self._rest(self.first(blank)).shape[1], self.width))

    def forward(self, pixels: Tensor, path: PlainPath) -> Tensor:
        if self.levels is not None:
            pixels = self.levels(pixels).view(pixels.shape)
        image = channels_first(pixels, self._height)
        if not isinstance(path, FastPath):
            features = self._rest(self.first(image.float() * self.scale))
        elif path.once(self, lambda: is_repetitive(image)):
            features = self._by_distinct_patches(image, path)
        else:
            weight = path.once(self.first, lambda: self.first.weight * self.scale)
            maps = functional.conv2d(_interleaved(image).float(), weight, self.first.bias, CELL)
            features = self._rest(maps)
        return path.linear(features, self.linear.weight, self.linear.bias).relu()

    def _rest(self, maps: Tensor) -> Tensor:
        maps = self.third(self.second(maps.relu_()).relu_()).relu_()
        return maps.permute(0, 2, 3, 1).flatten(1)

    def _by_distinct_patches(self, image: Tensor, path: FastPath) -> Tensor:
        """Most of a game's screen is the same from frame to frame, and is computed once."""
        cells = _cells(image)
        table, index = path.distinct(self, cells.reshape(-1, cells.shape[-1]), self._cell_values)
        maps = DistinctRows(table, index.reshape(cells.shape[:-1]))
        maps = path.convolve(self.first, maps, self._kernel_over_cells, 1, relu=True)
        for layer in (self.second, self.third):
            kernel = partial(lambda conv: (conv.weight, conv.bias), layer)
            maps = path.convolve(layer, maps, kernel, layer.stride[0], relu=True)
        return maps.joined()

    def _cell_values(self, cells: np.ndarray) -> Tensor:
        return torch.from_numpy(cells.view(np.uint8)) * self.scale

    def _kernel_over_cells(self) -> tuple[Tensor, Tensor]:
        """The first convolution as one over 2 x 2 cells, whose pixels are the channels."""
        weight, bias = self.first.parameters()
        split = weight.view(len(weight), -1, 2, CELL, 2, CELL)
        return split.permute(0, 1, 3, 5, 2, 4).flatten(1, 3), bias


def is_repetitive(image: Tensor) -> bool:
    if image.dtype != torch.uint8 or image.shape[2] % CELL or image.shape[3] % CELL:
        return False
    cells = _cells(image[:FRAMES_PROBED])
    cells = cells.reshape(-1, cells.shape[-1])
    _, index = FastPath().distinct(None, cells, torch.from_numpy)
    return bool(index.max() < MOST_DISTINCT * len(cells))


def _cells(image: Tensor) -> np.ndarray:
    """int32 `[N, rows, columns, channels * CELL]`: a word holds one line of a cell's pixels."""
    count, channels, height, width = image.shape
    words = np.ascontiguousarray(image.numpy()).view(np.int32)
    split = words.reshape(count, channels, height // CELL, CELL, width // CELL)
    return split.transpose(0, 2, 4, 1, 3).reshape(count, height // CELL, width // CELL, -1)


def _interleaved(image: Tensor) -> Tensor:
    """With the channels last in memory, where convolutions are fastest."""
    if image.dtype != torch.uint8 or image.shape[1] != 4 or sys.byteorder != "little":
        return image.contiguous(memory_format=torch.channels_last)
    # Four stacked frames make a word a pixel, which is much quicker than moving single bytes.
    words = image[:, 0].int()
    for channel in range(1, 4):
        words |= image[:, channel].int() << 8 * channel
    return words.contiguous()[..., None].view(torch.uint8).permute(0, 3, 1, 2)
