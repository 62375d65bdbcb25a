"""Environments that raise, hang, crash or cannot be built."""

import ctypes
import os
import signal
import threading

import pytest
from gymnasium import spaces

from elasticrl.envs import EnvPool
from elasticrl.envs.pool.report import MAX_STRIKES
from elasticrl.errors import RunError, UserError
from tests.envs import toys
from tests.envs.helpers import actions


def assert_cut(result, rows, last_seen):
    for flags in (result.done, result.truncated, result.interrupted):
        assert flags.nonzero()[0].tolist() == rows
    assert not result.reward[rows].any()
    assert result.final_observation["state"][rows].tolist() == last_seen[rows].tolist()
    assert not result.observation["state"][rows, 1].any(), "a new episode"
    assert not set(result.observation["state"][rows, 0]) & set(last_seen[:, 0]), "a new seed"


@pytest.mark.parametrize("processes", [0, 1])
def test_an_environment_that_raises_is_replaced_alone(processes, caplog):
    with EnvPool(toys.endless, processes, 3, 1, seed=0) as pool:
        pool.step(0).arrays()
        before = pool.step(0, actions(1, 2, 3)).arrays().observation["state"].copy()
        result = pool.step(0, actions(1, toys.RAISE, 3)).arrays()
        assert_cut(result, [1], before)
        assert result.episode_length.tolist() == [2, 1, 2]
        result = pool.step(0, actions(1, 2, 3)).arrays()
        assert result.episode_return.tolist() == [4.5, 2.5, 10.5]
        assert not result.done.any() and not result.interrupted.any()
    assert "Environment 1 raised ValueError: the toy broke" in caplog.text
    assert 'toys.py", line' in caplog.text


def test_a_malformed_observation_is_its_own_environments_failure(caplog):
    with EnvPool(toys.endless, 0, 3, 1, seed=0) as pool:
        before = pool.step(0).arrays().observation["state"].copy()
        result = pool.step(0, actions(1, toys.WRONG_SHAPE, 3)).arrays()
        assert_cut(result, [1], before)
        assert result.observation["state"][:, 2].tolist() == [1, 0, 3]
    assert "Environment 1 raised ValueError" in caplog.text


def test_a_failed_reset_leaves_the_episode_before_it_whole():
    with EnvPool(toys.endless, 0, 1, 1) as pool:
        pool.step(0).arrays()
        result = pool.step(0, actions(toys.RAISE_AT_RESET)).arrays()
        assert result.done[0] and not result.interrupted[0]
        assert result.reward[0] == toys.RAISE_AT_RESET + 0.5
        assert (result.observation["state"][0, 1], pool.num_failures) == (0, 1)


@pytest.mark.parametrize(
    ("fault", "timeout", "logged"),
    [
        (toys.SEGFAULT, 60, ["Environment 1 lost its worker (signal 11", "in string_at"]),
        (toys.HANG, 2, ["Environment 1 hung for 2 s", "in hang_holding_the_gil"]),
    ],
)
def test_a_lost_worker_cuts_its_episodes_in_every_batch(fault, timeout, logged, caplog):
    with EnvPool(toys.endless, 2, 4, 2, seed=0, step_timeout=timeout) as pool:
        before = []
        for batch in (0, 1):
            pool.step(batch).arrays()
            held = pool.step(batch, actions(1, 2, 3, 4)).arrays()
            before.append(held.observation["state"].copy())
        # Environment 0 takes its step before its neighbour fails, and is cut all the same.
        result = pool.step(0, actions(5, fault, 5, 5)).arrays()
        assert_cut(result, [0, 1], before[0])
        assert held.observation["state"].tolist() == before[1].tolist(), "still being read"
        assert_cut(pool.step(1, actions(5, 5, 5, 5)).arrays(), [0, 1], before[1])
        result = pool.step(0, actions(1, 1, 1, 1)).arrays()
        assert result.episode_length.tolist() == [1, 1, 3, 3] and not result.done.any()
    for text in logged:
        assert text in caplog.text


def test_restarts_are_reproducible_and_have_streams_of_their_own():
    def run():
        with EnvPool(toys.endless, 1, 1, 1, seed=4) as pool:
            draws = [pool.step(0).arrays().observation["state"][0, 0]]
            draws += pool.call("run", toys.global_draw)
            for fault in (toys.RAISE, toys.EXIT):
                draws.append(pool.step(0, actions(fault)).arrays().observation["state"][0, 0])
            return draws + pool.call("run", toys.global_draw)

    draws = run()
    assert run() == draws and len(set(draws)) == 5


