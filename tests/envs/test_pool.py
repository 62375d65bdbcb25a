"""What a step returns."""

import mmap
import random
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import elasticrl
from elasticrl.envs import EnvPool
from elasticrl.envs.pool.report import MAX_INFO_NAMES
from elasticrl.errors import RunError, UserError
from tests.envs import toys
from tests.envs.helpers import actions, rollout


@pytest.mark.parametrize("processes", [0, 2])
def test_moolibs_loop_on_an_old_gym_environment(processes):
    with elasticrl.EnvPool(lambda: toys.OldGym(), processes, batch_size=2, num_batches=2) as pool:
        action = torch.tensor([1, 2])
        first = pool.step(1, action).result()
        assert list(first) == ["grid", "t", "reward", "done"]
        assert (first["reward"].dtype, first["done"].dtype) == (torch.float32, torch.bool)
        assert first["reward"].tolist() == [0, 0] and not first["done"].any()
        assert first["grid"][0].tolist() == [[0, 3], [1, 4], [2, 5]]
        assert pool.action_space is None

        second = pool.step(1, action).result()
        assert second["grid"][1].tolist() == [[2, 5], [3, 6], [4, 7]]
        assert first["t"].tolist() == [1, 1], "results are views"
        pool.step(1, action).result()
        future = pool.step(1, action)
        last = future.result()
        assert last["done"].all()
        assert (last["reward"].tolist(), last["t"].tolist()) == ([3, 3], [0, 0])
        assert future.arrays().truncated.tolist() == [True, False]
        assert pool.step(0, action).result()["t"].tolist() == [0, 0]


def test_observations_may_be_tensors_and_steps_triples():
    class Bare:
        def reset(self):
            return torch.zeros(2)

        def step(self, action):
            return torch.full((2,), float(action)), np.array([2.0]), False

    with EnvPool(Bare, 0, 1, 1) as pool:
        pool.step(0, torch.tensor([0])).result()
        result = pool.step(0, torch.tensor([7])).result()
    assert (result["state"].tolist(), result["reward"].tolist()) == ([[7, 7]], [2])


def test_results_match_environments_stepped_by_hand():
    def limited():
        return gymnasium.wrappers.TimeLimit(toys.Counter(), 4)

    with EnvPool(limited, 0, 3, 1, seed=5) as pool:
        result = pool.step(0).arrays()
        envs = [limited() for _ in range(3)]
        for env, seed in zip(envs, pool.call("np_random_seed"), strict=True):
            env.reset(seed=seed)
        returns, lengths, endings = np.zeros(3), np.zeros(3), set()
        for action in np.random.default_rng(0).integers(0, 9, (60, 3)):
            assert pool.step(0, action).arrays() is result
            tags = []
            for row, env in enumerate(envs):
                observation, reward, terminated, truncated, info = env.step(action[row])
                returns[row] += reward
                lengths[row] += 1
                assert result.reward[row] == reward
                assert result.done[row] == (terminated or truncated)
                assert result.truncated[row] == (truncated and not terminated)
                assert result.episode_return[row] == returns[row]
                assert result.episode_length[row] == lengths[row]
                if result.truncated[row]:
                    assert result.final_observation["state"][row].tolist() == observation.tolist()
                if result.done[row]:
                    endings.add((bool(terminated), bool(truncated), bool(info)))
                    tags += info.values()
                    observation, returns[row], lengths[row] = env.reset()[0], 0, 0
                assert result.observation["state"][row].tolist() == observation.tolist()
            assert result.info == ({"tag": tags} if tags else {})
            assert not result.interrupted.any()
    assert len(endings) == 4, "terminated, truncated, both, and the wrapper's limit alone"


def test_a_seed_gives_the_same_run_with_any_number_of_workers():
    expected = rollout(EnvPool(toys.Keyed, 0, 3, 2, seed=[7, 1]))
    assert rollout(EnvPool(toys.Keyed, 2, 3, 2, seed=[7, 1])) == expected
    assert expected[1]["env_ids"] == [3, 4, 5]


