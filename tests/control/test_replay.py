import numpy as np
import pytest

from elasticrl.algorithms.ring import Ring
from elasticrl.errors import RunError
from tests.control.helpers import LAYOUT, counting, drawn_states, feed


def transition(replay, number, history=1):
    found = replay.transitions(np.array([number]), {"state": history}, 3, 0.5)
    windows = (found.window["state"], found.next_window["state"])
    first, last = (window.ravel().tolist() for window in windows)
    return first, found.action.item(), found.reward.item(), found.discount.item(), last


def test_three_rewards_are_summed_and_the_value_after_them_discounted():
    assert transition(counting(9), 2, history=2) == ([1, 2], 3, 3 + 4 / 2 + 5 / 4, 1 / 8, [4, 5])


def test_an_episode_under_way_bootstraps_from_its_latest_frame():
    assert transition(counting(4), 2) == ([2], 3, 3, 1 / 2, [3])


def test_a_time_limit_bootstraps_from_the_final_observation():
    replay = counting(3)
    feed(replay, 100, end="c", final=3)
    feed(replay, 101)
    assert transition(replay, 1) == ([1], 2, 2 + 100 / 2, 1 / 4, [3])


def test_nothing_follows_a_terminal_state():
    replay = counting(3)
    feed(replay, 100, end="t", final=np.nan)
    feed(replay, 101)
    assert transition(replay, 1)[2:4] == (2 + 100 / 2, 0)


def test_an_episode_begins_with_its_first_frame_repeated_and_no_reward():
    replay = counting(3)
    feed(replay, 100, end="t")
    feed(replay, 101)
    window = replay.windows(np.array([replay.end - 1]), {"state": 3, "reward": 3})
    assert window["state"].ravel().tolist() == [100, 100, 101]
    assert window["reward"].ravel().tolist() == [0, 0, 101]


def test_a_failed_step_is_no_transition():
    replay = counting(3)
    assert feed(replay, 100, end="i", final=2) == 0
    assert drawn_states(replay) == {0, 1}


def test_environments_that_take_uneven_turns_are_not_mixed_up():
    replay, counts = Ring(LAYOUT, 50, 3), [0, 1000, 2000]
    random = np.random.default_rng(0)
    for env in random.choice(3, 400, p=[0.6, 0.3, 0.1]):
        counts[env] += 1
        feed(replay, counts[env], env=env)
    found = replay.transitions(replay.draw(500, 3, random), {"state": 3}, 1, 1.0)
    states = found.window["state"][..., 0]
    assert (np.diff(states) == 1).all()
    assert (found.next_window["state"][..., 0] == states + 1).all()
    assert (found.action[:, 0] == states[:, -1] + 1).all()
    assert set(states[:, 0] // 1000) == {0, 1, 2}


def test_a_frame_whose_history_was_overwritten_is_not_drawn():
    replay = counting(25, capacity=10)
    assert replay.num_transitions == 9
    assert drawn_states(replay) == set(range(15, 24))
    assert drawn_states(replay, history=3) == set(range(17, 24))


def test_a_frame_that_is_not_finite_is_never_used():
    replay = counting(3)
    for value in (np.nan, 4, 5, 6, 7):
        feed(replay, value)
    assert drawn_states(replay, history=2) == {0, 1, 5, 6}
    assert transition(replay, 1) == ([1], 2, 2, 1 / 2, [2])


def test_drawing_from_nothing_usable_ends_with_a_message():
    with pytest.raises(RunError, match="no usable step"):
        drawn_states(counting(1))
