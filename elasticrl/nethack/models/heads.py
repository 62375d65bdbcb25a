"""Policy heads: flat, and hierarchical."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from elasticrl.models.contract import Tensors
from elasticrl.models.fast.paths import PlainPath


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers through these widths, with an ELU between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ELU())]
    return nn.Sequential(*layers[:-1])


def strategy_policies(width: int, strategies: int, actions: int) -> nn.ModuleList:
    """An action head for each strategy."""
    return nn.ModuleList(mlp(width, 256, actions) for _ in range(strategies))


def hierarchical_outputs(
    strategy_logits: Tensor,
    policies: nn.ModuleList,
    hidden: Tensor,
    baseline: Tensor,
    path: PlainPath,
    sampled_share: float = 1.0,
) -> Tensors:
    """Outputs whose `policy_logits` is the log-probability of each action, over all strategies.

    The strategy is drawn from `strategy_logits` `[T, B, S]` with probability `sampled_share`, and
    is otherwise the likeliest. The first S of `policies` read `hidden`.
    """
    heads = list(policies)[: strategy_logits.shape[-1]]
    by_strategy = torch.stack([path.mlp(head, hidden) for head in heads], -2)
    precision = torch.promote_types(strategy_logits.dtype, torch.float32)
    chances = strategy_logits.log_softmax(-1, dtype=precision)
    if sampled_share < 1:
        likeliest = torch.zeros_like(chances).scatter(-1, chances.argmax(-1, keepdim=True), 1)
        mixed = torch.lerp(likeliest, chances.exp(), sampled_share)
        chances = mixed.clamp(min=torch.finfo(precision).tiny).log()
    joint = chances[..., None] + by_strategy.log_softmax(-1, dtype=precision)
    return {
        "policy_logits": joint.logsumexp(-2),
        "baseline": baseline.squeeze(-1),
        "strategy_logits": strategy_logits,
        "strategy_policy_logits": by_strategy,
    }
