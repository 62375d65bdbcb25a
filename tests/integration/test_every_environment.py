"""Every environment that Gymnasium itself registers trains, if its packages are installed."""

import math

import gymnasium
import pytest

from elasticrl.saved import load_agent

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
IDS = [
    name
    for name, spec in gymnasium.registry.items()
    if str(spec.entry_point).startswith("gymnasium.envs.")
]


@pytest.mark.parametrize("name", IDS)
def test_it_takes_a_few_updates_and_is_scored(solo, name):
    try:
        gymnasium.make(name).close()
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        pytest.skip(f"{name} does not install here: {error}")
    rows = solo.train(f"env.name={name}", "total_steps=96", "env.max_episode_steps=10")
    assert rows[-1]["global/optimizer_steps"] == 3
    assert rows[-1]["global/interrupted_episodes"] == 0
    assert math.isfinite(rows[-1]["global/total_loss"])
    assert all(map(math.isfinite, load_agent(solo.checkpoint).evaluate(2)))
