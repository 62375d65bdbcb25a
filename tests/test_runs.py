"""Training from Python."""

import json
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import elasticrl
from elasticrl.errors import UserError
from elasticrl.models.auto import AutoModel

pytestmark = pytest.mark.usefixtures("solo")

SCRIPT = """
import json, dataclasses, gymnasium, torch, elasticrl

class Mine(torch.nn.Module):
    @dataclasses.dataclass
    class Settings:
        mine_width: int = 3

    def __init__(self, observations, actions, config):
        super().__init__()
        self.layer = torch.nn.Linear(4, config.mine_width)

    def forward(self, inputs, state):
        outputs = self.layer(inputs["state"])
        return {"policy_logits": outputs[..., :2], "baseline": outputs[..., 2]}, state

run = elasticrl.train(
    "debug", env=lambda: gymnasium.make("CartPole-v1", max_episode_steps=3), model=Mine,
    mine_width=5, num_actor_cpus=1, total_steps=1e9, eval_interval=100, eval_episodes=2,
    callback=lambda row: row.get("global/eval_return") is not None,
)
print(json.dumps([run.model.layer.out_features, run.evaluations[0]]))
"""


def test_a_run_is_the_same_object_now_and_later(tmp_path):
    run = elasticrl.train("debug", total_steps=np.int64(96), savedir=tmp_path / "a", seed=1)
    later = elasticrl.load_run(run.savedir)
    assert (later.savedir, later.config, later.metrics) == (tmp_path / "a", run.config, run.metrics)
    assert run.metrics[-1]["global/env_train_steps"] == 96
    assert not run.model.training
    torch.testing.assert_close(later.model.state_dict(), run.model.state_dict())
    assert later.agent.evaluate(3, seed=0) == run.agent.evaluate(3, seed=0)
    assert run.agent.player()(np.zeros(4), 0.0, True) in (0, 1)


def test_a_scripts_own_classes_and_lambdas_reach_workers_and_evaluations(lab):
    width, evaluation = json.loads(lab.start("script", "-c", SCRIPT).wait().splitlines()[-1])
    assert (width, evaluation["mean_return"], evaluation["episodes"]) == (5, 3, 2)
    assert 100 <= evaluation["steps"] < 200

    run = elasticrl.load_run(lab.folder / "runs/elasticrl/debug")
    assert run.evaluations[0] == evaluation
    with pytest.raises(UserError, match=r"Pass it again, as in elasticrl.load_run\(savedir, env="):
        run.agent.evaluate(1)


def test_objects_that_cannot_be_imported_are_passed_again():
    class Wide(AutoModel):
        @dataclass
        class Settings(AutoModel.Settings):
            hidden_size: int = 9

    def make(limit=5):
        return gymnasium.make("CartPole-v1", max_episode_steps=limit)

    sizes = {"actor_batch_size": 2, "batch_size": 2, "virtual_batch_size": 2, "num_actor_cpus": 0}
    run = elasticrl.train(env=make, model=Wide, total_steps=1, **sizes, **{"env.kwargs.limit": 2})
    assert (run.savedir.name, run.model.policy.in_features) == ("make", 9)
    assert elasticrl.load_run(run.savedir, env=make, model=Wide).agent.evaluate(2) == [2, 2]


def test_with_no_recipe_the_model_suits_the_environment():
    run = elasticrl.train(env="CartPole-v1", total_steps=1, num_actor_cpus=0)
    assert (run.config.model, run.config.group) == ("auto", "CartPole-v1")


