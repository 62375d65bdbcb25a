"""Batches held as a table of distinct rows and an index into it, so repeats are computed once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from elasticrl.models.fast.native import loops


class DistinctRows(NamedTuple):
    """Stands for `table[index]`: `table` is float32 `[U, width]` and `index` is int32."""

    table: Tensor
    index: np.ndarray  # type: ignore[assignment]  # It hides `tuple.index`.

    @classmethod
    def of(cls, matrix: Tensor) -> "DistinctRows":
        """Each row of `matrix` in turn."""
        return cls(matrix, np.arange(len(matrix), dtype=np.int32))

    def joined(self) -> Tensor:
        """For an index `[N, ...]`, each item's rows end to end: `[N, terms * width]`."""
        return DistinctRows(self.table, self.index.reshape(-1)).summed().view(len(self.index), -1)

    def summed(self) -> Tensor:
        """For an index `[N, ...]`, the sum of each item's rows: `[N, width]`."""
        if torch.is_grad_enabled() and self.table.requires_grad:
            return _Gather.apply(self.table, self.index)
        return gather([self])


def gather(parts: Sequence[DistinctRows]) -> Tensor:
    """The total of every part's `summed()`, with no gradient."""
    count = len(parts[0].index)
    total = np.empty((count, parts[0].table.shape[1]), np.float32)
    for number, (table, index) in enumerate(parts):
        loops().gather(total, table.numpy(force=True), index.reshape(count, -1), number > 0)
    return torch.from_numpy(total)


def scatter(d_total: Tensor, index: np.ndarray, table_rows: int) -> Tensor:
    """The gradient of one table in `gather`."""
    d_table = d_total.new_zeros(table_rows, d_total.shape[1])
    loops().scatter(d_total.contiguous().numpy(), d_table.numpy(), index.reshape(len(index), -1))
    return d_table


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: np.ndarray) -> Tensor:
        ctx.index, ctx.table_rows = index, len(table)
        return gather([DistinctRows(table, index)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor, None]:
        return scatter(d_total, ctx.index, ctx.table_rows), None


class WindowMemo:
    """A function of the windows of integer grids, computed once for each distinct window.

    The first call keeps gradients. Later ones reuse and extend its table, and have none.
    """

    def __init__(self, height: int, width: int, stride: int, *, rounded: bool) -> None:
        """If `rounded`, the last new window is repeated, so that `function` meets few sizes."""
        self._window, self._stride, self._rounded = (height, width), stride, rounded
        self._known = loops().WindowIndex(height, width)
        self._table = torch.empty(0)

    def __call__(self, grids: np.ndarray, function: Callable[[np.ndarray], Tensor]) -> DistinctRows:
        """Grids `[N, H, W]` to rows indexed `[N, H', W']`.

        `function` maps flattened windows, int32 `[U, height * width]`, to a row each.
        """
        count, rows, columns = grids.shape
        (height, width), stride = self._window, self._stride
        shape = (count, (rows - height) // stride + 1, (columns - width) // stride + 1)
        numbers = np.empty(shape, np.int32)
        old = len(self._known)
        self._known.number(np.ascontiguousarray(grids, np.int32), stride, numbers)
        return DistinctRows(self._extended(old, function), numbers)

    def of_cells(self, words: np.ndarray, function: Callable[[np.ndarray], Tensor]) -> DistinctRows:
        """Images `[N, height, H, W]` to rows indexed `[N, H / width, W]`.

        Here a window is `width` words, one above the other, in each of the `height` planes.
        """
        count, _, rows, columns = words.shape
        numbers = np.empty((count, rows // self._window[1], columns), np.int32)
        old = len(self._known)
        self._known.number_cells(words, numbers)
        return DistinctRows(self._extended(old, function), numbers)

    def _extended(self, old: int, function: Callable[[np.ndarray], Tensor]) -> Tensor:
        if new := len(self._known) - old:
            count = _rounded_up(new) if self._rounded else new
            windows = np.empty((count, math.prod(self._window)), np.int32)
            self._known.copy(old, windows)
            self._store(old, function(windows))
        return self._table

    def _store(self, start: int, rows: Tensor) -> None:
        if start == 0:
            self._table = rows
            return
        table, end = self._table.numpy(), start + len(rows)
        if end > len(table):
            larger = np.empty((2 * end, table.shape[1]), np.float32)
            larger[:start] = table[:start]
            table, self._table = larger, torch.from_numpy(larger)
        table[start:end] = rows.numpy()


def _rounded_up(count: int) -> int:
    """Two or four sizes to each doubling, since oneDNN keeps 0.6 MB for every shape it meets."""
    step = max(4, 1 << count.bit_length() >> (2 if count < 256 else 3))
    return -(-count // step) * step
