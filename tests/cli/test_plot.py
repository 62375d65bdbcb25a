import sys

import pytest

from elasticrl.cli import main
from elasticrl.reporting.plots import plot_runs
from elasticrl.reporting.traces import MOST_POINTS
from tests.reporting.rows import life, write_run

pytest.importorskip("matplotlib")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extra = {"env/depth": 3}
    return write_run(tmp_path / "a/trial", ant=life(0, 400, **extra), bee=life(200, 800, peers=2))


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_it_writes_an_image_by_default(run, tmp_path, capsys):
    assert main(["plot", str(run)]) == 0
    assert capsys.readouterr().out == "Wrote plot.png\n"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_options_reach_the_image_and_names_stay_text(run, tmp_path):
    options = ["--metric", "depth", "--baseline", "human=5", "--baseline=-1", "--x", "time"]
    names = ["--label", r"_$\bad$", "--title", "Trial\x07"]
    assert main(["plot", str(run), *options, *names, "--no-throughput", "-o", "new/a.svg"]) == 0
    image = (tmp_path / "new/a.svg").read_text()
    for text in ("env/depth", "human", "baseline -1", "seconds", r"_$\bad$", r"Trial\x07"):
        assert f"<!-- {text} -->" in image
    assert "steps per second" not in image


def test_the_panels_hold_the_merged_curve_and_the_changes_of_members(run):
    figure = plot_runs([run], baselines={"human": 50})
    (curve, baseline), (rate, joins, departures), (peers,) = (each.lines for each in figure.axes)
    assert curve.get_xydata().tolist() == [[steps, steps / 10] for steps in range(100, 801, 100)]
    assert set(baseline.get_ydata()) == {50}
    assert set(rate.get_ydata()) == {100}
    assert (list(joins.get_xdata()), list(departures.get_xdata())) == ([200], [400])
    assert list(peers.get_ydata()) == [1] * 4 + [2] * 4
    assert legend_of(figure) == ["trial", "human", "peer joined", "peer left"]


def test_several_runs_are_compared(run, tmp_path):
    long = write_run(tmp_path / "b/trial", ant=life(0, 90_000))
    figure = plot_runs([run, long], x="time", throughput=False)
    assert legend_of(figure) == ["a/trial", "b/trial"]
    short, raw, smooth = figure.axes[0].lines
    assert short.get_color() != raw.get_color() == smooth.get_color()
    assert (len(raw.get_xdata()), len(smooth.get_xdata())) == (900, MOST_POINTS)
    assert (figure.axes[0].get_xlabel(), raw.get_xdata()[-1]) == ("minutes", 15)
    seeds = plot_runs([run, long], labels=["APPO", "APPO"], throughput=False)
    assert legend_of(seeds) == ["APPO"]


def test_a_run_without_episodes_draws_what_it_has(tmp_path):
    run = write_run(tmp_path, ant=life(0, 100, mean_episode_return=None, action_accuracy=0.5))
    assert plot_runs([run]).axes[0].get_ylabel() == "action accuracy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        (["--metric", "mean_episode_retrun"], "Did you mean 'mean_episode_return'?"),
        (["--baseline", "nan"], "neither a number"),
        (["--label", "a", "--label", "b"], "one label for each run"),
        (["--output", "plot.doc"], "Use .png"),
        (["--output", "a/trial/peers/ant/metrics.jsonl/plot.png"], "Cannot write"),
    ],
)
def test_bad_input_gets_one_line(run, capsys, arguments, message):
    assert main(["plot", str(run), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_extra_is_named_when_it_is_missing(run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["plot", str(run)]) == 2
    assert "'plot' extra" in capsys.readouterr().err
