import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from elasticrl.envs import EnvPool
from elasticrl.envs.config import EnvConfig
from elasticrl.envs.factory import gymnasium_factory, probe
from elasticrl.errors import UserError
from tests.envs import toys
from tests.envs.helpers import rollout


def first_episode_length(config, processes=0):
    create_env = pickle.loads(pickle.dumps(gymnasium_factory(config)))
    results = rollout(EnvPool(create_env, processes, 1, 1, vectorized=config.vectorized), 12)
    return next(result["episode_length"][0] for result in results if result["truncated"][0])


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_time_limit_is_the_environments_own_unless_it_is_set(vectorized):
    toy = {"name": "tests.envs.toys:ToyCounter", "kwargs": {"length": 99}, "vectorized": vectorized}
    assert first_episode_length(EnvConfig(**toy)) == 7
    assert first_episode_length(EnvConfig(**toy, max_episode_steps=10)) == 10
    cartpole = EnvConfig("CartPole-v1", max_episode_steps=3, vectorized=vectorized)
    assert first_episode_length(cartpole) == 3
    assert gymnasium.spec("CartPole-v1").max_episode_steps == 500


def test_workers_build_an_id_that_only_the_parent_registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", toys.endless, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert first_episode_length(EnvConfig("Local-v0"), processes=1) == 2


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_describe_gives_one_environments_spaces(name, vectorized):
    env = gymnasium.make(name)
    create_env = gymnasium_factory(EnvConfig(name, vectorized=vectorized))
    expected = spaces.Dict(state=env.observation_space), env.action_space
    found = probe(create_env, vectorized)
    assert (found.observation, found.action) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig("Cartpole-v1"), "Did you mean 'CartPole-v1'"),
        (EnvConfig("CartPole-v9"), "no environment 'CartPole-v9'"),
        (EnvConfig("not an id!"), "no environment 'not an id!'"),
        (EnvConfig("absent_module:Toy-v0"), "module 'absent_module'"),
        (EnvConfig("Pendulum-v1", {"gg": 1}), r"no setting env.kwargs.gg\. Did you mean 'g'"),
        (EnvConfig("CartPole-v1", {"x": 1}, vectorized=True), "It takes: .*sutton_barto_reward"),
        (EnvConfig("FrozenLake-v1", {"map_name": "5x5"}), "env.kwargs .*KeyError"),
    ],
)
def test_bad_settings_get_one_line(config, message):
    with pytest.raises(UserError, match=message) as raised:
        probe(gymnasium_factory(config), config.vectorized)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toys.Fixed(actions=spaces.Tuple([spaces.Text(3)])), r"action space is or holds Text"),
        (toys.Fixed((1, 2), spaces.Sequence(spaces.Discrete(3))), "'state' is a Sequence space"),
        (toys.Fixed({"inner": {"x": None}}), "'inner/x' is a NoneType"),
        (toys.Fixed({"a": {"b": 1}, "a/b": 2}), "Two parts of the observation are called 'a/b'"),
        (toys.OldGym(), "no action_space"),
    ],
)
def test_unsupported_spaces_are_refused_by_name_and_the_environment_closed(env, message):
    closed = []
    env.close = lambda: closed.append(True)
    with pytest.raises(UserError, match=message):
        probe(lambda: env)
    assert closed == [True]


@pytest.mark.parametrize("bad", [{"name": ""}, {"max_episode_steps": 0}, {"step_timeout": np.nan}])
def test_impossible_settings_are_named(bad):
    EnvConfig().check()
    with pytest.raises(UserError, match=f"env.{next(iter(bad))}"):
        EnvConfig(**bad).check()
