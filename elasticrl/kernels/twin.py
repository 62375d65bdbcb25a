"""V-trace in plain torch: the oracle for the kernels, and their fallback.

Espeholt et al. (2018), "IMPALA", section 4. Shapes are as in `elasticrl.vtrace`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

#: The discounts, rewards, values and bootstrap value.
Steps = tuple[Tensor, ...]


class Clipping(NamedTuple):
    """Upper bounds on the importance ratio (infinite for none), and the trace decay."""

    rho: float = 1.0
    pg_rho: float = 1.0
    c: float = 1.0
    lambda_: float = 1.0


@torch.no_grad()
def targets(log_rhos: Tensor, steps: Steps, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """The value targets and the policy's advantages."""
    discounts, rewards, values, bootstrap_value = steps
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
    steps: Steps,
    clipping: Clipping,
) -> tuple[Tensor, ...]:
    """The fields of `elasticrl.vtrace.FusedReturns`, in the dtype of `steps`."""
    taken, dtype = actions.long()[..., None], steps[0].dtype
    behavior = behavior_logits.detach().log_softmax(-1, dtype=dtype)
    target = target_logits.log_softmax(-1, dtype=dtype)
    behavior_log_probs = behavior.gather(-1, taken).squeeze(-1)
    target_log_probs = target.gather(-1, taken).squeeze(-1)
    entropy = -(target.exp() * _floored(target)).sum(-1)
    log_rhos = target_log_probs.detach() - behavior_log_probs
    vs, advantages = targets(log_rhos, steps, clipping)
    return vs, advantages, log_rhos, behavior_log_probs, target_log_probs, entropy


def logits_gradient(
    logits: Tensor, actions: Tensor, grad_log_probs: Tensor, grad_entropy: Tensor
) -> Tensor:
    """What autograd gives `fused`'s target logits, in closed form."""
    log_probs = _floored(logits.log_softmax(-1, dtype=grad_log_probs.dtype))
    probs = log_probs.exp()
    entropy = -(probs * log_probs).sum(-1, keepdim=True)
    by_log_prob, by_entropy = grad_log_probs[..., None], grad_entropy[..., None]
    spread = -probs * (by_log_prob + by_entropy * (log_probs + entropy))
    return spread.scatter_add(-1, actions.long()[..., None], by_log_prob).to(logits.dtype)


def cast(steps: Steps, dtype: torch.dtype) -> Steps:
    """The steps in the dtype that the results are to have."""
    return tuple(x.to(dtype) for x in steps)


def _floored(log_probs: Tensor) -> Tensor:
    """Finite where an action is masked, so that its p log p is 0 and not NaN."""
    return log_probs.clamp(min=-1e4)
