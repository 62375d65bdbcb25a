"""What a peer chooses, and refuses, before it trains."""

import gymnasium
import pytest
import torch
from torch import nn

from elasticrl.config.peer import PeerConfig
from elasticrl.errors import UserError
from elasticrl.training.resources import CorePlan, plan_cores


class OwnModel(nn.Module):
    """Not derived from elasticrl's Model, and with layers that depend on the training mode."""

    def __init__(self, observations, actions, config):
        super().__init__()
        width = observations["state"].shape[0]
        self.layers = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, actions.n + 1))

    def forward(self, inputs, state):
        outputs = self.layers(inputs["state"].flatten(0, 1)).unflatten(0, inputs["done"].shape)
        return {"policy_logits": outputs[..., 1:], "baseline": outputs[..., 0]}, state


def clashing():
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Dict(action=env.observation_space)
    return gymnasium.wrappers.TransformObservation(env, lambda seen: {"action": seen}, space)


gymnasium.registry.pop("Clashing-v0", None)
gymnasium.register("Clashing-v0", clashing)


def test_a_misspelt_best_metric_is_pointed_out(solo, capsys):
    solo.train("best_metric=mean_return", "total_steps=32")
    assert "Did you mean 'mean_episode_return'" in capsys.readouterr().err


def test_a_users_own_class_trains_and_acts_in_evaluation_mode(solo):
    solo.train("model=tests.training.test_setup:OwnModel", "total_steps=96")
    assert solo.state()["model"]["layers.0.num_batches_tracked"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.name=CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("env.name=chalenge", "Did you mean 'challenge'"),
        ("env.kwargs.gravity=1", "env.kwargs.gravity"),
        ("model=CDGPT", "Did you mean 'CDGPT5'"),
        ("model=CDGPT5", "Use model=auto"),
        ("model=no.such:Model", "Cannot load model=no.such:Model"),
        ("savedir=/proc/elasticrl", "Set savedir to a folder that you can write to"),
        ("device=cuda:99", "torch sees"),
        ("warmstart_from_path=nothing.tar", "nothing.tar"),
        ("supervised_loss=1", "NetHack task"),
        ("swarm_states=2", "progress, save_state, load_state"),
        ("env.name=tests.training.test_setup:Clashing-v0", "the key 'action'"),
        ("env.name=score supervised_loss=1", "recorded games do not hold"),
        ("savedir=" + "x" * 300, "File name too long"),
        ("seed=1e30", "seed must be between"),
        ("unroll_length=1e9", "GiB"),
    ],
)
def test_bad_input_names_its_cause(solo, settings, message):
    with pytest.raises(UserError, match=message):
        solo.train(*settings.split())


def test_a_warm_start_takes_the_checkpoints_model_but_not_its_counters(solo, tmp_path):
    solo.train("total_steps=320", "hidden_size=24", "normalize_observations=true")
    source = solo.checkpoint.rename(tmp_path / "source.tar")
    warm = (f"savedir={tmp_path / 'warm'}", f"warmstart_from_path={source}", "adam_learning_rate=0")
    assert solo.train(*warm, "total_steps=32")[-1]["model_version"] == 1
    weights = torch.load(source)["learner_state"]["model"]
    started = torch.load(tmp_path / "warm/checkpoint.tar")["learner_state"]
    torch.testing.assert_close(started["model"], weights, atol=1e-3, rtol=1e-3)
    source.unlink()
    assert solo.train(*warm, "total_steps=64")[-1]["model_version"] == 2


@pytest.mark.parametrize(
    ("cores", "device", "model_size", "plan"),
    [
        (1, "cpu", 6e6, (1, 1, False)),
        (2, "cpu", 6e6, (1, 1, True)),
        (16, "cpu", 6e6, (4, 11, True)),
        (16, "cpu", 5e3, (4, 1, False)),
        (10, "cuda", 6e6, (9, 1, True)),
    ],
)
def test_threads_and_workers_fit_the_cores(cores, device, model_size, plan):
    assert plan_cores(PeerConfig(), cores, torch.device(device), model_size) == CorePlan(*plan)


@pytest.mark.parametrize(("cores", "workers"), [(1, 0), (2, 2), (100, 64)])
def test_all_means_a_worker_for_each_core_but_none_on_one(cores, workers):
    plan = plan_cores(PeerConfig(num_actor_cpus="all"), cores, torch.device("cpu"), 5e3)
    assert plan.workers == workers


def test_latest_names_the_run_before_this_one(solo, tmp_path):
    solo.train("total_steps=32")
    solo.train("total_steps=64", "savedir=latest")
    assert solo.state()["progress"]["steps"] == 64

    with pytest.raises(UserError):
        solo.train("savedir=refused", "env.name=CartPol-v1")
    solo.train("total_steps=32", "savedir=next", "warmstart_from_path=latest")
    assert (tmp_path / "latest").resolve() == tmp_path / "next"
