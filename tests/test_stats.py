import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl.stats import RUNNING_COUNT_CAP, STANDARD, Statistics
from tests.shared_data import reference

chunks = st.lists(st.lists(st.floats(-1e4, 1e4), max_size=20), min_size=1, max_size=8)


def delta(name, samples):
    statistics = Statistics()
    statistics.record_many(name, samples)
    return statistics.to_payload()


@settings(derandomize=True, deadline=None)
@given(chunks, st.sampled_from([0.0, 1e8]))
def test_merged_deltas_equal_numpy_on_all_the_samples(parts, offset):
    parts = [np.array(part) + offset for part in [*parts, [1.0, 2.0]]]
    merged = Statistics.from_payloads(delta("policy_lag", part) for part in parts)
    samples = np.concatenate(parts)
    moments = merged["mean_policy_lag"]
    assert moments.n == len(samples)
    assert moments.mean == pytest.approx(samples.mean(), rel=1e-12, abs=1e-9)
    assert moments.variance == pytest.approx(samples.var(ddof=1), rel=1e-6)
    assert merged.value("min_policy_lag") == samples.min()
    assert merged.value("max_policy_lag") == samples.max()


def test_episodes_weigh_the_same_whichever_peer_played_them():
    payloads = [delta("mean_episode_return", [1.0]), delta("mean_episode_return", [3.0] * 9)]
    assert Statistics.from_payloads(payloads).value("mean_episode_return") == pytest.approx(2.8)


def test_no_sample_is_null_but_a_total_is_zero():
    statistics = Statistics.from_payloads([delta("total_loss", [np.nan, np.inf])])
    assert statistics.value("total_loss") is None
    assert statistics.value("episodes_done") == 0


def test_a_normaliser_forgets_but_keeps_its_spread():
    statistics = Statistics()
    for mean in [0.0] * 4 + [10.0] * 16:
        statistics.record_many("running_advantages", mean + np.tile([-1.0, 1.0], 250_000))
    moments = statistics["running_advantages"]
    assert moments.n == RUNNING_COUNT_CAP
    assert moments.mean == pytest.approx(10, abs=0.05)
    assert moments.variance == pytest.approx(1, abs=0.2)


def test_state_dict_round_trip():
    statistics, restored = Statistics(), Statistics()
    statistics.count("env_train_steps", 10**12 + 1)
    statistics.record_many("env/score", [1, 2, 4])
    restored.load_state_dict(statistics.state_dict())
    assert restored.moments == statistics.moments


def test_all_35_of_hihacks_statistics_are_kept_in_its_layout():
    theirs = reference("checkpoint_layout")["checkpoint"]["learner_state"]["global_stats"]
    ours = Statistics().state_dict()
    assert len(theirs) == 35
    assert set(theirs) <= set(STANDARD)
    assert {name: set(ours[name]) for name in theirs} == {n: set(e) for n, e in theirs.items()}


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(st.floats(-1e6, 1e6) | st.just(np.nan) | st.just(np.inf)), max_size=4))
def test_recording_many_names_at_once_equals_one_at_a_time(parts):
    named = dict(zip(["a", "policy_lag", "_largest_reward", "b"], parts, strict=False))
    plain, fast = Statistics(), Statistics()
    for name, samples in named.items():
        plain.record_many(name, samples)
    fast.record_joined({name: len(each) for name, each in named.items()}, np.hstack([[], *parts]))
    assert fast.moments.keys() == plain.moments.keys()
    for name, moments in plain.moments.items():
        assert fast[name] == pytest.approx(moments, abs=1e-6)
