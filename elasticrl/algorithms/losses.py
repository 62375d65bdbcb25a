"""Losses as pure functions of `[T, B]` tensors. Each returns one term for each sample.

IMPALA is from Espeholt et al. (2018), arXiv 1802.01561; APPO's clipping is from Petrenko et al.
(2020), arXiv 2006.11751. A name that ends in _t belongs to the frame where the action was taken.
"""

import torch
from torch import Tensor

SMALLEST_ADVANTAGE_DEVIATION = 1e-3


def impala_policy_loss(log_prob_t: Tensor, advantage_t: Tensor) -> Tensor:
    return -log_prob_t * advantage_t


def clipped_policy_loss(
    log_ratio_t: Tensor, advantage_t: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """The pessimistic surrogate, and where its clipped side was the one chosen."""
    # Past e^20 the sample is lost anyway, and an infinite ratio would make the gradient NaN.
    ratio = log_ratio_t.clamp(max=20.0).exp()
    free, clipped = ratio * advantage_t, ratio.detach().clamp(low, high) * advantage_t
    is_clipped = clipped < free
    return -torch.where(is_clipped, clipped, free), is_clipped


def baseline_loss(v_t: Tensor, target_t: Tensor) -> Tensor:
    return 0.5 * (target_t - v_t).square()


def clipped_baseline_loss(
    v_t: Tensor, target_t: Tensor, actor_v_t: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """The larger of the plain loss and that of a value kept near the actor's, and which it was."""
    free = baseline_loss(v_t, target_t)
    clipped = baseline_loss(v_t.detach().clamp(actor_v_t - clip, actor_v_t + clip), target_t)
    is_clipped = clipped > free
    return torch.where(is_clipped, clipped, free), is_clipped
