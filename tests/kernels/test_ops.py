import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from elasticrl import vtrace
from elasticrl.kernels import ops
from tests.kernels import contract, operators


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(dtype):
    operators.opcheck_all("cpu", dtype)


@pytest.mark.slow
def test_opcheck_on_the_twin(monkeypatch):
    monkeypatch.setattr(ops, "kernel_for", lambda device: None)
    operators.opcheck_all("cpu", torch.float32)


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    operators.assert_compiled_matches_eager("cpu", "aot_eager")


@pytest.mark.slow
def test_a_trace_of_real_tensors_records_the_operators():
    def gradient(*inputs):
        return torch.autograd.grad(operators.loss(*inputs), inputs[1])

    traced, other = (contract.random_batch(3, 4, 5, seed) for seed in (0, 1))
    for batch in (traced, other):
        batch.target.requires_grad_()
    graph = make_fx(gradient)(*traced.inputs)
    torch.testing.assert_close(graph(*other.inputs), gradient(*other.inputs))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_the_operator_agrees_with_the_twin(has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(ops, "kernel_for", lambda device: None)
    batch = contract.random_batch(3, 4, 5)
    contract.mask_untaken(batch, 0.3)
    expected = contract.oracle(batch, contract.DISTINCT)
    batch.target.requires_grad_()
    out = torch.ops.elasticrl.vtrace(*batch.inputs, *contract.DISTINCT)[:6]
    assert [x.requires_grad for x in out] == [False] * 4 + [True] * 2
    gradient = torch.autograd.grad(out[4:], batch.target, batch.grads)
    contract.assert_agree((*out, *gradient), expected)


def test_the_operators_check_shapes_themselves():
    batch, clipping = contract.random_batch(3, 4, 5), contract.DISTINCT
    with pytest.raises(ValueError, match="behavior logits"):
        torch.ops.elasticrl.vtrace(batch.behavior[:2], *batch.inputs[1:], *clipping)
    with pytest.raises(ValueError, match="summary"):
        torch.ops.elasticrl.vtrace_backward(batch.target, batch.actions, batch.values, *batch.grads)
    with pytest.raises(ValueError, match="discounts"):
        torch.ops.elasticrl.vtrace_targets(batch.values.T, *batch.steps, *clipping)


def test_eager_use_is_silent_and_loads_no_compiler():
    script = """
import sys, torch
from elasticrl import vtrace
logits, x = torch.zeros(2, 3, 4, requires_grad=True), torch.zeros(2, 3)
vtrace.fused(logits, logits, x.long(), x, x, x, x[0]).entropy.sum().backward()
vtrace.from_log_probs(x, x, x, x, x, x[0])
print(sorted({"torch._dynamo", "sympy", "cuda.core", "elasticrl._vtrace"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['elasticrl._vtrace']\n", "")


def test_a_gradient_of_zeros_may_have_no_memory():
    batch = contract.random_batch(3, 4, 5)
    batch.target.requires_grad_()
    vtrace.from_logits(*batch.inputs).target_action_log_probs.sgn().sum().backward()
    assert torch.equal(batch.target.grad, torch.zeros(3, 4, 5))


@pytest.mark.slow
def test_any_input_may_be_a_subclass_with_no_memory_of_its_own():
    from torch.testing._internal.two_tensor import TwoTensor

    *before, rewards, values, bootstrap = contract.random_batch(3, 4, 5).inputs
    both = vtrace.from_logits(*before, TwoTensor(rewards, -rewards), values, bootstrap).vs
    torch.testing.assert_close(both.b, vtrace.from_logits(*before, -rewards, values, bootstrap).vs)
