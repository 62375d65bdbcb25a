"""Observations scaled by the group's statistics, which are the same on every peer."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.hardware.devices import upload
from elasticrl.models.arrays import Scaling
from elasticrl.models.encoders import Numbers, needs_float64
from elasticrl.stats import Moments, Statistics

LARGEST_DEVIATIONS = 10.0
#: A value further from the mean counts in the statistics as if it were this far.
MOST_COUNTED_DEVIATIONS = 30.0
PRIOR_SAMPLES = 1e6
POOLED_SAMPLES_IN_A_FRAME = 61


class ObservationNormaliser(Numbers):
    """Its mean and scale are buffers, so a checkpoint's model needs nothing else."""

    mean: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(
        self,
        key: str,
        space: spaces.Space,
        *,
        precise: bool = False,
        pooled: bool = False,
        unasked: bool = False,
    ) -> None:
        """Args:
        precise: normalise in float64, and narrow afterwards.
        pooled: keep one mean for all entries, as for an image's pixels.
        unasked: change nothing until there are statistics, which an algorithm need not supply.
        """
        super().__init__(space)
        self.key = key
        means, dtype = 1 if pooled else self.width, torch.float64 if precise else torch.float32
        # A leading underscore keeps a statistic out of the logs.
        self._names = [f"_observation/{key}/{index}" for index in range(means)]
        self.register_buffer("mean", torch.zeros(means, dtype=dtype))
        self.register_buffer("scale", torch.ones(means, dtype=dtype))
        limit = torch.tensor(torch.finfo(torch.float32).max if unasked else LARGEST_DEVIATIONS)
        self.register_buffer("limit", limit, persistent=unasked)

    def forward(self, values: Tensor) -> Tensor:
        return self.scaled(values.reshape(len(values), self.width))

    def scaled(self, values: Tensor) -> Tensor:
        """Of `[..., width]`, or of any shape if it is `pooled`."""
        values = values.to(self.mean.dtype)
        return ((values - self.mean) * self.scale).float().clamp(-self.limit, self.limit)

    def scaling(self) -> Scaling:
        return Scaling(self.mean.numpy(), self.scale.numpy(), self.limit.numpy())

    def samples(self, values: Tensor) -> Tensor:
        """`[T, B, ...]` as `[T, B, samples, means]`."""
        flat = values.reshape(*values.shape[:2], -1, len(self._names))
        if flat.shape[2] > POOLED_SAMPLES_IN_A_FRAME:
            # A stride that shares no factor with the size meets every row, column and channel.
            stride = flat.shape[2] // POOLED_SAMPLES_IN_A_FRAME
            while math.gcd(stride, flat.shape[2]) > 1:
                stride += 1
            flat = flat[:, :, ::stride]
        return flat.to(self.mean.dtype)

    def usual_range(self, samples: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
        """The middle and the reach of the values that count in full."""
        if statistics[self._names[0]].n > 1:
            return self.mean, MOST_COUNTED_DEVIATIONS / self.scale
        # Nothing is known yet, so each environment and each moment is held against the others.
        high, low = (sign * _runner_up((sign * samples).nan_to_num(0, 0, 0)) for sign in (1, -1))
        return (high + low) / 2, MOST_COUNTED_DEVIATIONS / 2 * (high - low).abs()

    def named(self, samples: Tensor) -> dict[str, Tensor]:
        """As the statistics that `follow` reads."""
        return dict(zip(self._names, samples.unbind(-1), strict=True))

    def prior(self) -> dict[str, list[float]]:
        """Statistics that give the present mean and scale, for a run that starts from them."""
        pairs = zip(self.mean.tolist(), self.scale.tolist(), strict=True)
        moments = ([PRIOR_SAMPLES, mean, (PRIOR_SAMPLES - 1) / scale**2] for mean, scale in pairs)
        return dict(zip(self._names, moments, strict=True))

    def is_measured_in(self, statistics: Statistics) -> bool:
        return any(name in statistics.moments for name in self._names)

    def follow(self, statistics: Statistics) -> None:
        moments = [statistics[name] for name in self._names]
        if moments[0].n > 1:
            rows = [(each.mean, self._variance(each) ** -0.5) for each in moments]
            kind = np.float64 if self.mean.dtype == torch.float64 else np.float32
            means, scales = upload(np.array(rows, kind), self.mean.device).unbind(1)
            self.mean.copy_(means)
            self.scale.copy_(scales)
            self.limit.fill_(LARGEST_DEVIATIONS)

    def _variance(self, moments: Moments) -> float:
        """With a floor, unless float64 tells even a small one from rounding."""
        is_real = moments.variance > (1e-12 * max(1.0, abs(moments.mean))) ** 2
        return moments.variance + (0 if is_real and self.mean.dtype == torch.float64 else 1e-8)


class BackgroundNormaliser(ObservationNormaliser):
    """Centres an image on its median pixel, and divides by the mean distance from that.

    A plain background becomes 0, so the few pixels that move are not drowned by it.
    """

    def __init__(self, key: str, space: spaces.Box) -> None:
        super().__init__(key, space, precise=needs_float64(space), pooled=True)
        low = float(space.low.min())
        span = float(space.high.max()) - low or 1.0
        self.mean.fill_(low)
        self.scale.fill_(1 / span)
        # So that no pixel is ever clipped.
        self._least_variance = (span / LARGEST_DEVIATIONS) ** 2

    def samples(self, values: Tensor) -> Tensor:
        """Two for each frame, whose mean and deviation are the wanted ones."""
        pixels = super().samples(values)
        middle = pixels.sort(2).values[:, :, pixels.shape[2] // 2, None]
        distance = (pixels - middle).abs().mean(2, keepdim=True)
        return torch.cat([middle - distance, middle + distance], 2)

    def usual_range(self, samples: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
        return self.mean, MOST_COUNTED_DEVIATIONS / self.scale

    def _variance(self, moments: Moments) -> float:
        return max(moments.variance, self._least_variance)


def _runner_up(samples: Tensor) -> Tensor:
    """The largest value that two environments reach, and two moments."""
    tops = samples.amax((0, 2)), samples.amax((1, 2))
    return torch.minimum(*(each.topk(min(2, len(each)), 0).values[-1] for each in tops))


def normalisers_of(model: nn.Module) -> list[ObservationNormaliser]:
    return [module for module in model.modules() if isinstance(module, ObservationNormaliser)]
