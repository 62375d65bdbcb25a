import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl.sweep.curve import Curve, read_curve
from elasticrl.sweep.report import Outcome, pareto_front


def write_life(savedir, name, joined_time, joined_steps, *rows):
    (folder := savedir / "peers" / name).mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for time, steps, value in rows:
            row = {"time": time, "global/env_train_steps": steps, "global/x": value}
            row |= {"joined_time": joined_time, "joined_steps": joined_steps}
            print(json.dumps(row), file=file)
        file.write('{"time": 9')


def test_rows_weigh_as_much_as_the_steps_that_they_cover(tmp_path):
    assert read_curve(tmp_path, "global/x") == Curve()
    write_life(tmp_path, "a", 0, 0, (1, 100, None), (2, 500, 1), (3, 990, 2), (4, 1000, 100))
    curve = read_curve(tmp_path, "global/x")
    assert curve.score(0.1) == pytest.approx((90 * 2 + 10 * 100) / 100)
    assert curve.mean(0, 100) is None
    assert curve.mean(0, 600) == pytest.approx((400 * 1 + 100 * 2) / 500)


def test_a_metric_with_no_late_sample_keeps_its_last(tmp_path):
    write_life(tmp_path, "a", 0, 0, (1, 100, 7), (2, 1000, None))
    assert read_curve(tmp_path, "global/x").score(0.2) == 7


def test_neither_lost_work_nor_downtime_counts(tmp_path):
    write_life(tmp_path, "killed", 10, 0, (11, 100, 1), (12, 200, 99))
    write_life(tmp_path, "resumed", 500, 100, (503, 200, 3))
    curve = read_curve(tmp_path, "global/x")
    assert (curve.score(1), curve.steps, curve.seconds) == (2, 200, 4)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-2, 2)), max_size=8), st.booleans())
def test_the_front_is_what_nothing_dominates(points, maximize):
    sign = 1 if maximize else -1
    undominated = {
        (cost, score)
        for cost, score in points
        if not any(
            c <= cost and sign * s >= sign * score and (c, s) != (cost, score) for c, s in points
        )
    }
    outcomes = [Outcome(0, "complete", score, cost, 0, {}, None, "") for cost, score in points]
    front = pareto_front(outcomes, "steps", maximize)
    assert [(each.steps, each.score) for each in front] == sorted(undominated)
