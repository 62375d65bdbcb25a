"""Folders as two released commits left them, with what their `eval` and `table` printed.

Each run was evaluated as it trained, and resumed once with another rate.
"""

import json
import shutil
from pathlib import Path

import pytest

import elasticrl
from elasticrl.cli import main
from elasticrl.run.folder import read_checkpoint
from tests.compatibility.stored import STORED

pytestmark = pytest.mark.slow
SETTINGS = {"hidden_size": 4, "seed": 3, "adam_learning_rate": 2e-3, "best_metric": "eval_return"}


@pytest.fixture
def unpack(solo):
    return lambda commit: shutil.copytree(STORED / "whole" / commit, Path("old"), symlinks=True)


@pytest.mark.parametrize(
    ("commit", "steps", "interval", "scores"),
    [("d20d87d", 64_000, 12_000, [67, 106, 162.75]), ("324d65f", 640, 320, [23.75, 27])],
)
def test_a_run_is_read_and_trained_on_and_keeps_its_past(unpack, commit, steps, interval, scores):
    savedir = unpack(commit) / "run"
    before = elasticrl.load_run(savedir)
    assert (
        before.agent.evaluate(4, seed=1, greedy=True)
        == json.loads(Path("old/played.json").read_text())["returns"]
    )
    rows, evaluations = before.metrics, before.evaluations
    assert [row["global/eval_return"] for row in rows if "global/eval_return" in row] == scores
    (scored,) = elasticrl.load_runs(savedir).table()
    assert (scored["steps"], scored["mean"]) == (steps, scores[-1])
    best = read_checkpoint(savedir / "best_checkpoint.tar")["learner_state"]["best"]

    finished = (savedir / "checkpoint.tar").read_bytes()
    settings = SETTINGS | {"savedir": savedir, "eval_interval": interval, "eval_episodes": 4}
    elasticrl.train("debug", total_steps=steps, **settings)
    assert (savedir / "checkpoint.tar").read_bytes() == finished
    after = elasticrl.train("debug", total_steps=steps + 32, **settings)
    # The last row's own weights may have been evaluated since.
    assert after.metrics[: len(rows) - 1] == rows[:-1] and len(after.metrics) == len(rows) + 1
    assert after.evaluations[: len(evaluations)] == evaluations
    record = read_checkpoint(savedir / "best_checkpoint.tar")["learner_state"]["best"]
    assert record["eval_return"] >= best["eval_return"]
    assert not list(savedir.glob("*.abandoned-*"))


def test_a_fork_and_its_parent_make_the_same_table_and_it_goes_on_where_it_is(unpack, capsys):
    unpack("324d65f")
    assert main(["table", "old", "--format", "csv"]) == 0
    assert capsys.readouterr().out.split() == Path("old/table.csv").read_text().split()
    assert main(["fork", "old/run", "old/fork", "total_steps=992"]) == 0
    fork = elasticrl.load_run("old/fork")
    assert [row["steps"] for row in fork.evaluations] == [640, 960, 992]
    assert (fork.parent["steps"], fork.config.entropy_cost) == (640, 0.5)
