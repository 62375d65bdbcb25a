"""V-trace targets and advantages (Espeholt et al. 2018, "IMPALA"), by one fused operation.

Tensors are time-major. Logits, `actions[t]` and `values[t]` belong to state x_t; `rewards[t]` and
`discounts[t]` to the step from x_t to x_{t+1}; `bootstrap_value` is V(x_T). A discount is 0 where
an episode ends, and at a time limit the reward already holds the discounted final value. With rho
the target-to-behavior ratio of the action taken, and a threshold of None meaning no bound:

    td_t        = r_t + d_t V_{t+1} - V_t
    vs_t - V_t  = min(clip_rho, rho_t) td_t + d_t lambda min(clip_c, rho_t) (vs_{t+1} - V_{t+1})
    advantage_t = min(clip_pg_rho, rho_t) (td_t + d_t lambda (vs_{t+1} - V_{t+1}))

On-policy, both `vs - values` and the advantages are GAE(lambda). Results are float32, or float64
if any input is. docs/kernel.md describes the kernels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from elasticrl.kernels import checks, ops, twin
from elasticrl.kernels.choice import kernel_for


class VTraceReturns(NamedTuple):
    """`[T, B]` each, without gradient."""

    #: The target for V(x_t).
    vs: Tensor
    #: The policy gradient's weight for the action taken in x_t.
    pg_advantages: Tensor


class VTraceFromLogitsReturns(NamedTuple):
    """`[T, B]` each. Only `target_action_log_probs` carries gradient."""

    #: The target for V(x_t).
    vs: Tensor
    #: The policy gradient's weight for the action taken in x_t.
    pg_advantages: Tensor
    #: The logarithm of rho, before clipping.
    log_rhos: Tensor
    #: Of the action taken, under the policy that acted.
    behavior_action_log_probs: Tensor
    #: Of the action taken, under the policy that learns.
    target_action_log_probs: Tensor


class FusedReturns(NamedTuple):
    """`[T, B]` each. Only the last two carry gradient, and only to the target logits.

    `vs`, `pg_advantages`, `log_rhos`, `behavior_action_log_probs` and `target_action_log_probs`
    are as in `VTraceFromLogitsReturns`. `entropy` is the target policy's, in x_t.
    """

    vs: Tensor
    pg_advantages: Tensor
    log_rhos: Tensor
    behavior_action_log_probs: Tensor
    target_action_log_probs: Tensor
    entropy: Tensor


def fused(
    behavior_logits: Tensor,
    target_logits: Tensor,
    actions: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    *,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
    clip_c_threshold: float | None = 1.0,
    lambda_: float = 1.0,
    use_kernel: bool = True,
) -> FusedReturns:
    """All that an actor-critic loss needs from two categorical policies.

    Args:
        behavior_logits: `[T, B, A]`, of the policy that acted in x_t; -inf masks an action.
        target_logits: `[T, B, A]`, of the policy that learns, likewise.
        actions: `[T, B]` integers, taken in x_t.
        discounts: `[T, B]`, of the step from x_t to the next state; 0 where that ends an episode.
        rewards: `[T, B]`, of the same step.
        values: `[T, B]`, V(x_t).
        bootstrap_value: `[B]`, V(x_T).
        clip_rho_threshold: the bound on rho in `vs`.
        clip_pg_rho_threshold: the bound on rho in `pg_advantages`.
        clip_c_threshold: the bound on rho in the trace.
        lambda_: the trace's decay, from 0 to 1.
        use_kernel: False forces the plain torch twin.
    """
    clipping = checks.clipping(clip_rho_threshold, clip_pg_rho_threshold, clip_c_threshold, lambda_)
    checks.policies(behavior_logits, target_logits, actions)
    steps: twin.Steps = (discounts, rewards, values, bootstrap_value)
    checks.steps(actions, steps)
    dtype = _result_dtype(behavior_logits, target_logits, *steps)
    results = None
    if use_kernel and dtype == torch.float32:
        results = ops.fused(behavior_logits, target_logits, actions, steps, clipping)
    if results is None:
        checks.action_range(actions, target_logits.shape[2])
        steps = twin.cast(steps, dtype)
        results = twin.fused(behavior_logits, target_logits, actions, steps, clipping)
    return FusedReturns(*results)


def from_logits(
    behavior_policy_logits: Tensor,
    target_policy_logits: Tensor,
    actions: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
    lambda_: float = 1.0,
) -> VTraceFromLogitsReturns:
    """`fused` with moolib's signature and results.

    Args:
        behavior_policy_logits: `[T, B, A]`, of the policy that acted in x_t.
        target_policy_logits: `[T, B, A]`, of the policy that learns.
        actions: `[T, B]` integers, taken in x_t.
        discounts: `[T, B]`, of the step from x_t to the next state; 0 where that ends an episode.
        rewards: `[T, B]`, of the same step.
        values: `[T, B]`, V(x_t).
        bootstrap_value: `[B]`, V(x_T).
        clip_rho_threshold, clip_pg_rho_threshold, lambda_: as in `fused`.
    """
    returns = fused(
        behavior_policy_logits,
        target_policy_logits,
        actions,
        discounts,
        rewards,
        values,
        bootstrap_value,
        clip_rho_threshold=clip_rho_threshold,
        clip_pg_rho_threshold=clip_pg_rho_threshold,
        lambda_=lambda_,
    )
    return VTraceFromLogitsReturns(*returns[:5])


def from_log_probs(
    behavior_log_probs: Tensor,
    target_log_probs: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    *,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
    clip_c_threshold: float | None = 1.0,
    lambda_: float = 1.0,
    use_kernel: bool = True,
) -> VTraceFromLogitsReturns:
    """V-trace for any kind of action.

    Args:
        behavior_log_probs: `[T, B]`, of the action taken in x_t, under the policy that acted.
        target_log_probs: `[T, B]`, of that action under the policy that learns.
        discounts: `[T, B]`, of the step from x_t to the next state; 0 where that ends an episode.
        rewards: `[T, B]`, of the same step.
        values: `[T, B]`, V(x_t).
        bootstrap_value: `[B]`, V(x_T).
        clip_rho_threshold, clip_pg_rho_threshold, clip_c_threshold, lambda_, use_kernel: as in
            `fused`.
    """
    shape, device = target_log_probs.shape, target_log_probs.device
    checks.expect("target_log_probs", target_log_probs, shape, device)
    checks.expect("behavior_log_probs", behavior_log_probs, shape, device)
    dtype = _result_dtype(
        behavior_log_probs, target_log_probs, discounts, rewards, values, bootstrap_value
    )
    behavior, target = behavior_log_probs.detach().to(dtype), target_log_probs.to(dtype)
    log_rhos = target.detach() - behavior
    vs, advantages = from_importance_weights(
        log_rhos,
        discounts,
        rewards,
        values,
        bootstrap_value,
        clip_rho_threshold,
        clip_pg_rho_threshold,
        lambda_,
        clip_c_threshold=clip_c_threshold,
        use_kernel=use_kernel,
    )
    return VTraceFromLogitsReturns(vs, advantages, log_rhos, behavior, target)


def from_importance_weights(
    log_rhos: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
    lambda_: float = 1.0,
    *,
    clip_c_threshold: float | None = 1.0,
    use_kernel: bool = True,
) -> VTraceReturns:
    """V-trace from importance ratios.

    Args:
        log_rhos: `[T, B]`, the logarithm of rho for the action taken in x_t.
        discounts: `[T, B]`, of the step from x_t to the next state; 0 where that ends an episode.
        rewards: `[T, B]`, of the same step.
        values: `[T, B]`, V(x_t).
        bootstrap_value: `[B]`, V(x_T).
        clip_rho_threshold, clip_pg_rho_threshold, clip_c_threshold, lambda_, use_kernel: as in
            `fused`.
    """
    clipping = checks.clipping(clip_rho_threshold, clip_pg_rho_threshold, clip_c_threshold, lambda_)
    checks.expect("log_rhos", log_rhos, log_rhos.shape, log_rhos.device)
    steps = (discounts, rewards, values, bootstrap_value)
    checks.steps(log_rhos, steps)
    dtype = _result_dtype(log_rhos, *steps)
    if use_kernel and dtype == torch.float32:
        return VTraceReturns(*ops.targets(log_rhos, steps, clipping))
    return VTraceReturns(*twin.targets(log_rhos.to(dtype), twin.cast(steps, dtype), clipping))


def implementation(device: torch.device | str) -> str:
    """What serves `device`, in words for a log line. On a GPU, this compiles the kernel."""
    kernel = kernel_for(torch.empty(0, device=device).device)  # "cuda" gains its index
    return "plain torch" if kernel is None else kernel.description


def _result_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in [x.dtype for x in tensors] else torch.float32
