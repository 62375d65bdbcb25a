import os
from pathlib import Path

import psutil
import pytest
from optuna.trial import TrialState

from elasticrl.errors import RunError, UserError
from elasticrl.sweep import process
from elasticrl.sweep.loop import Sweep
from elasticrl.sweep.plan import Plan, SweepConfig
from elasticrl.sweep.report import SweepReport
from elasticrl.sweep.study import JOURNAL, open_study, read_trials

SCRIPTED_PEER = ("-S", str(Path(__file__).with_name("scripted_peer.py")))
X, DOES = "env.kwargs.x", "env.kwargs.does"
ENDINGS = ["finish", "refuse", "die", "hang", "linger", "preempted", "meet"]


class StopWhen:
    def __init__(self, condition=lambda: False):
        self.condition = condition

    def __bool__(self):
        return bool(self.condition())


def plan_of(**keys):
    space = {X: {"low": -9.0, "high": 9.0}, DOES: ENDINGS}
    return Plan(SweepConfig("debug", **{"settings": {"total_steps": 1000}, "space": space} | keys))


def sweep(folder, *script, stop=None, **keys):
    """Runs the trials of `script`, each (x, ending), after any that the study has."""
    plan = plan_of(**{"trials": len(script)} | keys)
    with open_study(plan, folder) as study:
        for x, does in script:
            study._study.enqueue_trial({X: x, DOES: does})
        finished = Sweep(
            plan, study, folder, StopWhen() if stop is None else stop, SCRIPTED_PEER
        ).run()
    assert finished == (stop is None)
    lives = [int(each.name) for each in folder.glob("*/peers/*")]
    assert not [child for child in psutil.Process().children() if child.pid in lives]
    return SweepReport(plan, folder, read_trials(plan, folder)).outcomes


def states(outcomes):
    return [each.state for each in outcomes]


def test_trials_run_side_by_side(tmp_path):
    outcomes = sweep(tmp_path, (1, "meet"), (2, "meet"), parallel=2, trial_timeout=60)
    assert [(each.score, each.steps, each.seconds) for each in outcomes] == [
        (1, 1000, pytest.approx(10)),
        (2, 1000, pytest.approx(10)),
    ]


def test_a_poor_trial_is_stopped_early(tmp_path):
    script = [(2, "finish"), (-1, "finish"), (3, "finish")]
    outcomes = sweep(tmp_path, *script, prune_after_trials=1, trial_timeout=60)
    assert states(outcomes) == ["complete", "pruned", "complete"]
    assert (outcomes[1].score, outcomes[1].steps) == (-1, 500)


@pytest.mark.parametrize(
    "keys", [{"prune_after": 0.6}, {"prune_after": None}, {"direction": "minimize"}]
)
@pytest.mark.slow
def test_pruning_follows_the_plan(tmp_path, keys):
    sweep(tmp_path, (2, "finish"), **keys)
    looks = []

    def has_been_looked_at():
        trials = read_trials(plan_of(**keys), tmp_path)
        looks.append(trials[-1].number == 1 and trials[-1].last_step == 5)
        return any(looks)

    stop = StopWhen(has_been_looked_at)
    outcomes = sweep(tmp_path, (-1, "finish"), stop=stop, trials=2, prune_after_trials=1, **keys)
    assert states(outcomes) == ["complete", "unfinished"]


def test_failures_are_recorded_and_the_sweep_goes_on(tmp_path):
    outcomes = sweep(tmp_path, (1, "refuse"), (9, "die"), (1, "finish"), (1, "refuse"))
    assert states(outcomes) == ["failed", "failed", "complete", "failed"]
    assert outcomes[0].reason == "That will not do."
    assert outcomes[1].reason.startswith("Killed by signal 9")
    assert "a warning" in (tmp_path / "trial-000/output.log").read_text()


def test_a_trial_that_hangs_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "SECONDS_TO_LEAVE", 0.1)
    (outcome,) = sweep(tmp_path, (1, "hang"), trial_timeout=0.5)
    assert "trial_timeout" in outcome.reason


