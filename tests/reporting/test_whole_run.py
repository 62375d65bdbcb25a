"""Real peers, watched in every way."""

import json
import signal

import pytest

from elasticrl.cli import main
from elasticrl.reporting.history import read_history
from elasticrl.reporting.sink import STEPS
from tests.integration.lab import wait_for
from tests.reporting.readback import tensorboard_curves, wandb_runs


@pytest.mark.slow
def test_the_curves_go_on_when_the_leader_is_killed(lab, capsys):
    pytest.importorskip("tensorboard")
    broker = lab.broker()
    settings = (
        *(f"connect={broker.address}", "env.name=tests.toys:Drowsy-v0", "total_steps=1e9"),
        *("wandb=true", "tensorboard=true", "tracker_timeout=80", "peer_timeout=30"),
    )
    ant = lab.peer("ant", *settings)
    ant.until_training()
    bee = lab.peer("bee", *settings)
    bee.until_training(peers=2)
    ant.until_said("Logging to wandb")
    ant.until_said("Logging to TensorBoard")

    def listed():
        assert main(["status", broker.address, "--json"]) == 0
        (peers,) = json.loads(capsys.readouterr().out)["groups"].values()
        return [(each["name"], each["is_leader"]) for each in peers if each["info"].get("rate")]

    wait_for(lambda: listed() == [("ant", True), ("bee", False)], "both peers in the status")
    ant.send(signal.SIGKILL)
    bee.until(lambda: sum(row["is_leader"] for row in bee.rows()) > 5, "a spell as leader")
    bee.stop()

    led = [row[STEPS] for row in bee.rows() if row["is_leader"]]
    (first,), (second,) = wandb_runs(ant.localdir), wandb_runs(bee.localdir)
    assert first.run.run_id == second.run.run_id
    assert [each[STEPS] for each in second.history] == led
    board = [step for step, _ in tensorboard_curves(lab.savedir / "tensorboard")["num_peers"]]
    assert board == sorted(board)
    assert board[0] < led[0]
    assert board[-len(led) :] == led
    history = read_history(lab.savedir)
    assert (len(history.joins), len(history.departures)) == (1, 1)
    assert history.rows[-1][STEPS] == led[-1]
