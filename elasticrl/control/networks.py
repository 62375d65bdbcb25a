"""The parts of DrQ-v2's model: the encoder, with MQL's context, and the actor's and critics'."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.control.config import DrqModelConfig
from elasticrl.errors import UserError
from elasticrl.models.contract import Tensors
from elasticrl.models.encoders import side_by_side
from elasticrl.models.fast.dense import SMALL_PRODUCT, Dense
from elasticrl.models.initial import orthogonal

#: Changes images `[N, K, H, W, C]`.
Augmentation = Callable[[Tensor], Tensor]


class Features(NamedTuple):
    #: `[N, image_width]`: the convolutions' output. None if there is no image.
    images: Tensor | None
    #: `[N, vector_width]`: the latest vector observations, then the context.
    vector: Tensor

    def detach(self) -> "Features":
        return Features(None if self.images is None else self.images.detach(), self.vector.detach())


def is_image(space: spaces.Space) -> bool:
    return space.dtype == np.uint8 and len(space.shape or ()) in (2, 3)


class ImageEncoder(nn.Module):
    """A stack of uint8 frames, with their channels first or last, or none, to `[N, width]`."""

    def __init__(self, key: str, shape: tuple[int, ...], config: DrqModelConfig) -> None:
        super().__init__()
        self.key = key
        # Planes that come first are stacked just as frames are.
        is_planar = len(shape) == 2 or shape[0] < shape[2]
        self._frame = (*shape[-2:], 1) if is_planar else shape
        sides = list(self._frame[:2])
        channels = config.frame_stack * math.prod(shape) // math.prod(sides)
        self.convolutions = nn.Sequential()
        for stride in config.encoder_strides:
            layer = nn.Conv2d(channels, config.encoder_channels, 3, stride)
            self.convolutions.append(orthogonal(layer)).append(nn.ReLU(inplace=True))
            channels, sides = config.encoder_channels, [(side - 3) // stride + 1 for side in sides]
        if min(sides) < 1:
            raise UserError(
                f"The image '{key}' is {list(shape)}, too small for encoder_strides="
                f"{config.encoder_strides}. Use fewer or smaller strides, or a larger image."
            )
        self.width = channels * math.prod(sides)

    def forward(self, stack: Tensor, augment: Augmentation | None) -> Tensor:
        stack = stack.reshape(len(stack), -1, *self._frame)
        if augment:
            stack = augment(stack)
        # Channels last, in which convolutions are fastest on a CPU.
        pixels = torch.cat(stack.unbind(1), -1).permute(0, 3, 1, 2).float().div_(255).sub_(0.5)
        return self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)


class Encoder(nn.Module):
    """Windows `[N, history[key], ...]`, with actions between -1 and 1, to `Features`."""

    def __init__(self, observations: spaces.Dict, num_actions: int, config: DrqModelConfig) -> None:
        super().__init__()
        shapes = {key: space.shape or () for key, space in observations.items()}
        image_keys = [key for key, space in observations.items() if is_image(space)]
        self._vector_keys = [key for key in shapes if key not in image_keys]
        self._images = [ImageEncoder(key, shapes[key], config) for key in image_keys]
        self.images = nn.ModuleList(self._images)
        self.image_width = sum(encoder.width for encoder in self._images)
        self.vector_width = sum(math.prod(shapes[key]) for key in self._vector_keys)

        #: How many of the latest values of each input are read.
        self.history = dict.fromkeys(image_keys, config.frame_stack)
        self.history |= dict.fromkeys(self._vector_keys, config.context_length or 1)
        self.gru = None
        self.context_keys = (*self._vector_keys, "prev_action", "reward")
        if config.context_length:
            self.history |= dict.fromkeys(self.context_keys, config.context_length)
            step_width = self.vector_width + num_actions + 1
            self.gru = nn.GRU(step_width, config.context_size, batch_first=True)
            self.vector_width += config.context_size

    def forward(self, window: Tensors, augment: Augmentation | None = None) -> Features:
        seen = [encoder(window[encoder.key], augment) for encoder in self._images]
        vectors = [_flat_steps(window[key])[:, -1] for key in self._vector_keys]
        if self.gru is not None:
            vectors.append(self.context(window))
        return Features(
            side_by_side(seen) if seen else None, side_by_side(vectors or [seen[0][:, :0]])
        )

    def context(self, window: Tensors) -> Tensor:
        """MQL's summary of the latest vector observations, actions and rewards."""
        assert self.gru is not None
        return self.gru(side_by_side([_flat_steps(window[key]) for key in self.context_keys]))[1][0]


class Projection(nn.Module):
    """Narrows the images' features before the vector joins them, lest they drown it."""

    def __init__(self, encoder: Encoder, config: DrqModelConfig) -> None:
        super().__init__()
        self.width = encoder.vector_width
        if encoder.image_width:
            self.linear = orthogonal(nn.Linear(encoder.image_width, config.feature_dim), gain=1)
            self.norm = nn.LayerNorm(config.feature_dim)
            self.width += config.feature_dim

    def forward(self, features: Features) -> Tensor:
        if features.images is None:
            return features.vector
        narrow = self.norm(_linear(features.images, self.linear, frozen=False)).tanh()
        return torch.cat([narrow, features.vector], -1)


class Mlp(nn.Module):
    def __init__(self, inputs: int, outputs: int, config: DrqModelConfig) -> None:
        super().__init__()
        widths = [inputs, *[config.hidden_size] * config.hidden_layers, outputs]
        self.layers = nn.ModuleList(
            orthogonal(nn.Linear(*pair), gain=1) for pair in itertools.pairwise(widths)
        )

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach `x` but no weight."""
        *hidden, last = self.layers
        for layer in hidden:
            x = _linear(x, layer, frozen).relu_()
        return _linear(x, last, frozen)


class PolicyHead(nn.Module):
    def __init__(self, encoder: Encoder, num_actions: int, config: DrqModelConfig) -> None:
        super().__init__()
        self.trunk = Projection(encoder, config)
        self.mlp = Mlp(self.trunk.width, num_actions, config)

    def forward(self, features: Features) -> Tensor:
        """The mean action, `[N, A]`, between -1 and 1."""
        return self.mlp(self.trunk(features)).float().tanh()


class Critics(nn.Module):
    """Two Q functions on one trunk."""

    def __init__(self, encoder: Encoder, num_actions: int, config: DrqModelConfig) -> None:
        super().__init__()
        self.trunk = Projection(encoder, config)
        self.heads = nn.ModuleList(Mlp(self.trunk.width + num_actions, 1, config) for _ in range(2))

    def forward(self, summary: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """`[N, 2]`, from the output of `trunk`."""
        both = torch.cat([summary, action], -1)
        return torch.cat([head(both, frozen) for head in self.heads], -1).float()


def _linear(x: Tensor, layer: nn.Module, frozen: bool) -> Tensor:
    weight, bias = layer.weight, layer.bias
    assert isinstance(weight, Tensor) and isinstance(bias, Tensor)
    if frozen:
        weight, bias = weight.detach(), bias.detach()
    is_large = len(x) * weight.numel() >= SMALL_PRODUCT
    has_onednn = x.is_cpu and torch.backends.mkldnn.is_available()
    if is_large and has_onednn and not torch.is_autocast_enabled("cpu"):
        return Dense(weight, bias)(x)
    return functional.linear(x, weight, bias)


def _flat_steps(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1).float()
