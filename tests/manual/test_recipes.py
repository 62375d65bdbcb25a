"""Every shipped recipe has a result, or is marked as too large and is trained by a test."""

import re

import pytest

from elasticrl import cli
from elasticrl.config import shipped_configs
from tests.integration.lab import ROOT

TOO_LARGE = "Needs more than two cores"
#: tests/integration/test_learning_runs.py trains these.
TRAINED_ELSEWHERE = {"nethack", "impala_atari", "ppo_atari"}
#: Smaller batches, with the recipe's own environment, model and losses.
BRIEFLY = {
    "hihack": "actor_batch_size=2 num_actor_batches=1 batch_size=2 virtual_batch_size=2 "
    "micro_batch_size=1 unroll_length=4 ttyrec_batch_size=2 ttyrec_unroll_length=4 ttyrec_cpus=1 "
    "dataset_path=games total_steps=24",
    "drq_dmc": "batch_size=8 virtual_batch_size=8 replay_warmup=20 replay_capacity=1000 "
    "total_steps=32",
}


def results_column():
    page = (ROOT / "docs/recipes.md").read_text()
    return dict(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", page, re.MULTILINE))


def test_every_recipe_is_listed():
    assert results_column().keys() == {path.stem for path in shipped_configs().glob("*.yaml")}


def test_the_recipes_without_a_result_are_those_that_a_test_trains():
    marked = {name for name, result in results_column().items() if result == TOO_LARGE}
    assert marked == BRIEFLY.keys() | TRAINED_ELSEWHERE


def test_the_other_recipes_are_in_the_section_that_they_link_to():
    _, *parts = re.split(r"^#+ (.*)", (ROOT / "docs/results.md").read_text(), flags=re.MULTILINE)
    anchors = (heading.lower().replace(" ", "-") for heading in parts[::2])
    sections = dict(zip(anchors, parts[1::2], strict=True))
    for name, result in results_column().items():
        if result != TOO_LARGE:
            section = sections[re.fullmatch(r"\[.*\]\(results\.md#(.*)\)", result)[1]]
            assert f"`{name}`" in section, name


@pytest.mark.slow
@pytest.mark.parametrize("name", BRIEFLY)
def test_a_large_recipe_makes_updates(solo, name):
    if name == "drq_dmc":
        pytest.importorskip("dm_control")
    else:
        assert cli.main(["dataset", "record", "games", "--episodes=3", "--max-steps=60"]) == 0
    last = solo.train(*BRIEFLY[name].split(), "num_actor_cpus=0", config=name)[-1]
    assert last["model_version"] >= 3
    assert last["global/dropped_non_finite_gradients"] == 0
    assert last["global/supervised_action_loss" if name == "hihack" else "global/critic_loss"] > 0
