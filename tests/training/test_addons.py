"""Add-ons, with each algorithm and with one another."""

import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch import nn

import elasticrl
from elasticrl.addons.e3b import BONUS, E3b
from elasticrl.addons.rnd import Rnd
from elasticrl.algorithms.impala import Impala
from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.models.auto import AutoModel
from elasticrl.models.runner import Runner
from elasticrl.stats import Statistics
from examples import curiosity
from tests.integration.lab import assert_agreement
from tests.sharing.policies import untrained

HERE = __name__
ALGORITHMS = ("impala", "appo", "ppo")


class Bribe(elasticrl.Addon):
    """Pays for the action 1, and takes away the environment's reward."""

    def rewards(self, frames):
        return frames["action"][:-1] - frames["reward"][1:]


class Pull(elasticrl.Addon):
    """Draws a parameter of its own to 1, and checks what it is shown."""

    @dataclass
    class Settings:
        pull_cost: float = 1.0

    def __init__(self, observations, actions, config):
        super().__init__()
        self.config, self.weight = config, nn.Parameter(torch.zeros(()))

    def losses(self, frames, outputs):
        assert len(frames["action"]) == len(outputs["baseline"]) == self.config.unroll_length + 1
        assert (frames["prev_action"][1:] == frames["action"][:-1]).all()
        return {"pull": self.config.pull_cost * (self.weight - 1).square()}


class Telling(AutoModel):
    def forward(self, inputs, state):
        outputs, state = super().forward(inputs, state)
        return outputs | {"doubt": outputs["baseline"] * 0 + 7, "spare": outputs["baseline"]}, state


class Listening(elasticrl.Addon):
    def losses(self, frames, outputs):
        return {"heard": outputs["doubt"], "spare_loss": outputs["spare"][:-1].square()}


class Derived(Impala):
    pass


