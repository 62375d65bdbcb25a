"""What an algorithm of one's own builds on: a torch optimizer, a replay and a distribution."""

import io
import pickle
import signal
import statistics

import numpy as np
import pytest
import torch
from torch import nn

import elasticrl
from elasticrl.errors import UserError
from elasticrl.run.folder import read_checkpoint
from elasticrl.saved import load_agent
from examples import dqn, extensions
from tests.integration.lab import ROOT, assert_agreement
from tests.toys import Counter


class Plainly(extensions.Reinforce):
    def __init__(self, parts, config):
        super().__init__(parts, config)
        weights = parts.runner.model.parameters()
        self.optimizer = torch.optim.Adam(weights, config.adam_learning_rate, eps=1e-7)


class Halving(Plainly):
    def apply(self, trained_steps, committed):
        self.optimizer.param_groups[0]["lr"] /= 2
        return super().apply(trained_steps, committed)


class Twofold(extensions.Reinforce):
    def __init__(self, parts, config):
        super().__init__(parts, config)
        first, *others = parts.runner.model.parameters()
        del self.optimizer
        self.one = torch.optim.Adam([first], config.adam_learning_rate / 2)
        self.other = torch.optim.RMSprop(others)


def test_several_are_all_stepped_and_saved(solo):
    for steps in (64, 128):
        elasticrl.train(
            "debug", algorithm=Twofold, savedir="run", total_steps=steps, adam_learning_rate=0.1
        )
    saved = read_checkpoint("run")["learner_state"]["optimizer"]
    assert saved["state"][0]["step"] == saved["others"]["other"]["state"][0]["step"] == 4


def test_a_torch_optimizer_takes_the_steps_that_ours_does(solo):
    settings = {"seed": 1, "total_steps": 320, "grad_norm_clipping": 0.01}
    plain = elasticrl.train("debug", algorithm=Plainly, savedir="plain", **settings)
    ours = elasticrl.train("debug", algorithm=extensions.Reinforce, savedir="ours", **settings)
    torch.testing.assert_close(plain.model.state_dict(), ours.model.state_dict())


def test_it_resumes_with_its_moments_and_its_rate_unless_that_is_changed(solo):
    def rate_after(steps, rate):
        elasticrl.train(
            "debug", algorithm=Halving, savedir="run", total_steps=steps, adam_learning_rate=rate
        )
        saved = read_checkpoint("run")["learner_state"]["optimizer"]
        assert max(each["step"] for each in saved["state"].values()) == steps / 32
        return saved["param_groups"][0]["lr"]

    assert [rate_after(32, 0.8), rate_after(64, 0.8), rate_after(96, 0.1)] == [0.4, 0.2, 0.05]


@pytest.mark.parametrize(
    "setting",
    [
        {"optimizer": "rmsprop"},
        {"weight_decay": 0.1},
        {"anneal_learning_rate": True},
        {"schedules": {"adam_learning_rate": [[0, 1e-3], [9, 0]]}},
    ],
)
def test_a_setting_that_it_lacks_is_refused(solo, setting):
    with pytest.raises(UserError, match=r"Nothing in this run reads .* builds its own optimizer"):
        elasticrl.train("debug", algorithm=Plainly, **setting)


