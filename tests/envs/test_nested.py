"""Any nesting of spaces: observations reach the model unchanged, and actions are in their space."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl.envs import EnvPool
from elasticrl.envs.factory import probe
from elasticrl.envs.spaces.masks import flat_mask
from elasticrl.envs.spaces.text import hashed_words
from elasticrl.errors import UserError
from elasticrl.models.auto import AutoModel
from elasticrl.models.config import AutoConfig
from elasticrl.models.runner import Runner
from elasticrl.models.stepping import Stepper
from tests.envs import toys

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
BOUNDS = [(-1, 1), (10, 20), (0, np.inf), (-np.inf, np.inf), (-np.inf, -7), (3, 3)]


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from([np.float32, np.float64, np.uint8, np.int16, np.int64, np.bool_]))
    whole = [(0, 1)] if dtype is np.bool_ else [(0, 255), (4, 9)]
    whole += [(-5000, 20000)] if dtype in (np.int16, np.int64) else []
    bounds = draw(st.sampled_from(BOUNDS if np.dtype(dtype).kind == "f" else whole))
    return spaces.Box(*bounds, draw(SHAPES), dtype)


PLAIN = st.one_of(
    boxes(),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    SHAPES.filter(bool).map(spaces.MultiBinary),
    SHAPES.filter(bool).map(lambda s: spaces.MultiDiscrete(np.full(s, 3), start=np.full(s, -1))),
)


def nestings(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from("zyxa"), inner, min_size=1, max_size=3).map(
                lambda parts: spaces.Dict(list(parts.items()))
            )
        ),
        max_leaves=5,
    )


class Echo(gymnasium.Env):
    """Shows random observations, remembers them, and is cut short after two steps."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))
        self.shown, self.received = [], []

    def show(self):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.show(), {}

    def step(self, action):
        self.received.append(action)
        return self.show(), 0.0, False, len(self.received) % 2 == 0, {}


def by_path(value, path):
    """Independent of the pool's own flattening."""
    if not isinstance(value, dict | tuple):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    prefix = f"{path}/" if path else ""
    return {k: v for name, child in children for k, v in by_path(child, f"{prefix}{name}").items()}


def assert_shows(arrays, row, observation):
    expected = by_path(observation, "" if isinstance(observation, dict) else "state")
    assert expected.keys() <= arrays.keys()
    for key, value in expected.items():
        value = hashed_words(value, 9) if isinstance(value, str) else value
        assert np.array_equal(arrays[key][row], value), key


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@settings(derandomize=True, deadline=None, max_examples=120)
@given(nestings(PLAIN | st.just(spaces.Text(9, charset="ab ."))), nestings(PLAIN), st.booleans())
@torch.no_grad()
def test_observations_arrive_unchanged_and_actions_fit(observations, actions, vectorized):
    def create_env(size=None):
        if size:
            return SyncVectorEnv([create_env] * size)
        return Echo(observations, actions)

    with EnvPool(create_env, 0, 2, 1, seed=1, vectorized=vectorized) as pool:
        model, seen = AutoModel(pool.observation_space, actions, AutoConfig()), []
        model.for_acting = lambda: lambda *both: (seen.append(both[0]), model(*both))[1]
        model.log_std is None or model.log_std.fill_(0.5)  # so that draws pass the bounds
        runner = Runner(model, pool.observation_space, actions, torch.device("cpu"))
        stepper, action = Stepper(runner, 2, torch.Generator().manual_seed(0)), None
        for _ in range(4):
            result = pool.step(0, action).arrays()
            frame = stepper.step(result.observation, result.reward, result.done)
            inputs = {key: values[0] for key, values in seen[-1].items()}
            for row, shown in enumerate(pool.call("shown")):
                assert_shows(inputs, row, shown[-1])
                if result.truncated[row]:
                    assert_shows(result.final_observation, row, shown[-2])
            log_prob = runner.distribution.log_prob(frame["policy_logits"], frame["action"])
            assert log_prob.shape == (1, 2) and log_prob.isfinite().all()
            action = frame["action"][0]
        received = [action for each in pool.call("received") for action in each]
    assert len(received) == 6 and all(map(actions.contains, received))


def test_each_part_of_an_action_goes_to_its_own_place_through_a_worker():
    inner = spaces.Tuple([spaces.Box(0, 9, (2,)), spaces.Box(5, 7, (1,), np.int32)])
    space = spaces.Dict([("z", spaces.Discrete(4, start=1)), ("a", inner)])
    with EnvPool(lambda: toys.Fixed(actions=space), 1, 1, 1) as pool:
        pool.step(0).arrays()
        pool.step(0, np.float32([[2, 0.5, 11, 1]])).arrays()
        ((action,),) = pool.call("received")
    assert (action["z"], action["a"][0].tolist(), action["a"][1].tolist()) == (3, [0.5, 9], [6])


PARTS = spaces.Dict(
    [("b", spaces.MultiDiscrete([2, 3])), ("knob", spaces.Box(0, 1)), ("a", spaces.Discrete(2))]
)


@pytest.mark.parametrize(
    "mask",
    [
        {"a": np.int8([0, 1]), "knob": None, "b": (np.int8([1, 1]), np.int8([1, 1, 1]))},
        {"a": [False, True]},
        [1, 1, 1, 1, 1, 0, 1],
    ],
)
def test_a_mask_follows_the_order_of_the_actions_parts(mask):
    env = toys.Fixed({"x": 0.0, "action_mask": mask}, actions=PARTS)
    with EnvPool(lambda: env, 0, 1, 1) as pool:
        assert pool.step(0).arrays().observation["action_mask"].tolist() == [[1, 1, 1, 1, 1, 0, 1]]


@pytest.mark.parametrize(
    ("mask", "message"), [({"c": [1]}, "'c', which is no part"), ({"a": [1]}, "1 entries for Disc")]
)
def test_a_mask_that_does_not_fit_a_part_is_refused(mask, message):
    with pytest.raises(UserError, match=message):
        flat_mask(mask, PARTS)


def test_a_branch_can_be_chosen_and_an_unreadable_one_is_left_out_as_advised():
    graph = spaces.Graph(spaces.Box(0, 1, (2,)), None)
    space = spaces.Dict(net=graph, body=spaces.Tuple([spaces.Discrete(2)] * 2))
    env = toys.Fixed(space.sample(), space)
    with pytest.raises(UserError, match=r"'net' is a Graph.*observation_keys=\[body/0,body/1\]"):
        probe(lambda: env)
    for keys in (["body/0", "body/1"], ["body"]):
        with EnvPool(lambda: env, 0, 1, 1, observation_keys=keys) as pool:
            assert list(pool.observation_space) == ["body/0", "body/1"]