def test_more_workers_than_a_batch_has_rows():
    pool = EnvPool(toys.Counter, 9, 1, 2, seed=0)
    assert len(pool.worker_pids) == 2
    assert rollout(pool, 5) == rollout(EnvPool(toys.Counter, 0, 1, 2, seed=0), 5)


def test_no_two_environments_or_seeds_share_a_stream():
    tags = []
    for seed in (1, 2, [1, 0], [1, 1]):
        for result in rollout(EnvPool(toys.Counter, 0, 4, 2, seed=seed), 1):
            tags += [row[0] for row in result["observation"]["state"]]
    assert len(set(tags)) == 32


def test_an_old_environment_is_seeded_through_its_method():
    class Seedable(toys.OldGym):
        def seed(self, seed):
            self.draw = random.Random(seed).random()

    draws = [EnvPool(Seedable, 0, 2, 1, seed=3).call("draw") for _ in range(2)]
    assert draws[0] == draws[1] and len(set(draws[0])) == 2


def test_only_the_chosen_keys_are_kept():
    with EnvPool(toys.Keyed, 0, 2, 1, observation_keys=["step"]) as pool:
        assert pool.observation_space == spaces.Dict(step=spaces.Discrete(9))
        ((key, array),) = pool.step(0).arrays().observation.items()
        assert (key, array.dtype, array.shape) == ("step", np.int64, (2,))
    with pytest.raises(UserError, match="Did you mean 'counter'"):
        EnvPool(toys.Keyed, 0, 2, 1, observation_keys=["countr"])


def test_the_observation_outranks_a_stale_space():
    stale = spaces.Box(0, 255, (2,), np.uint8)
    with EnvPool(lambda: toys.Fixed(np.full(2, 0.5), stale), 0, 1, 1) as pool:
        assert pool.step(0).arrays().observation["state"].tolist() == [[0.5, 0.5]]


def test_environments_that_write_into_one_array_are_not_mixed_up():
    common = np.zeros(1)

    class Sharing(toys.Fixed):
        def step(self, action):
            common[0] = action
            return super().step(action)

    with EnvPool(lambda: Sharing({"seen": common[:]}), 0, 3, 1) as pool:
        pool.step(0).arrays()
        result = pool.step(0, actions(1, 2, 3)).arrays()
    assert result.observation["seen"].tolist() == [[1], [2], [3]]


def test_large_frames_in_two_batches():
    frame = np.random.default_rng(0).integers(0, 255, (210, 160, 3), np.uint8)
    with EnvPool(lambda: toys.Fixed(frame), 1, 16, 2) as pool:
        for future in [pool.step(0), pool.step(1)]:
            assert (future.arrays().observation["state"] == frame).all()


@pytest.mark.parametrize(
    ("space", "sent", "received"),
    [
        (spaces.Discrete(3, start=-1), torch.tensor([0]), -1),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), np.array([[1, 2]]), [6, 2]),
        (spaces.Box(-1, 1, (3,)), torch.tensor([[-9, 0.5, 9]], requires_grad=True), [-1, 0.5, 1]),
        (spaces.Box(-1, 1, (1,)), np.array([[0.25]], np.float64), [0.25]),
    ],
)
def test_actions_reach_the_environment_inside_its_space(space, sent, received):
    with EnvPool(lambda: toys.Fixed(actions=space), 0, 1, 1) as pool:
        before = sent.tolist()
        for action in (sent, sent, sent * 0 + 1):
            pool.step(0, action).arrays()
        kept = pool.call("received")[0][0]
    assert np.array_equal(kept, received) and space.contains(kept)
    assert sent.tolist() == before


