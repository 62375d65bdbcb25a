"""The three views of a frame: its message line, its status lines and its screen.

Each encoder's `forward` is its definition. Its `rows` computes the same on the fast path, once for
each distinct input, and passes the distinct results through `then`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.fast.rows import DistinctRows

Layer = Callable[[Tensor], Tensor]

#: The screen's convolutions: channels in, channels out, kernel and stride.
CONVOLUTIONS = ((3, 32, 8, 6), (32, 64, 4, 2), (64, 128, 3, 2), (128, 128, 3, 1))


def with_elu(*layers: nn.Module) -> nn.Sequential:
    """The layers, each followed by an ELU."""
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ELU())))


class TopLineEncoder(nn.Module):
    """The message line's bytes, `[N, 80]`, to `[N, 128]`.

    The first layer reads a one-hot code of each byte, so it is also a sum of 80 weight columns.
    """

    width = 128

    def __init__(self, *, one_hot: bool) -> None:
        super().__init__()
        self.one_hot = one_hot
        self.msg_fwd = with_elu(nn.Linear(80 * 256, 128), nn.Linear(128, self.width))

    def forward(self, line: Tensor, path: PlainPath | None = None) -> Tensor:
        weight, bias = self.msg_fwd[0].parameters()
        if self.one_hot:
            return self.msg_fwd(functional.one_hot(line.long(), 256).flatten(1).to(weight.dtype))

        path, places = path or PlainPath(), partial(torch.arange, 0, device=line.device)
        table, firsts = path.once(
            (self, "table"), lambda: (weight.t().contiguous(), places(80 * 256, 256))
        )
        bags = path.once((self, len(line)), lambda: places(line.numel(), 80))
        total = functional.embedding_bag((line + firsts).flatten(), table, bags, mode="sum")
        return self.msg_fwd[1:](total + bias)

    def rows(self, line: Tensor, path: FastPath, then: Layer) -> DistinctRows:
        (weight, bias), rest = path.once(
            self, lambda: (tuple(self.msg_fwd[0].parameters()), self.msg_fwd[2:])
        )

        def read_columns(columns: np.ndarray) -> Tensor:
            return weight.index_select(1, torch.from_numpy(columns[:, 0]).long()).t().contiguous()

        def encode(lines: np.ndarray) -> Tensor:
            columns = (lines + np.arange(0, 80 * 256, 256, dtype=np.int32)).reshape(-1, 1)
            table, index = path.distinct((self, "columns"), columns, read_columns)
            total = DistinctRows(table, index.reshape(lines.shape)).summed()
            return then(path.mlp(rest, functional.elu(total + bias)))

        return path.distinct(self, line.numpy(), encode)


class BottomLinesEncoder(nn.Module):
    """The two status lines' bytes, `[N, 160]`, to `[N, 128]`."""

    width = 128

    def __init__(self) -> None:
        super().__init__()
        self.conv_net = with_elu(nn.Conv1d(2, 32, 8, stride=4), nn.Conv1d(32, 64, 4))
        self.fwd_net = with_elu(nn.Linear(64 * 36, 128), nn.Linear(128, self.width))

    def forward(self, lines: Tensor, path: PlainPath | None = None) -> Tensor:
        if lines.is_cpu or path is None:
            channels = self._channels(lines)
        else:  # a table takes fewer launches
            table = path.once(self, lambda: self._channels(torch.arange(256, device=lines.device)))
            channels = functional.embedding(lines.int(), table).transpose(1, 2)
        return self.fwd_net(self.conv_net(channels).flatten(1))

    def rows(self, lines: Tensor, path: FastPath, then: Layer) -> DistinctRows:
        byte_channels = path.once(self, lambda: self._channels(torch.arange(256)))

        def encode(distinct: np.ndarray) -> Tensor:
            maps = DistinctRows(byte_channels, distinct[:, None])
            for layer, stride in ((self.conv_net[0], 4), (self.conv_net[2], 1)):
                maps = path.convolve(layer, maps, partial(_kernel, layer), stride)
            return then(_flattened_mlp(self.fwd_net, maps, path))

        return path.distinct(self, lines.numpy(), encode)

    def _channels(self, text: Tensor) -> Tensor:
        """Two values for each byte, on a new axis 1: as a character, and as part of a number."""
        codes = text.to(next(self.parameters()).dtype)
        digits = (codes - 47) / 10 * ((codes >= 45) & (codes <= 57))
        return torch.stack([(codes - 32) / 96, digits], 1)


