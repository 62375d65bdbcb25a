"""Against the real package."""

import numpy as np
import pytest

from elasticrl.catalog import find_task
from elasticrl.config import load_config
from elasticrl.envs import EnvPool
from elasticrl.envs.pool.builder import Recipe
from elasticrl.errors import UserError
from elasticrl.saved import load_agent
from elasticrl.sharing.filming import film

envpool = pytest.importorskip("envpool")


def task_of(*settings):
    return find_task(load_config("debug", None, settings))


@pytest.mark.parametrize("processes", [0, 2])
def test_ends_and_time_limits_match_envpool_stepped_by_hand(processes):
    task = task_of("env.name=envpool/CartPole-v1", "env.max_episode_steps=15")
    plan = np.random.default_rng(0).integers(2, size=(80, 4))
    with EnvPool(task.create_env, processes, 4, 1, seed=1, vectorized=True) as pool:
        steps = [pool.step(0, action).arrays().map(np.copy) for action in (None, *plan)]
    base, ends = Recipe(task.create_env, 4, (1,)).derive_seed(0, 0, 0), set()
    for row in range(4):
        env, length = envpool.make_gymnasium("CartPole-v1", seed=base + row), 0
        assert np.array_equal(env.reset()[0][0], steps[0].observation["state"][row])
        for action, step in zip(plan, steps[1:], strict=True):
            (seen,), (reward,), (terminated,), *_ = env.step(action[[row]])
            truncated = (length := length + 1) == 15 and not terminated
            assert (step.reward[row], step.truncated[row]) == (reward, truncated)
            assert step.done[row] == (terminated or truncated)
            ends.add((terminated, truncated))
            if truncated:
                assert np.array_equal(step.final_observation["state"][row], seen)
            if step.done[row]:
                (seen,), length = env.reset()[0], 0
            assert np.array_equal(step.observation["state"][row], seen)
    assert ends == {(False, False), (True, False), (False, True)}


@pytest.mark.parametrize("name", ["Pong-v5", "CartpoleBalance-v1", "MiniGrid-Empty-5x5-v0"])
@pytest.mark.slow
def test_it_trains_and_is_scored(solo, name):
    solo.train(f"env.name=envpool:{name}", "env.max_episode_steps=10", "total_steps=96")
    assert max(each["length"] for each in load_agent(solo.checkpoint).play(3).records) == 10


def test_a_film_shows_the_game_that_is_scored(solo, tmp_path):
    solo.train("env.name=envpool/CartPole-v1", "total_steps=32")
    agent = load_agent(solo.checkpoint)
    assert film(agent, tmp_path / "pole.gif", seed=3).returns == agent.evaluate(1, seed=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.name=envpool/Pong-v4", "Did you mean 'Pong-v5'"),
        ("env.name=envpool/Pong-v5 env.kwargs.stack=2", "Did you mean 'stack_num'"),
        ("env.name=envpool/Pong-v5 env.kwargs.stack_num=many", "cannot build Pong-v5"),
        ("env.name=envpool/Pong-v5 env.kwargs.seed=2", "set by the environment pool"),
        ("env.name=envpool/TicTacToe-v1", "several players"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        task_of(*settings.split())
