import contextlib
import os
import pty
import sys

import pytest
import torch

from elasticrl.cli import main
from elasticrl.envs import EnvPool
from elasticrl.models.stepping import Stepper
from elasticrl.saved import load_agent
from tests.sharing.policies import PAINTER, evaluated, refusal, untrained


def test_a_seed_repeats_and_another_does_not(tmp_path, capsys):
    checkpoint = untrained(tmp_path)
    one, again, other = (evaluated(capsys, checkpoint, "-n", 6, "--seed", s) for s in (1, 1, -1))
    assert one == again != other
    assert one["mean_return"] == pytest.approx(sum(one["returns"]) / 6)


def test_greedy_actions_do_not_vary(tmp_path, capsys):
    checkpoint = untrained(tmp_path, PAINTER)
    assert len(set(evaluated(capsys, checkpoint, "-n", 8, "--greedy")["returns"])) == 1
    assert len(set(evaluated(capsys, checkpoint, "-n", 8, "--seed", 0)["returns"])) > 1


def test_settings_can_be_changed(tmp_path, capsys):
    checkpoint = untrained(tmp_path, "env.name=tests.toys:Forever-v0", "device=cuda:7")
    assert main(["eval", str(checkpoint), "-n", "2", "env.max_episode_steps=7"]) == 0
    said = capsys.readouterr()
    assert (said.out, said.err) == ("Mean return 7.00 ± 0.00, median 7.00, over 2 episodes.\n", "")


def test_a_video_is_reported_with_the_score(tmp_path, capsys):
    options = ("-n", 1, "--seed", 4, "--video", tmp_path / "a.gif", "--fps", 2)
    result = evaluated(capsys, untrained(tmp_path, PAINTER), *options)
    assert result["video"] == {
        "path": str(tmp_path / "a.gif"),
        "frames": 6,
        "seconds": 3.0,
        "returns": result["returns"],
        "is_cut": False,
    }


def test_bad_input_gets_one_line(tmp_path, capsys):
    checkpoint = untrained(tmp_path, PAINTER)
    assert ".gif or .mp4" in refusal(capsys, "eval", checkpoint, "--video", "a.avi")
    assert "Cannot write" in refusal(capsys, "eval", checkpoint, "--video", checkpoint / "a.gif")
    assert "No such file" in refusal(capsys, "eval", tmp_path)
    assert "does not fit" in refusal(capsys, "eval", checkpoint, "hidden_size=5")
    assert "above 0" in refusal(capsys, "eval", checkpoint, "-n", 0)


def test_a_terminal_gets_a_progress_bar_and_the_output_stays_clean(tmp_path, capsys, monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setenv("TERM", "xterm")
        assert evaluated(capsys, untrained(tmp_path, PAINTER), "-n", 3)["episodes"] == 3
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb") as file:
        while chunk := os.read(file.fileno(), 4096):
            shown += chunk
    assert b"Episodes" in shown
    assert b"3/3" in shown


@pytest.mark.slow
def test_classic_atari_is_scored_by_whole_games(tmp_path, capsys):
    small = ("env.kwargs.img_height=42", "env.kwargs.img_width=42", "env.kwargs.stack_num=1")
    game = ("env.name=ALE/SpaceInvaders-v5", "env.kwargs.protocol=classic", *small)
    checkpoint = untrained(tmp_path, *game)
    (score,) = evaluated(capsys, checkpoint, "-n", 1, "--seed", 0)["returns"]

    # The same game as training sees it: a life at a time, until it reports its own score.
    agent = load_agent(checkpoint)
    lives, generator = [], torch.Generator().manual_seed(0)
    with EnvPool(agent.task.create_env, 0, 1, 1, seed=0, vectorized=True) as pool, torch.no_grad():
        stepper = Stepper(agent.runner(torch.device("cpu")), 1, generator)
        while not (result := pool.step(0, stepper.action[0]).arrays()).info:
            lives += result.episode_return[result.done].tolist()
            stepper.step(result.observation, result.reward, result.done)
    assert len(lives) == 2
    assert [score] == result.info["game_return"]
    assert score > lives[0]


@pytest.mark.parametrize("setting", ["num_actor_cpus=0", "num_actor_cpus=2", "env.vectorized=true"])
def test_each_record_has_its_own_episodes_last_info(tmp_path, capsys, setting):
    checkpoint = untrained(
        tmp_path, "env.name=tests.toys:Counter-v0", "actor_batch_size=64", setting
    )
    result = evaluated(capsys, checkpoint, "-n", 35, "--seed", 0)
    first = {"return": 15.0, "length": 5, "age": 5, "word": "text"}
    assert result["records"] == [first] * 32 + [first | {"return": 40.0, "age": 10}] * 3
    assert result["returns"] == [each["return"] for each in result["records"]]
    assert sum(result["action_counts"]) == 35 * 5


def test_random_play_ignores_the_weights(solo, capsys):
    solo.train("env.name=tests.toys:LastStep-v0", "adam_learning_rate=0.05", "total_steps=3000")
    options = (solo.checkpoint, "-n", 200, "--seed", 0)
    assert evaluated(capsys, *options)["mean_return"] > 0.9
    assert 0.4 < evaluated(capsys, *options, "--random")["mean_return"] < 0.6
    assert "leave out" in refusal(capsys, "eval", *options, "--random", "--greedy")
