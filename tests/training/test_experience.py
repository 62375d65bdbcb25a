"""What reaches the learner: every transition once, as the actor saw it."""

from contextlib import contextmanager

import pytest
import torch

from elasticrl import EnvPool
from elasticrl.config import load_config
from elasticrl.models.auto import AutoModel
from elasticrl.training.actor import Actor
from elasticrl.training.assembly import assemble

SIZES = ("actor_batch_size=3", "num_actor_batches=2", "batch_size=4", "unroll_length=4")


@contextmanager
def acting(*settings):
    settings = ["env.name=tests.toys:Counter-v0", "seed=1", *SIZES, *settings]
    config, task, replica = assemble(
        load_config("debug", None, settings), None, torch.device("cpu")
    )
    sizes = config.num_actor_cpus, config.actor_batch_size, config.num_actor_batches
    with EnvPool(task.create_env, *sizes, seed=1, first_ready=config.first_ready) as pool:
        yield Actor(pool, replica.runner, config, 1, replica.algorithm.observe), replica


def batches(actor, replica, count):
    for _ in range(count):
        while replica.algorithm.wants_experience():
            actor.step(0)
        yield replica.algorithm.next_batch().data


@pytest.mark.parametrize("workers", [0, 2])
def test_every_transition_is_learned_from_exactly_once(workers):
    rewards = {env: [] for env in range(6)}
    with acting(f"num_actor_cpus={workers}") as (actor, replica):
        for unrolls in batches(actor, replica, 9):
            frames = unrolls.frames
            assert torch.equal(frames["state"][1:, :, 1], frames["reward"][1:])
            assert torch.equal(frames["done"][1:], frames["state"][1:, :, 0] == 0)
            assert torch.equal(frames["prev_action"][1:], frames["action"][:-1])
            for column, env in enumerate(unrolls.env_ids[0].tolist()):
                rewards[env] += frames["reward"][1:, column].tolist()
    assert rewards == {env: list(range(1, 25)) for env in range(6)}


def test_environments_at_their_own_pace_lose_and_mix_up_nothing():
    rewards = {env: [] for env in range(6)}
    with acting("first_ready=true", "num_actor_cpus=3", "use_lstm=true") as (actor, replica):
        for unrolls in batches(actor, replica, 30):
            frames = unrolls.frames
            outputs, _ = replica.runner.forward(frames, unrolls.state)
            torch.testing.assert_close(outputs["policy_logits"], frames["policy_logits"])
            assert torch.equal(frames["prev_action"][1:], frames["action"][:-1])
            for column, env in enumerate(unrolls.env_ids[0].tolist()):
                rewards[env] += frames["reward"][1:, column].tolist()
    assert all(seen == list(range(1, len(seen) + 1)) for seen in rewards.values())


def test_quick_steps_go_on_until_no_more_are_wanted_or_time_is_up(monkeypatch):
    with acting() as (actor, _):
        monkeypatch.setattr("elasticrl.training.actor.LONGEST_BURST_SECONDS", 600)
        actor.step(0, iter([True, True, False]).__next__)
        assert actor.take_statistics().total("env_act_steps") == 9
        monkeypatch.setattr("elasticrl.training.actor.LONGEST_BURST_SECONDS", -1)
        actor.step(0, lambda: True)
        assert actor.take_statistics().total("env_act_steps") == 3


def test_a_batch_keeps_the_first_state_that_it_began_with(monkeypatch):
    learned = torch.nn.Parameter(torch.zeros(1, 1, 16))
    monkeypatch.setattr(AutoModel, "initial_state", lambda _, n: (learned.expand(1, n, 16),) * 2)
    with acting("use_lstm=true", "batch_size=3") as (actor, replica):
        (state, _) = next(batches(actor, replica, 1)).state
    learned.data += 1
    assert not state.any()


def test_the_discounted_return_carries_across_unrolls_and_restarts_with_an_episode():
    with acting("discounting=0.5", "batch_size=6") as (actor, replica):
        returns = [u.frames["discounted_return"][1:, 0] for u in batches(actor, replica, 2)]
    assert torch.cat(returns).tolist() == [1, 2.5, 4.25, 6.125, 8.0625, 6, 10, 13]


@pytest.mark.parametrize("autocast", [False, True])
def test_acting_and_learning_agree_across_episode_ends_and_unroll_edges(autocast):
    tolerance = {"atol": 0.02, "rtol": 0.02} if autocast else {}
    with acting("use_lstm=true", f"autocast={autocast}") as (actor, replica):
        for unrolls in batches(actor, replica, 6):
            outputs, _ = replica.runner.forward(unrolls.frames, unrolls.state)
            for key in ("policy_logits", "baseline"):
                torch.testing.assert_close(outputs[key], unrolls.frames[key], **tolerance)
    assert unrolls.state[0].any()


def test_a_time_limit_brings_the_value_of_the_final_observation_and_a_death_does_not():
    with acting("env.max_episode_steps=3", "use_lstm=true") as (actor, replica):
        (unrolls,) = batches(actor, replica, 1)
        frames = unrolls.frames
        uncut = {key: value[:4].clone() for key, value in frames.items()}
        uncut["state"][3], uncut["done"][3] = torch.tensor([3.0, 3.0]), False
        expected = replica.runner.forward(uncut, unrolls.state)[0]["baseline"][3]
    torch.testing.assert_close(frames["final_value"][3], expected)
    assert not frames["final_value"][[0, 1, 2, 4]].any()
    with acting("env.kwargs.length=3") as (actor, replica):
        (unrolls,) = batches(actor, replica, 1)
    assert unrolls.frames["done"][3].all()
    assert not unrolls.frames["final_value"].any()


def test_raw_returns_and_numeric_info_reach_the_statistics():
    with acting("reward_scale=0.1") as (actor, _):
        for _ in range(2 * 11):
            actor.step(0)
        statistics = actor.take_statistics()
    assert statistics.total("episodes_done") == 12
    assert statistics.value("mean_episode_return") == (15 + 40) / 2
    assert statistics.value("mean_episode_step") == 5
    assert statistics.value("env/age") == 7.5
    assert statistics.value("env/word") is None


def test_acting_waits_for_learning():
    with acting() as (actor, replica):
        for _ in range(9):
            assert replica.algorithm.wants_experience()
            actor.step(0)
        actor.step(0)
        assert not replica.algorithm.wants_experience()