def screen_map_side(pixels: int) -> int:
    """What the screen's convolutions leave of an image's height or width."""
    for *_, kernel, stride in CONVOLUTIONS:
        pixels = (pixels - kernel) // stride + 1
    return pixels


class ScreenEncoder(nn.Module):
    """An image, uint8 `[N, 3, height, width]`, to `[N, 512]`."""

    width = 512
    #: `rows` needs tiles of this size, at which the first convolution steps from tile to tile.
    tile_size = CONVOLUTIONS[0][3]

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self._map = (screen_map_side(height), screen_map_side(width))
        self.conv_head = with_elu(*(nn.Conv2d(*layer) for layer in CONVOLUTIONS))
        self.fc_head = with_elu(nn.Linear(128 * self._map[0] * self._map[1], self.width))

    def forward(self, image: Tensor) -> Tensor:
        dtype = next(self.parameters()).dtype
        scaled = (
            image
            if dtype == torch.get_default_dtype() and image.dtype == torch.uint8
            else image.to(dtype)
        ) / 255
        return self.fc_head(self.conv_head(scaled).flatten(1))

    def rows(self, tiles: Tensor, atlas: Tensor, path: FastPath, then: Layer) -> DistinctRows:
        """From each cell's tile, `[N, rows, columns]`, without building the image."""
        height, width = (4 * side + 13 for side in self._map)  # No other cell reaches the output.
        pixels = path.once(self, lambda: atlas.flatten(0, 1).flatten(1) / 255)

        def encode(screens: np.ndarray) -> Tensor:
            maps = DistinctRows(pixels, screens.reshape(-1, height, width))
            first, *others = list(self.conv_head)[::2]
            maps = path.convolve(first, maps, partial(_kernel_over_tiles, first), 1)
            for layer, (*_, stride) in zip(others, CONVOLUTIONS[1:], strict=True):
                maps = path.convolve(layer, maps, partial(_kernel, layer), stride)
            return then(_flattened_mlp(self.fc_head, maps, path))

        return path.distinct(
            self, tiles.numpy()[:, :height, :width].reshape(len(tiles), -1), encode
        )


def _kernel(layer: nn.Module) -> tuple[Tensor, Tensor]:
    weight, bias = layer.parameters()
    return (weight if weight.ndim == 4 else weight[:, :, None]), bias


def _kernel_over_tiles(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """The screen's first convolution as one over 2 x 2 tiles, whose pixels are the channels."""
    weight, bias = layer.parameters()
    size = ScreenEncoder.tile_size
    spare = 2 * size - weight.shape[-1]
    padded = functional.pad(weight, (0, spare, 0, spare)).view(-1, 3, 2, size, 2, size)
    return padded.permute(0, 1, 3, 5, 2, 4).flatten(1, 3), bias


def _flattened_mlp(layers: nn.Sequential, maps: DistinctRows, path: FastPath) -> Tensor:
    """`layers` on each map flattened channel first, as torch's convolutions leave it."""
    first, shape = layers[0], maps.index.shape[1:]

    def kernel() -> tuple[Tensor, Tensor]:
        weight, bias = first.parameters()
        return weight.view(len(weight), -1, *shape), bias

    rest = path.once(layers, lambda: layers[2:])
    return path.mlp(rest, path.convolve(first, maps, kernel, 1).joined())
