import math
from dataclasses import replace

import pytest
import torch

from elasticrl import vtrace
from elasticrl.kernels import ops, twin
from tests.kernels.contract import assert_agree, oracle, random_batch

both = pytest.mark.parametrize("use_kernel", [True, False], ids=["kernel", "twin"])
SETTINGS = {
    "clip_rho_threshold": 1.7,
    "clip_pg_rho_threshold": 1.3,
    "clip_c_threshold": 0.9,
    "lambda_": 0.8,
}


@both
def test_targets_are_the_papers_sum_and_advantages_mix_in_the_next_target(use_kernel):
    batch = random_batch(6, 3, 4)
    discounts, rewards, values, bootstrap_value = batch.steps
    out = vtrace.fused(*batch.inputs, **SETTINGS, use_kernel=use_kernel)

    behavior, target = (torch.distributions.Categorical(logits=x) for x in batch.inputs[:2])
    rhos = (target.log_prob(batch.actions) - behavior.log_prob(batch.actions)).exp()
    values_tp1 = torch.cat([values[1:], bootstrap_value[None]])
    deltas = rhos.clamp(max=1.7) * (rewards + discounts * values_tp1 - values)
    traces = discounts * 0.8 * rhos.clamp(max=0.9)
    vs = values + torch.stack(
        [sum(traces[s:t].prod(0) * deltas[t] for t in range(s, 6)) for s in range(6)]
    )
    mixed_tp1 = 0.8 * torch.cat([vs[1:], bootstrap_value[None]]) + 0.2 * values_tp1
    advantages = rhos.clamp(max=1.3) * (rewards + discounts * mixed_tp1 - values)

    log_probs = [policy.log_prob(batch.actions) for policy in (behavior, target)]
    assert_agree(out, (vs, advantages, rhos.log(), *log_probs, target.entropy()))


@both
def test_on_policy_it_is_gae(use_kernel):
    batch = random_batch(9, 4, 5)
    out = vtrace.fused(batch.target, *batch.inputs[1:], lambda_=0.7, use_kernel=use_kernel)
    assert not out.log_rhos.any()
    gae, value_tp1 = 0, batch.bootstrap_value
    for t in reversed(range(9)):
        td_error = batch.rewards[t] + batch.discounts[t] * value_tp1 - batch.values[t]
        gae, value_tp1 = td_error + 0.7 * batch.discounts[t] * gae, batch.values[t]
        assert_agree((out.vs[t] - batch.values[t], out.pg_advantages[t]), (gae, gae))


@both
@pytest.mark.parametrize("on_policy", [True, False])
def test_episodes_joined_at_a_time_limit_give_the_results_of_separate_ones(on_policy, use_kernel):
    first, second = random_batch(4, 6, 3, seed=1), random_batch(5, 6, 3, seed=2)
    second.values += 100  # Any leak across the join is then plain to see.
    if on_policy:
        first.behavior, second.behavior = first.target, second.target
    separate = [vtrace.fused(*x.inputs, **SETTINGS, use_kernel=use_kernel) for x in (first, second)]

    first.rewards[-1] += first.discounts[-1] * first.bootstrap_value
    first.discounts[-1] = 0
    joined = [torch.cat(pair) for pair in zip(first.inputs[:6], second.inputs[:6], strict=True)]
    out = vtrace.fused(*joined, second.bootstrap_value, **SETTINGS, use_kernel=use_kernel)
    assert_agree(out, [torch.cat(pair) for pair in zip(*separate, strict=True)])


@both
def test_none_means_no_clipping(use_kernel):
    batch = random_batch(4, 5, 3)
    off = dict.fromkeys(["clip_rho_threshold", "clip_pg_rho_threshold", "clip_c_threshold"])
    expected = oracle(batch, twin.Clipping(1e30, 1e30, 1e30))
    assert_agree(vtrace.fused(*batch.inputs, **off, use_kernel=use_kernel), expected[:6])


def test_the_four_entries_agree():
    batch = random_batch(4, 5, 3)
    out = vtrace.fused(*batch.inputs, **SETTINGS)
    assert_agree(vtrace.from_log_probs(out[3], out[4], *batch.steps, **SETTINGS), out[:5])

    out = vtrace.fused(*batch.inputs, **{**SETTINGS, "clip_c_threshold": 1.0})
    from_logits = vtrace.from_logits(*batch.inputs, 1.7, 1.3, 0.8)
    from_weights = vtrace.from_importance_weights(out.log_rhos, *batch.steps, 1.7, 1.3, 0.8)
    assert_agree(from_logits, out[:5])
    assert_agree(from_weights, out[:2])
    assert from_weights._fields == ("vs", "pg_advantages")
    assert from_logits._fields == (
        *from_weights._fields,
        *("log_rhos", "behavior_action_log_probs", "target_action_log_probs"),
    )


