import logging

import pytest
import torch

from elasticrl.errors import UserError
from elasticrl.saved import load_agent
from tests.control.helpers import GOALS, TINY

REACH = "env.name=elasticrl.control.toys:Reach-v0"


def train(solo, *settings, steps=120, config="drq_pendulum"):
    return solo.train(*TINY, f"total_steps={steps}", *settings, config=config)


@pytest.mark.parametrize(
    ("ratio", "settings"),
    [
        (0.5, []),
        (2, ["virtual_batch_size=24"]),
        (7, ["num_actor_batches=2", "first_ready=true"]),
        (8, ["overlap_acting=true"]),
    ],
)
def test_updates_keep_step_with_the_environments(solo, ratio, settings):
    steps = int(40 + 50 * ratio)
    rows = train(solo, f"steps_per_update={ratio}", "audit=true", *settings, steps=steps)
    assert rows[-1]["model_version"] > 30
    for row in rows:
        due = 40 + ratio * (row["model_version"] - 1)
        # The first gradient brings a whole warm-up. Later, each of an update's three gradients
        # may overshoot by a step of the four environments.
        assert row["model_version"] < 20 or 0 <= row["global/env_train_steps"] - due <= 12


def test_a_resumed_run_has_its_replay_its_noise_and_its_pace(solo, caplog):
    train(solo, "noise_steps=240")
    assert solo.state()["model"]["noise"].item() == pytest.approx(0.55)
    with caplog.at_level(logging.INFO):
        rows = train(solo, "noise_steps=240", "audit=true", steps=160)
    assert rows[0]["global/replay_size"] >= 120
    assert rows[0]["global/exploration_noise"] == pytest.approx(0.55)
    assert rows[-1]["model_version"] == 1 + (160 - 40) // 2 - 1


def test_a_seed_repeats_a_run_from_images_and_vectors(solo, tmp_path):
    settings = ("env.kwargs.vector=true", "frame_stack=2", "micro_batch_size=5")
    checksums = {
        train(solo, *settings, f"savedir={tmp_path / name}", steps=60, config="drq_reach")[-1][
            "checksum"
        ]
        for name in "ab"
    }
    assert len(checksums) == 1


def test_bfloat16_trains(solo):
    rows = train(solo, "autocast=true", "context_length=2", steps=50, config="drq_reach")
    assert rows[-1]["global/critic_loss"] > 0
    assert rows[-1]["global/dropped_non_finite_gradients"] == 0


def test_fine_tuning_takes_the_weights_and_their_shape_but_starts_its_noise_afresh(solo, tmp_path):
    train(solo, GOALS, "context_length=3", "noise_steps=50")
    tuned = tmp_path / "tuned"
    settings = (f"warmstart_from_path={solo.checkpoint}", f"savedir={tuned}", "audit=true")
    rows = train(solo, GOALS, "env.kwargs.angle=90", "adam_learning_rate=0", *settings, steps=50)
    assert rows[0]["global/exploration_noise"] == 1
    agent = load_agent(tuned)
    for name, weight in agent.model.named_parameters():
        assert not weight.requires_grad or torch.equal(weight, solo.state()["model"][name])
    assert len(agent.evaluate(2, seed=0, greedy=True)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["env.name=CartPole-v1"], "needs Box actions"),
        (["model=elasticrl.models.auto:AutoModel"], "Use model=auto"),
        (["use_lstm=true"], "Nothing in this run reads use_lstm"),
        (["replay_capacity=50"], "needs room for"),
        (["replay_memory=1e-6"], "needs room for"),
        (["replay_memory=1e6", "replay_capacity=1e12"], "Lower replay_memory"),
        (["steps_per_update=0"], "above 0"),
        (["encoder_strides=[2,0]"], "whole numbers"),
        ([REACH, "encoder_strides=[4,4,4]"], "too small"),
        (["tasks=[]"], "is empty"),
        (["tasks=[[3]]"], "neither a name"),
        (["tasks=[{kwarg:{g:1}}]"], "Did you mean 'kwargs'"),
        (["tasks=[Pendulum-v1,Pendulum-v1]"], "its own label"),
        (["tasks=[Pendulum-v1,MountainCarContinuous-v0]"], "same observations"),
        (["tasks=[a,b]", "rotate_tasks=false", "actor_batch_size=1"], "play them all"),
    ],
)
def test_what_cannot_work_is_refused(solo, settings, message):
    with pytest.raises(UserError, match=message):
        train(solo, *settings)
