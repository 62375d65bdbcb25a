"""A policy meets its environment as it knew it: spaces, and what wrappers have measured."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import elasticrl
from elasticrl.cli import main
from elasticrl.errors import UserError
from elasticrl.run.folder import read_checkpoint
from elasticrl.saved import agent_of, load_agent
from tests.toys import Toy


class Cart(Toy):
    """One step, which pays 1 for steer 0 and 1 for gas 2."""

    def __init__(self, order=("steer", "gas")):
        self.action_space = spaces.Dict([(key, spaces.Discrete(3)) for key in order])

    def advance(self, action):
        return float(action["steer"] == 0) + float(action["gas"] == 2), True


class Lever(Toy):
    """Pays what it is given."""

    def __init__(self, high=20.0):
        self.action_space = spaces.Box(10, high, (1,))

    def advance(self, action):
        return float(action[0]), True


class Tide(Toy):
    """Shows 1,000 or 1,002 in turn."""

    def observe(self):
        return [1000 + 2 * (self.t % 2)] * 2

    def advance(self, action):
        return 1.0, self.t == 9


class Hands(Toy):
    def __init__(self, right=("arm", "grip")):
        left, right = ([(key, spaces.Discrete(2)) for key in k] for k in (("grip", "wrist"), right))
        self.action_space = spaces.Dict(left=spaces.Dict(left), right=spaces.Dict(right))

    def advance(self, action):
        return 1.0, True


class Wreck(Tide):
    age = 0

    def advance(self, action):
        self.age += 1
        if self.age == 150:
            raise ValueError("aground")
        return super().advance(action)


def tides(num_envs):
    slots = gymnasium.vector.SyncVectorEnv([Tide] * num_envs)
    return gymnasium.wrappers.vector.NormalizeObservation(slots)


def test_an_action_whose_keys_have_moved_keeps_its_heads(solo):
    settings = {"adam_learning_rate": 0.03, "seed": 1, "env": Cart}
    run = elasticrl.train("debug", total_steps=640, savedir="run", **settings)
    assert run.agent.evaluate(1, greedy=True) == [2]
    assert main(["export", "run", "shared", "--episodes", "1"]) == 0
    for path in ("run", "shared"):
        assert load_agent(path, ["env.kwargs.order=[gas,steer]"]).evaluate(1, greedy=True) == [2]
    tidied = settings | {"env.kwargs.order": ["gas", "steer"], "adam_learning_rate": 0}
    resumed = elasticrl.train("debug", total_steps=700, savedir="run", **tidied)
    warm = elasticrl.train("debug", total_steps=32, warmstart_from_path="run", **tidied)
    assert [each.agent.evaluate(1, greedy=True) for each in (resumed, warm)] == [[2], [2]]
    with pytest.raises(UserError, match=r"action space was \{steer: .* is \{brake: "):
        load_agent("shared", ["env.kwargs.order=[brake,gas]"])
    other = tidied | {"env.kwargs.order": ["gas", "brake"], "group": "other"}
    with pytest.raises(UserError, match="action space was"):
        elasticrl.train("debug", warmstart_from_path="run", **other)


def test_nested_keys_are_ordered_at_their_own_level(solo):
    elasticrl.train("debug", env=Hands, total_steps=32, savedir="run")
    for words in ([], ["env.kwargs.right=[grip,arm]"]):
        assert list(load_agent("run", words).task.actions["right"]) == ["arm", "grip"]


def test_a_failure_does_not_reset_the_saved_statistics(solo):
    env = {"name": Wreck, "wrappers": ["NormalizeObservation"]}
    run = elasticrl.train("debug", env=env, total_steps=640)
    assert run.agent.task.create_env().obs_rms.count > 140


def test_clipaction_hides_no_bounds_but_from_a_policy_that_never_saw_them(solo):
    env = {"name": Lever, "wrappers": ["ClipAction"]}
    run = elasticrl.train("debug", env=env, total_steps=32, savedir="run")
    assert 14 < run.agent.evaluate(1, greedy=True)[0] < 16
    saved = read_checkpoint("run")
    del saved["learner_state"]["experiment"]["spaces"]["the action space"]
    assert agent_of(saved, "run").evaluate(1, greedy=True) == [10]


def test_other_bounds_do_not_change_what_a_policy_does(solo):
    run = elasticrl.train("debug", env=Lever, total_steps=32, savedir="run")
    (before,) = run.agent.evaluate(1, greedy=True)
    assert 14 < before < 16
    assert load_agent("run", ["env.kwargs.high=1000"]).evaluate(1, greedy=True) == [before]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"name": Tide, "wrappers": ["NormalizeObservation"]}, "num_actor_cpus": 1},
        {"env": {"wrappers": ["NormalizeObservation"]}, "tasks": [f"{__name__}:Tide"]},
        {"env": {"name": tides, "vectorized": True}},
    ],
)
def test_a_wrappers_statistics_are_resumed_exported_and_frozen(solo, settings):
    def first_seen(agent):
        env = agent.task.create_env(*[1] * agent.task.vectorized)
        seen = [env.reset(seed=0)[0] for _ in range(50)]
        first, last = (np.ravel(e["state"] if isinstance(e, dict) else e)[0] for e in seen[::49])
        assert first == last
        return first

    run = elasticrl.train("debug", total_steps=640, savedir="run", **settings)
    assert first_seen(run.agent) == pytest.approx(-1, abs=0.25)  # with none, it would be 0
    assert main(["export", "run", "shared", "--episodes", "1"]) == 0
    assert first_seen(load_agent("shared")) == first_seen(run.agent)

    def count():
        kept = read_checkpoint("run")["learner_state"]["wrapper_statistics"]
        return next(value for key, value in kept.items() if key.endswith("count"))

    before = count()
    elasticrl.train("debug", total_steps=700, savedir="run", **settings)
    assert 160 <= before < count()
