"""Builds batches from nests of tensors, as moolib's Batcher does."""

from collections import deque

import torch
from torch import Tensor

from elasticrl.nest import Nest, leaves, map_leaves, paired_leaves


class Batcher:
    """Fills batches from nests: tensors, or dicts, lists and tuples of nests. Inputs are copied.

    Args:
        size: the length of a finished batch on axis `dim`.
        device: where batches are built.
        dim: the axis to fill. Of `[T, B, ...]`, 0 is time and 1 is the batch.
    """

    def __init__(self, size: int, device: str | torch.device = "cpu", dim: int = 0) -> None:
        if size < 1:
            raise ValueError(f"A Batcher's size must be at least 1, not {size}")
        self._size = size
        self._device = torch.device(device)
        self._dim = dim
        self._filling: Nest = None
        self._slots: Nest = None
        self._filled = 0
        self._finished: deque[Nest] = deque()

    def stack(self, nest: Nest) -> None:
        """Add `nest` as one item on a new axis `dim`; every `size` calls finish a batch."""
        if self._filling is None:
            self._filling = map_leaves(lambda leaf: self._new(leaf.unsqueeze(self._dim)), nest)
            # All the views at once, which is several times cheaper than one for each call.
            self._slots = map_leaves(lambda batch: deque(batch.unbind(self._dim)), self._filling)
        elif self._slots is None:
            raise RuntimeError("A batch that was begun with cat() cannot go on with stack()")
        index = self._filled
        for slots, leaf in paired_leaves(self._slots, nest):
            _copy(slots[index], leaf)
        self._advance(1)

    def cat(self, nest: Nest) -> None:
        """Add the items that `nest` has on axis `dim`; what does not fit begins the next batch."""
        if self._slots is not None:
            raise RuntimeError("A batch that was begun with stack() cannot go on with cat()")
        lengths = {leaf.size(self._dim) for leaf in leaves(nest)}
        if len(lengths) != 1:
            raise RuntimeError(f"cat() needs one length on axis {self._dim}, not {sorted(lengths)}")
        length, taken = lengths.pop(), 0
        while taken < length:
            count = min(length - taken, self._size - self._filled)
            if self._filling is None:
                self._filling = map_leaves(self._new, nest)
            room = self._narrow(self._filling, self._filled, count)
            map_leaves(_copy, room, self._narrow(nest, taken, count))
            taken += count
            self._advance(count)

    def empty(self) -> bool:
        """Whether no batch is finished."""
        return not self._finished

    def size(self) -> int:
        """The number of finished batches."""
        return len(self._finished)

    def get(self) -> Nest:
        """The oldest finished batch, which is the caller's from now on."""
        if not self._finished:
            raise RuntimeError("No batch is finished: check empty() before get()")
        return self._finished.popleft()

    def _new(self, like: Tensor) -> Tensor:
        shape = list(like.shape)
        shape[self._dim] = self._size
        return torch.empty(shape, dtype=like.dtype, device=self._device)

    def _narrow(self, nest: Nest, start: int, count: int) -> Nest:
        return map_leaves(lambda leaf: leaf.narrow(self._dim, start, count), nest)

    def _advance(self, count: int) -> None:
        self._filled += count
        if self._filled == self._size:
            self._finished.append(self._filling)
            self._filling, self._slots, self._filled = None, None, 0


def _copy(target: Tensor, source: Tensor) -> None:
    # copy_ alone would broadcast and convert in silence.
    if target.shape != source.shape or target.dtype != source.dtype:
        raise RuntimeError(
            f"This batch holds {target.dtype} of shape {tuple(target.shape)}, "
            f"but was given {source.dtype} of shape {tuple(source.shape)}"
        )
    target.copy_(source.detach() if source.requires_grad else source)
