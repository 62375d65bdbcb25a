"""The convolutional network of Mnih et al. (2015), with two faster forms for CPUs."""

import sys
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.images import channels_first, height_axis
from elasticrl.models.initial import orthogonal
from elasticrl.models.normalising import ObservationNormaliser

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
        if self.levels is not None and not isinstance(self.levels, ObservationNormaliser):
            pixels = self.levels(pixels).view(pixels.shape)
        image = channels_first(pixels, self._height)
        if not isinstance(path, FastPath):
            features = self._rest(self.first(self._values(image) * self.scale))
        elif path.once(self, lambda: is_repetitive(image)):
            return self._by_distinct_patches(image, path)
        else:
            weight = path.once(self.first, lambda: self.first.weight * self.scale)
            maps = functional.conv2d(
                self._values(_interleaved(image)), weight, self.first.bias, CELL
            )
            features = self._rest(maps)
        return path.linear(features, self.linear.weight, self.linear.bias).relu()

    def _values(self, pixels: Tensor) -> Tensor:
        """A normaliser treats all pixels alike, so it can wait until they have been sorted out."""
        if isinstance(self.levels, ObservationNormaliser):
            return self.levels.scaled(pixels)
        return pixels.float()

    def _rest(self, maps: Tensor) -> Tensor:
        maps = self.third(self.second(maps.relu_()).relu_()).relu_()
        return maps.permute(0, 2, 3, 1).flatten(1)

    def _by_distinct_patches(self, image: Tensor, path: FastPath) -> Tensor:
        """Most of a game's screen is the same from frame to frame, and is computed once."""
        maps = path.cells(self, _words(image), CELL, self._cell_values)
        maps = path.convolve(self.first, maps, self._kernel_over_cells, 1, relu=True)
        for layer in (self.second, self.third):
            kernel = partial(lambda conv: (conv.weight, conv.bias), layer)
            maps = path.convolve(layer, maps, kernel, layer.stride[0], relu=True)
        whole = partial(self._kernel_over_map, *maps.index.shape[1:])
        return path.convolve(self.linear, maps, whole, 1, relu=True).joined()

    def _cell_values(self, cells: np.ndarray) -> Tensor:
        return self._values(torch.from_numpy(cells.view(np.uint8))) * self.scale

    def _kernel_over_cells(self) -> tuple[Tensor, Tensor]:
        """The first convolution as one over 2 x 2 cells, whose pixels are the channels."""
        weight, bias = self.first.parameters()
        split = weight.view(len(weight), -1, 2, CELL, 2, CELL)
        return split.permute(0, 1, 3, 5, 2, 4).flatten(1, 3), bias

    def _kernel_over_map(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """The linear layer as a convolution that covers the whole map."""
        weight, bias = self.linear.parameters()
        return weight.view(len(weight), height, width, -1).permute(0, 3, 1, 2), bias


def is_repetitive(image: Tensor) -> bool:
    if image.dtype != torch.uint8 or image.shape[2] % CELL or image.shape[3] % CELL:
        return False
    _, index = FastPath().cells(None, _words(image[:FRAMES_PROBED]), CELL, torch.from_numpy)
    return bool(index.max() < MOST_DISTINCT * index.size)


def _words(image: Tensor) -> np.ndarray:
    """int32 `[N, channels, height, width / CELL]`: a word holds one line of a cell's pixels."""
    return np.ascontiguousarray(image.numpy()).view(np.int32)


def _interleaved(image: Tensor) -> Tensor:
    """With the channels last in memory, where convolutions are fastest."""
    if image.dtype != torch.uint8 or image.shape[1] != 4 or sys.byteorder != "little":
        return image.contiguous(memory_format=torch.channels_last)
    # Four stacked frames make a word a pixel, which is much quicker than moving single bytes.
    words = image[:, 0].int()
    for channel in range(1, 4):
        words |= image[:, channel].int() << 8 * channel
    return words.contiguous()[..., None].view(torch.uint8).permute(0, 3, 1, 2)