@pytest.mark.parametrize(("limit", "last"), [(None, 0), (3, 0.5)], ids=["an end", "a time limit"])
def test_the_replay_gives_what_happened(solo, limit, last):
    """`Counter` shows its episode's steps and its life's, and pays the second."""
    drawn = []

    class Looking(extensions.Reinforce):
        def __init__(self, parts, config):
            super().__init__(parts, config)
            self.replay = elasticrl.Replay(parts, 100)

        def observe(self, frame):
            super().observe(frame)
            self.replay.add(frame)

        def close(self):
            drawn.extend(self.replay.sample(500, 0.5, nstep) for nstep in (1, 2))

    env = {"name": Turnstile, "max_episode_steps": limit}
    elasticrl.train("debug", env=env, algorithm=Looking, total_steps=320)
    one, two = drawn
    (t, age), end = one.inputs["state"][0].T, (limit or 5) - 1
    assert set(t.tolist()) == set(range(end + 1)) and age.min() > 50
    assert one.inputs["done"][0].tolist() == (t == 0).tolist()
    assert one.reward[0].tolist() == (age + 1).tolist()
    assert one.discount[0].tolist() == np.where(t == end, last, 0.5).tolist()
    assert (
        one.next_inputs["state"][one.discount > 0, 1].tolist()
        == one.reward[one.discount > 0].tolist()
    )
    assert one.action.tolist() == one.next_inputs["prev_action"].tolist()
    masks = one.next_inputs["action_mask"][0].tolist()
    assert masks == [[1, 1] if each == 4 else [each % 2, 1 - each % 2] for each in t.tolist()]
    whole = two.discount == 0.25
    age = two.inputs["state"][whole, 1]
    assert len(age) > 100 and two.reward[whole].tolist() == (age + 1 + 0.5 * (age + 2)).tolist()


class Turnstile(Counter):
    """Only the action `t % 2` is legal, as its info says."""

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def info(self):
        return {"action_mask": np.eye(2, dtype=np.int8)[self.t % 2]}


class Stubborn(elasticrl.Distribution):
    def sample(self, logits, generator):
        return torch.ones(logits.shape[:-1], dtype=torch.int64)

    def mode(self, logits):
        return 0 * self.sample(logits, None)


class Bare(nn.Module):
    def __init__(self, observations, actions, config):
        super().__init__()
        self.config, self.layer = config, nn.Linear(observations["state"].shape[0], 3)

    def forward(self, inputs, state):
        outputs = self.layer(inputs["state"])
        return {"baseline": outputs[..., 0], "policy_logits": outputs[..., 1:]}, state


class Deciding(dqn.QNetwork):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.distribution = Stubborn()


def test_a_models_distribution_draws_its_actions(solo):
    settings = {"model": Deciding, "env": "tests.run.toys:Restless", "total_steps": 1100}
    run = elasticrl.train("debug", algorithm=dqn.Dqn, **settings)
    assert run.metrics[-1]["global/mean_episode_return"] == 5
    assert (run.agent.evaluate(2), run.agent.evaluate(2, greedy=True)) == ([5, 5], [0, 0])
    with pytest.raises(UserError, match="needs a log_prob, and Stubborn has none"):
        elasticrl.train("debug", savedir="appo", **settings)


def test_a_plain_module_keeps_its_class_and_can_be_pickled(solo):
    run = elasticrl.train("debug", model=Bare, total_steps=64, hidden_size=3)
    for model in (run.model, elasticrl.load_model(run.savedir)):
        assert type(model) is Bare and model.initial_state(1) == ()
        torch.save(model, io.BytesIO())
        again = pickle.loads(pickle.dumps(model))
        assert torch.equal(again.layer.weight, model.layer.weight) and again.config.hidden_size == 3


def test_the_example_is_short():
    assert len((ROOT / "examples/dqn.py").read_text().splitlines()) < 80


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_dqn_solves_cartpole_on_two_peers_through_a_kill(lab):
    settings = (f"connect={lab.hosted_broker()}", "log_interval_steps=2000", "peer_timeout=30")
    start = lambda name: lab.peer(name, *settings, config=ROOT / "examples/dqn.yaml")  # noqa: E731
    ant, bee = start("ant"), start("bee")
    ant.until_row(lambda row: row["num_peers"] == 2 and row["model_version"] > 500, "updates", 300)
    ant.send(signal.SIGKILL)
    cat = start("cat")
    for peer in (bee, cat):
        peer.wait(timeout=500)
    assert cat.rows()[-1]["local/env_train_steps"] > 10_000
    assert_agreement(bee, cat, at_least=5)
    assert max(row["global/mean_episode_return"] or 0 for row in bee.rows()) > 200
    assert statistics.fmean(load_agent(lab.savedir).evaluate(64, seed=1, greedy=True)) >= 475
