"""The real clients. wandb is offline."""

import sys
import time

import pytest
import torch

from elasticrl.errors import UserError
from elasticrl.reporting.sink import EVALUATED, STEPS
from tests.integration.lab import wait_for
from tests.reporting.readback import tensorboard_curves, wandb_runs
from tests.reporting.rows import life, row

RETURN = "global/mean_episode_return"


def save_checkpoint(savedir, steps):
    state = {"model": {}, "progress": {"steps": steps}}
    torch.save({"learner_state": state, "flags": {}}, savedir / "checkpoint.tar")


def test_one_wandb_run_holds_every_row_through_a_resume_from_an_older_checkpoint(
    reporter, tmp_path
):
    with reporter("ant", wandb=True, entity="lab") as report:
        report(row(0, run_id=""), row(100), row(200, approx_kl=0.5), row(300, policy_loss=1e999))
    with reporter("bee", wandb=True, entity="lab") as report:
        report(row(100, leader=False), row(150), row(250))

    first, second = wandb_runs(tmp_path / "run/peers")
    assert first.run.run_id == second.run.run_id
    assert (first.run.entity, first.run.project, first.run.run_group) == ("lab", "dungeon", "trial")
    assert first.config["total_steps"] == 10_000
    history = first.history + second.history
    assert [(each[STEPS], each[RETURN]) for each in history] == [
        (steps, steps / 10) for steps in (100, 200, 300, 150, 250)
    ]
    assert [each["_step"] for each in second.history] == [0, 1], "wandb's own step is left to it"
    assert history[1]["global/approx_kl"] == 0.5
    assert not [key for each in history for key in each if "local/" in key or "loss" in key]
    axes = {metric.name: metric.step_metric for metric in first.of_kind("metric")}
    assert axes[RETURN] == axes["global/approx_kl"] == axes["num_peers"] == STEPS


def test_per_peer_runs_and_the_final_artifact(reporter, tmp_path):
    with reporter("ant", wandb=True, wandb_per_peer=True, wandb_artifact=True) as report:
        report(row(5000, leader=False), row(10_000))
        save_checkpoint(tmp_path / "run", 10_000)

    runs = {each.run.display_name: each for each in wandb_runs(tmp_path / "run/peers")}
    assert runs["ant"].run.run_id != runs["trial"].run.run_id
    assert [each["local/mean_episode_return"] for each in runs["ant"].history] == [500, 1000]
    assert [each[STEPS] for each in runs["trial"].history] == [10_000]
    (artifact,) = runs["trial"].of_kind("artifact")
    (entry,) = artifact.manifest.contents
    size = (tmp_path / "run/checkpoint.tar").stat().st_size
    assert (artifact.type, entry.path, entry.size) == ("model", "checkpoint.tar", size)
    assert not runs["ant"].of_kind("artifact")


def test_tensorboard_shows_one_curve_through_a_resume_from_an_older_checkpoint(reporter, tmp_path):
    pytest.importorskip("tensorboard")
    with reporter("ant", tensorboard=True) as report:
        report(*life(0, 400))
    with reporter("bee", tensorboard=True, tensorboard_per_peer=True) as report:
        report(*life(200, 500, delay=60, mean_episode_return=-1.0))

    curves = tensorboard_curves(tmp_path / "run/tensorboard")
    assert curves[RETURN] == [(100, 10), (200, 20), (300, -1), (400, -1), (500, -1)]
    assert "global/policy_loss" not in curves
    own = tensorboard_curves(tmp_path / "run/peers/bee/tensorboard")
    assert own["local/SPS"] == [(300, 100), (400, 100), (500, 100)]


def test_tensorboard_that_cannot_write_costs_only_a_warning(reporter, tmp_path, caplog):
    pytest.importorskip("tensorboard")
    with reporter("ant", tensorboard=True, tracker_timeout=0) as report:
        (tmp_path / "run/tensorboard").write_text("a file, where the folder should be")
        report(row(100))
        wait_for(lambda: "tensorboard failed" in caplog.text, "the warning")
        report(row(200))
    assert len((tmp_path / "run/peers/ant/metrics.jsonl").read_text().splitlines()) == 2


def test_tensorboard_without_its_extra_is_refused_at_the_start(reporter, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UserError, match="'tensorboard' extra"), reporter("ant", tensorboard=True):
        pass


def test_an_evaluation_is_logged_at_the_steps_of_its_weights(reporter, tmp_path):
    pytest.importorskip("tensorboard")
    with reporter("ant", wandb=True, tensorboard=True) as report:
        report(*life(0, 300))
        report.evaluated(row(100, eval_return=7))
    with reporter("bee", tensorboard=True) as report:  # which must not hide the steps after 200
        report.evaluated(row(200, leader=False, eval_return=9))
    board = tensorboard_curves(tmp_path / "run/tensorboard")
    assert (board[EVALUATED], len(board[RETURN])) == ([(100, 7), (200, 9)], 3)
    (run,) = wandb_runs(tmp_path / "run")
    assert [(each[STEPS], each[EVALUATED]) for each in run.history if EVALUATED in each] == [
        (100, 7)
    ]


def test_the_next_leader_waits_for_the_last_ones_wandb_client(reporter, tmp_path, caplog):
    def clients():
        return caplog.text.count("Logging to wandb")

    with reporter("bee", wandb=True) as second, reporter("ant", wandb=True) as first:
        first(row(100))
        wait_for(clients, "the first client")
        second(row(200))
        wait_for(lambda: len(list(tmp_path.glob("run/.live/wandb/*.json"))) == 2, "the second")
        time.sleep(0.5)
        assert not (tmp_path / "run/peers/bee/wandb.log").exists(), "its client has started"
        first(row(150))
    histories = [[each[STEPS] for each in run.history] for run in wandb_runs(tmp_path)]
    assert histories == [[100, 150], [200]]
