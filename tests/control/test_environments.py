from collections import Counter

import numpy as np
import pytest

from elasticrl.catalog import find_task
from elasticrl.config import load_config
from elasticrl.envs import EnvPool
from elasticrl.errors import UserError

ANGLES = ["angle=0", "angle=45", "angle=90", "angle=135", "angle=180"]


def task(config, *settings):
    return find_task(load_config(config, None, settings))


@pytest.mark.parametrize("rotate", [True, False])
def test_tasks_are_dealt_evenly_and_each_reports_its_own_return(rotate):
    goals = task("mql_goals", f"rotate_tasks={rotate}", "env.max_episode_steps=3")
    rightward = np.tile(np.float32([1, 0]), (10, 1))
    with EnvPool(goals.create_env, 0, 10, 1, seed=3) as pool:
        dealt = pool.call("label")
        for _ in range(4):
            step = pool.step(0, rightward).arrays()
        following = pool.call("label")
    assert Counter(dealt) == dict.fromkeys(ANGLES, 2)
    assert following == [ANGLES[(ANGLES.index(label) + rotate) % 5] for label in dealt]
    for label in ANGLES:
        own = step.episode_return[np.array(dealt) == label]
        assert step.info[f"return/{label}"] == pytest.approx(own.tolist())
    assert min(step.info["return/angle=0"]) > max(step.info["return/angle=180"])


def test_the_reaching_task_draws_its_spots_where_they_are():
    with task("drq_reach").create_env() as env:
        observation, info = env.reset(seed=0)
    for channel, key in enumerate(("position", "goal")):
        row, column = np.unravel_index(observation["pixels"][..., channel].argmax(), (24, 24))
        np.testing.assert_allclose(
            np.array([column, 23 - row]) / 11.5 - 1, info[key] / 1.3, 0, 0.05
        )


@pytest.fixture
def suite():
    pytest.importorskip("dm_control")


@pytest.mark.slow
def test_the_control_suite_renders_headless_in_a_worker(suite):
    cartpole = task("drq_dmc", "env.kwargs.state=true", "env.max_episode_steps=5")
    assert cartpole.observations["pixels"].shape == (84, 84, 3)
    with EnvPool(cartpole.create_env, 1, 2, 1, seed=0) as pool:
        first = pool.step(0).arrays().observation["pixels"].copy()
        for _ in range(5):
            step = pool.step(0, np.float32([[1], [-1]])).arrays()
    assert step.truncated.all() and first.std() > 10
    assert (step.final_observation["pixels"] != first).any((1, 2, 3)).all()
    assert step.final_observation["state"][0, 0] > 0 > step.final_observation["state"][1, 0]


@pytest.mark.slow
def test_repeated_actions_add_up_and_the_suites_time_limit_truncates(suite):
    returns = []
    for repeat, steps in ((1, 1000), (8, 125)):
        kwargs = f"env.kwargs={{pixels:false,state:true,action_repeat:{repeat}}}"
        with task("drq_cartpole_small", kwargs).create_env() as env:
            env.reset(seed=1)
            results = [env.step(np.float32([0.1])) for _ in range(steps)]
        assert [each[2:4] for each in results[-2:]] == [(False, False), (False, True)]
        returns.append(sum(each[1] for each in results))
    assert returns[0] == pytest.approx(returns[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.name=dm_control/walker_stnad", "walker_stand"),
        ("env.kwargs.pixels=false", "nothing to observe"),
        ("env.kwargs.sizes=3", "Did you mean 'size'"),
        ("env.kwargs.camera=9", "camera"),
        ("env.kwargs.size=5000", "size"),
    ],
)
def test_mistakes_about_the_suite_are_named(suite, setting, message):
    with pytest.raises(UserError, match=message):
        task("drq_dmc", setting)
