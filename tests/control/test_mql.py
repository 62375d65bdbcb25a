import json

import numpy as np
import pytest
import torch

from elasticrl import cli
from elasticrl.control.config import AdaptationConfig
from elasticrl.control.episodes import Episode, as_replay, play
from elasticrl.control.mql import Adaptation, read_replays
from elasticrl.control.propensity import Propensity, effective_sample_size
from elasticrl.control.trajectories import plot_trajectories
from elasticrl.run.folder import read_checkpoint
from elasticrl.saved import load_agent
from tests.control.helpers import TINY

BRIEFLY = ("--new-updates", "3", "--old-updates", "3", "--eval-episodes", "2", "--episodes", "2")


@pytest.fixture
def trained(solo):
    solo.train(*TINY, "total_steps=500", "steps_per_update=50", config="mql_goals")
    return solo


def adapt(capsys, *arguments, status=0):
    capsys.readouterr()
    assert cli.main(["adapt", *map(str, arguments), "--json", *BRIEFLY]) == status
    printed = capsys.readouterr()
    return printed.err if status else json.loads(printed.out)


@pytest.mark.parametrize("gap", [0.0, 0.5, 1.0])
def test_propensity_finds_the_density_ratio_of_two_normals(gap):
    """The ratio is exp(gap x - gap^2 / 2), and its effective sample size exp(-gap^2)."""
    generator = torch.Generator().manual_seed(0)
    old = torch.randn(20_000, 2, generator=generator)
    new = torch.randn(5_000, 2, generator=generator) + torch.tensor([gap, 0])
    propensity = Propensity.fit(new, old)
    assert propensity.slope.tolist() == pytest.approx([gap, 0], abs=0.1)
    assert propensity.intercept.item() == pytest.approx(-(gap**2) / 2, abs=0.06)
    ess = effective_sample_size(propensity.log_weights(old))
    assert ess == pytest.approx(np.exp(-(gap**2)), abs=0.07)


def test_sets_that_do_not_overlap_give_old_samples_a_small_finite_weight():
    old = torch.rand(100, 3) * torch.tensor([1, 1, 0])
    weights = Propensity.fit(old + 50, old).log_weights(old).exp()
    assert ((weights > 0) & (weights < 0.05)).all()


def test_the_penalty_holds_the_weights_near_the_trained_ones(trained):
    distances = []
    for cost in (0, 100):
        agent = load_agent(trained.savedir, ["tasks=null", "env.kwargs.angle=270"])
        layout = agent.model.layout
        new = as_replay(play(agent.task.create_env(), agent.player(0), 2, 0), layout)
        old = read_replays(trained.savedir / "replay", layout, 1)
        adaptation = Adaptation(agent.model, new, old, agent.config, 0)
        adaptation.run(AdaptationConfig(new_updates=15, old_updates=5, proximal_cost=cost))
        distances.append(adaptation.squared_distance().item())
    assert new.num_transitions == 40 and adaptation.ess < 0.9
    assert distances[1] < distances[0] / 10


def test_adapt_repeats_and_saves_a_checkpoint_that_plays_as_it_did(trained, capsys, tmp_path):
    output, task = tmp_path / "adapted.tar", ("env.kwargs.angle=270", "--seed", 4)
    report = adapt(capsys, trained.savedir, *task, "--output", output)
    assert report["before"] != report["after"] and 0 < report["ess"] < 1
    assert adapt(capsys, trained.checkpoint, *task) == report
    assert adapt(capsys, output, "--seed", 4, "--before-only")["before"] == report["after"]
    assert read_checkpoint(output)["learner_state"]["progress"] == trained.state()["progress"]

    assert "it exists" in adapt(capsys, trained.savedir, "--output", output, status=2)
    assert "--replay" in adapt(capsys, output, status=2)
    assert "after" in adapt(capsys, output, "--replay", trained.savedir / "replay")


def test_adapt_says_what_a_checkpoint_or_an_environment_lacks(solo, capsys):
    solo.train("total_steps=100")
    assert "no context encoder" in adapt(capsys, solo.savedir, status=2)
    pytest.importorskip("matplotlib")
    plot = ("--before-only", "--plot", "paths.png")
    assert "no position" in adapt(capsys, solo.savedir, *plot, status=2)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_each_episode_is_drawn_where_it_went(tmp_path, dimensions):
    pytest.importorskip("matplotlib")
    path = np.arange(4.0 * dimensions).reshape(4, dimensions)
    episode = Episode([{"reward": np.array(2.5)}], False, list(path), path[-1])
    figure = plot_trajectories({"before": [episode, episode]}, tmp_path / "paths.svg")
    first, _, _goal = figure.axes[0].lines
    drawn = first.get_data_3d() if dimensions == 3 else first.get_data()[-dimensions:]
    np.testing.assert_equal(np.transpose(drawn), path)
    assert first.get_label() == "before: return 2.5"
    assert (tmp_path / "paths.svg").stat().st_size
