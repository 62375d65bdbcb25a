"""What runs keep beside their checkpoints opens in every later release too."""

import json
import os
import shutil
from contextlib import closing

import pytest

import elasticrl
from elasticrl.config import load_config
from elasticrl.config.stored import lease_folder
from elasticrl.errors import UserError
from elasticrl.files import as_path
from elasticrl.nethack.dataset import catalog, index
from elasticrl.reporting.grid import describe_run
from elasticrl.run.backlog import Backlog
from elasticrl.run.best import BEST, BestFiles
from elasticrl.run.config import CheckpointConfig
from elasticrl.run.folder import read_checkpoint
from elasticrl.slurm import crashes
from elasticrl.slurm.code import SUBMITTED_CODE, warn_if_changed
from elasticrl.sweep.plan import read_plan
from elasticrl.sweep.report import SweepReport
from elasticrl.sweep.study import read_trials
from tests.compatibility.stored import STORED
from tests.nethack.dataset.games import assert_made_up_frames, read_game


def test_evaluations_and_a_peers_description():
    run = elasticrl.load_run(STORED / "addons")
    scores = [(64, 37.0), (128, 14.0)]
    assert [(row["steps"], row["mean_return"]) for row in run.evaluations] == scores
    key = "global/eval_return"
    assert [(r["global/env_train_steps"], r[key]) for r in run.metrics if key in r] == scores
    assert describe_run(run.savedir).settings["addons"] == ["rnd", "e3b"]


def test_a_snapshot_that_waits_for_its_evaluation(tmp_path):
    shutil.copytree(STORED / "evaluations", tmp_path / "evaluations")
    shutil.copy(next(STORED.glob("evaluations/*.tar")), tmp_path / "checkpoint.tar")
    backlog = Backlog(tmp_path, CheckpointConfig(eval_interval=64), total_steps=128)
    (waiting,) = backlog.waiting()
    row = read_checkpoint(waiting.path)["learner_state"]["row"]
    assert waiting.steps == row["global/env_train_steps"] == 64


@pytest.mark.parametrize(("score", "kept"), [(16.0, 17.0), (18.0, 18.0)])
def test_a_best_checkpoints_score_is_the_one_to_beat(tmp_path, score, kept):
    path, metric = shutil.copy(STORED / "best" / BEST, tmp_path / BEST), "mean_episode_return"
    best = BestFiles(tmp_path, metric)
    best.write(BEST, best.offer({f"global/{metric}": score}, lambda: read_checkpoint(path))[BEST])
    assert read_checkpoint(path)["learner_state"]["best"] == {metric: kept}


def test_a_fork_goes_on_from_its_config(solo):
    shutil.copytree(STORED / "fork", "fork")
    run = elasticrl.train("fork/config.yaml")
    assert run.config.entropy_cost == 0.5
    assert run.metrics[-1]["global/optimizer_steps"] == 8
    parent = {"run_id": "cb334a720cea9b67", "version": 3, "steps": 96}
    assert run.parent == {"checkpoint": "waiting/checkpoint.tar", **parent}


def test_a_lease_keeps_another_run_out_while_it_is_renewed(tmp_path, monkeypatch):
    (lease,) = shutil.copytree(STORED / "leases", tmp_path / ".live").iterdir()
    config, terms = load_config("debug", None, [f"savedir={tmp_path}"]), lease.read_text()
    renewed = json.loads(terms)["renewed"]
    with monkeypatch.context() as then:
        then.setattr("time.time", lambda: renewed + 1)
        renewal = terms.replace(str(renewed), str(renewed + 1))
        then.setattr("time.sleep", lambda _: lease.write_text(renewal))
        with pytest.raises(UserError, match="the peer peer, of the group 'elasticrl/debug'"):
            lease_folder(config)
    monkeypatch.setattr("time.time", lambda: renewed + 1000)
    with closing(lease_folder(config)):
        assert not lease.exists()


def test_a_datasets_index_spares_reading_its_files(tmp_path, monkeypatch):
    games = shutil.copytree(STORED / "dataset/games", tmp_path / "games")
    for file in games.iterdir():
        os.utime(file, ns=(0, 0))
    shutil.copytree(STORED / "dataset/index", tmp_path / f"index/v1-{index.digest(str(games))}")
    monkeypatch.setattr(index.Index, "_add", lambda *_: pytest.fail("a file was read again"))
    found = catalog.Catalog(games, tmp_path / "index")
    (game,) = found.games(found.ttyrecs)
    assert (game.character, game.score, game.death) == ("mon-hum-neu-mal", 5, "killed by a newt")
    assert game.labels.read()
    assert_made_up_frames(read_game(game), 12)


def test_a_sweeps_journal():
    folder = STORED / "sweep"
    plan = read_plan(folder / "search.yaml")
    report = SweepReport(plan, folder, read_trials(plan, folder))
    assert [each[1:4] for each in report.outcomes] == [("complete", 18.5, 128)] * 2
    assert report.best.values == {"entropy_cost": pytest.approx(0.0275835)}


def test_the_record_of_a_jobs_code(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(SUBMITTED_CODE, str(STORED / "slurm/code-8de72f11.json"))
    for folder in (STORED, tmp_path):
        monkeypatch.chdir(folder)
        warn_if_changed()
    (warning,) = caplog.messages
    assert warning.endswith("sweep/base.yaml.")


def test_a_jobs_earlier_crashes_still_count(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "site")
    (folder := tmp_path / "elasticrl/crashes").mkdir(parents=True)
    shutil.copy(STORED / "slurm/crashes", folder / "site-1234_1")
    assert crashes._count("1234_1", restarts=5) == 3


def test_the_local_folder_of_a_run_that_is_saved_to_a_url(tmp_path):
    (tmp_path / "latest").symlink_to(STORED / "url")
    assert str(as_path(tmp_path / "latest")) == "memory://bucket/run"
