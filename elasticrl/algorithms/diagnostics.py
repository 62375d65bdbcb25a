"""Measurements that say why a policy is not learning. None of them enters a loss."""

import math

import torch
from torch import Tensor

from elasticrl.models.contract import Tensors

#: Without a clip range of its own, an importance ratio beyond this factor counts as clipped.
FAR_RATIO = 2.0


def about_ratios(log_ratio_t: Tensor, low: float, high: float) -> Tensors:
    """For each sample, from the log of the learner's probability over the actor's."""
    log_ratio_t = log_ratio_t.detach()
    ratio = log_ratio_t.exp()
    return {
        "importance_ratio": ratio,
        "approx_kl": ratio - 1 - log_ratio_t,  # Schulman's k3 estimator
        "clipped_ratio_fraction": ratio != ratio.clamp(low, high),
    }


def explained_variance(v_t: Tensor, target_t: Tensor, present: Tensor | None) -> Tensor:
    """1 if the values predict the targets, and 0 or less if they are no better than a constant."""
    both = torch.stack([target_t - v_t.detach(), target_t]).flatten(1)
    if present is None:
        unexplained, whole = both.var(1, correction=0)
    else:
        both = both.where(present[: len(target_t)].flatten(), math.nan)
        unexplained, whole = (both - both.nanmean(1, keepdim=True)).square().nanmean(1)
    return 1 - unexplained / whole
