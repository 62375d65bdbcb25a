"""Peers whose models have one name and one shape, and differ in their code."""

import os

import pytest
import torch

from elasticrl.config import load_config
from elasticrl.models.contract import Model
from elasticrl.models.probe import differ, probe_outputs
from elasticrl.training.assembly import assemble


class Edited(Model):
    def __init__(self, observations, actions, config):
        super().__init__()
        self.hidden, self.outputs = torch.nn.Linear(2, 8), torch.nn.Linear(8, 3)

    def forward(self, inputs, state):
        activation = getattr(torch, os.environ.get("ACTIVATION", "tanh"))
        outputs = self.outputs(activation(self.hidden(inputs["state"])))
        return {"policy_logits": outputs[..., :2], "baseline": outputs[..., 2]}, state


def probed(recipe, *settings):
    _, task, replica = assemble(load_config(recipe, None, settings), None, torch.device("cpu"))
    before = {key: value.clone() for key, value in replica.runner.model.state_dict().items()}
    outputs = probe_outputs(replica.runner, task.observations)
    torch.testing.assert_close(replica.runner.model.state_dict(), before, rtol=0, atol=0)
    return outputs


@pytest.mark.parametrize(
    ("recipe", "settings", "twin"),
    [
        ("cartpole", ["use_lstm=true"], "normalize_observations=true"),
        ("debug", ["env.name=Blackjack-v1"], "batch_size=2"),
        ("nethack_small", [], "plain_model=true"),
        ("bench_nethack", [], "plain_model=true"),
    ],
)
def test_neither_seeds_nor_a_fast_path_change_the_probe(recipe, settings, twin):
    one, other = probed(recipe, *settings, "seed=1"), probed(recipe, *settings, "seed=2", twin)
    assert len(set(one)) > 6
    assert not differ(one, other, 1e-3)


def test_a_peer_with_other_code_is_named(lab):
    settings = (f"connect={lab.hosted_broker()}", f"model={__name__}:Edited", "peer_timeout=30")
    settings += ("env.name=tests.toys:Drowsy-v0", "total_steps=1e9")
    ant, bee = lab.peer("ant", *settings), lab.peer("bee", *settings)
    cat = lab.peer("cat", *settings, env={"ACTIVATION": "relu"})
    for name in ("ant", "bee"):
        cat.until_said(f"The model of {name} gives other outputs")
    for peer in (ant, bee):
        peer.until_said("The model of cat gives other outputs")
        assert peer.output.count("gives other outputs") == 1