def test_a_callback_sees_each_row_and_can_stop_the_run_which_then_resumes():
    rows = []

    def stop_at_the_third(row):
        rows.append(row)
        return len(rows) == 3

    settings = {"total_steps": 1e9, "log_interval": 0.05}
    run = elasticrl.train("debug", callback=stop_at_the_third, **settings)
    assert len(rows) == 4  # with the row at exit
    steps = rows[-1]["global/env_train_steps"]
    with pytest.raises(ZeroDivisionError):
        elasticrl.train("debug", callback=lambda row: row["local/SPS"] and 1 / 0, **settings)
    assert torch.load(run.savedir / "checkpoint.tar")["learner_state"]["progress"]["steps"] > steps


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_raises_and_the_process_is_left_as_it_was(tmp_path, number, raised):
    def process():
        logger = logging.getLogger("elasticrl")
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
        threads = torch.get_num_threads(), sys.getswitchinterval()
        random = torch.get_rng_state().tolist()
        return handlers, threads, random, logger.handlers[:], logger.level, logger.propagate

    seen = []

    def interrupt(row):
        if row["model_version"] > 1 and not seen:
            os.kill(os.getpid(), number)
        seen.extend([row["model_version"]] * (row["model_version"] > 1))

    torch.set_num_threads(2)
    try:
        before = process()
        with pytest.raises(raised):
            elasticrl.train("debug", total_steps=1e9, log_interval=0.05, callback=interrupt)
        assert process() == before
    finally:
        torch.set_num_threads(1)
    assert (
        torch.load(tmp_path / "latest/checkpoint.tar")["learner_state"]["model_version"] == seen[-1]
    )


def test_with_connect_a_call_is_one_peer_even_off_the_main_thread(lab):
    settings = {"connect": lab.hosted_broker(), "min_peers": 2, "total_steps": 3200}
    other = lab.peer("other", *(f"{key}={value}" for key, value in settings.items()))
    with ThreadPoolExecutor() as threads:
        last = threads.submit(elasticrl.train, "debug", **settings).result().metrics[-1]
    other.wait()
    assert 0 < last["local/env_train_steps"] < last["global/env_train_steps"]


def test_a_finished_run_is_returned_only_for_its_own_settings():
    first = elasticrl.train("debug", total_steps=32, seed=1)
    assert elasticrl.train("debug", total_steps=32, seed=1).metrics == first.metrics
    for change in ({"seed": 2}, {"entropy_cost": 0.5}, {"actor_batch_size": 8}):
        with pytest.raises(UserError, match=rf"holds .*\({next(iter(change))} was"):
            elasticrl.train("debug", total_steps=32, **{"seed": 1} | change)


def test_a_function_replaces_a_recipes_vector_environment_and_is_never_mistaken_for_another():
    def train(env):
        return elasticrl.train("cartpole", env=env, total_steps=1, num_actor_cpus=0)

    short, long = (partial(gymnasium.make, "CartPole-v1", max_episode_steps=n) for n in (2, 3))
    assert train({"name": short}).agent.evaluate(1) == [2]
    with pytest.raises(UserError, match=r"env\.name was"):
        train(long)
    with pytest.raises(UserError, match="no telling"):
        train(short)


def test_a_run_opens_without_its_addon_whose_settings_can_still_be_read():
    class Local(elasticrl.Addon):
        @dataclass
        class Settings:
            local_cost: float = 0.0

    own = {"addons": [Local], "local_cost": 0.3, "schedules": {"local_cost": [(0, 0.3), (9, 0)]}}
    run = elasticrl.load_run(elasticrl.train("debug", total_steps=32, **own).savedir)
    assert run.config.local_cost == 0.3
    assert len(run.agent.evaluate(2)) == 2


def test_only_true_stops_a_run():
    run = elasticrl.train("debug", total_steps=96, log_interval=1e-9, callback=len)
    assert run.metrics[-1]["global/env_train_steps"] == 96


def test_a_grids_runs_are_found(tmp_path):
    for seed in (1, 2):
        elasticrl.train("debug", total_steps=32, seed=seed, savedir=f"grid/seeds/{seed}")
    assert [run.config.seed for run in elasticrl.load_runs(tmp_path)] == [1, 2]
    with pytest.raises(UserError, match="no run in or below"):
        elasticrl.load_runs("nowhere")


def test_the_progress_bar_reaches_the_end(capsys):
    elasticrl.train("debug", total_steps=64, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"env": gymnasium.make("CartPole-v1")}, "not an instance of TimeLimit"),
        ({"model": torch.nn.Linear(1, 1)}, "not an instance of Linear"),
        ({"addons": [dict]}, "not a class derived from Addon"),
    ],
)
def test_mistakes_are_named(settings, words):
    with pytest.raises(UserError, match=words):
        elasticrl.train("debug", **settings)
