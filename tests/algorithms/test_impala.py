"""The losses, through the real algorithm, against values computed by hihack's trainer."""

import pytest
import torch
from gymnasium import spaces
from torch import nn

from elasticrl.addons.config import KickstartingConfig
from elasticrl.addons.kickstarting import TEACHER_LOGITS, Kickstarting
from elasticrl.algorithms.actor_critic import MEAN_SQUARE_RETURN
from elasticrl.algorithms.addons import Addon, Addons
from elasticrl.algorithms.config import ImpalaConfig
from elasticrl.algorithms.contract import Batch, Parts
from elasticrl.algorithms.impala import Impala
from elasticrl.algorithms.unrolls import Unrolls
from elasticrl.config.schema import schema_of
from elasticrl.models.contract import Model
from elasticrl.models.runner import Runner
from elasticrl.stats import Statistics
from tests.shared_data import reference


class Table(Model):
    """Its outputs are its parameters, so their gradients can be read off."""

    def __init__(self, logits, values):
        super().__init__()
        self.logits, self.values = nn.Parameter(logits), nn.Parameter(values)

    def forward(self, inputs, state):
        columns = inputs["column"][0]
        return {"policy_logits": self.logits[:, columns], "baseline": self.values[:, columns]}, ()


class Taught(Addon):
    """Kickstarting's loss, with the teacher's logits already in the frames."""

    losses = Kickstarting.losses

    def __init__(self, runner, config):
        super().__init__()
        self.runner, self.config = runner, config


class Case:
    def __init__(self, index, dtype=torch.float32):
        case = reference("losses")["cases"][index]
        self.settings, self.expected = case["settings"], case["expected"]
        given = {key: torch.tensor(value, dtype=dtype) for key, value in case["inputs"].items()}
        length, self.size, self.actions = case["T"], case["B"], case["A"]

        def then_zero(key):
            return torch.cat([given[key], torch.zeros_like(given[key][:1])])

        values = torch.cat([given["values"], given["bootstrap_value"][None]])
        self.model = Table(then_zero("target_logits"), values)
        self.frames = {
            "column": torch.arange(self.size).expand(length + 1, -1),
            "policy_logits": then_zero("behaviour_logits"),
            TEACHER_LOGITS: then_zero("teacher_logits"),
            "baseline": then_zero("actor_values"),
            "action": then_zero("actions").long(),
            "prev_action": then_zero("actions").long().roll(1, 0),
            "reward": then_zero("rewards").roll(1, 0),
            "done": then_zero("done").bool().roll(1, 0),
            "version": torch.zeros(length + 1, self.size, dtype=torch.int64),
            "final_value": torch.zeros_like(values),
            "discounted_return": torch.zeros_like(values),
        }
        self.settings |= {"unroll_length": length, "rms_reward_norm": False}
        self.statistics = Statistics()

    def learn(self, kickstart=False, **settings):
        """The measurements, after the backward pass."""
        observations = spaces.Dict(column=spaces.Discrete(self.size))
        runner = Runner(
            self.model, observations, spaces.Discrete(self.actions), torch.device("cpu")
        )
        config = schema_of([ImpalaConfig, KickstartingConfig])(**self.settings | settings)
        addons = Addons({"kickstarting": Taught(runner, config)} if kickstart else {})
        algorithm = Impala(Parts(runner, self.statistics, self.size, addons), config)
        batch = Batch(Unrolls(self.frames, (), torch.arange(self.size)[None]), self.size, 0)
        self.model.zero_grad()
        parts = []
        for loss in algorithm.losses(batch, version=3):
            loss.value.backward()
            parts += filter(None, [loss.measurements])
        return {
            name: torch.cat([torch.atleast_2d(p[name]) for p in parts if name in p], 1).detach()
            for name in parts[0]
        }

    def check(self, name, actual, tolerance=2e-5):
        expected = torch.tensor(self.expected[name], dtype=torch.float64)
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("index", range(4))
def test_losses_and_gradients_match_the_reference(index, dtype, tolerance, micro_batch_size):
    """float32 goes through the kernel, and float64 through its twin."""
    case = Case(index, dtype)
    measured = case.learn(micro_batch_size=micro_batch_size)
    for name in ("policy_loss", "baseline_loss", "entropy_loss"):
        case.check(name, measured[name].mean(), tolerance)
    case.check("total", measured["total_loss"].mean(), tolerance)
    case.check("clipped_rewards", measured["reward_normalised"], tolerance)
    case.check("pg_advantages", measured["sample_advantages"], tolerance)
    case.check("grad_target_logits", case.model.logits.grad[:-1], tolerance)
    case.check("grad_values", case.model.values.grad[:-1], tolerance)
    assert not case.model.values.grad[-1].any()
    assert (measured["policy_lag"] == 3).all()
    for name in ("clipped_policy_fraction", "clipped_baseline_fraction"):
        if case.expected[name] is not None:
            case.check(name, measured[name].double().mean(), 1e-6)


@pytest.mark.parametrize("index", range(4))
def test_kickstarting_matches_the_reference(index):
    case = Case(index)
    measured = case.learn(kickstart=True, rl_loss_coeff=0, kickstarting_loss=0.5)
    case.check("kickstarting_kl", 2 * measured["kickstarting_loss"].mean())
    case.check("grad_kickstarting_kl", 2 * case.model.logits.grad[:-1])


def test_rewards_are_scaled_then_normalised_by_the_groups_statistic_then_clipped():
    case = Case(0)
    case.frames["discounted_return"] += 3
    case.statistics.record_many(MEAN_SQUARE_RETURN, [164.0] * 8)
    measured = case.learn(reward_scale=2, rms_reward_norm=True, reward_clip=0.3)
    # Eight old squares of 164 and eight new ones of (2 * 3)^2 have the mean 100.
    expected = (2 * case.frames["reward"][1:] / 10).clamp(-0.3, 0.3)
    torch.testing.assert_close(measured["reward_normalised"], expected)


def test_a_time_limits_final_value_is_added_after_clipping():
    case = Case(0)
    before = case.learn(reward_clip=0.1)["sample_advantages"]
    assert case.frames["done"][2, 0]
    case.frames["final_value"][2, 0] = 40
    gain = case.learn(reward_clip=0.1)["sample_advantages"] - before
    weight = torch.tensor(case.expected["log_rhos"])[1, 0].exp().clamp(max=1)
    torch.testing.assert_close(gain[1, 0], weight * 0.875 * 40)
    assert not gain[2:].any()


def test_global_advantage_norm_uses_the_running_mean_and_deviation():
    case = Case(0)
    plain = case.learn()
    case.statistics.record_many("running_advantages", [-1.0, 1.0, 3.0])
    measured = case.learn(normalize_advantages=True, use_global_advantage_norm=True)
    advantages = plain["sample_advantages"]
    expected = plain["policy_loss"] / advantages * (advantages - 1) / 2
    torch.testing.assert_close(measured["policy_loss"], expected)
