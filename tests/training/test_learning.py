"""Tasks that are solved only if one particular thing is right."""

import statistics

import pytest
import torch

import elasticrl
from elasticrl.errors import RunError
from elasticrl.saved import load_agent

QUICK = ("actor_batch_size=16", "batch_size=16", "virtual_batch_size=16", "adam_learning_rate=0.01")


def score(solo, episodes=40, **options):
    return statistics.fmean(load_agent(solo.checkpoint).evaluate(episodes, seed=2, **options))


def test_a_reward_that_only_falls_on_an_unrolls_last_step_is_learned(solo):
    solo.train(*QUICK, "env.name=tests.toys:LastStep-v0", "unroll_length=4", "total_steps=4000")
    assert score(solo) > 0.9


def test_a_time_limit_is_not_a_death(solo):
    solo.train(
        *QUICK,
        "env.name=tests.toys:Forever-v0",
        "env.max_episode_steps=2",
        "discounting=0.8",
        "rms_reward_norm=false",
        "total_steps=30000",
        "anneal_learning_rate=true",
    )
    model = elasticrl.load_model(solo.checkpoint)
    inputs = {"state": torch.tensor([[[0.0, 1.0]]]), "done": torch.tensor([[False]])}
    value = model(inputs, model.initial_state(1))[0]["baseline"].item()
    assert value == pytest.approx(1 / (1 - 0.8), abs=0.1)  # as a death, it would be 1.4


def test_memory_outlasts_an_unrolls_edge_and_works_in_evaluation(solo):
    settings = ("env.name=tests.toys:Recall-v0", "use_lstm=true", "unroll_length=4")
    solo.train(*QUICK, *settings, "total_steps=12000")
    assert score(solo, 100) > 0.95


@pytest.mark.parametrize("algorithm", ["impala", "appo", "ppo"])
@pytest.mark.parametrize(("task", "enough"), [("TwoDials", 0.95), ("Aim", -0.15)])
@pytest.mark.slow
def test_every_algorithm_learns_every_kind_of_action(solo, algorithm, task, enough):
    settings = (f"algorithm={algorithm}", f"env.name=tests.toys:{task}-v0", "total_steps=8000")
    solo.train(*QUICK, *settings, "normalize_observations=true", "anneal_learning_rate=true")
    assert score(solo, greedy=True) > enough


def test_observations_are_normalised_by_the_committed_samples(solo):
    settings = ("env.name=tests.toys:Counter-v0", "normalize_observations=true", "total_steps=64")
    solo.train(*settings)
    weights, ages = solo.state()["model"], torch.arange(1.0, 17).repeat(4)
    torch.testing.assert_close(weights["trunk.encoders.0.mean"][1], ages.mean())
    torch.testing.assert_close(weights["trunk.encoders.0.scale"][1], 1 / ages.std())


def test_the_corridor_is_solved_with_swarming_and_not_without(solo, tmp_path):
    def last_return(states):
        task = ("env.name=examples.corridor:Corridor-v0", "total_steps=12000", "log_interval=0.1")
        swarm = (f"swarm_states={states}", "swarm_interval=256", f"savedir={tmp_path}/{states}")
        rows = solo.train(*QUICK, *task, *swarm)
        returns = [row["global/mean_episode_return"] for row in rows]
        return [value for value in returns if value is not None][-1]

    assert last_return(0) == 0
    assert last_return(3) > 0.9


def test_evaluation_does_not_favour_short_episodes(solo):
    solo.train("env.name=tests.toys:Uneven-v0", "total_steps=32")
    assert score(solo, 200) == pytest.approx(25.5, abs=5)


@pytest.mark.parametrize(
    "extra", [(), ("overlap_acting=true", "num_actor_cpus=2", "use_lstm=true")]
)
def test_a_seed_repeats_bit_for_bit(solo, tmp_path, extra):
    def checksum(name, seed):
        settings = (f"savedir={tmp_path / name}", f"seed={seed}", "total_steps=1000")
        return solo.train(*settings, *extra)[-1]["checksum"]

    assert checksum("a", 5) == checksum("b", 5) != checksum("c", 6)


def test_a_seed_repeats_when_the_list_of_members_comes_late(solo, tmp_path, monkeypatch):
    prompt = solo.train("total_steps=64")[-1]["checksum"]
    update, polls = elasticrl.Group.update, []

    def late_update(group):
        polls.append(None)
        return update(group) if len(polls) == 1 or len(polls) > 20 else False

    monkeypatch.setattr(elasticrl.Group, "update", late_update)
    assert solo.train("total_steps=64", f"savedir={tmp_path / 'late'}")[-1]["checksum"] == prompt


def test_a_nan_is_dropped_counted_and_traced_to_its_environment(solo, capsys):
    last = solo.train("env.name=tests.toys:Faulty-v0")[-1]
    assert last["global/dropped_non_finite_gradients"] > 0
    assert "'reward' is not finite in environments [0, 1, 2, 3]" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in solo.state()["model"].values())


def test_one_nan_costs_ppo_one_rollout(solo):
    faulty = ("env.name=tests.toys:Faulty-v0", "total_steps=320")
    last = solo.train(*faulty, "algorithm=ppo", "ppo_epochs=21")[-1]
    assert last["global/dropped_non_finite_gradients"] == 1


def test_a_nan_that_persists_ends_the_peer(solo):
    with pytest.raises(RunError, match="gradients in a row were not finite"):
        solo.train("env.name=tests.toys:Faulty-v0", "env.kwargs.every=2")


def test_a_fatal_error_saves_what_was_learned(solo, monkeypatch):
    monkeypatch.setattr("elasticrl.training.learner.MOST_NON_FINITE_IN_A_ROW", 1)
    with pytest.raises(RunError, match="not finite"):
        solo.train("env.name=tests.toys:Faulty-v0")
    assert solo.state()["model_version"] == 6


@pytest.mark.slow
def test_a_students_divergence_from_its_teacher_falls(solo, tmp_path):
    task = (*QUICK, "env.name=tests.toys:Recall-v0", "use_lstm=true", "unroll_length=4")
    solo.train(*task, "total_steps=12000")
    teaching = ("use_kickstarting=true", f"kickstarting_path={solo.checkpoint}", "rl_loss_coeff=0")
    student = (f"savedir={tmp_path / 'student'}", "hidden_size=24", "log_interval=1e-6")
    rows = solo.train(*task, *teaching, *student, "total_steps=10000")
    kl = [row["global/kickstarting_loss"] for row in rows if row["global/kickstarting_loss"]]
    assert statistics.fmean(kl[-10:]) < statistics.fmean(kl[:10]) / 5
