import shlex
from pathlib import Path

import pytest

from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.sweep.plan import read_plan
from elasticrl.sweep.report import Outcome, SweepReport
from elasticrl.sweep.space import Choices, Range
from tests.integration.lab import ROOT

VARIED = "space: {seed: [1, 2]}\n"


def plan_from(folder, text, *overrides):
    (file := folder / "search.yaml").write_text(f"config_name: debug\n{text}")
    return read_plan(file, overrides)


def test_the_example_is_sound():
    plan = read_plan(ROOT / "examples/sweep_cartpole.yaml", trials=3, parallel=None)
    assert (plan.sweep.trials, plan.sweep.parallel) == (3, 2)
    assert plan.config(plan.start).adam_learning_rate == 1e-5


def test_a_range_has_its_keys_type(tmp_path):
    plan = plan_from(
        tmp_path,
        """
space:
  discounting: {low: 0, high: 1}
  total_steps: {low: 1e3, high: 1e5, log: true}
  env: {kwargs: {size: {low: 2, high: 8, step: 2}, wind: {low: 0, high: 0.5}}}
  reward_clip: [null, 1]
""",
    )
    assert repr(plan.space) == repr(
        {
            "discounting": Range(0.0, 1.0),
            "total_steps": Range(1000, 100_000, log=True),
            "env.kwargs.size": Range(2, 8, step=2),
            "env.kwargs.wind": Range(0.0, 0.5),
            "reward_clip": Choices([None, 1]),
        }
    )
    assert plan.most_steps == 100_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to vary"),
        ("space: [", "Cannot read"),
        (VARIED + "trails: 3", "Did you mean 'trials'"),
        (VARIED + "parallel: 0", "parallel must be above 0"),
        (VARIED + "direction: up", "maximize or minimize"),
        (VARIED + "settings: {seed: 3}", "both fixed and in the space"),
        (VARIED + "settings: {savedir: here}", "sets savedir for each trial"),
        (VARIED + "settings: {batch_size: -1}", "batch_size must be above 0"),
        (VARIED + "start: {seed: 3}", "start.seed is 3, which is not in the space"),
        ("space: {entropy_cots: [1]}", "Did you mean 'entropy_cost'"),
        ("space: {seed: 4}", "list of choices"),
        ("space: {seed: [1, two]}", "seed must be a whole number"),
        ("space: {seed: [[1]]}", "must be numbers, text"),
        ("space: {seed: {low: 1, high: 2.5}}", "whole number"),
        ("space: {seed: {low: 1, high: x}}", "are numbers"),
        ("space: {seed: {low: 2, high: 1}}", "must be below high"),
        ("space: {seed: {low: 0, high: 9, log: true}}", "low above 0"),
        ("space: {seed: {low: 0, high: 9, step: 2}}", "exactly to high"),
        ("space: {seed: {low: 0, high: 9, stpe: 3}}", "Did you mean 'step'"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as raised:
        plan_from(tmp_path, text)
    assert "search.yaml" in str(raised.value)
    assert "\n" not in str(raised.value)


def test_the_printed_command_gives_back_every_value(tmp_path):
    (configs := tmp_path / "my configs").mkdir()
    (configs / "debug.yaml").write_text("env: {name: Acrobot-v1}\n")
    text = VARIED + "config_path: my configs\nsettings: {env.kwargs.grid: [1, {a: 'b c'}]}"
    plan = plan_from(tmp_path, text, "entity=it's $HOME")
    awkward = ["a, b; `c`", 'it\'s "so"', "null", "1e3", "", "é\\", True, None, 1 / 3e5]
    values = {f"env.kwargs.k{index}": value for index, value in enumerate(awkward)}
    best = Outcome(4, "complete", 1, 1, 1, values, None, "")

    words = shlex.split(SweepReport(plan, Path("my sweep"), []).command(best))
    assert words[:4] == ["elasticrl", "train", f"--config-path={configs}", "--config-name=debug"]
    config = load_config("debug", str(configs), words[4:])
    assert list(config.env.kwargs.values()) == [[1, {"a": "b c"}], *awkward]
    assert (config.entity, config.group) == ("it's $HOME", "my sweep-best-4")
