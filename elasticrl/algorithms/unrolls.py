"""Cuts the actor's frames into unrolls, and those into the learner's batches."""

from typing import NamedTuple

import torch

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
    env_ids: torch.Tensor

    def split(self, size: int | None) -> list["Unrolls"]:
        """Views of at most `size` unrolls each."""
        total = self.env_ids.shape[1]
        if size is None or size >= total:
            return [self]
        return [self.select(slice(start, start + size)) for start in range(0, total, size)]

    def select(self, columns: slice | torch.Tensor) -> "Unrolls":
        return map_leaves(lambda leaf: leaf[:, columns], self)


class _Lane:
    """The unrolls in progress of one batch of environments."""

    def __init__(self, first: Frame, length: int, discounting: float) -> None:
        reward = first.data["reward"]
        self._time = Batcher(length + 1, reward.device)
        self._discounting = discounting
        self._state = first.state
        self._return = torch.zeros_like(reward[0])
        self._env_ids = torch.arange(reward.shape[1], device=reward.device)[None]
        self._env_ids += first.lane * reward.shape[1]

    def add(self, frame: Frame) -> Unrolls | None:
        self._time.cat(frame.data)
        if self._time.empty():
            return None
        frames = self._time.get()
        frames["discounted_return"] = self._discounted_returns(frames["reward"], frames["done"])
        finished = Unrolls(frames, self._state, self._env_ids)
        self._time.cat(frame.data)
        self._state = frame.state
        return finished

    def _discounted_returns(self, reward: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        # Frame t's reward still belongs to the episode that its `done` ends.
        carried = ~done * self._discounting
        returns = [self._return]
        for gained, kept in zip(reward[1:].nan_to_num(0, 0, 0), carried, strict=False):
            returns.append(torch.addcmul(gained, returns[-1], kept))
        self._return = returns[-1]
        return torch.stack(returns)


class UnrollQueue:
    """Takes frames one at a time, and gives batches of `batch_size` unrolls, oldest first."""

    def __init__(self, length: int, batch_size: int, discounting: float, device: torch.device):
        self._length = length
        self._discounting = discounting
        self._lanes: dict[int, _Lane] = {}
        self._batches = Batcher(batch_size, device, dim=1)

    def add(self, frame: Frame) -> None:
        if frame.lane not in self._lanes:
            self._lanes[frame.lane] = _Lane(frame, self._length, self._discounting)
        if (finished := self._lanes[frame.lane].add(frame)) is not None:
            self._batches.cat(finished)

    def empty(self) -> bool:
        return self._batches.empty()

    def get(self) -> Unrolls:
        return self._batches.get()
