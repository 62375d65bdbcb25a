import hashlib
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from nle import nethack
from nle.env.tasks import NetHackChallenge

from elasticrl.nethack.dataset.ttyrec import scan_file
from tests.nethack.dataset.games import read_game
from tests.shared_data import shared_path

EVERY_KEY = range(256)
QUICK = ("1", "2", "22")
SLOW = ("3", "4", "8", "10", "14", "24", "30")


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_sample_game_matches_its_expected_values(name, select):
    expected = json.loads(shared_path("ttyrecs/expected.json").read_text())[name]
    (game,) = select(dataset_path=str(shared_path(f"ttyrecs/hihack/{name}"))).train
    frames = read_game(game, keys=EVERY_KEY, unroll_length=32)

    strategies = {int(label): count for label, count in expected["strategies"].items()}
    assert game.frames == len(frames["action"]) == expected["frames"]
    assert game.strategies == Counter((frames["strategy"] - 1).tolist()) == strategies
    assert scan_file(game.path).character == game.character  # The greeting and the xlogfile agree.
    if expected["whole"]:
        arrays = {
            "tty_chars": frames["tty_chars"],
            "tty_colors": frames["tty_colors"],
            "keys": frames["action"].astype(np.uint8),
            "strategies": (frames["strategy"] - 1).astype(np.int8),
        }
        hashes = {key: hashlib.sha256(a.tobytes()).hexdigest()[:16] for key, a in arrays.items()}
        assert hashes == expected["sha256"]


def test_the_monk_setting_keeps_the_one_monk(select):
    path = str(shared_path("ttyrecs/hihack"))
    assert [game.frames for game in select("mon-hum-neu-mal", dataset_path=path).train] == [12780]


def test_a_game_without_its_xlogfile_is_known_by_its_greeting(select, folder):
    source = shared_path("ttyrecs/hihack/2/nle.349180.0.ttyrec4.bz2")
    shutil.copyfile(source, folder / source.name)
    (game,) = select("hea-hum").train
    assert game.character == "hea-hum-neu-fem"
    assert game.score == read_game(game)["score"].max() > 0


def test_games_recorded_by_nle_show_what_the_player_saw(select, folder):
    env = NetHackChallenge(savedir=str(folder), save_ttyrec_every=1, max_episode_steps=60)
    rng = np.random.default_rng(0)
    played = []
    for episode in range(2):
        nethack.Nethack.set_initial_seeds(env.nethack, episode + 1, 1, False)
        observation, _ = env.reset()
        steps, done = [], False
        while not done:
            action = int(rng.choice([0, 1, 2, 3, 19, 38, 44, 75]))
            steps.append({"action": action, **{k: v.copy() for k, v in observation.items()}})
            observation, _, done, _, _ = env.step(action)
        played.append(steps)
    env.close()

    selection = select()
    assert not selection.labelled
    for game, steps in zip(selection.train, played, strict=True):
        frames = read_game(game, keys=nethack.ACTIONS)
        # NLE presses space itself until the game has begun.
        start = int(np.argmax(frames["action"] != nethack.ACTIONS.index(ord(" "))))
        shown = slice(start, start + len(steps))
        for key in ("action", "tty_chars", "tty_colors", "tty_cursor"):
            np.testing.assert_array_equal(frames[key][shown], [step[key] for step in steps], key)
        scores = [step["blstats"][nethack.NLE_BL_SCORE] for step in steps]
        np.testing.assert_array_equal(frames["score"][shown], scores)
        assert (frames["strategy"] == -1).all()