def test_a_worker_killed_while_starting_or_answering_is_replaced():
    with EnvPool(toys.endless, 1, 1, 1) as pool:
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        assert not pool.step(0).arrays().done.any()
        with pytest.raises(RunError, match=r"lost its worker \(exit 7\) before it answered"):
            pool.call("run", lambda env: os._exit(7))
        assert pool.step(0, actions(0)).arrays().interrupted.all()


def test_a_crash_is_noticed_though_a_forked_child_holds_the_pipe(caplog):
    def fork(_env):
        if os.fork() == 0:
            signal.pause()

    with EnvPool(toys.endless, 1, 1, 1, step_timeout=None) as pool:
        pool.step(0).arrays()
        pool.call("run", fork)
        future = pool.step(0, actions(toys.EXIT))
        assert future.wait(60) and future.arrays().interrupted.all()
    assert "lost its worker (exit 3)" in caplog.text


@pytest.mark.parametrize(("processes", "fault"), [(0, toys.RAISE), (1, toys.EXIT)])
def test_repeated_failures_end_the_pool(processes, fault):
    pool = EnvPool(toys.endless, processes, 2, 1)
    for _ in range(MAX_STRIKES):
        pool.step(0, actions(0, fault)).arrays()
    for _ in range(2):
        with pytest.raises(RunError, match="Environment 1 failed 5 times") as raised:
            pool.step(0, actions(0, fault)).arrays()
    assert raised.value.exit_status == 1
    assert pool.worker_pids == []


@pytest.mark.parametrize(("length", "good_steps"), [(2, 2), (10**6, 1000)])
def test_occasional_failures_never_do(length, good_steps):
    with EnvPool(lambda: toys.Counter(length), 0, 1, 1) as pool:
        pool.step(0).arrays()
        for action in ([0] * good_steps + [toys.RAISE]) * 2 * MAX_STRIKES:
            pool.step(0, actions(action)).arrays()
        assert pool.num_failures == 2 * MAX_STRIKES


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(
    ("cause", "kind", "message"),
    [
        (UserError("No such map."), UserError, r"^No such map\.$"),
        (OSError("no licence"), RunError, "cannot be built: OSError: no licence"),
    ],
)
def test_an_environment_that_cannot_be_built_gives_its_cause(processes, cause, kind, message):
    def create_env():
        raise cause

    with pytest.raises(RunError, match=message) as raised:
        EnvPool(create_env, processes, 1, 1).step(0)
    assert type(raised.value) is kind


def test_one_that_cannot_be_built_again_gives_its_cause():
    supply = [toys.endless()]
    with EnvPool(supply.pop, 0, 1, 1) as pool:
        pool.step(0).arrays()
        with pytest.raises(RunError, match="cannot be built: IndexError"):
            pool.step(0, actions(toys.RAISE))


def test_one_that_crashes_while_being_built_is_given_up(caplog):
    with pytest.raises(RunError, match=r"cannot be built: it lost its worker \(signal 11"):
        EnvPool(lambda: ctypes.string_at(0), 1, 1, 1).step(0)
    assert "in string_at" in caplog.text


@pytest.mark.slow
def test_one_that_hangs_in_its_first_reset_is_given_up():
    class Stuck:
        def reset(self):
            toys.hang_holding_the_gil()

    with pytest.raises(RunError, match="cannot be built: it hung for 1 s"):
        EnvPool(Stuck, 1, 1, 1, step_timeout=1).step(0)


def test_a_create_env_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(UserError, match="create_env cannot be sent to the workers"):
        EnvPool(lambda: toys.Fixed(info=lock), 1, 1, 1)


def test_workers_must_agree_on_the_spaces():
    def create_env():
        return toys.Fixed(actions=spaces.Discrete(os.getpid()))

    with pytest.raises(UserError, match="must have the same spaces"):
        EnvPool(create_env, 2, 2, 1).step(0).arrays()


def test_a_non_finite_value_names_its_environment_once(caplog):
    with EnvPool(toys.endless, 0, 2, 2) as pool:
        for _ in range(3):
            pool.step(1, actions(toys.NAN_OBSERVATION, toys.NAN_REWARD)).arrays()
    assert caplog.messages == [
        "Environment 3 gave a non-finite reward.",
        "Environment 2 gave a non-finite observation 'state'.",
    ]


def test_workers_start_in_a_python_that_was_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with EnvPool(toys.endless, 1, 3, 1, seed=0) as pool:
        assert len(pool.step(0).arrays().reward) == 3
