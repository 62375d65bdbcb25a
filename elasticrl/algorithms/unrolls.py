"""Cuts the actor's frames into unrolls, and those into the learner's batches."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elasticrl.algorithms.contract import Frame
from elasticrl.batcher import Batcher
from elasticrl.models.contract import State, Tensors
from elasticrl.nest import map_leaves


class Unrolls(NamedTuple):
    #: `[T + 1, B, ...]`: what a `Frame` holds, and `discounted_return`, each environment's
    #: running discounted sum of raw rewards. The last frame is also the next unroll's first.
    frames: Tensors
    #: The model's state before the first frame.
    state: State
    #: `[1, B]`: the environment that each unroll is from.
    env_ids: Tensor

    def split(self, size: int | None) -> list["Unrolls"]:
        """Views of at most `size` unrolls each."""
        total = self.env_ids.shape[1]
        if size is None or size >= total:
            return [self]
        return [self.select(slice(start, start + size)) for start in range(0, total, size)]

    def select(self, columns: slice | Tensor) -> "Unrolls":
        return map_leaves(lambda leaf: leaf[:, columns], self)


class _InStep:
    """The unrolls in progress of a fixed batch of environments, which all end together."""

    def __init__(self, first: Frame, length: int) -> None:
        device = first.data["done"].device
        self._time = Batcher(length + 1, device)
        self._state = first.state
        self._env_ids = torch.tensor(first.result.env_ids[None], device=device)

    def add(self, frame: Frame) -> Unrolls | None:
        self._time.stack(frame.data)
        if self._time.empty():
            return None
        frames = {key: values.squeeze(1) for key, values in self._time.get().items()}
        finished = Unrolls(frames, self._state, self._env_ids)
        self._time.stack(frame.data)
        self._state = frame.state
        return finished


class _OutOfStep:
    """The unrolls in progress of environments that each go at their own pace."""

    def __init__(self, first: Frame, length: int, num_envs: int) -> None:
        def for_all(leaf: Tensor, size: int) -> Tensor:
            return leaf.new_zeros(size, num_envs, *leaf.shape[2:])

        self._length = length
        self._filled = np.zeros(num_envs, np.int64)
        self._all = Unrolls(
            map_leaves(lambda leaf: for_all(leaf, length + 1), first.data),
            map_leaves(lambda leaf: for_all(leaf, len(leaf)), first.state),
            torch.arange(num_envs, device=first.data["done"].device)[None],
        )

    def add(self, frame: Frame) -> Unrolls | None:
        env_ids = frame.result.env_ids
        self._append(frame, np.arange(len(env_ids)))
        (rows,) = np.nonzero(self._filled[env_ids] > self._length)
        if not len(rows):
            return None
        finished = self._all.select(torch.from_numpy(env_ids[rows]))
        self._filled[env_ids[rows]] = 0
        self._append(frame, rows)
        return finished

    def _append(self, frame: Frame, rows: np.ndarray) -> None:
        env_ids = frame.result.env_ids[rows]
        times = self._filled[env_ids]
        for key, values in frame.data.items():
            self._all.frames[key][times, env_ids] = values[0, rows]
        for kept, state in zip(self._all.state, frame.state, strict=True):
            kept[:, env_ids[times == 0]] = state[:, rows[times == 0]]
        self._filled[env_ids] += 1


class UnrollQueue:
    """Takes frames one at a time, and gives batches of `batch_size` unrolls, oldest first."""

    def __init__(
        self,
        length: int,
        batch_size: int,
        num_envs: int,
        discounting: float,
        device: torch.device,
        rewards_of: Callable[[Tensors], Tensor] = itemgetter("reward"),
    ) -> None:
        """`rewards_of` sees each finished unroll's frames, and may add keys to them."""
        self._rewards_of = rewards_of
        self._length = length
        self._discounting = discounting
        self._returns = torch.zeros(num_envs, device=device)
        self._cutters: dict[int | None, _InStep | _OutOfStep] = {}
        self._batches = Batcher(batch_size, device, dim=1)

    def add(self, frame: Frame) -> None:
        lane = frame.rows.start if isinstance(frame.rows, slice) else None
        if lane not in self._cutters:
            self._cutters[lane] = (
                _OutOfStep(frame, self._length, len(self._returns))
                if lane is None
                else _InStep(frame, self._length)
            )
        if (finished := self._cutters[lane].add(frame)) is not None:
            finished.frames["discounted_return"] = self._discounted_returns(finished)
            self._batches.cat(finished)

    def empty(self) -> bool:
        return self._batches.empty()

    def get(self) -> Unrolls:
        return self._batches.get()

    def _discounted_returns(self, unrolls: Unrolls) -> Tensor:
        rewards, env_ids = self._rewards_of(unrolls.frames), unrolls.env_ids[0]
        # Frame t's reward still belongs to the episode that its `done` ends.
        carried = ~unrolls.frames["done"][:-1] * self._discounting
        returns = [self._returns[env_ids]]
        for gained, kept in zip(rewards[1:].nan_to_num(0, 0, 0), carried, strict=True):
            returns.append(torch.addcmul(gained, returns[-1], kept))
        self._returns[env_ids] = returns[-1]
        return torch.stack(returns)
