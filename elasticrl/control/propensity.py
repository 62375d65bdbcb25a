"""How much each old sample resembles a new task's, judged by a logistic regression."""

from typing import NamedTuple

import torch
from torch import Tensor

NEWTON_STEPS = 20
#: Keeps the fit finite where the two sets do not overlap.
RIDGE = 0.01


class Propensity(NamedTuple):
    """Estimates p_new(x) / p_old(x)."""

    slope: Tensor
    intercept: Tensor

    @classmethod
    def fit(cls, new: Tensor, old: Tensor) -> "Propensity":
        """From rows `[N, D]`. Both sets weigh the same, so that the odds are the density ratio."""
        x = torch.cat([new, old]).double()
        mean, deviation = x.mean(0), x.std(0).clamp(min=1e-6)
        x = torch.cat([(x - mean) / deviation, torch.ones_like(x[:, :1])], 1)
        is_new = (torch.arange(len(x), device=x.device) < len(new)).double()
        weight = is_new / len(new) + (1 - is_new) / len(old)
        ridge = torch.diag(x.new_tensor([RIDGE] * new.shape[1] + [1e-6]))
        theta = x.new_zeros(x.shape[1])
        for _ in range(NEWTON_STEPS):
            p = (x @ theta).sigmoid()
            gradient = x.T @ (weight * (p - is_new)) + ridge @ theta
            hessian = (x.T * weight * p * (1 - p)) @ x + ridge
            theta -= torch.linalg.solve(hessian, gradient)
        slope = theta[:-1] / deviation
        return cls(slope, theta[-1] - slope @ mean)

    def log_weights(self, rows: Tensor) -> Tensor:
        return rows.double() @ self.slope + self.intercept


def effective_sample_size(log_weights: Tensor) -> float:
    """(sum w)^2 / (n sum w^2): 1 for equal weights, and 1/n if one sample has them all."""
    shares = log_weights.softmax(0)
    return min(1.0, 1 / (len(shares) * float(shares.square().sum())))
