"""From a folder of runs to a figure and a table."""

import csv
import io
import itertools
import json
import signal
import statistics

import numpy as np
import pandas
import pytest
from scipy.stats import trim_mean

import elasticrl
from elasticrl.cli import main
from elasticrl.reporting import lives
from elasticrl.reporting.history import Curves, read_history
from elasticrl.reporting.plots import plot_runs
from elasticrl.reporting.sink import STEPS
from elasticrl.run.folder import read_checkpoint
from tests.cli.test_plot import legend_of
from tests.integration.lab import wait_for
from tests.reporting.rows import FLAGS, life, row, write_run

RETURN = "global/mean_episode_return"


def made_up(folder, name, score, steps=1000, **settings):
    """Its return is 0, and `score` over the last fifth."""
    rows = life(0, steps - 200, mean_episode_return=0) + [
        row(each, mean_episode_return=score) for each in (steps - 100, steps)
    ]
    write_run(folder / name, ant=rows)
    flags = FLAGS | {"total_steps": 1000, "group": name, "savedir": name} | settings
    (folder / name / "peers/ant/meta.json").write_text(json.dumps({"flags": flags}))


def table(capsys, *arguments):
    assert main(["table", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def records(capsys, *arguments):
    return list(csv.DictReader(io.StringIO(table(capsys, *arguments, "--format", "csv"))))


def exact_interval(scores, statistic):
    """Over every resample that there is."""
    every = [statistic(each) for each in itertools.product(scores, repeat=len(scores))]
    return np.percentile(every, [2.5, 97.5])


@pytest.fixture
def grid(tmp_path):
    for seed, score in enumerate([1, 2, 4, 8, 100]):
        made_up(tmp_path, f"a{seed}", score, seed=seed, rate=0.01)
    for seed, score in enumerate([10, 20]):
        made_up(tmp_path, f"deeper/b{seed}", score, seed=seed, rate=0.002)
    return tmp_path


def test_the_table_has_each_groups_mean_and_interquartile_mean(grid, capsys):
    few, many = records(capsys, grid)
    assert [few[key] for key in ("rate", "runs", "mean", "iqm")] == ["0.002", "2", "15.0", ""]
    scores = [1, 2, 4, 8, 100]
    for name, statistic in ("mean", np.mean), ("iqm", lambda each: trim_mean(each, 0.25)):
        assert float(many[name]) == pytest.approx(statistic(scores))
        interval = [float(many[f"{name}_{end}"]) for end in ("low", "high")]
        assert interval == pytest.approx(exact_interval(scores, statistic), rel=0.1)
    assert "15 (10 to 20)" in table(capsys, grid)
    assert float(records(capsys, grid, "--last", "0.25")[0]["mean"]) == pytest.approx(12)
    assert [each["runs"] for each in records(capsys, grid, "--by", "seed")] == list("22111")


def test_the_figure_has_each_groups_mean_and_band(grid):
    for given in ([grid], [*grid.glob("a*"), *grid.glob("deeper/*")]):
        figure = plot_runs(given, throughput=False)
        assert legend_of(figure) == ["rate=0.002", "rate=0.01"]
        *seeds, mean = figure.axes[0].lines[:3]
        assert sorted(each.get_ydata()[-1] for each in seeds) == [10, 20]
        assert mean.get_xydata()[-3:].tolist() == [[800, 0], [900, 15], [1000, 15]]
        corners = figure.axes[0].collections[0].get_paths()[0].vertices
        assert set(corners[corners[:, 0] == 1000, 1]) == {10, 20}


def test_what_weakens_a_figure_is_said(grid, capsys, caplog):
    made_up(grid, "short", 0, steps=500, seed=2, rate=0.002)
    made_up(grid, "empty", 0, seed=3, rate=0.002)
    write_run(grid / "empty", ant=[])
    made_up(grid, "coarse", 0, seed=0, rate=0.01)
    write_run(grid / "coarse", ant=[row(1000)])
    assert records(capsys, grid)[0]["mean"] == "15.0"
    for part in ("short is unfinished", "empty is left out", "back to 0 of 1,000", "seed=0 more"):
        assert part in caplog.text
    assert plot_runs([grid], throughput=False).axes[0].lines[3].get_xdata()[-1] == 500


def test_names_stay_text(tmp_path, capsys):
    for index, name in enumerate(["=1+1", "a|b*<i>\n", "1.10", 1.1]):
        made_up(tmp_path, str(index), -1, env={"kwargs": {"level": name}})
    cells = [each["env.kwargs.level"] for each in records(capsys, tmp_path)]
    assert sorted(cells) == ["'=1+1", "1.1", "1.10", "a|b*<i>\\n"]
    assert records(capsys, tmp_path)[0]["mean"] == "-1.0"
    assert r"| a\|b\*\<i\>\\n | 1 |" in table(capsys, tmp_path, "--format", "markdown")
    assert len(table(capsys, tmp_path).splitlines()) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no run in or below absent"),
        (["--by", "rat"], "Did you mean 'rate'?"),
        (["--metric", "policy_los"], "Did you mean 'policy_loss'?"),
        (["--last", "10"], "at most 1"),
    ],
)
def test_bad_input_gets_one_line(grid, capsys, arguments, message):
    assert main(["table", str(grid), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_columns_equal_the_rows_wherever_a_chunk_ends(tmp_path, monkeypatch):
    rows = life(0, 900, depth=None) + life(400, 1500, delay=60, depth=3)
    write_run(tmp_path, ant=rows, bee=life(1000, 2000, delay=60, depth="deep"))
    whole = read_history(tmp_path).rows
    monkeypatch.setattr(lives, "_BYTES_AT_ONCE", 9000)
    curves = Curves(tmp_path, ["global/depth", RETURN])
    assert curves.steps.tolist() == list(range(100, 2001, 100))
    for key in ("global/depth", RETURN, "time"):
        np.testing.assert_equal(curves.column(key), [each.get(key, np.nan) for each in whole])


def test_a_long_curve_keeps_its_extremes(tmp_path):
    rows = [{"time": n, STEPS: n, RETURN: 99 if n == 4321 else 1} for n in range(9000)]
    raw, smooth = plot_runs([write_run(tmp_path, ant=rows)], throughput=False).axes[0].lines
    assert len(raw.get_xdata()) <= 3000
    assert [4321, 99] in raw.get_xydata().tolist()
    assert smooth.get_ydata().mean() == pytest.approx(1 + 98 / 9000)


def test_scores_that_the_first_release_logged_late_are_put_at_their_steps(tmp_path):
    write_run(tmp_path, ant=[row(100), row(200), row(300, eval_return=7)])
    (tmp_path / "peers/ant/evaluations.jsonl").write_text('{"steps": 150, "mean_return": 7}\n')
    scores = {each[STEPS]: each.get("global/eval_return") for each in read_history(tmp_path).rows}
    assert scores == {100: None, 150: 7, 200: None, 300: None}


@pytest.mark.slow
def test_a_real_grid_with_a_job_that_is_killed_and_resumed(lab, capsys):
    command = ("train", "-m", "-cn", "debug", f"savedir={lab.savedir}", "seed=1,2")
    command += ("adam_learning_rate=1e-3,1e-2", "env.name=tests.toys:Drowsy-v0", "total_steps=2048")
    command += ("eval_interval=512", "eval_episodes=4", "log_interval_steps=128", "log_interval=99")
    first = lab.start("grid", "-m", "elasticrl", *command)
    victim = lab.savedir / "seed=1,adam_learning_rate=1e-2"
    wait_for(lambda: list(victim.glob("evaluations/*.tar")), "the second job to train")
    first.send(signal.SIGKILL)
    first.popen.wait()
    assert "Resumed" in lab.cli(*command)
    assert (lab.savedir / "multirun" / victim.name).is_dir()

    curves = {}
    for rate, seed in itertools.product(("1e-3", "1e-2"), "12"):
        folder = lab.savedir / f"seed={seed},adam_learning_rate={rate}"
        files = folder.glob("peers/*/evaluations.jsonl")
        played = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        played.sort(key=lambda each: each["steps"])
        assert [each["steps"] for each in played] == [512, 1024, 1536, 2048]
        curves.setdefault(float(rate), []).append([each["mean_return"] for each in played])
        again = elasticrl.load_run(folder).agent.evaluate(4, seed=played[-1]["seed"])
        assert statistics.fmean(again) == played[-1]["mean_return"]
        assert read_checkpoint(folder)["learner_state"]["progress"]["steps"] == 2048

    figure = plot_runs([lab.savedir], metrics=["eval_return"], throughput=False)
    assert legend_of(figure) == ["adam_learning_rate=0.001", "adam_learning_rate=0.01"]
    runs = elasticrl.load_runs(lab.savedir)
    by_pandas = pandas.DataFrame(runs.evaluations).groupby(["adam_learning_rate", "steps"])
    lines = figure.axes[0].lines[2::3]
    for line, record, (rate, seeds) in zip(
        lines, records(capsys, lab.savedir), curves.items(), strict=True
    ):
        means, finals = np.mean(seeds, 0).tolist(), sorted(each[-1] for each in seeds)
        assert line.get_ydata().tolist() == by_pandas.mean_return.mean()[rate].tolist() == means
        figures = [float(record[key]) for key in ("mean", "mean_low", "mean_high")]
        assert figures == [means[-1], *finals]
    assert [each["mean"] for each in runs.table()] == [line.get_ydata()[-1] for line in lines]
    logged = pandas.DataFrame(runs.metrics).groupby(["adam_learning_rate", "seed"])[STEPS]
    assert logged.apply(set).tolist() == [set(range(128, 2049, 128))] * 4


def test_a_run_whose_last_evaluation_is_missing_is_unfinished(tmp_path, capsys, caplog):
    for seed, steps in enumerate([1000, 900]):
        made_up(tmp_path, str(seed), 0, seed=seed)
        score = json.dumps({"steps": steps, "mean_return": steps})
        (tmp_path / f"{seed}/peers/ant/evaluations.jsonl").write_text(score)
    assert records(capsys, tmp_path, "--metric", "eval_return")[0]["mean"] == "1000.0"
    assert "is unfinished, at 900 steps" in caplog.text
