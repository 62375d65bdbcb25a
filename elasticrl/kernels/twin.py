"""V-trace in plain torch: the oracle for the kernels, and their fallback.

Espeholt et al. (2018), "IMPALA", section 4. Shapes are as in `elasticrl.vtrace`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Clipping(NamedTuple):
    """Upper bounds on the importance ratio (infinite for none), and the trace decay."""

    rho: float = 1.0
    pg_rho: float = 1.0
    c: float = 1.0
    lambda_: float = 1.0


@torch.no_grad()
def targets(
    log_rhos: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clipping: Clipping,
) -> tuple[Tensor, Tensor]:
    """The value targets and the policy's advantages."""
    rhos = log_rhos.exp()
    values_tp1 = torch.cat([values, bootstrap_value[None]])[1:]
    td_errors = rewards + discounts * values_tp1 - values
    deltas = rhos.clamp(max=clipping.rho) * td_errors
    decays = clipping.lambda_ * discounts
    traces = decays * rhos.clamp(max=clipping.c)

    corrections = [torch.zeros_like(bootstrap_value)]
    for t in reversed(range(len(values))):
        corrections.append(deltas[t] + traces[t] * corrections[-1])
    vs_minus_values = torch.stack(corrections[::-1])

    advantages = rhos.clamp(max=clipping.pg_rho) * (td_errors + decays * vs_minus_values[1:])
    return values + vs_minus_values[:-1], advantages


def fused(
    behavior_logits: Tensor,
    target_logits: Tensor,
    actions: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clipping: Clipping,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `elasticrl.vtrace.FusedReturns`, in the dtype of `values`."""
    taken = actions[..., None]
    behavior = behavior_logits.detach().log_softmax(-1, dtype=values.dtype)
    target = target_logits.log_softmax(-1, dtype=values.dtype)
    behavior_log_probs = behavior.gather(-1, taken).squeeze(-1)
    target_log_probs = target.gather(-1, taken).squeeze(-1)
    # A masked action adds 0 log 0 = 0. The bound keeps the backward pass from overflowing.
    entropy = -(target.exp() * target.clamp(min=-1e4)).sum(-1)
    log_rhos = target_log_probs.detach() - behavior_log_probs
    vs, advantages = targets(log_rhos, discounts, rewards, values, bootstrap_value, clipping)
    return vs, advantages, log_rhos, behavior_log_probs, target_log_probs, entropy