def weights(solo):
    return solo.state()["model"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rewards_steer_the_policy_while_the_logged_return_stays_the_environments(solo, algorithm):
    settings = ("adam_learning_rate=0.02", "discounting=0.5", "rms_reward_norm=false")
    rows = solo.train(f"addons={HERE}:Bribe", f"algorithm={algorithm}", *settings, "audit=true")
    agent = elasticrl.load_run(solo.savedir).agent
    left, right = agent.play(10, seed=0).action_counts
    assert right > 10 * left
    last = rows[-2]
    assert last["global/reward_normalised"] == pytest.approx(1 + last["global/reward/Bribe"])
    assert last["global/mean_episode_return"] == last["global/mean_episode_step"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_addons_combine_and_are_trained_logged_saved_and_resumed(solo, tmp_path, algorithm):
    teacher = ("use_kickstarting=true", f"kickstarting_path={untrained(tmp_path)}")
    settings = (f"addons=[rnd,e3b,{HERE}:Pull]", f"algorithm={algorithm}", "log_interval=100")
    last = solo.train(*settings, *teacher, "total_steps=320")[-1]
    for name in ("rnd_loss", "e3b_loss", "pull", "kickstarting_loss", "reward/rnd", "reward/e3b"):
        assert last[f"global/{name}"] > 0
    before = solo.state()["addons"]
    solo.train(*settings, *teacher, "total_steps=352")
    after = solo.state()["addons"]
    assert 0.005 < before[f"{HERE}:Pull"]["weight"] < after[f"{HERE}:Pull"]["weight"]
    assert before["rnd"]["target.head.weight"].equal(after["rnd"]["target.head.weight"])
    assert not before["rnd"]["predictor.head.weight"].equal(after["rnd"]["predictor.head.weight"])


@pytest.mark.parametrize("algorithm", ["appo", "ppo"])
def test_an_addon_with_no_weight_changes_nothing(solo, tmp_path, algorithm):
    common = (f"algorithm={algorithm}", "total_steps=160", "grad_norm_clipping=0")
    solo.train(*common)
    solo.train(*common, f"addons={HERE}:Pull", "pull_cost=0", f"savedir={tmp_path / 'with'}")
    torch.testing.assert_close(elasticrl.load_model(tmp_path / "with").state_dict(), weights(solo))


@pytest.mark.parametrize("algorithm", ["appo", "ppo"])
def test_micro_batches_give_an_addons_whole_gradient(solo, tmp_path, algorithm):
    common = (f"algorithm={algorithm}", "total_steps=32", "optimizer=torch.optim:SGD", "addons=e3b")
    solo.train(*common, "adam_learning_rate=0.1")
    solo.train(*common, "adam_learning_rate=0.1", "micro_batch_size=3", f"savedir={tmp_path / 'm'}")
    split = torch.load(tmp_path / "m/checkpoint.tar")["learner_state"]
    torch.testing.assert_close(split["addons"], solo.state()["addons"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("algorithm", ["appo", "ppo"])
def test_named_outputs_reach_addons_and_the_logs(solo, algorithm):
    settings = (f"model={HERE}:Telling", f"addons={HERE}:Listening", f"algorithm={algorithm}")
    last = solo.train(*settings, "total_steps=64", "log_interval=100")[-1]
    assert last["global/model/doubt"] == last["global/heard"] == 7


def test_addons_may_come_and_go_between_resumes(solo):
    solo.train("total_steps=64", "addons=rnd")
    solo.train("total_steps=96", "addons=[e3b,rnd]")
    steps = {each["step"].item() for each in solo.state()["optimizer"]["state"].values()}
    assert steps == {1, 3}
    assert solo.train("total_steps=128")[-1]["model_version"] == 4


def test_an_algorithm_of_ones_own_keeps_kickstarting_or_is_refused(solo, tmp_path):
    teacher = ("use_kickstarting=true", f"kickstarting_path={untrained(tmp_path)}")
    with pytest.raises(UserError, match="would pass over kickstarting"):
        solo.train("algorithm=examples.extensions:Reinforce", *teacher)
    last = solo.train(f"algorithm={HERE}:Derived", *teacher, "total_steps=64", "log_interval=99")[
        -1
    ]
    assert last["global/kickstarting_loss"] > 0


@pytest.mark.parametrize(
    ("method", "answer", "words"),
    [
        ("rewards", lambda frames: frames["reward"], "one fewer in time"),
        ("losses", lambda frames: frames["reward"], "must give a dict"),
        ("losses", lambda frames: {"policy_loss": frames["reward"]}, "already a statistic"),
    ],
)
def test_a_faulty_addon_is_told_what_is_wrong(solo, method, answer, words):
    faulty = type("Faulty", (elasticrl.Addon,), {method: lambda _, frames, *rest: answer(frames)})
    with pytest.raises(UserError, match=words):
        elasticrl.train("debug", addons=[faulty])


def test_a_loss_that_is_already_a_mean_is_refused(solo):
    class Averaging(Impala):
        def loss(self, *arguments):
            return {"total_loss": super().loss(*arguments)["total_loss"].mean()}

    with pytest.raises(UserError, match="for each step"):
        elasticrl.train("debug", algorithm=Averaging)


def attached(kind, *settings):
    torch.manual_seed(0)
    observations, actions = spaces.Dict(state=spaces.Box(-9, 9, (3,))), spaces.Discrete(2)
    config = load_config("debug", None, settings)
    model = AutoModel(observations, actions, config)
    addon = kind(observations, actions, config)
    addon.attach(Runner(model, observations, actions, torch.device("cpu")), Statistics())
    return addon


@torch.no_grad()
def test_e3bs_bonus_is_the_ellipse_of_the_episode_so_far():
    addon = attached(E3b, "addons=e3b", "e3b_size=5").double()
    addon.embedding.forward = lambda frames: frames["state"]
    frames = {"state": torch.randn(9, 2, 5).double(), "done": torch.zeros(9, 2, dtype=torch.bool)}
    frames["done"][0] = frames["done"][4, 1] = True
    state, features = addon.initial_state(2), addon.features(frames)
    state = (state[0].double(),)
    for t in range(9):
        seen, state = addon.watch({key: each[t : t + 1] for key, each in frames.items()}, state)
        for lane in range(2):
            earlier, now = features[4 if lane and t >= 4 else 0 : t, lane], features[t, lane]
            expected = now @ torch.linalg.solve(earlier.T @ earlier + 0.1 * torch.eye(5), now)
            expected *= ~frames["done"][t, lane]
            assert seen[BONUS][0, lane].item() == pytest.approx(expected.item(), rel=1e-5)


def test_rnd_pays_less_for_what_it_has_learned():
    addon = attached(Rnd, "addons=rnd", "rnd_size=16")
    familiar = {"state": torch.ones(2, 1, 3), "done": torch.zeros(2, 1, dtype=torch.bool)}
    optimizer = torch.optim.SGD(addon.predictor.parameters(), 0.3)
    for _ in range(100):
        optimizer.zero_grad()
        addon.losses(familiar, {})["rnd_loss"].mean().backward()
        optimizer.step()
    both = {"state": torch.tensor([[[1.0, 1, 1], [1, -2, 0]]] * 2), "done": torch.zeros(2, 2) > 0}
    old, new = addon.rewards(both | addon.watch(both, ())[0])[0]
    assert new > 100 * old


@pytest.mark.slow
def test_the_example_is_short_and_trains_on_two_peers_through_a_kill_and_a_resume(lab):
    assert len(Path(curiosity.__file__).read_text().splitlines()) < 60
    name = "examples.curiosity:Curiosity"
    settings = (f"connect={lab.hosted_broker()}", f"addons={name}", "curiosity_reward=0.2")
    settings += ("optimizer=muon", "schedules.entropy_cost=[[0,0.1],[1e5,0]]")
    settings += ("total_steps=1e9", "audit=true")
    first = lab.peer("first", *settings)
    first.until_training()
    second = lab.peer("second", *settings)
    stranger = lab.peer("stranger", *settings, "curiosity_reward=0.3")
    joined = second.until_training(peers=2)["model_version"]
    second.until_row(lambda row: row["model_version"] > joined + 20, "updates together")
    assert "curiosity_reward" in stranger.wait(2)
    first.send(signal.SIGKILL)
    second.until_row(lambda row: row["is_leader"] and row["num_peers"] == 1, "leading")
    second.stop()
    assert_agreement(first, second, at_least=10)

    saved = torch.load(lab.checkpoint)["learner_state"]
    third = lab.peer("third", *settings, "adam_learning_rate=0")
    assert third.until_training()["global/curiosity_loss"] > 0
    third.stop()
    resumed = torch.load(lab.checkpoint)["learner_state"]
    assert resumed["model_version"] > saved["model_version"]
    torch.testing.assert_close(resumed["addons"][name], saved["addons"][name], atol=0, rtol=0)