@both
@pytest.mark.parametrize("used", [[4], [5], [4, 5]], ids=["log_probs", "entropy", "both"])
def test_gradient_flows_to_the_target_logits_alone(used, use_kernel):
    batch = random_batch(4, 5, 3)
    for i in {4, 5} - set(used):
        batch.grads[i - 4].zero_()
    expected = oracle(batch, twin.Clipping())[-1]
    leaves = [x.requires_grad_() for x in batch.inputs if x.is_floating_point()]
    out = vtrace.fused(*batch.inputs, use_kernel=use_kernel)
    assert [x.requires_grad for x in out] == [False] * 4 + [True] * 2
    sum((out[i] * batch.grads[i - 4]).sum() for i in used).backward()
    assert [x.grad is not None for x in leaves] == [x is batch.target for x in leaves]
    assert_agree([batch.target.grad], [expected])


@both
def test_from_log_probs_keeps_only_the_targets_gradient(use_kernel):
    batch = random_batch(4, 5, 1)
    inputs = [x.requires_grad_() for x in (*batch.grads, *batch.steps)]
    out = vtrace.from_log_probs(*inputs, use_kernel=use_kernel)
    assert [x.requires_grad for x in out] == [False] * 4 + [True]


def test_the_backward_pass_keeps_no_softmax():
    batch, saved = random_batch(4, 5, 50), []
    batch.target.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        vtrace.fused(*batch.inputs)
    assert [x.data_ptr() for x in saved if x.numel() > 3 * 4 * 5] == [batch.target.data_ptr()]


def test_second_derivatives_agree_with_the_twin():
    batch = random_batch(3, 4, 5)
    logits = batch.target.requires_grad_()

    def curvature(use_kernel):
        out = vtrace.fused(*batch.inputs, use_kernel=use_kernel)
        [gradient] = torch.autograd.grad(out[4:], logits, batch.grads, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), logits)

    assert_agree(curvature(True), curvature(False))


def test_float64_and_use_kernel_false_go_to_the_twin_silently(monkeypatch, caplog):
    monkeypatch.setattr(ops, "kernel_for", lambda device: pytest.fail("asked for a kernel"))
    batch = random_batch(3, 4, 5)
    assert vtrace.fused(*batch.inputs, use_kernel=False).vs.dtype == torch.float32
    assert vtrace.from_log_probs(*batch.grads, *batch.steps, use_kernel=False).vs.shape == (3, 4)
    batch.rewards = batch.rewards.double()
    out = vtrace.fused(*batch.inputs)
    assert_agree(out, oracle(batch, twin.Clipping())[:6], tolerance=1e-12)
    assert vtrace.from_importance_weights(batch.values, *batch.steps).vs.dtype == torch.float64
    assert not caplog.records


@both
def test_autocast_leaves_the_results_in_float32(use_kernel):
    batch = random_batch(3, 4, 50)
    batch.target, batch.values = batch.target.bfloat16(), batch.values.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = vtrace.fused(*batch.inputs, use_kernel=use_kernel)
    assert {x.dtype for x in out} == {torch.float32}
    assert_agree(out, oracle(batch, twin.Clipping())[:6])


@both
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.zeros(3, 4)}, ValueError, r"\[T, B, A\]"),
        ({"target": torch.zeros(3, 4, 0)}, ValueError, "A > 0"),
        ({"behavior": torch.zeros(3, 4, 6)}, ValueError, r"behavior logits .* \[3, 4, 5\]"),
        ({"actions": torch.zeros(4, 3).long()}, ValueError, "actions must have shape"),
        ({"discounts": torch.zeros(3, 1)}, ValueError, "discounts must have shape"),
        ({"rewards": torch.zeros(2, 4)}, ValueError, "rewards must have shape"),
        ({"values": torch.zeros(4, 4)}, ValueError, "values must have shape"),
        ({"bootstrap_value": torch.zeros(1, 4)}, ValueError, "bootstrap_value must have shape"),
        ({"values": torch.zeros(3, 4, device="meta")}, ValueError, "values must be on cpu"),
        ({"actions": torch.zeros(3, 4)}, TypeError, "actions .* not torch.float32"),
        ({"target": torch.zeros(3, 4, 5).long()}, TypeError, "target logits .* not torch.int64"),
        ({"discounts": torch.zeros(3, 4).bool()}, TypeError, "discounts .* not torch.bool"),
        ({"actions": torch.full((3, 4), 5)}, IndexError, "between 0 and 4"),
        ({"actions": torch.full((3, 4), -1)}, IndexError, "from -1 to -1"),
    ],
)
def test_bad_tensors_are_refused(changes, error, message, use_kernel):
    with pytest.raises(error, match=message):
        vtrace.fused(*replace(random_batch(3, 4, 5), **changes).inputs, use_kernel=use_kernel)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("value", [-1, math.nan])
def test_bad_settings_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        vtrace.fused(*random_batch(3, 4, 5).inputs, **{name: value})


def test_log_probs_are_never_broadcast():
    batch = random_batch(3, 4, 5)
    with pytest.raises(ValueError, match="behavior_log_probs must have shape"):
        vtrace.from_log_probs(batch.values[:1], batch.values, *batch.steps)
    with pytest.raises(ValueError, match=r"\[T, B\]"):
        vtrace.from_log_probs(batch.behavior, batch.target, *batch.steps)
