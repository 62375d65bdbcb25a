"""Cloning as an algorithm of its own, and as a second loss beside another algorithm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from elasticrl.algorithms.contract import Algorithm, Batch, Frame, Loss
from elasticrl.algorithms.optimizer import ClippedAdam
from elasticrl.nethack.cloning.demonstrations import Demonstrations
from elasticrl.stats import Statistics


class Cloning(Algorithm):
    """Learns from recorded games alone. Environments, if any, only show how well it plays."""

    def __init__(
        self, optimizer: ClippedAdam, demonstrations: Demonstrations, samples: int, env_steps: int
    ) -> None:
        """Each gradient weighs `samples`, and is paid for with `env_steps` of acting."""
        self.optimizer = optimizer
        self.needs_environments = env_steps > 0
        self._demonstrations = demonstrations
        self._samples = samples
        self._env_steps = env_steps
        self._steps_owed = 0

    def start(self, seed: list[int]) -> None:
        self._demonstrations.start(seed)

    def wants_experience(self) -> bool:
        return self._steps_owed > 0

    def observe(self, frame: Frame) -> None:
        self._steps_owed -= frame.data["done"].numel()

    def has_batch(self) -> bool:
        return self._steps_owed <= 0 and self._demonstrations.ready()

    def next_batch(self) -> Batch:
        self._steps_owed += self._env_steps
        frames = self._demonstrations.frames_per_batch
        return Batch(None, self._samples, frames, concurrent_steps=max(0, self._steps_owed))

    def losses(self, batch: Batch, version: int) -> Iterator[Loss]:
        for value, measurements in self._demonstrations.losses():
            terms = [each for name, each in measurements.items() if name.startswith("supervised_")]
            total = torch.stack(terms).nansum(0)
            yield Loss(value, measurements | {"total_loss": total})

    def close(self) -> None:
        self._demonstrations.close()


class WithCloning(Algorithm):
    """Adds a batch of recorded games to each of another algorithm's gradients."""

    def __init__(self, reinforcement: Algorithm, demonstrations: Demonstrations) -> None:
        self.optimizer = reinforcement.optimizer
        self._reinforcement = reinforcement
        self._demonstrations = demonstrations

    def start(self, seed: list[int]) -> None:
        self._reinforcement.start(seed)
        self._demonstrations.start(seed)

    def wants_experience(self) -> bool:
        return self._reinforcement.wants_experience()

    def observe(self, frame: Frame) -> None:
        self._reinforcement.observe(frame)

    def has_batch(self) -> bool:
        return self._reinforcement.has_batch() and self._demonstrations.ready()

    def next_batch(self) -> Batch:
        return self._reinforcement.next_batch()

    def losses(self, batch: Batch, version: int) -> Iterator[Loss]:
        yield from self._reinforcement.losses(batch, version)
        yield from self._demonstrations.losses()

    def apply(self, trained_steps: int, committed: Statistics) -> Tensor:
        return self._reinforcement.apply(trained_steps, committed)

    def discard(self, batch: Batch) -> None:
        self._reinforcement.discard(batch)

    def explain_non_finite(self, batch: Batch) -> str:
        return self._reinforcement.explain_non_finite(batch)

    def close(self) -> None:
        self._reinforcement.close()
        self._demonstrations.close()
