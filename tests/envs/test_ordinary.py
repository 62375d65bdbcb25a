"""Environments as people write them, each with the result that is right."""

import socket

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import elasticrl
from elasticrl.addons.e3b import BONUS
from elasticrl.catalog import find_task
from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.saved import load_agent
from elasticrl.sharing.filming import film
from elasticrl.training.assembly import assemble
from tests.integration.lab import free_address
from tests.toys import Toy

ALONE = {"actor_batch_size": 1, "batch_size": 1, "virtual_batch_size": 1}


class Harbour(Toy):
    """Holds a port, so there can be only one. Three steps pay 5 each."""

    def __init__(self, port):
        self.socket = socket.create_server(("127.0.0.1", port))

    def advance(self, action):
        return 5.0, self.t == 3

    def close(self):
        self.socket.close()


class Locks(Toy):
    """Half of its doors are locked, and trying one costs 1."""

    action_space = spaces.Discrete(6)

    def begin(self):
        self.open = self.np_random.permutation(6) < 3

    def action_masks(self):
        return self.open

    def advance(self, action):
        reward = float(self.open[action]) - 1
        self.begin()
        return reward, self.t == 5


def test_an_evaluation_has_no_more_environments_than_the_run_had(solo):
    env = {"name": Harbour, "kwargs": {"port": int(free_address().partition(":")[2])}}
    assert elasticrl.train("debug", env=env, total_steps=16, **ALONE).agent.evaluate(3) == [15] * 3


def test_a_vector_environment_is_not_taken_for_a_single_one(solo):
    with pytest.raises(UserError, match="gave a vector environment"):
        elasticrl.train("debug", env=lambda: locked(2))


def test_slots_cannot_share_an_environment(solo):
    one = gymnasium.make("CartPole-v1")
    with pytest.raises(UserError, match="the same one twice"):
        elasticrl.train("debug", env=lambda: gymnasium.wrappers.ClipReward(one, -1, 1))
    assert elasticrl.train("debug", env=lambda: one, total_steps=16, **ALONE).metrics


def test_masks_from_a_method_hold_in_training_evaluation_and_the_bare_model(solo):
    run = elasticrl.train("debug", env=Locks, total_steps=320, **{"env.max_episode_steps": 4})
    assert run.metrics[-1]["global/mean_episode_return"] == 0
    assert run.agent.evaluate(20) == [0] * 20
    mask = torch.tensor([[[1, 0, 0, 1, 0, 1]]])
    inputs = {"state": torch.zeros(1, 1, 2), "prev_action": torch.zeros(1, 1, dtype=torch.int64)}
    inputs |= {"reward": torch.zeros(1, 1), "done": torch.ones(1, 1, dtype=torch.bool)}
    for model in (run.model, elasticrl.load_model(run.savedir)):
        assert model(inputs, ())[0]["policy_logits"].isfinite().all()
        logits = model(inputs | {"action_mask": mask}, ())[0]["policy_logits"]
        assert logits.isfinite().tolist() == mask.bool().tolist()


def test_the_last_row_has_the_final_return(solo):
    settings = {"total_steps": 368, "log_interval_steps": 352, "log_interval": 99}
    rows = elasticrl.train(
        "debug", env=Treadmill, **{"env.max_episode_steps": 40}, **settings
    ).metrics
    assert rows[0]["global/episodes_done"] == rows[1]["global/episodes_done"]
    assert [row["global/mean_episode_return"] for row in rows] == [40, 40]


@pytest.mark.parametrize(
    ("task", "limit", "length", "is_cut"),
    [("CliffWalking-v0", 5, 5, True), ("Catch-v0", 5, 5, True), ("Catch-v0", 9, 9, False)],
)
def test_envpools_steps_are_counted_here(task, limit, length, is_cut):
    pytest.importorskip("envpool")
    config = load_config(
        "debug", None, [f"env.name=envpool/{task}", f"env.max_episode_steps={limit}"]
    )
    create_env = assemble(config, None, torch.device("cpu")).task.create_env
    with elasticrl.EnvPool(create_env, 0, 2, 1, vectorized=True) as pool:
        pool.step(0).arrays()
        for step in range(1, 3 * length + 1):
            result = pool.step(0, np.zeros(2, np.int64)).arrays()
            assert result.done.tolist() == [step % length == 0] * 2
            assert result.truncated.tolist() == [is_cut and step % length == 0] * 2


