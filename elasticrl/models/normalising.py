"""Observations scaled by the group's statistics, which are the same on every peer."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.encoders import Numbers
from elasticrl.stats import Statistics

LARGEST_DEVIATIONS = 10.0
PRIOR_SAMPLES = 1e6


class ObservationNormaliser(Numbers):
    """Its mean and scale are buffers, so a checkpoint's model needs nothing else."""

    mean: Tensor
    scale: Tensor

    def __init__(self, key: str, space: spaces.Space) -> None:
        super().__init__(space)
        self.key = key
        # A leading underscore keeps a statistic out of the logs.
        self._names = [f"_observation/{key}/{index}" for index in range(self.width)]
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))

    def forward(self, values: Tensor) -> Tensor:
        scaled = (super().forward(values) - self.mean) * self.scale
        return scaled.clamp(-LARGEST_DEVIATIONS, LARGEST_DEVIATIONS)

    def on_array(self, values: np.ndarray) -> np.ndarray:
        scaled = (super().on_array(values) - self.mean.numpy()) * self.scale.numpy()
        return np.minimum(np.maximum(scaled, -LARGEST_DEVIATIONS), LARGEST_DEVIATIONS)

    def measure(self, values: Tensor) -> dict[str, Tensor]:
        """Samples for the statistics that `follow` reads."""
        return dict(zip(self._names, values.reshape(-1, self.width).unbind(1), strict=True))

    def prior(self) -> dict[str, list[float]]:
        """Statistics that give the present mean and scale, for a run that starts from them."""
        pairs = zip(self.mean.tolist(), self.scale.tolist(), strict=True)
        moments = ([PRIOR_SAMPLES, mean, (PRIOR_SAMPLES - 1) / scale**2] for mean, scale in pairs)
        return dict(zip(self._names, moments, strict=True))

    def follow(self, statistics: Statistics) -> None:
        moments = [statistics[name] for name in self._names]
        if moments[0].n > 1:
            self.mean.copy_(torch.tensor([each.mean for each in moments]))
            self.scale.copy_(torch.tensor([(each.variance + 1e-8) ** -0.5 for each in moments]))


def normalisers_of(model: nn.Module) -> list[ObservationNormaliser]:
    return [module for module in model.modules() if isinstance(module, ObservationNormaliser)]
