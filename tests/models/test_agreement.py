"""The check at start-up that a model acts as it learns."""

import pytest
import torch
from gymnasium import spaces
from torch import nn

import elasticrl
from elasticrl.models.auto import AutoModel
from elasticrl.models.config import AutoConfig
from elasticrl.models.runner import Runner

SPACES = spaces.Dict(state=spaces.Box(-1, 1, (4,))), spaces.Discrete(2)


class Layered(elasticrl.Model):
    def __init__(self, layer):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 3))

    def forward(self, inputs, state):
        self.kept = self.body(inputs["state"].flatten(0, 1)).view(*inputs["done"].shape, 3)
        return {"policy_logits": self.kept[..., :2], "baseline": self.kept[..., 2]}, state


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Mixing(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Shifted(AutoModel):
    def forward(self, inputs, state):
        outputs, state = super().forward(inputs, state)
        return outputs | {"policy_logits": outputs["policy_logits"] + torch.tensor([9, 0])}, state


class Stale(Shifted):
    for_acting = AutoModel.for_acting


def runner_and_frame(model):
    torch.manual_seed(0)
    frame = {"state": torch.randn(1, 5, 4), "done": torch.ones(1, 5, dtype=torch.bool)}
    frame |= {"reward": torch.zeros(1, 5), "prev_action": torch.zeros(1, 5, dtype=torch.int64)}
    return Runner(model, *SPACES, torch.device("cpu")), frame


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Layered(nn.Dropout()), "'body.1' (Dropout) works differently in training mode"),
        (Layered(nn.BatchNorm1d(8)), "'body.1' (BatchNorm1d) works differently"),
        (Layered(Noise()), "'body.1' (Noise) gives other outputs on each call"),
        (Layered(Mixing()), "forward() on an unroll differs"),
        (Stale(*SPACES, AutoConfig()), "for_acting() computes something other"),
    ],
    ids=["dropout", "batch norm", "noise", "mixing", "for_acting"],
)
def test_the_cause_is_named_and_the_check_leaves_no_trace(model, words):
    runner, frame = runner_and_frame(model)
    before = (
        {key: value.clone() for key, value in model.state_dict().items()},
        torch.get_rng_state(),
    )
    assert words in runner.disagreement(frame)
    torch.testing.assert_close((dict(model.state_dict()), torch.get_rng_state()), before)


@pytest.mark.parametrize("use_lstm", [False, True])
def test_a_subclass_acts_with_its_own_forward(use_lstm):
    runner, frame = runner_and_frame(Shifted(*SPACES, AutoConfig(use_lstm=use_lstm)))
    with torch.no_grad():
        assert (
            runner.act(frame, runner.model.initial_state(5))[0]["policy_logits"][..., 0].min() > 8
        )
    assert runner.disagreement(frame) is None


def test_a_peer_warns_once_and_only_with_cause(solo, capsys):
    elasticrl.train("debug", model=lambda *_: Layered(nn.ReLU()), total_steps=96)  # keeps a tensor
    assert "likely cause" not in capsys.readouterr().err
    elasticrl.train("debug", model=lambda *_: Layered(nn.Dropout()), total_steps=96, group="other")
    assert capsys.readouterr().err.count("likely cause: the layer 'body.1' (Dropout)") == 1
