"""The two ways to run a model's layers: as ordinary torch modules, or fast on a CPU."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.models.fast.convolution import Convolution
from elasticrl.models.fast.dense import Dense, Product
from elasticrl.models.fast.rows import DistinctRows, WindowMemo

Value = TypeVar("Value")
#: After this many frames, acting forgets the results that it has kept, to bound its memory.
REMEMBERED_FRAMES = 2048


class PlainPath:
    """Runs layers as they are. One serves a single version of the weights."""

    def __init__(self) -> None:
        self._derived: dict[Hashable, Any] = {}

    def once(self, key: Hashable, derive: Callable[[], Value]) -> Value:
        """Something that depends on the weights alone."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    def begin_frames(self, count: int) -> None:
        """Call before each pass: results kept from earlier ones may be freed here."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, weight, bias)

    def mlp(self, layers: nn.Module, x: Tensor) -> Tensor:
        """A Linear, or a Sequential of Linears and ELUs, on `[..., features]`."""
        return layers(x)


class FastPath(PlainPath):
    """Computes what `PlainPath` does, where `native.runs_fast`, for one version of the weights.

    One serves a single pass with gradients or, if `reused`, any number of passes without; then
    it keeps rearranged weights and the results for inputs that it has seen.
    """

    def __init__(self, *, reused: bool = False) -> None:
        super().__init__()
        self.reused = reused
        self._memos: dict[Hashable, WindowMemo] = {}
        self._frames = 0

    def dense(self, weight: Tensor, bias: Tensor | None = None) -> Dense | Product:
        """A linear layer, to be called as `layer(matrix, elu=False)`."""
        return Product(weight, bias, reused=True) if self.reused else Dense(weight, bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer = self.once(id(weight), lambda: self.dense(weight, bias))
        return layer(x.flatten(0, -2)).view(*x.shape[:-1], -1)

    def mlp(self, layers: nn.Module, x: Tensor) -> Tensor:
        y = x.flatten(0, -2)
        for layer, elu in self.once(layers, lambda: self._fused(layers)):
            y = layer(y, elu)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)

    def distinct(
        self, key: Hashable, items: np.ndarray, function: Callable[[np.ndarray], Tensor]
    ) -> DistinctRows:
        """`function` of integer rows `[N, K]`, computed once for each distinct one."""
        table, index = self._memo(key, 1, items.shape[1], 1, rounded=True)(items[:, None], function)
        return DistinctRows(table, index.reshape(-1))

    def cells(
        self, key: Hashable, words: np.ndarray, lines: int, function: Callable[[np.ndarray], Tensor]
    ) -> DistinctRows:
        """`function` of each distinct cell of int32 images: see `WindowMemo.of_cells`."""
        return self._memo(key, words.shape[1], lines, 1, rounded=False).of_cells(words, function)

    def convolve(
        self,
        key: Hashable,
        maps: DistinctRows,
        kernel: Callable[[], tuple[Tensor, Tensor]],
        stride: int,
        *,
        relu: bool = False,
    ) -> DistinctRows:
        """An unpadded convolution and an ELU or a ReLU, computed once for each distinct patch.

        `maps` has an index `[N, H, W]` and a channel to each column of its table. `kernel` gives
        the weight `[out, in, height, width]` and the bias.
        """
        layer = self.once(key, lambda: Convolution(*kernel(), relu=relu))
        memo = self._memo(key, layer.height, layer.width, stride, rounded=False)
        return memo(maps.index, partial(layer, maps.table))

    def begin_frames(self, count: int) -> None:
        if self._frames >= REMEMBERED_FRAMES:
            self._memos.clear()
            self._frames = 0
        self._frames += count

    def _memo(
        self, key: Hashable, height: int, width: int, stride: int, *, rounded: bool
    ) -> WindowMemo:
        if key not in self._memos:
            self._memos[key] = WindowMemo(height, width, stride, rounded=rounded)
        return self._memos[key]

    def _fused(self, layers: nn.Module) -> list[tuple[Callable[..., Tensor], bool]]:
        steps: list[tuple[Callable[..., Tensor], bool]] = []
        for module in layers if isinstance(layers, nn.Sequential) else [layers]:
            if isinstance(module, nn.Linear):
                steps.append((self.dense(module.weight, module.bias), False))
            elif isinstance(module, nn.ELU):
                steps[-1] = (steps[-1][0], True)
            else:
                raise TypeError(f"The fast path cannot run {module}. Set plain_model=true.")
        return steps