@pytest.mark.slow
@torch.no_grad()
def test_e3b_stays_exact_through_a_long_episode():
    config = load_config("debug", None, ["addons=e3b", "seed=1"])
    e3b = assemble(config, None, torch.device("cpu")).replica.addons.named["e3b"]
    frames = {"state": torch.randn(5000, 1, 4) / 10, "done": torch.zeros(5000, 1, dtype=torch.bool)}
    state, features = e3b.initial_state(1), []
    for t in range(5000):
        frame = {key: each[t : t + 1] for key, each in frames.items()}
        kept, state = e3b.watch(frame, state)
        features.append(e3b.features(frame)[0, 0].double())
    earlier, last = torch.stack(features[:-1]), features[-1]
    covariance = earlier.T @ earlier + config.e3b_ridge * torch.eye(len(last))
    expected = (last @ torch.linalg.solve(covariance, last)).item()
    assert kept[BONUS].item() == pytest.approx(expected, rel=1e-4)


class Salary(Toy):
    def advance(self, action):
        return 5.0, self.t == 10


class Treadmill(Toy):
    def advance(self, action):
        return 1.0, False


class Taxed(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 4, *rest


CLIP = {"name": "ClipReward", "kwargs": {"min_reward": -1, "max_reward": 1}}


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"name": Salary, "wrappers": [CLIP]}},
        {"env": {"name": Salary, "wrappers": [Taxed]}},
        {"env": lambda: gymnasium.wrappers.ClipReward(Salary(), -1, 1)},
        {"env": lambda: lambda: Taxed(gymnasium.wrappers.RecordEpisodeStatistics(Salary()))},
        {"env": {"wrappers": [CLIP]}, "tasks": [f"{__name__}:Salary"]},
    ],
)
def test_a_score_is_the_tasks_own_reward(solo, settings):
    run = elasticrl.train("debug", total_steps=160, rms_reward_norm=False, **settings)
    last = run.metrics[-1]
    assert (last["global/mean_episode_return"], last["global/reward_normalised"]) == (50, 1)
    assert run.agent.evaluate(6) == [50] * 6


@pytest.mark.slow
def test_an_evaluation_of_a_task_with_no_end_ends(solo, caplog):
    elasticrl.train("debug", env=Treadmill, total_steps=32, savedir="run")
    assert load_agent("run").evaluate(2) == [10_000] * 2
    assert "2 of 2 episodes" in caplog.text and "env.max_episode_steps" in caplog.text
    assert load_agent("run", ["env.max_episode_steps=10001"]).evaluate(1) == [10_001]


@pytest.mark.slow
@pytest.mark.parametrize("env", ["'CartPole-v1'", "'Mine-v0'", "lambda: gymnasium.make('Mine-v0')"])
def test_every_process_builds_what_the_script_has_registered(lab, env):
    script = f"""if True:
        import elasticrl, gymnasium
        cartpole = gymnasium.spec("CartPole-v1").entry_point
        for name in ("CartPole-v1", "Mine-v0"):
            gymnasium.register(name, cartpole, max_episode_steps=5)
        settings = dict(total_steps=64, eval_interval=64, eval_episodes=4, num_actor_cpus=1)
        run = elasticrl.train("debug", env={env}, **settings)
        logged = run.metrics[-1]["global/mean_episode_return"]
        print("scores", logged, run.evaluations[0]["mean_return"])
    """
    assert "scores 5.0 5.0" in lab.start("script", "-c", script).wait()


def clipped_above(num_envs):
    slots = gymnasium.vector.SyncVectorEnv([Salary] * num_envs)
    return gymnasium.wrappers.vector.ClipReward(slots, -1, 1)


def clipped_within(num_envs):
    make = lambda: gymnasium.wrappers.ClipReward(Salary(), -1, 1)  # noqa: E731
    return gymnasium.vector.SyncVectorEnv([make] * num_envs, autoreset_mode="SameStep")


