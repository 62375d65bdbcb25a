"""The shipped recipes learn, on real peers."""

import json
import signal
import statistics

import pytest

from elasticrl.run.folder import read_checkpoint
from elasticrl.saved import load_agent
from tests.integration.lab import assert_agreement

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def mean_return(checkpoint):
    return statistics.fmean(load_agent(checkpoint).evaluate(32, seed=1))


@pytest.mark.parametrize(
    ("config", "algorithm"), [("cartpole", "appo"), ("cartpole", "impala"), ("ppo_cartpole", "ppo")]
)
def test_two_peers_solve_cartpole_together(lab, config, algorithm):
    settings = (f"connect={lab.hosted_broker()}", "min_peers=2", "audit=true")
    # A group does not repeat, and its slowest runs need more steps than the recipe gives.
    settings += (f"algorithm={algorithm}", f"total_steps={3e5 if algorithm == 'ppo' else 6e5}")
    peers = [lab.peer(name, *settings, config=config) for name in "ab"]
    for peer in peers:
        peer.wait(timeout=400)
        assert peer.rows()[-1]["local/env_train_steps"] > 0
    assert_agreement(*peers, at_least=50)
    assert json.loads(lab.cli("eval", lab.checkpoint, "--json"))["mean_return"] >= 475


@pytest.mark.parametrize("config", ["cartpole", "ppo_cartpole"])
def test_one_peer_solves_cartpole(solo, config):
    solo.train(config=config)
    assert mean_return(solo.checkpoint) >= 475


def test_ppo_swings_the_pendulum_up(solo):
    solo.train("total_steps=100000", config="ppo_pendulum")
    assert mean_return(solo.checkpoint) >= -250


def test_minihack_finds_the_stairs(solo):
    pytest.importorskip("minihack")
    rows = solo.train("log_interval=1", config="minihack")
    lengths = [row["global/mean_episode_step"] for row in rows if row["global/mean_episode_step"]]
    assert statistics.fmean(lengths[-3:]) < 8


def test_e3b_finds_stairs_that_give_the_only_reward(solo):
    pytest.importorskip("minihack")
    solo.train("seed=4", config="minihack_sparse")
    assert mean_return(solo.checkpoint) > 0.9


@pytest.mark.parametrize("config", ["impala_atari", "ppo_atari", "pong"])
def test_the_atari_recipes_make_updates(solo, config):
    pytest.importorskip("ale_py")
    sizes = ("actor_batch_size=2", "batch_size=2", "virtual_batch_size=2", "unroll_length=4")
    last = solo.train(*sizes, "total_steps=64", config=config)[-1]
    assert last["model_version"] >= 4
    assert last["global/dropped_non_finite_gradients"] == 0


def test_a_short_run_of_nethack_small_beats_masked_random_play(solo):
    solo.train("total_steps=500000", "num_actor_cpus=0", config="nethack_small")
    agent = load_agent(solo.checkpoint, ["env.max_episode_steps=1500"])
    trained, random = (
        statistics.fmean(game["score"] for game in each.play(64, seed=1000).records)
        for each in (agent, agent.at_random())
    )
    assert trained > 2.5 * random > 0


def test_nethack_outlives_its_first_leader_and_resumes(lab):
    """The default config, with smaller batches."""
    sizes = ("actor_batch_size=8", "batch_size=8", "virtual_batch_size=8", "log_interval=0.2")
    settings = (f"connect={lab.broker().address}", *sizes, "audit=true")
    first = lab.peer("first", *settings, config="nethack")
    first.until_training()
    second = lab.peer("second", *settings, config="nethack")
    joined = second.until_training(peers=2)["model_version"]
    second.until_row(lambda row: row["model_version"] > joined + 3, "updates together")
    first.send(signal.SIGKILL)
    alone = second.until_row(lambda row: row["is_leader"] and row["num_peers"] == 1, "leading")
    second.until_row(lambda row: row["model_version"] > alone["model_version"] + 1, "updates alone")
    second.stop()
    assert_agreement(first, second, at_least=2)
    saved = read_checkpoint(lab.checkpoint)["learner_state"]
    assert "screen.atlas" in saved["model"]

    third = lab.peer("third", *settings, config="nethack")
    third.until_training()
    update = next(row for row in third.rows() if "lineage" in row)
    assert update["model_version"] == saved["model_version"] + 1
    steps = saved["global_stats"]["env_train_steps"]["value"]
    assert update["global/env_train_steps"] == steps + 8 * 32


def test_minigrid_is_learned_from_its_mission_text(lab):
    pytest.importorskip("minigrid")
    command = """train --config-name ppo_cartpole env.name=MiniGrid-Fetch-5x5-N2-v0 seed=1
        total_steps=2e5 hidden_size=128 separate_baseline=false unroll_length=16 discounting=0.95
        actor_batch_size=64 batch_size=16 virtual_batch_size=16 entropy_cost=0.01 savedir=fetch"""
    lab.start("fetch", "-m", "elasticrl", *command.split()).wait(timeout=500)
    # Without the mission, either of the two objects may be the wanted one.
    score = json.loads(lab.cli("eval", "fetch", "-n", "200", "--seed", "1", "--json"))
    assert score["mean_return"] > 0.7


def test_three_agents_spread_out(solo):
    pytest.importorskip("mpe2")
    solo.train("total_steps=250000", config="simple_spread")
    agent = load_agent(solo.checkpoint)
    trained, at_random = (each.evaluate(100, seed=1) for each in (agent, agent.at_random()))
    assert statistics.fmean(trained) > statistics.fmean(at_random) + 5
