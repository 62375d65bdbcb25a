"""Each interval's weights are played once, whatever happens to the peers."""

import json
import os
import signal
import statistics
import sys
import time

import pytest

import elasticrl
from elasticrl.reporting.sink import EVALUATED, STEPS
from elasticrl.run.folder import read_checkpoint
from elasticrl.run.format import progress_of
from elasticrl.saved import load_agent
from tests.integration.lab import wait_for
from tests.toys import Toy


class Held(Toy):
    """Its evaluation, which is known by its process, waits until the file `gate` exists."""

    def __init__(self, gate):
        self.gate = gate

    def advance(self, action):
        time.sleep(0.001)
        while "evaluation_worker" in sys.argv[0] and not os.path.exists(self.gate):
            time.sleep(0.05)
        return float(action), self.t == 10


def held(folder):
    return f"env.name={__name__}:Held", f"env.kwargs.gate={folder / 'gate'}", "eval_episodes=2"


def recorded(savedir):
    """From the files themselves, since a reader might hide a repeat."""
    files = savedir.glob("peers/*/evaluations.jsonl")
    return sorted(json.loads(line)["steps"] for f in files for line in f.read_text().splitlines())


def waiting(savedir):
    return list(savedir.glob("evaluations/*.tar"))


def test_a_short_run_has_all_of_them_at_the_steps_that_were_played(solo):
    seen = []
    settings = {"total_steps": 1000, "eval_interval": 300, "eval_episodes": 5, "seed": 1}
    run = elasticrl.train(
        "debug", savedir=solo.savedir, best_metric="eval_return", callback=seen.append, **settings
    )
    scores = {each["steps"]: each["mean_return"] for each in run.evaluations}
    assert list(scores) == recorded(solo.savedir) == [320, 608, 928, 1024]
    for rows in (run.metrics, seen):
        assert {row[STEPS]: row[EVALUATED] for row in rows if EVALUATED in row} == scores
    assert not waiting(solo.savedir)

    top = max(run.evaluations, key=lambda each: each["mean_return"])
    best = solo.savedir / "best_checkpoint.tar"
    assert progress_of(read_checkpoint(best)).steps == top["steps"]
    assert statistics.fmean(load_agent(best).evaluate(5, seed=top["seed"])) == top["mean_return"]


def test_they_are_recorded_in_savedir_wherever_the_logs_are(solo, tmp_path):
    settings = {"total_steps": 256, "eval_interval": 256, "localdir": tmp_path / "scratch"}
    run = elasticrl.train("debug", savedir=solo.savedir, eval_episodes=1, **settings)
    assert [each["steps"] for each in run.evaluations] == recorded(solo.savedir) == [256]


@pytest.mark.slow
def test_a_leader_on_another_disk_does_not_play_them_again(lab):
    settings = (*held(lab.folder), f"connect={lab.hosted_broker()}", "total_steps=1e9")
    settings += ("eval_interval=3000", "min_peers=1")
    ant = lab.peer("ant", *settings, savedir=lab.folder / "a")
    ant.until_training()
    bee = lab.peer("bee", *settings, savedir=lab.folder / "b")
    joined = bee.until_training(peers=2)[STEPS]
    (lab.folder / "gate").touch()
    wait_for(lambda: sum(n > joined for n in recorded(lab.folder / "a")) > 3, "four scores")
    ant.stop()
    bee.until_said("Evaluation at")
    assert min(recorded(lab.folder / "b")) > recorded(lab.folder / "a")[-2]


@pytest.mark.slow
def test_the_backlog_is_bounded_and_the_end_survives_a_kill(lab):
    settings = (*held(lab.folder), "total_steps=640", "eval_interval=128", "eval_backlog=2")
    first = lab.peer("first", *settings)
    first.until_said("Waiting for 3 more")
    assert first.output.count("cannot keep up") == 2
    first.send(signal.SIGKILL)
    second = lab.peer("second", *settings)
    second.until_said("Waiting for 3 more")
    second.stop()
    (lab.folder / "gate").touch()
    lab.peer("third", *settings).wait()
    assert recorded(lab.savedir) == [128, 256, 640]
    assert "Evaluation at" not in lab.peer("fourth", *settings).wait()


@pytest.mark.slow
def test_none_is_lost_or_repeated_through_leaders_and_resumes(lab):
    settings = (*held(lab.folder), f"connect={lab.hosted_broker()}", "peer_timeout=30")
    settings += ("eval_interval=1000", "eval_backlog=1000", "total_steps=1e9")
    ant = lab.peer("ant", *settings)
    ant.until_training()
    bee = lab.peer("bee", *settings)
    bee.until_training(peers=2)
    count = len(waiting(lab.savedir))
    wait_for(lambda: len(waiting(lab.savedir)) > count + 1, "a backlog")
    ant.send(signal.SIGKILL)
    (lab.folder / "gate").touch()
    bee.until_said("Evaluation at")
    bee.send(signal.SIGKILL)
    bee.popen.wait()

    total = progress_of(read_checkpoint(lab.checkpoint)).steps // 1000 * 1000 + 6000
    last = [lab.peer(name, *settings, f"total_steps={total}") for name in ("cat", "dog")]
    for peer in last:
        peer.wait()
    steps = recorded(lab.savedir)
    assert [each // 1000 for each in steps] == list(range(1, total // 1000 + 1))
    assert steps[-1] == progress_of(read_checkpoint(lab.checkpoint)).steps


@pytest.mark.slow
def test_supervised_peers_leave_none_unplayed(lab):
    settings = (f"savedir={lab.savedir}", "total_steps=4000", "eval_interval=1000", "min_peers=2")
    lab.cli("train", "--peers", "2", "-cn", "debug", *settings)
    assert [each // 1000 for each in recorded(lab.savedir)] == [1, 2, 3, 4]
