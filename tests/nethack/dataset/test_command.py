import json

import nle.dataset
import numpy as np
import pytest
import torch
from nle import nethack

from elasticrl.catalog import build_model, find_task
from elasticrl.cli import main
from elasticrl.config import from_flags
from elasticrl.nethack.dataset.recording import record_games
from tests.nethack.dataset.games import read_game, write_game


@pytest.fixture
def command(capsys):
    """Runs `elasticrl dataset`, and gives its output, or its complaint if it is to fail."""

    def command(*words, status=0):
        assert main(["dataset", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return command


def frames_by_stock_nle(folder, database):
    nle.dataset.db.create(str(database))
    nle.dataset.add_nledata_directory(str(folder), "recorded", str(database))
    batches = nle.dataset.TtyrecDataset("recorded", 1, 32, dbfilename=str(database))
    gameids = np.concatenate([batch["gameids"].flatten() for batch in batches])
    return np.bincount(gameids)[1:].tolist()


def test_info_as_json(folder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelled = write_game(folder / "a", 3)
    unlogged = write_game(folder / "b", 5, version=3, character=None)
    info = json.loads(command("info", folder.name, "--json"))
    first, second = info["games"]
    assert (first["path"], first["frames"], first["score"]) == (str(labelled), 3, 5)
    assert first["strategies"] == info["strategies"] == {"-1": 1, "0": 1, "3": 1}
    assert (second["path"], second["frames"], second["version"]) == (str(unlogged), 5, 3)
    assert "strategies" not in second
    assert (info["frames"], info["scores"]["max"]) == (8, 40)
    assert [problem["path"] for problem in info["problems"]] == [str(unlogged)]
    assert list(tmp_path.iterdir()) == [folder]


def test_info_as_text_keeps_names_as_text(folder, command):
    write_game(folder / "[bold]a", 3)
    (folder / "\x1b[2Jstray").touch()
    text = command("info", folder)
    for part in ("[bold]a/nle.1.0", "Games: 1", "Frames: 3", "explore", "\\x1b[2Jstray: neither"):
        assert part in text


def test_info_builds_the_index_that_training_uses(folder, command, select, tmp_path):
    write_game(folder)
    command("info", folder, "--db-filename", tmp_path / "games.db")
    shards = set(tmp_path.rglob("*.shard"))
    assert select().train[0].labels.shard in shards


def test_info_fails_without_games_and_says_why(folder, command):
    (folder / "a.ttyrec3.bz2").write_text("text")
    assert "a.ttyrec3.bz2: not bzip2" in command("info", folder, status=2)


def test_recorded_games_are_added_repeatable_and_read_by_both_readers(
    folder, command, select, tmp_path, caplog
):
    for _ in range(2):
        command("record", folder, "--episodes", 2, "--seed", 7, "--max-steps", 40)
    caplog.clear()
    games = select().train
    assert [game.path.parent.name for game in games] == ["000001", "000002", "000003", "000004"]
    assert not caplog.messages
    screens = [read_game(game)["tty_chars"][:40].tobytes() for game in games]
    assert screens[:2] == screens[2:]
    assert screens[0] != screens[1]
    assert frames_by_stock_nle(folder, tmp_path / "nle.db") == [game.frames for game in games]


def test_a_game_that_nethack_does_not_log_gets_a_line(folder, select, tmp_path, monkeypatch):
    monkeypatch.setattr("nle.env.NLE._quit_game", lambda *_: None)
    seen = []

    def player(observation, reward, first):
        seen.append((observation["tty_chars"].copy(), first))
        return 75

    list(record_games(folder, episodes=1, seed=0, player=player, max_episode_steps=10))
    (game,) = select().train
    assert game.death == "aborted"
    assert game.character is not None
    assert [first for _, first in seen] == [True] + [False] * 9
    frames = read_game(game, keys=nethack.ACTIONS)
    searches = frames["tty_chars"][frames["action"] == 75]
    np.testing.assert_array_equal(searches, [screen for screen, _ in seen])
    assert frames_by_stock_nle(folder, tmp_path / "nle.db") == [game.frames]


def test_record_refuses_bad_input_before_playing(folder, command):
    out = folder / "out"
    assert "Did you mean 'score'" in command("record", out, "--task", "scor", status=2)
    assert "character 'x'" in command("record", out, "--character", "x", status=2)
    assert "--episodes" in command("record", out, "--episodes", 0, status=2)
    assert "none.tar" in command("record", out, "--checkpoint", folder / "none.tar", status=2)
    assert not out.exists()
    out.touch()
    assert "Cannot write games" in command("record", out, status=2)


def test_a_checkpoint_plays_in_the_game_it_was_trained_on(folder, command, select, tmp_path):
    settings = ["env.name=score", "env.max_episode_steps=12", "character=val-dwa-law-fem"]
    config = from_flags({}, [*settings, "model=CDGPT5", "cdgpt5_xxl_decoder=false"])
    weights = build_model(config, find_task(config)).state_dict()
    weights["policy.bias"][22] = 100  # Always search.
    path = tmp_path / "checkpoint.tar"
    torch.save({"format": 1, "learner_state": {"model": weights}, "flags": config.to_flags()}, path)

    command("record", folder, "--checkpoint", path, "--seed", 1)
    (game,) = select().train
    assert game.character == "val-dwa-law-fem"
    assert (read_game(game, keys=b"s")["action"] == 0).sum() == 12
    complaint = command("record", folder, "--checkpoint", path, "--task", "challenge", status=2)
    assert "knows 23 actions" in complaint
