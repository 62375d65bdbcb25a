"""What an environment gives arrives whole, or is an error that names it."""

import collections
import decimal
import random
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from elasticrl.envs import EnvPool
from elasticrl.errors import RunError, UserError
from tests import puzzles
from tests.envs import toys
from tests.envs.helpers import actions

BYTES = spaces.Box(0, 255, (2,), np.uint8)


class Changing(toys.Fixed):
    def __init__(self, first, later, space):
        super().__init__({"eye": first}, space and spaces.Dict(eye=space))
        self.later = {"eye": later}

    def step(self, action):
        return self.later, 0.0, False, False, {}


def second_step(first, later, space, processes=0):
    with EnvPool(lambda: Changing(first, later, space), processes, 1, 1) as pool:
        pool.step(0).arrays()
        return pool.step(0, actions(0)).arrays()


@pytest.mark.parametrize(
    ("first", "later", "space"),
    [
        ([1, 2], np.array([300, -1]), BYTES),
        ([300, 2], [1, 2], BYTES),
        ([1, 2], [0.25, 0.75], None),
        ([1, 2], [np.nan, 1], BYTES),
        (1, 1.5, spaces.Discrete(3)),
        ([True, False], [2, 0], None),
        (np.float32([1]), np.array([1e39]), None),
        (np.float16([1]), np.array([70000]), None),
        ("go", "word " * 65, None),
    ],
)
def test_a_value_that_its_buffer_would_change_is_an_error(first, later, space):
    with pytest.raises(UserError, match="observation 'eye' has"):
        second_step(first, later, space)


def test_a_worker_reports_it_too():
    with pytest.raises(UserError, match=r"Environment 0: .*'eye' has the value 300, .* uint8"):
        second_step([1, 2], [300, 1], BYTES, processes=1)


@pytest.mark.parametrize("later", [np.uint8([7]), 7, None, [[1], [2, 3]], np.uint8([[1, 2]] * 2)])
def test_another_shape_is_never_spread_over_the_slots(later, caplog):
    result = second_step([1, 2], later, BYTES)
    assert result.interrupted.all() and result.observation["eye"].tolist() == [[1, 2]]
    assert "Environment 0 raised ValueError: The observation 'eye'" in caplog.text


@pytest.mark.parametrize("later", [[255, 0], np.array([[255.0, 0.0]]), torch.tensor([255, 0])])
def test_a_value_that_fits_may_come_in_any_form(later):
    result = second_step([1, 2], later, BYTES)
    assert not result.done.any() and result.observation["eye"].tolist() == [[255, 0]]


def test_a_vector_environments_values_are_checked_too():
    class Wide(SyncVectorEnv):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return observations + np.int64(300), *rest

    def create_env(size):
        return Wide([lambda: toys.Fixed(np.uint8([1, 2]), BYTES, info={})] * size)

    with EnvPool(create_env, 0, 2, 1, vectorized=True) as pool:
        pool.step(0).arrays()
        with pytest.raises(UserError, match="'state' has the value 301"):
            pool.step(0, actions(0, 0))


@pytest.mark.parametrize(
    "pair",
    [
        lambda seen: (seen, collections.defaultdict(float)),
        lambda seen: (seen, types.MappingProxyType({})),
        lambda seen: [seen, {}],
        lambda seen: (seen, None),
    ],
)
def test_what_reset_returns_is_judged_by_its_behaviour(pair):
    class Env(toys.Fixed):
        def reset(self, *, seed=None, options=None):
            return pair(np.float32([3, 4]))

    with EnvPool(Env, 0, 1, 1) as pool:
        assert pool.step(0).arrays().observation["state"].tolist() == [[3, 4]]


def test_info_takes_numbers_of_any_library():
    info = {"a": torch.tensor([0.5]), "b": decimal.Decimal("1.5"), "c": np.True_}
    with EnvPool(lambda: toys.Fixed(info=info), 0, 1, 1) as pool:
        pool.step(0).arrays()
        assert pool.step(0, actions(0)).arrays().info == {"a": [0.5], "b": [1.5], "c": [1.0]}


@pytest.mark.parametrize("values", [(1, 0.5, 1), (True, 3, 0.25), (np.int8(1), 300, "text")])
def test_a_vector_environments_info_does_not_take_its_first_values_type(values):
    def create_env(size):
        return SyncVectorEnv(
            [lambda v=v: toys.Fixed(np.uint8([1, 2]), BYTES, info={"x": {"y": v}}) for v in values]
        )

    with EnvPool(create_env, 0, 3, 1, vectorized=True) as pool:
        pool.step(0).arrays()
        endings = pool.step(0, actions(0, 0, 0)).arrays().final_info
    assert tuple(endings[row]["x/y"] for row in range(3)) == values


def sides(source, processes, seed):
    with EnvPool(lambda: puzzles.Careless(source), processes, 4, 1, seed=seed) as pool:
        steps = (pool.step(0, actions(0, 0, 0, 0)).arrays() for _ in range(8))
        return [step.observation["state"].tolist() for step in steps]


@pytest.mark.parametrize(
    ("source", "processes"), [("random", 0), ("numpy", 0), ("space", 0), ("torch", 1)]
)
def test_the_seed_reaches_generators_that_are_not_handed_over(source, processes):
    first = sides(source, processes, seed=1)
    random.random(), np.random.random()
    assert first == sides(source, processes, seed=1)
    assert processes or first != sides(source, processes, seed=2)


def test_the_callers_own_generators_go_on_afterwards():
    draws = set()
    for _ in range(2):
        sides("random", 0, seed=1)
        draws |= {random.random(), np.random.random()}
    assert len(draws) == 4


def test_an_exit_in_the_callers_process_is_an_error():
    with (
        EnvPool(puzzles.Quitting, 0, 1, 1) as pool,
        pytest.raises(RunError, match=r"sys.exit\(0\)"),
    ):
        for _ in range(60):
            pool.step(0, actions(0)).arrays()


def test_a_vector_environment_cannot_wrap_a_value_around():
    space = spaces.Box(-128, 127, (2,), np.int8)

    def create(size):
        return SyncVectorEnv([lambda: Changing(np.int8([1, 2]), np.array([300, 1]), space)] * size)

    with EnvPool(create, 0, 2, 1, vectorized=True) as pool:
        pool.step(0).arrays()
        with pytest.raises(UserError, match="'eye' has the value 300"):
            pool.step(0, actions(0, 0)).arrays()
