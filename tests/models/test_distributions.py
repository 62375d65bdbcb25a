"""Against torch.distributions."""

import pytest
import torch
from gymnasium import spaces
from torch import distributions as plain

from elasticrl.models.distributions import distribution_for

CASES = {
    "discrete": (spaces.Discrete(6), lambda x: plain.Categorical(logits=x)),
    "multi": (
        spaces.MultiDiscrete([3, 3]),
        lambda x: plain.Independent(plain.Categorical(logits=x.unflatten(-1, (2, 3))), 1),
    ),
    "box": (
        spaces.Box(-1, 1, (3,)),
        lambda x: plain.Independent(plain.Normal(x[..., :3], x[..., 3:].exp()), 1),
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    torch.manual_seed(0)
    space, twin = CASES[request.param]
    return distribution_for(space), twin


def test_log_prob_entropy_kl_and_mode(case):
    ours, twin = case
    logits, other = torch.randn(2, 4, 5, 6)
    actions = twin(logits).sample()
    torch.testing.assert_close(ours.log_prob(logits, actions), twin(logits).log_prob(actions))
    torch.testing.assert_close(ours.entropy(logits), twin(logits).entropy())
    torch.testing.assert_close(ours.mode(logits), twin(logits).mode)
    torch.testing.assert_close(
        ours.kl(logits, other), plain.kl_divergence(twin(logits), twin(other))
    )
    returns = ours.vtrace(other, logits, actions, *torch.rand(3, 4, 5), torch.rand(5))
    torch.testing.assert_close(returns.entropy, twin(logits).entropy())
    log_rhos = twin(logits).log_prob(actions) - twin(other).log_prob(actions)
    torch.testing.assert_close(returns.log_rhos, log_rhos)


def test_samples_follow_the_distribution(case):
    ours, twin = case
    logits = torch.randn(6).expand(1, 40_000, 6)
    drawn, expected = (
        ours.sample(logits, torch.default_generator).float(),
        twin(logits).sample().float(),
    )
    torch.testing.assert_close(drawn.mean(1), expected.mean(1), atol=0.04, rtol=0)
    torch.testing.assert_close(drawn.std(1), expected.std(1), atol=0.04, rtol=0)


def test_a_masked_action_is_never_drawn_and_spoils_no_gradient():
    ours = distribution_for(spaces.Discrete(3))
    logits = torch.tensor([-torch.inf, 0.0, 1.0], requires_grad=True)
    assert ours.sample(logits.detach().expand(1, 10_000, 3), torch.default_generator).min() == 1
    (ours.entropy(logits) + ours.kl(logits.detach(), logits)).backward()
    assert logits.grad.isfinite().all()
