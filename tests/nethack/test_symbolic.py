import copy

import numpy as np
import pytest
import torch

from elasticrl.catalog import build_model, find_task
from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.envs import EnvPool
from elasticrl.nethack.actions import Intent, actions_of
from tests.integration.lab import ROOT
from tests.sharing.policies import evaluated, untrained

SMALL = ("local_peers=1", "num_actor_cpus=0", "actor_batch_size=4", "batch_size=4")


def model_and_frames(*settings):
    config = load_config("nethack_small", None, ["env.max_episode_steps=5", *settings])
    task = find_task(config)
    torch.manual_seed(0)
    model, frames = build_model(config, task), []
    with EnvPool(task.create_env, 0, 3, 1, seed=0) as pool:
        for action in torch.randint(16, (12, 3)):
            frame = pool.step(0, action).result() | {"prev_action": action}
            frames.append({key: value.clone() for key, value in frame.items()})
    return model, {key: torch.stack([each[key] for each in frames]) for key in frames[0]}


@pytest.mark.parametrize("use_lstm", [False, True])
def test_acting_learning_and_the_plain_twin_agree(use_lstm):
    model, frames = model_and_frames(f"use_lstm={use_lstm}")
    assert frames["done"].any()
    plain = copy.deepcopy(model)
    plain.plain = True
    whole = [each(frames, each.initial_state(3))[0] for each in (model, plain)]
    torch.testing.assert_close(*whole)
    for outputs in whole:
        sum(each.square().sum() for each in outputs.values()).backward()
    for fast, twin in zip(model.parameters(), plain.parameters(), strict=True):
        assert fast.grad.any()
        torch.testing.assert_close(fast.grad, twin.grad, atol=1e-4, rtol=1e-4)

    state, policy = model.initial_state(3), model.for_acting()
    for t in range(12):
        with torch.no_grad():
            outputs, state = policy({key: each[t : t + 1] for key, each in frames.items()}, state)
        torch.testing.assert_close(
            outputs, {key: each[t : t + 1] for key, each in whole[0].items()}
        )


@pytest.mark.parametrize(
    ("task", "repaired"), [("score", True), ("score", False), ("challenge", False)]
)
def test_a_directions_score_follows_it_to_its_own_actions(task, repaired):
    model, frames = model_and_frames(f"env.name={task}", f"repaired_actions={repaired}")
    torch.nn.init.zeros_(model.policy.weight)
    intents = np.array([action.intent for action in actions_of(task, {}, repaired=repaired)])
    moves = [np.flatnonzero(intents == Intent.MOVE + way).item() for way in range(8)]
    turned = frames | {"directions": frames["directions"].roll(1, 2)}
    before, after = (model(each, ())[0]["policy_logits"] for each in (frames, turned))
    torch.testing.assert_close(after[..., moves], before[..., moves].roll(1, 2))
    assert before[..., moves].std(2).min() > 0
    assert not before[..., intents >= Intent.ANY_KICK].any()


def test_the_recipe_trains_and_its_return_is_the_games_score(solo):
    brief = ("virtual_batch_size=4", "env.max_episode_steps=20", "total_steps=512")
    last = solo.train(*SMALL, *brief, config="nethack_small")[-1]
    assert last["global/dropped_non_finite_gradients"] == 0
    assert last["global/env/score"] == last["global/mean_episode_return"] is not None


def test_eval_describes_the_games_and_films_one(tmp_path, capsys):
    checkpoint = untrained(tmp_path, *SMALL, "env.max_episode_steps=30", config="nethack_small")
    options = ["-n", "3", "--seed", "1"]
    result = evaluated(capsys, checkpoint, *options)
    assert sum(result["action_counts"]) == sum(each["length"] for each in result["records"]) == 90
    assert main(["eval", str(checkpoint), *options, "--video", str(tmp_path / "a.gif")]) == 0
    said = capsys.readouterr().out
    turns = sorted(each["turns"] for each in result["records"])
    row = next(line.split() for line in said.splitlines() if line.startswith("Turns"))
    assert [int(row[index]) for index in (3, 6, 9)] == turns
    assert "Deaths: alive (step limit) 100%." in said
    assert f"rest {100 * result['action_counts'][27] / 90:.3g}%" in said
    assert "pray never" in said
    assert "31 frames" in said


def test_the_shipped_agent_still_plays_as_it_was_trained_to(capsys):
    """This fails if the observations or the actions change their meaning."""
    brief = (ROOT / "agents/nethack_small", "-n", 12, "--seed", 0, "env.max_episode_steps=300")
    trained, random = (
        np.mean([each["score"] for each in evaluated(capsys, *brief, *more)["records"]])
        for more in ((), ["--random"])
    )
    assert trained > 4 * random > 0
