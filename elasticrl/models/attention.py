"""A transformer core whose attention stays inside one episode, in acting and learning alike."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.models.contract import State
from elasticrl.models.fast.paths import PlainPath


class PositionCode(nn.Module):
    """Adds the sinusoidal code of Vaswani et al. (2017), unscaled."""

    pe: Tensor

    def __init__(self, width: int, positions: int) -> None:
        super().__init__()
        rates = torch.exp(torch.arange(0, width, 2) * (-math.log(10000.0) / width))
        angles = torch.arange(positions)[:, None] * rates
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).view(-1, 1, width))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return tokens + self.pe[positions, 0]


class Window(NamedTuple):
    """Where T frames stand in their windows of L, and what they may see."""

    #: `[T, B]`: each frame's place in its window.
    positions: Tensor
    #: `[B, 1, T, L + T]`: what each frame sees, of the cache and then of the frames.
    visible: Tensor
    #: `[B, L]`: the same places, for what fills the cache afterwards.
    kept: Tensor

    @classmethod
    def of(cls, done: Tensor, filled: Tensor, length: int) -> "Window":
        """`filled` `[1, B]` counts the cached frames of each lane's unfinished window."""
        time = torch.arange(len(done), device=done.device)[:, None]
        opened = torch.where(done, time, -filled).cummax(0).values
        positions = (time - opened) % length
        start = (time - positions).t()[..., None]  # Negative for a window begun in the cache.
        slots = torch.arange(length, device=done.device)
        cached = (start < 0) & (slots < filled[0, :, None, None])
        fresh = (start <= time.t()) & (time.t() <= time)
        source = start[:, -1] + slots
        kept = torch.where((source >= 0) & (source < len(done)), length + source, slots)
        return cls(positions, torch.cat([cached, fresh], -1)[:, None], kept)


class EpisodicLayer(nn.TransformerEncoderLayer):
    """`nn.TransformerEncoderLayer` without dropout, with a cache of earlier keys and values."""

    def unroll(
        self, x: Tensor, cache: Tensor, window: Window, path: PlainPath
    ) -> tuple[Tensor, Tensor]:
        """Tokens `[T, B, width]` and a cache `[L, B, 2 * width]` to the same."""
        attended, cache = self._attend(self.norm1(x) if self.norm_first else x, cache, window, path)
        x = x + attended if self.norm_first else self.norm1(x + attended)
        hidden = path.mlp(self.linear1, self.norm2(x) if self.norm_first else x)
        fed = path.mlp(self.linear2, self.activation(hidden))
        return (x + fed if self.norm_first else self.norm2(x + fed)), cache

    def _attend(
        self, x: Tensor, cache: Tensor, window: Window, path: PlainPath
    ) -> tuple[Tensor, Tensor]:
        attention, (steps, lanes, width) = self.self_attn, x.shape
        projected = path.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        queries, fresh = projected.split([width, 2 * width], -1)
        fresh, lane = fresh.to(cache.dtype), torch.arange(lanes, device=x.device)
        if steps == 1:  # The frame takes its slot at once, which saves copying the cache twice.
            cache = memory = cache.index_put((window.positions[0], lane), fresh[0])
            slots = torch.arange(len(cache), device=x.device)
            visible = slots <= window.positions.view(-1, 1, 1, 1)
        else:
            memory, visible = torch.cat([cache, fresh]), window.visible
            cache = memory[window.kept.t(), lane]
        by_head = (
            part.unflatten(-1, (attention.num_heads, -1)).permute(1, 2, 0, 3)
            for part in (queries, *memory.chunk(2, -1))
        )
        mixed = functional.scaled_dot_product_attention(*by_head, attn_mask=visible)  # type: ignore[misc]
        return path.mlp(attention.out_proj, mixed.permute(2, 0, 1, 3).flatten(2)), cache


class EpisodicTransformer(nn.Module):
    """Causal attention within consecutive windows of `length` frames, from each episode's start.

    A frame keeps its position for as long as it can be seen, so cached keys and values are exact.
    The state is the count of cached frames `[1, B]`, then each layer's cache `[L, B, 2 * width]`.
    """

    def __init__(
        self, width: int, heads: int, layers: int, length: int, *, activation: str, norm_first: bool
    ) -> None:
        super().__init__()
        self.width, self.length = width, length
        self.layers = nn.ModuleList(
            EpisodicLayer(width, heads, dropout=0.0, activation=activation, norm_first=norm_first)
            for _ in range(layers)
        )

    def initial_state(self, batch_size: int) -> State:
        weight = next(self.parameters())
        caches = (weight.new_zeros(self.length, batch_size, 2 * self.width) for _ in self.layers)
        return weight.new_zeros(1, batch_size, dtype=torch.int64), *caches

    def unroll(
        self, tokens: Tensor, done: Tensor, state: State, code: PositionCode, path: PlainPath
    ) -> tuple[Tensor, State]:
        """Tokens `[T, B, width]` to outputs of that shape; `done[t]` opens a window at frame t."""
        filled, *caches = state
        window = Window.of(done.bool(), filled, self.length)
        x = code(tokens, window.positions)
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, EpisodicLayer)
            x, caches[number] = layer.unroll(x, caches[number], window, path)
        return x, ((window.positions[-1:] + 1) % self.length, *caches)
