"""Short versions of the runs in docs/control.md, and a group with real processes."""

import json
import signal
from statistics import fmean

import pytest

from elasticrl import cli
from elasticrl.saved import load_agent
from tests.control.helpers import TINY
from tests.integration.lab import assert_agreement

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def greedy_return(run):
    return fmean(load_agent(run).evaluate(30, seed=0, greedy=True))


def kill(peer):
    peer.send(signal.SIGKILL)
    peer.wait(-signal.SIGKILL)


def until_version(peer, version):
    return peer.until_row(lambda row: row["model_version"] >= version, "updates", timeout=600)


def test_two_peers_solve_pendulum_though_one_is_killed(lab):
    shared = (f"connect={lab.broker().address}", "seed=1", "peer_timeout=30", "total_steps=6000")
    first, second = (lab.peer(name, *shared, config="drq_pendulum") for name in ("a", "b"))
    first.until_training(peers=2)
    second.until_training(peers=2)
    until_version(first, 400)
    kill(first)
    second.wait(timeout=900)
    *earlier, last = second.rows()
    assert any(row["num_peers"] == 1 and row["model_version"] > 400 for row in earlier)
    assert last["model_version"] == pytest.approx((6000 - 1000) / 2, abs=10)
    assert greedy_return(lab.savedir) > -250


def test_a_requeued_peer_takes_up_its_replay_and_agrees_with_the_group(lab):
    shared = (f"connect={lab.broker().address}", *TINY, "audit=true", "min_peers=2")
    shared += ("context_length=2", "replay_save_interval=0.01", "peer_timeout=30")
    first, second = (lab.peer(name, *shared, config="drq_reach") for name in ("a", "b"))
    until_version(first, first.until_training(peers=2)["model_version"] + 60)
    kill(first)
    third = lab.peer("c", *shared, config="drq_reach")
    until_version(third, third.until_training(peers=2)["model_version"] + 60)
    assert "Took up a replay" in third.stop()
    second.stop()
    assert len(list(lab.savedir.glob("replay/*/replay.json"))) == 2
    assert_agreement(first, second, at_least=30)
    assert_agreement(second, third, at_least=30)
    last = second.rows()[-1]  # by now the group has made up for the second peer's warm-up
    assert last["global/env_train_steps"] == pytest.approx(40 + 2 * last["model_version"], abs=30)


def test_reaching_is_learned_from_pixels(solo):
    solo.train("total_steps=3600", config="drq_reach")
    assert greedy_return(solo.savedir) > 12  # standing still earns about 5


def test_adaptation_improves_a_held_out_goal_with_each_of_five_seeds(solo, capsys):
    solo.train("total_steps=3000", config="mql_goals")
    for seed in range(5):
        capsys.readouterr()
        task = ("env.kwargs.angle=225", f"--seed={seed}", "--json")
        assert cli.main(["adapt", str(solo.savedir), *task]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["after"] > report["before"] + 1
