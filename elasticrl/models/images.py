"""Where an image's axes are, and a network for images too small for `NatureCNN`."""

import math

import torch
from torch import Tensor, nn

from elasticrl.models.fast.paths import PlainPath
from elasticrl.models.initial import orthogonal


def height_axis(shape: tuple[int, ...]) -> int:
    """The width is next to it. All other axes count as channels, stacked frames too."""
    if len(shape) == 3:
        return 0 if shape[2] < shape[0] else 1
    return max(reversed(range(len(shape) - 1)), key=lambda axis: min(shape[axis : axis + 2]))


def sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[height_axis(shape) :][:2] if len(shape) > 1 else (0,)


def channels_first(pixels: Tensor, height: int) -> Tensor:
    """`[N, ...]` to `[N, channels, height, width]`."""
    moved = pixels.movedim((height + 1, height + 2), (-2, -1))
    return moved.unsqueeze(1) if pixels.dim() == 3 else moved.flatten(1, -3)


class SmallCNN(nn.Module):
    width = 256

    def __init__(self, shape: tuple[int, ...], levels: nn.Module) -> None:
        """`levels` gives the same number of features for each value, side by side."""
        super().__init__()
        self.levels = levels
        self._shape, self._height = shape, height_axis(shape)
        blank = self._image(torch.zeros(1, int(levels.width)))  # type: ignore[arg-type]
        stride = math.ceil(min(sides(shape)) / 12)
        self.convolution = orthogonal(nn.Conv2d(blank.shape[1], 16, stride + 2, stride, padding=1))
        self.linear = orthogonal(nn.Linear(self.convolution(blank).numel(), self.width))

    def forward(self, pixels: Tensor, path: PlainPath) -> Tensor:
        maps = self.convolution(self._image(self.levels(pixels)))
        return self.linear(maps.relu().flatten(1)).relu()

    def _image(self, features: Tensor) -> Tensor:
        return channels_first(features.view(len(features), *self._shape, -1), self._height)
