"""Every implementation against published values, and against hihack's losses and gradients."""

import pytest
import torch

from elasticrl import vtrace
from elasticrl.kernels import cpu, ops
from tests.shared_data import reference


@pytest.fixture(autouse=True, params=["twin", "AVX-512", "AVX2", "portable", "vtrace.cu"])
def implementation(request, monkeypatch):
    kernels = {"twin": None, **cpu.available()}
    if request.param == "vtrace.cu":
        kernels["vtrace.cu"] = request.getfixturevalue("emulated")
    if request.param not in kernels:
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setattr(ops, "kernel_for", lambda device: kernels[request.param])


def published(*kinds):
    cases = [case for case in reference("returns")["cases"] if case["kind"] in kinds]
    assert cases
    for case in cases:
        inputs = {name: torch.tensor(x, dtype=torch.float32) for name, x in case["inputs"].items()}
        yield case, inputs


def assert_matches(result, expected, atol, rtol=0):
    torch.testing.assert_close(result, torch.tensor(expected).float(), atol=atol, rtol=rtol)


def on_policy(discounts, rewards, values, bootstrap_value, lambda_):
    return vtrace.from_importance_weights(
        torch.zeros_like(values), discounts, rewards, values, bootstrap_value, lambda_=lambda_
    )


def test_published_vtrace():
    for case, inputs in published("vtrace"):
        if "actions" in inputs:
            inputs["actions"] = inputs["actions"].long()
        function = vtrace.fused if "actions" in inputs else vtrace.from_importance_weights
        results = function(**inputs, **case["params"])._asdict()
        results["vs_minus_values"] = results["vs"] - inputs["values"]
        for name, expected in case["expected"].items():
            assert_matches(results[name], expected, case["tolerance"]["atol"])


def test_published_gae():
    for case, inputs in published("gae"):
        vs, advantages = on_policy(**inputs, **case["params"])
        for result in (vs - inputs["values"], advantages):
            assert_matches(result, case["expected"]["advantages"], case["tolerance"]["atol"])


def test_published_lambda_returns():
    for case, inputs in published("lambda_return"):
        after = inputs.pop("next_values")
        vs, _ = on_policy(
            **inputs, values=after.roll(1, 0), bootstrap_value=after[-1], **case["params"]
        )
        assert_matches(vs, case["expected"]["returns"], case["tolerance"]["atol"])


def test_published_returns_across_time_limits():
    for case, inputs in published("lambda_return_with_truncation"):
        after, terminated, truncated, rewards = (
            inputs[name][:, None] for name in ("next_values", "terminated", "truncated", "rewards")
        )
        discounts = case["params"]["gamma"] * (1 - terminated)
        rewards = rewards + truncated * discounts * after
        discounts = discounts * (1 - truncated)
        vs, _ = on_policy(
            discounts, rewards, after.roll(1, 0), after[-1], case["params"]["lambda_"]
        )
        assert_matches(vs[:, 0], case["expected"]["returns"], case["tolerance"]["atol"])


def test_hihack_targets_losses_and_gradients():
    data = reference("losses")
    tolerance = data["tolerance"]["float32"]
    for case in data["cases"]:
        settings, expected = case["settings"], case["expected"]
        inputs = {name: torch.tensor(x) for name, x in case["inputs"].items()}
        logits = inputs["target_logits"].requires_grad_()
        out = vtrace.fused(
            *(inputs["behaviour_logits"], logits, inputs["actions"], inputs["discounts"]),
            *(torch.tensor(expected["clipped_rewards"]), inputs["values"]),
            inputs["bootstrap_value"],
        )

        advantages = out.pg_advantages
        if settings["normalize_advantages"]:
            advantages = (advantages - advantages.mean()) / advantages.std().clamp(min=1e-3)
        gain = out.target_action_log_probs * advantages
        if clip := settings["appo_clip_policy"]:
            ratio = (out.target_action_log_probs - out.behavior_action_log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 / (1 + clip), 1 + clip) * advantages)
        policy_loss, entropy_loss = -gain.mean(), -settings["entropy_cost"] * out.entropy.mean()
        (policy_loss + entropy_loss).backward()

        for name in ("vs", "pg_advantages", "log_rhos"):
            assert_matches(getattr(out, name), expected[name], **tolerance)
        assert_matches(policy_loss, expected["policy_loss"], **tolerance)
        assert_matches(entropy_loss, expected["entropy_loss"], **tolerance)
        assert_matches(logits.grad, expected["grad_target_logits"], **tolerance)
