"""Cloning's losses, as pure functions of `[T, B]` labels. A label of -1 is masked."""

import torch
from torch import Tensor
from torch.nn import functional

from elasticrl.models.contract import Tensors


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """`[T, B]`, and 0 where masked."""
    flat = logits.flatten(0, 1).float()
    losses = functional.cross_entropy(flat, labels.flatten(), ignore_index=-1, reduction="none")
    return losses.view_as(labels)


def action_logits(outputs: Tensors, strategies: Tensor) -> Tensor:
    """Of the labelled strategy's head, where there is one; else of the policy as a whole."""
    if "strategy_policy_logits" not in outputs:
        return outputs["policy_logits"]
    heads = outputs["strategy_policy_logits"]
    index = strategies.clamp(min=0)[..., None, None].expand(-1, -1, 1, heads.shape[-1])
    labelled = heads.gather(2, index).squeeze(2)
    return torch.where(strategies[..., None] >= 0, labelled, outputs["policy_logits"])


def where_labelled(samples: Tensor, labels: Tensor) -> Tensor:
    """NaN where masked, which the statistics leave out."""
    return samples.detach().float().masked_fill(labels < 0, torch.nan)