def clipped_apart(num_envs):
    make = lambda: gymnasium.wrappers.ClipReward(Salary(), -1, 1)  # noqa: E731
    return gymnasium.vector.AsyncVectorEnv([make] * num_envs)


def locked(num_envs):
    return gymnasium.vector.SyncVectorEnv([Locks] * num_envs)


@pytest.mark.parametrize(
    ("settings", "score"),
    [
        ({"env": {"name": clipped_above, "vectorized": True}}, 50),
        ({"env": {"name": clipped_within, "vectorized": True}}, 50),
        ({"env": {"name": clipped_apart, "vectorized": True}}, 50),
        ({"env": {"name": locked, "vectorized": True}}, 0),
        ({"env": {"vectorized": False}, "tasks": [f"{__name__}:Locks"]}, 0),
    ],
)
def test_scores_and_masks_hold_in_vectors_and_lists(solo, settings, score):
    run = elasticrl.train("debug", total_steps=160, **settings)
    assert run.metrics[-1]["global/mean_episode_return"] == score
    assert run.agent.evaluate(6) == [score] * 6


class DrawnLocks(Locks):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def advance(self, action):
        reward, is_over = super().advance(action)
        return reward + 5, is_over

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def test_a_film_is_masked_and_scored_as_an_evaluation_is(solo, tmp_path):
    run = elasticrl.train("debug", env={"name": DrawnLocks, "wrappers": [CLIP]}, total_steps=32)
    assert film(run.agent, tmp_path / "film.gif", episodes=4).returns == [25] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shaped"),
    [
        ("score", ["reward_explore=1", "penalty_time=-3", "env.max_episode_steps=60"]),
        ("ALE/SpaceInvaders-v5", ["env.kwargs.reward_clipping=true"]),
        ("envpool/SpaceInvaders-v5", ["env.kwargs.reward_clip=true"]),
    ],
)
def test_no_setting_of_a_suite_shapes_its_score(name, shaped):
    def play(*words):
        task = find_task(
            load_config("debug", None, [f"env.name={name}", "env.vectorized=false", *words])
        )
        actions, paid = np.random.default_rng(0), 0.0
        with elasticrl.EnvPool(
            task.create_env, 0, 1, 1, seed=1, vectorized=task.vectorized
        ) as pool:
            pool.step(0).arrays()
            while not (result := pool.step(0, actions.integers(6, size=1)).arrays()).done[0]:
                paid += result.reward[0]
            return paid + result.reward[0], result.episode_return[0]

    paid, score = play(*shaped)
    assert paid != score
    assert (score, score) == pytest.approx(play(*shaped[2:]), abs=1e-4)


class Echo(Toy):
    """Eight steps, each of which pays for repeating what it shows. Its unit may change."""

    def __init__(self, pay=1.0, first=None):
        self.pay, self.first, self.age, self.hits = pay, first or pay, 0, 0

    def begin(self):
        self.cue, self.hits = int(self.np_random.integers(2)), 0

    def observe(self):
        return self.cue, 0

    def advance(self, action):
        self.age += 1
        is_late = self.age > 150
        hit = action == self.cue if is_late or self.first == self.pay else self.t % 2 == 0
        self.hits += hit
        self.cue = int(self.np_random.integers(2))
        return hit * (self.pay if is_late else self.first), self.t == 8

    def info(self):
        return {"hits": self.hits}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kwargs",
    [
        {"pay": 1e-6},
        {"pay": 1e-30},
        {"pay": 1e20},
        {"first": 1.0, "pay": 1e-6},
        {"first": 1.0, "pay": 0.02},
        {"first": 1.0, "pay": 1e20},
    ],
)
def test_the_rewards_unit_does_not_matter(solo, kwargs):
    steps = 1e5 if "first" in kwargs else 4e4
    env = {"name": Echo, "kwargs": kwargs, "vectorized": False}
    run = elasticrl.train("cartpole", env=env, total_steps=steps, seed=1, log_interval_steps=4096)
    assert run.metrics[-1]["global/env/hits"] > 7.5
