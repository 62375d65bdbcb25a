"""A folder may be copied, moved or rolled back. Scores and files follow its checkpoint."""

import json
import shutil
from pathlib import Path

import pytest

import elasticrl
from elasticrl.run.folder import read_checkpoint
from tests.run.oracle import saved_in
from tests.run.toys import RESTLESS

HISTORY = ("checkpoint_interval=1e-9", "checkpoint_history_interval=1e-9")


@pytest.fixture
def keep(train, cli):
    train("parent", 64)
    cli("fork", "parent", "keep", "total_steps=128")
    return Path("keep/checkpoint.tar").read_bytes()


@pytest.mark.parametrize(
    "command", ["fork parent scratch", "train --config-name scratch/config.yaml"]
)
@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_fork_is_that_run_where_it_now_is(cli, keep, carry, command):
    run_id = saved_in("keep/checkpoint.tar").run_id
    carry("keep", "scratch")
    cli(*command.split(), "adam_learning_rate=1", "total_steps=160")
    after = saved_in("scratch/checkpoint.tar")
    assert (after.run_id, after.steps) == (run_id, 160)
    if carry is shutil.move:
        assert not Path("keep").exists()
    else:
        assert Path("keep/checkpoint.tar").read_bytes() == keep


def test_a_fork_knows_its_parent_after_that_has_moved(cli, keep, train):
    shutil.move("parent", "moved")
    assert "goes on" in cli("fork", "moved", "keep")
    train("parent", 64)
    assert "another run" in cli("fork", "parent", "keep", status=2)


def test_a_copy_is_no_second_seed(train):
    train("grid/one", 64, "seed=1")
    train("grid/two", 64, "seed=2")
    shutil.copytree("grid/one", "grid/backup")
    assert [row["runs"] for row in elasticrl.load_runs("grid").table("total_loss")] == [2]
    for name in ("one", "two", "backup"):
        train(f"grid/{name}", 96)
    assert [row["runs"] for row in elasticrl.load_runs("grid").table("total_loss")] == [2]


@pytest.mark.slow
def test_after_a_rollback_all_belongs_to_the_line_that_lives(train, cli):
    settings = (RESTLESS, "seed=1", "eval_interval=1600", "eval_episodes=20")
    settings += ("best_metric=eval_return", "checkpoint_history_keep=2")
    train("run", 32, RESTLESS, "seed=1")
    shutil.copy("run/checkpoint.tar", "first.tar")
    train("run", 3200, *settings, *HISTORY, "adam_learning_rate=0.02")
    assert elasticrl.load_run("run").evaluations[-1]["mean_return"] > 4.5
    old = {path.name: saved_in(path) for path in Path("run").glob("*.tar")}

    shutil.copy("first.tar", "run/checkpoint.tar")
    assert not elasticrl.load_run("run").evaluations
    train("run", 1600, *settings, *HISTORY, "adam_learning_rate=1e-9")
    (record,) = elasticrl.load_run("run").evaluations
    played = cli("eval", "run", "--json", "-n", 20, "--seed", record["seed"])
    (row,) = elasticrl.load_runs("run").table()
    assert row["mean"] == json.loads(played.partition("\n")[0])["mean_return"] < 4
    best = read_checkpoint("run/best_checkpoint.tar")["learner_state"]["best"]
    assert best == {"eval_return": row["mean"]}
    history = [saved_in(path).steps for path in Path("run").glob("checkpoint_v*.tar")]
    assert len(history) == 2 and max(history) == 1600
    assert old["best_checkpoint.tar"] in map(saved_in, Path("run").glob("*.abandoned-*"))


def test_the_curve_of_a_run_that_was_rolled_back_ends_at_its_checkpoint(train):
    train("run", 64, "log_interval_steps=32")
    shutil.copy("run/checkpoint.tar", "early.tar")
    train("run", 256, "log_interval_steps=32")
    shutil.copy("early.tar", "run/checkpoint.tar")
    assert elasticrl.load_runs("run").table("total_loss")[0]["steps"] == 64


def test_a_record_is_compared_only_with_its_like(train):
    settings = (RESTLESS, "log_interval_steps=32")
    train("run", 128, *settings, "env.kwargs.pay=100")
    train("run", 256, *settings, "env.kwargs.pay=1")
    best = read_checkpoint("run/best_checkpoint.tar")
    assert best["flags"]["env"]["kwargs"] == {"pay": 1}
    assert best["learner_state"]["best"]["mean_episode_return"] <= 5
    (earlier,) = Path("run").glob("best_checkpoint.tar.abandoned-*")
    assert read_checkpoint(earlier)["flags"]["env"]["kwargs"] == {"pay": 100}


def test_without_checkpoint_tar_all_commands_take_the_same_file(train, cli):
    train("run", 64, *HISTORY)
    last = saved_in("run/checkpoint.tar")
    Path("run/checkpoint.tar").unlink()
    cli("eval", "run", "-n", 1)
    assert saved_in(read_checkpoint("run")["path"]) == last
    assert "already finished" in train("run", 64)
    assert saved_in("run/checkpoint.tar") == last


def test_a_file_url_is_a_folder(train, cli, tmp_path):
    train(f"file://{tmp_path}/run", 64)
    assert saved_in("run/checkpoint.tar").steps == 64
    cli("eval", f"file://{tmp_path}/run", "-n", 1)


def test_a_store_that_cannot_serve_is_refused_by_name(train):
    assert "sftp" in train("sftp://127.0.0.1:9/run", 64, status=2)
