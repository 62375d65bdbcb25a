"""Cloning as an algorithm of its own."""

from collections.abc import Iterator
from typing import Any

import torch

from elasticrl.algorithms.contract import Algorithm, Batch, Frame, Loss, Parts
from elasticrl.algorithms.optimizers import build_optimizer
from elasticrl.nethack.cloning.config import CloningConfig
from elasticrl.nethack.cloning.demonstrations import Demonstrations


class Cloning(Algorithm):
    """Learns from recorded games alone. Environments, if any, only show how well it plays."""

    Settings = CloningConfig
    takes_addons = True
    title = "Behavioural cloning"

    def __init__(self, parts: Parts, config: Any) -> None:
        """Each gradient weighs `batch_size`, and is paid for with `cloning_env_steps` of acting."""
        assert parts.addons
        (demonstrations,) = parts.addons
        assert isinstance(demonstrations, Demonstrations)
        self.optimizer = build_optimizer([parts.runner.model], config)
        self.needs_environments = config.cloning_env_steps > 0
        self._demonstrations = demonstrations
        self._samples = config.batch_size
        self._env_steps = config.cloning_env_steps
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
        for value, measurements in self._demonstrations.own_losses():
            terms = [each for name, each in measurements.items() if name.startswith("supervised_")]
            total = torch.stack(terms).nansum(0)
            yield Loss(value, measurements | {"total_loss": total})

    def close(self) -> None:
        self._demonstrations.close()