def test_misuse_raises_and_leaves_the_pool_working():
    pool = EnvPool(toys.endless, 0, 2, 1)
    for wrong in (torch.zeros(2), torch.zeros(2, dtype=torch.int32), actions(0, 0, 0)):
        with pytest.raises(RuntimeError, match=r"must be int64 of shape \[2\]"):
            pool.step(0, wrong)
    with pytest.raises(RuntimeError, match="no batch 1"):
        pool.step(1, actions(0, 0))
    future = pool.step(0)
    with pytest.raises(RuntimeError, match="before its result"):
        pool.step(0, actions(0, 0))
    future.result()
    result = pool.step(0, actions(1, 2)).arrays()
    pool.close()
    assert result.reward.tolist() == [1.5, 2.5]
    with pytest.raises(RuntimeError, match="closed"):
        pool.step(0, actions(0, 0))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((-1, 1, 1), {}, "num_processes is -1"),
        ((0, 0, 1), {}, "batch_size is 0"),
        ((0, 1, 1.5), {}, "num_batches is 1.5"),
        ((0, 1, 1), {"seed": -1}, "seed is -1"),
        ((0, 1, 1), {"step_timeout": 0}, "step_timeout is 0"),
        ((1, 10**12, 2), {}, r"2,000,000,000,000 environments would take [\d,.]+ GiB"),
    ],
)
def test_impossible_arguments_are_named(arguments, options, message):
    with pytest.raises(UserError, match=message):
        EnvPool(toys.Counter, *arguments, **options)


@pytest.mark.parametrize("processes", [0, 1])
def test_buffers_past_memory_are_refused_with_their_size(processes):
    def large():
        return toys.Fixed(np.zeros(1 << 20, np.uint8))

    with pytest.raises(UserError, match=r"would take 32,768\.\d\d GiB, and there is"):
        EnvPool(large, processes, 1 << 24, 1).step(0)


def test_environments_past_memory_are_refused_before_they_are_all_built(monkeypatch):
    monkeypatch.setattr("elasticrl.envs.pool.memory._SMALLEST_TELLING_GROWTH", 1 << 20)
    monkeypatch.setattr("elasticrl.envs.pool.memory.memory_limit", lambda: 1 << 30)
    built = []

    def heavy():
        built.append(mmap.mmap(-1, 1 << 22))  # new pages, whatever the allocator has kept
        built[-1].write(bytes(1 << 22))
        assert len(built) < 200
        return toys.Counter()

    with pytest.raises(UserError, match="10,000 environments would take"):
        EnvPool(heavy, 0, 10_000, 1)


def test_info_keeps_finite_numbers_under_flat_names():
    info = {"a": {"b": np.float32(2), "c": "text"}, "won": np.True_, "one": np.array([3])}
    info |= {"nan": np.nan, "inf": -np.inf, "huge": 10**400, "many": np.zeros(2), "none": None}
    info["loop"] = {"again": (loop := {})}
    loop["loop"] = loop
    with EnvPool(lambda: toys.Fixed(info=info), 0, 2, 1) as pool:
        assert pool.step(0).arrays().info == {}
        result = pool.step(0, actions(0, 0)).arrays()
    assert result.info == {"a/b": [2, 2], "won": [1, 1], "one": [3, 3]}


def test_info_names_are_bounded(caplog):
    fresh = iter(range(10**6))
    names = set()
    with EnvPool(lambda: toys.Fixed(info=lambda: {next(fresh): 1}), 0, 1, 1) as pool:
        for _ in range(3 * MAX_INFO_NAMES):
            names |= set(pool.step(0, actions(0)).arrays().info)
    assert len(names) == MAX_INFO_NAMES
    assert caplog.text.count("new ones are dropped") == 1


@pytest.mark.parametrize("processes", [0, 2])
def test_calls_are_answered_after_the_step_under_way(processes):
    with EnvPool(toys.endless, processes, 2, 2) as pool:
        pool.step(1).arrays()
        future = pool.step(1, actions(4, 5))
        assert [buffer[2] for buffer in pool.call("buffer", env_ids=[3, 0, 2])] == [5, 0, 4]
        large = bytes(1 << 20)  # more than a pipe holds, in both directions
        assert pool.call("echo", large) == [large] * 4
        with pytest.raises(RunError, match="'missing' on environment 1 raised AttributeError"):
            pool.call("missing", env_ids=[1])
        if processes:
            with pytest.raises(RunError, match="cannot be pickled"):
                pool.call("run", lambda env: threading.Lock())
        with pytest.raises(RuntimeError, match="from 0 to 3"):
            pool.call("echo", 1, env_ids=[4])
        assert future.arrays().reward.tolist() == [4.5, 5.5]
        assert pool.num_failures == 0
