"""The kernels as `torch.library` operators, and the shorter way to them that eager calls take.

`torch.library.custom_op` would import torch._dynamo at the first call, which takes about a second,
so the operators are registered piece by piece.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from elasticrl.kernels import checks, twin
from elasticrl.kernels.choice import kernel_for
from elasticrl.kernels.twin import Clipping, Steps


def fused(
    behavior: Tensor, target: Tensor, actions: Tensor, steps: Steps, clipping: Clipping
) -> tuple[Tensor, ...] | None:
    """The results of `twin.fused` for checked inputs, or None if their device has no kernel."""
    if _is_traced(behavior, target, actions, *steps):
        behavior, *floats = [x.detach() for x in (behavior, *steps)]
        return torch.ops.elasticrl.vtrace(behavior, target, actions, *floats, *clipping)[:6]
    kernel = kernel_for(target.device)
    if kernel is None:
        return None
    # The kernel runs first, so that autograd sees one input and two outputs, not eleven and seven.
    outputs = kernel.forward(behavior, target, actions, steps, clipping)
    return *outputs[:4], *_AttachGradient.apply(target, (actions, *outputs[4:]))


def targets(log_rhos: Tensor, steps: Steps, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """The results of `twin.targets` for checked inputs."""
    if _is_traced(log_rhos, *steps):
        inputs = [x.detach() for x in (log_rhos, *steps)]
        return torch.ops.elasticrl.vtrace_targets(*inputs, *clipping)
    return _run_targets(log_rhos, steps, clipping)


def _is_traced(*inputs: Tensor) -> bool:
    """Whether something needs to see an operator. The dispatcher costs more than a small batch."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return True
    return set(map(type, inputs)) != {Tensor}


class _AttachGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, computed: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        actions, log_probs, entropy, summary = computed
        ctx.save_for_backward(logits, actions, summary)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _logits_gradient(ctx, *grads), None


def _logits_gradient(ctx: Any, *grads: Tensor) -> Tensor:
    logits, actions, summary = ctx.saved_tensors
    if torch.is_grad_enabled():  # create_graph=True: the gradient must be differentiable itself
        return twin.logits_gradient(logits, actions, *grads)
    run = torch.ops.elasticrl.vtrace_backward if _is_traced(*grads) else _run_backward
    return run(logits, actions, summary, *grads)


def _run_backward(logits: Tensor, actions: Tensor, summary: Tensor, *grads: Tensor) -> Tensor:
    kernel = kernel_for(logits.device)
    if kernel is None:
        return twin.logits_gradient(logits, actions, *grads).contiguous()
    return kernel.backward(logits, actions, summary, *grads)


def _run_targets(log_rhos: Tensor, steps: Steps, clipping: Clipping) -> tuple[Tensor, Tensor]:
    kernel = kernel_for(log_rhos.device)
    if kernel is None:
        vs, advantages = twin.targets(log_rhos.float(), twin.cast(steps, torch.float32), clipping)
        return vs.contiguous(), advantages.contiguous()
    return kernel.targets(log_rhos, steps, clipping)


# Anyone may call an operator, so each checks its inputs before a kernel reads them.


def _forward_operator(
    behavior: Tensor, target: Tensor, actions: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    steps, clipping = rest[:4], Clipping(*rest[4:])
    checks.policies(behavior, target, actions)
    checks.steps(actions, steps)
    kernel = kernel_for(target.device)
    if kernel is not None:
        return kernel.forward(behavior, target, actions, steps, clipping)
    checks.action_range(actions, target.shape[2])
    outputs = twin.fused(behavior, target, actions, twin.cast(steps, torch.float32), clipping)
    unused_summary = outputs[0].new_zeros((3, *actions.shape))
    return *(x.contiguous() for x in outputs), unused_summary


def _backward_operator(logits: Tensor, actions: Tensor, summary: Tensor, *grads: Tensor) -> Tensor:
    checks.policies(logits, logits, actions)
    checks.expect("summary", summary, (3, *actions.shape), logits.device)
    for grad in grads:
        checks.expect("An output's gradient", grad, actions.shape, logits.device)
    return _run_backward(logits, actions, summary, *grads)


def _targets_operator(log_rhos: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    checks.steps(log_rhos, rest[:4])
    return _run_targets(log_rhos, rest[:4], Clipping(*rest[4:]))


def _forward_shapes(behavior: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shapes = [target.shape[:2]] * 6 + [(3, *target.shape[:2])]
    return tuple(target.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _backward_shapes(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _targets_shapes(log_rhos: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(log_rhos.new_empty(log_rhos.shape, dtype=torch.float32) for _ in range(2))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[1], inputs[2], output[6])
    ctx.mark_non_differentiable(*output[:4], output[6])


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return None, _logits_gradient(ctx, grads[4], grads[5]), *[None] * 9


def _register(name: str, schema: str, run: Any, shapes: Any) -> None:
    torch.library.define(f"elasticrl::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"elasticrl::{name}", "default", run)
    torch.library.register_fake(f"elasticrl::{name}", shapes)


_STEPS_AND_CLIPPING = (
    "Tensor discounts, Tensor rewards, Tensor values, Tensor bootstrap_value, "
    "float clip_rho, float clip_pg_rho, float clip_c, float lambda_"
)
_register(
    "vtrace",
    f"(Tensor behavior_logits, Tensor target_logits, Tensor actions, {_STEPS_AND_CLIPPING})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward_operator,
    _forward_shapes,
)
_register(
    "vtrace_backward",
    "(Tensor logits, Tensor actions, Tensor summary, Tensor grad_log_probs, Tensor grad_entropy)"
    " -> Tensor",
    _backward_operator,
    _backward_shapes,
)
_register(
    "vtrace_targets",
    f"(Tensor log_rhos, {_STEPS_AND_CLIPPING}) -> (Tensor, Tensor)",
    _targets_operator,
    _targets_shapes,
)
torch.library.register_autograd(
    "elasticrl::vtrace", _differentiate, setup_context=_save_for_backward
)
