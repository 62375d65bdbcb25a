"""Learning, scoring and filming with several agents."""

import statistics

import pytest
import torch

from elasticrl.algorithms.presence import PRESENT
from elasticrl.config import load_config
from elasticrl.envs import EnvPool
from elasticrl.errors import UserError
from elasticrl.nest import map_leaves
from elasticrl.saved import load_agent
from elasticrl.sharing.filming import film
from elasticrl.stats import Statistics
from elasticrl.training.actor import Actor
from elasticrl.training.assembly import assemble

RELAY = ("env.name=tests.puzzles:Relay", "actor_batch_size=8", "unroll_length=6", "use_lstm=true")


def gradient_and_statistics(settings, spoil):
    config = load_config("debug", None, [*RELAY, "seed=1", "batch_size=8", *settings])
    config, task, replica = assemble(config, None, torch.device("cpu"))
    algorithm, keys = replica.algorithm, replica.runner.observation_keys
    observe = algorithm.observe

    def spoiling(frame):
        absent = ~frame.data[PRESENT]
        data = map_leaves(torch.clone, frame.data)
        data["age"][absent], data["baseline"][absent], data["action"][absent] = 8.0, 50.0, 1
        observe(frame._replace(data=data))

    with EnvPool(task.create_env, 0, 8, 1, seed=1, observation_keys=keys) as pool:
        actor = Actor(pool, replica.runner, config, 1, spoiling if spoil else observe)
        while algorithm.wants_experience():
            actor.step(0)
    batch, measured = algorithm.next_batch(), Statistics()
    for loss in algorithm.losses(batch, 0):
        loss.value.backward()
        for name, samples in loss.measurements.items():
            measured.record_many(name, samples.detach())
    assert batch.steps == 2 * 11 == measured["mean_policy_lag"].n
    gradients = [each.grad for each in replica.modules.parameters() if each.grad is not None]
    return gradients, {name: tuple(moments) for name, moments in measured.moments.items()}


@pytest.mark.parametrize(
    "settings", ["algorithm=appo", "algorithm=ppo", "algorithm=impala micro_batch_size=3"]
)
def test_nothing_that_an_absent_agents_row_holds_counts(settings):
    settings = [*settings.split(), "normalize_observations=true"]
    clean, spoiled = (gradient_and_statistics(settings, spoil) for spoil in (False, True))
    torch.testing.assert_close(clean[0], spoiled[0])
    assert clean[1] == {name: pytest.approx(each, abs=1e-5) for name, each in spoiled[1].items()}


def test_a_shared_policy_is_learned_scored_and_filmed(solo, tmp_path, capsys):
    settings = ("actor_batch_size=18", "batch_size=18", "adam_learning_rate=1e-2", "addons=[rnd]")
    rows = solo.train(
        *RELAY,
        *settings,
        "rnd_reward=0.01",
        "discounting=0.5",
        "total_steps=4000",
        "log_interval=99",
    )
    assert "2 of the 18 rows of each batch stay idle" in capsys.readouterr().err
    assert rows[-1]["global/mean_episode_step"] == pytest.approx(11 / 3, abs=0.02)
    assert rows[-1]["global/env/game/length"] == 6
    assert rows[-1]["global/env_act_steps"] == pytest.approx(4000, abs=60)

    agent = load_agent(solo.checkpoint)
    records = agent.play(5, seed=1, greedy=True).records
    assert [(each["return"], each["length"]) for each in records] == [(11 / 3, 6)] * 5
    assert 1.5 < statistics.fmean(agent.at_random().evaluate(100, seed=1)) < 2.2
    filmed = film(agent, tmp_path / "game.gif", episodes=2, greedy=True)
    assert (filmed.frames, filmed.returns) == (14, [11 / 3] * 2)
    limited = load_agent(solo.checkpoint, ["env.max_episode_steps=2"])
    assert limited.evaluate(2, greedy=True) == [2, 2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("actor_batch_size=3", "raise actor_batch_size"), ("swarm_states=1", "several agents")],
)
def test_what_cannot_work_is_refused(solo, setting, message):
    with pytest.raises(UserError, match=message):
        solo.train(*RELAY, setting)
