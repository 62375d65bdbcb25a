"""Checks of the torch.library operators that the CPU and GPU tests share."""

import torch

from elasticrl import vtrace
from tests.kernels import contract


def opcheck_all(device, dtype):
    batch = contract.random_batch(3, 4, 5).map(lambda x: contract.strided(x.to(device)))
    batch.target = batch.target.to(dtype)
    operators = torch.ops.elasticrl
    summary = operators.vtrace(*batch.inputs, *contract.DISTINCT)[-1]
    torch.library.opcheck(
        operators.vtrace_backward, (batch.target, batch.actions, summary, *batch.grads)
    )
    torch.library.opcheck(
        operators.vtrace_targets, (batch.grad_entropy, *batch.steps, *contract.UNCLIPPED)
    )
    batch.target.requires_grad_()
    torch.library.opcheck(operators.vtrace, (*batch.inputs, *contract.DISTINCT))


def loss(behavior, target, actions, discounts, rewards, values, bootstrap_value):
    steps = (discounts, rewards, values, bootstrap_value)
    out = vtrace.fused(behavior, target, actions, *steps, clip_rho_threshold=None, lambda_=0.9)
    again = vtrace.from_log_probs(out[3], out[4], *steps)
    policy_loss = -out.target_action_log_probs * out.pg_advantages - 0.1 * out.entropy
    return (policy_loss + (again.vs - values) ** 2).mean()


def assert_compiled_matches_eager(device, backend):
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for shape in [(3, 4, 5), (6, 7, 19)]:  # The second makes the sizes symbolic.
        batch = contract.random_batch(*shape).map(lambda x: x.to(device))
        leaves = (batch.target.requires_grad_(), batch.values.requires_grad_())
        losses = [function(*batch.inputs) for function in (compiled, loss)]
        torch.testing.assert_close(*[(x, *torch.autograd.grad(x, leaves)) for x in losses])