def test_values_that_do_not_go_together_start_no_process(tmp_path):
    space = {X: [1.0], "num_actor_cpus": [0, 99]}
    outcomes = sweep(tmp_path, space=space, start={"num_actor_cpus": 0}, trials=4, seed=0)
    assert set(states(outcomes)) == {"complete", "failed"}
    for each in outcomes:
        assert (each.values["num_actor_cpus"] == 99) == ("more than the 4" in (each.reason or ""))
        assert os.path.exists(each.savedir) == (each.state == "complete")


def test_a_misspelt_metric_ends_the_sweep_soon(tmp_path):
    with pytest.raises(RunError, match=r"3 trials failed.*Did you mean 'global/mean_episode_ret"):
        sweep(tmp_path, *[(1, "finish")] * 9, metric="mean_episode_reward")


def test_a_trial_that_is_preempted_alone_is_resumed(tmp_path):
    assert states(sweep(tmp_path, (1, "preempted"))) == ["complete"]
    assert len(list(tmp_path.glob("trial-000/peers/*"))) == 2


def test_a_stopped_sweep_goes_on_even_from_a_torn_journal(tmp_path):
    stop = StopWhen(lambda: list(tmp_path.glob("trial-001/peers/*")))
    before = sweep(tmp_path, (1, "finish"), (2, "linger"), stop=stop)
    assert states(before) == ["complete", "unfinished"]
    with (tmp_path / JOURNAL).open("a") as journal:
        journal.write('{"op_code": 8, "wor')
    assert len(read_trials(plan_of(), tmp_path)) == 2
    after = sweep(tmp_path, (3, "finish"), trials=3)
    assert [each.score for each in after] == [1, 2, 3]
    assert len(list(tmp_path.glob("trial-000/peers/*"))) == 1


def test_a_resumed_sweep_draws_new_values(tmp_path):
    keys = {"space": {X: {"low": 0.0, "high": 1.0}}, "seed": 1}
    sweep(tmp_path, trials=1, **keys)
    first, second = sweep(tmp_path, trials=2, **keys)
    assert first.values != second.values


def test_a_folder_holds_one_sweep(tmp_path):
    with pytest.raises(UserError, match="no sweep in"):
        read_trials(plan_of(), tmp_path)
    with open_study(plan_of(), tmp_path) as study:
        study.ask()
        with pytest.raises(UserError, match="Another sweep"), open_study(plan_of(), tmp_path):
            pass
    changed = plan_of(settings={"total_steps": 5}, direction="minimize", trials=99)
    message = r"another settings\.total_steps, direction, so"
    with pytest.raises(UserError, match=message), open_study(changed, tmp_path):
        pass


def test_trials_without_their_journal_are_not_taken_over(tmp_path):
    (tmp_path / "trial-000").mkdir()
    with pytest.raises(UserError, match="would resume them"), open_study(plan_of(), tmp_path):
        pass


def test_a_base_config_that_is_edited_ends_the_sweep(tmp_path):
    (base := tmp_path / "debug.yaml").write_text("discounting: 0.9")
    plan = plan_of(config_path=str(tmp_path))
    base.write_text("discounting: 0.9  # only a comment")
    plan.require_same_base()
    base.write_text("discounting: 0.8")
    with open_study(plan, tmp_path) as study, pytest.raises(UserError, match="changed during"):
        Sweep(plan, study, tmp_path, StopWhen(), SCRIPTED_PEER).run()
    with pytest.raises(UserError, match="another base config"):
        read_trials(plan_of(config_path=str(tmp_path)), tmp_path)


def test_the_starting_point_is_never_pruned(tmp_path):
    keys = {"start": {X: -1, DOES: "finish"}, "prune_after_trials": 1}
    plan = plan_of(**keys)
    with open_study(plan, tmp_path) as study:
        study.ask()
        better = study.ask()
        for rung in range(1, 11):
            better.report(5, rung)
        study.tell(better, TrialState.COMPLETE, 5, steps=1000, seconds=1)
    stop = StopWhen(lambda: read_trials(plan, tmp_path)[0].last_step)
    assert states(sweep(tmp_path, stop=stop, trials=2, **keys)) == ["unfinished", "complete"]
