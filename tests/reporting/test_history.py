import json

import pytest

from elasticrl.errors import UserError
from elasticrl.reporting.history import RATE, read_history
from elasticrl.reporting.sink import STEPS
from tests.reporting.rows import EPOCH, life, row, write_run

RETURN = "global/mean_episode_return"


def steps_of(history):
    return [each[STEPS] for each in history.rows]


def test_peers_that_log_the_same_curve_give_it_once(tmp_path):
    write_run(tmp_path, ant=life(0, 600), bee=life(250, 1050), cat=life(420, 820))
    history = read_history(tmp_path)
    assert steps_of(history) == [100, 200, 300, 400, 500, 600, 650, 750, 850, 950, 1050]
    assert [moment.steps for moment in history.joins] == [250, 420]
    assert [moment.steps for moment in history.departures] == [600, 820]
    assert history.start_time == EPOCH


def test_peers_of_a_run_that_is_still_going_have_not_left(tmp_path):
    write_run(tmp_path, ant=life(0, 600), bee=life(50, 650))
    assert read_history(tmp_path).departures == []


@pytest.mark.parametrize("same_name", [False, True])
def test_work_that_a_resume_lost_is_left_out(tmp_path, same_name):
    lost, resumed = life(0, 900), life(200, 500, delay=60, mean_episode_return=-1)
    write_run(tmp_path, **({"ant": lost + resumed} if same_name else {"z": lost, "a": resumed}))
    history = read_history(tmp_path)
    assert steps_of(history) == [100, 200, 300, 400, 500]
    assert [each[RETURN] for each in history.rows] == [10, 20, -1, -1, -1]
    assert (len(history.joins), len(history.departures)) == (1, 1)


def test_a_restart_under_the_same_name_is_a_departure_and_a_join(tmp_path):
    history = read_history(write_run(tmp_path, ant=life(0, 300) + life(300, 500, delay=60)))
    assert steps_of(history) == [100, 200, 300, 400, 500]
    assert [moment.steps for moment in history.joins + history.departures] == [300, 300]


def test_a_clock_that_is_wrong_does_not_disorder_the_curve(tmp_path):
    write_run(tmp_path, ant=life(0, 500), bee=life(200, 800, delay=-3))
    assert steps_of(read_history(tmp_path)) == list(range(100, 801, 100))


def test_torn_foreign_and_audit_lines_are_passed_over(tmp_path):
    lines = [row(100), row(150) | {"lineage": "x"}, [1], {"time": "noon"}, row(200, SPS=None)]
    whole = "".join(json.dumps(line) + "\n" for line in lines).encode()
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"\xff\x00{\n\n" + whole + json.dumps(row(300)).encode()[:-40])
    history = read_history(path)
    assert steps_of(history) == [100, 200]
    assert RATE not in history.rows[1]
    assert read_history(tmp_path) == history


def test_a_leader_link_does_not_double_its_peer(tmp_path):
    write_run(tmp_path, ant=life(0, 300))
    (tmp_path / "leader-000").symlink_to("peers/ant")
    assert read_history(tmp_path).joins == []


def test_the_rate_over_the_last_moment_is_left_out(tmp_path):
    history = read_history(write_run(tmp_path, ant=[*life(0, 300), row(301, SPS=1e6)]))
    assert [each.get(RATE) for each in history.rows] == [100, 100, 100, None]


def test_only_the_keys_asked_for_are_kept(tmp_path):
    history = read_history(write_run(tmp_path, ant=life(0, 100, approx_kl=1)), [RETURN])
    assert RETURN in history.rows[0]
    assert "global/approx_kl" in history.keys - history.rows[0].keys()


def test_what_is_no_run_is_refused_with_the_reason(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_history(tmp_path / "absent")
    with pytest.raises(UserError, match=r"holds no metrics\.jsonl"):
        read_history(tmp_path)
    with pytest.raises(UserError, match="no rows of metrics yet"):
        read_history(write_run(tmp_path, ant=[]))
