import gc
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest
from nle import nethack

from elasticrl.errors import RunError
from elasticrl.nethack.dataset import lanes
from elasticrl.nethack.dataset.stream import PREFETCH
from tests.nethack.dataset.games import (
    KEYS,
    assert_made_up_frames,
    frame_numbers,
    label_of,
    open_stream,
    read_all,
    read_game,
    record,
    take,
    write_game,
)

LENGTHS = (1, 8, 13, 16, 40, 150)


@pytest.fixture
def games(folder, select):
    for number, length in enumerate(LENGTHS):
        write_game(folder / str(number), length, version=3 + number % 2)
    return select().train


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stream_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("ttyrec")}


def test_a_batch_has_the_stated_arrays(games):
    batch = take(games, 1, batch_size=3, unroll_length=5)
    assert {key: (array.dtype.name, array.shape) for key, array in batch.items()} == {
        "tty_chars": ("uint8", (5, 3, 24, 80)),
        "tty_colors": ("int8", (5, 3, 24, 80)),
        "tty_cursor": ("uint8", (5, 3, 2)),
        **dict.fromkeys(("done", "valid"), ("bool", (5, 3))),
        **dict.fromkeys(("action", "prev_action", "strategy"), ("int64", (5, 3))),
        **dict.fromkeys(("gameids", "score"), ("int32", (5, 3))),
    }


@pytest.mark.parametrize(("batch_size", "unroll_length"), [(1, 1), (2, 8), (4, 7), (9, 100)])
def test_one_pass_shows_each_frame_once_and_pads_the_rest(games, batch_size, unroll_length):
    arrays = read_all(games, batch_size=batch_size, unroll_length=unroll_length)
    for game in games:
        frames = {key: array[arrays["gameids"] == game.gameid] for key, array in arrays.items()}
        assert_made_up_frames(frames, game.frames, game.labelled)
        assert frames["done"].tolist() == [True] + [False] * (game.frames - 1)
        assert frames["prev_action"].tolist() == [0, *frames["action"][:-1]]
    assert arrays["valid"].sum() == sum(LENGTHS)
    for key, array in arrays.items():
        assert (array[~arrays["valid"]] == (-1 if key in ("action", "strategy") else 0)).all()


@pytest.mark.parametrize("batch_size", [2, 20])
def test_looping_lanes_play_games_to_their_ends_back_to_back(games, batch_size):
    arrays = take(games, 25, batch_size=batch_size)
    numbers, done, gameids = frame_numbers(arrays), arrays["done"], arrays["gameids"]
    last = np.array(LENGTHS)[gameids - 1] - 1
    assert arrays["valid"].all() and done[0].all()
    np.testing.assert_array_equal(done[1:], (numbers == last)[:-1])
    np.testing.assert_array_equal(numbers[1:], np.where(done[1:], 0, numbers[:-1] + 1))
    np.testing.assert_array_equal(arrays["action"], numbers % len(KEYS))
    labels = np.where(gameids % 2 == 0, label_of(numbers) + 1, -1)
    np.testing.assert_array_equal(arrays["strategy"], labels)
    assert set(gameids.flat) == {game.gameid for game in games}


def test_lanes_that_share_a_game_are_out_of_step(games):
    numbers = frame_numbers(take(games[-1:], 30, batch_size=12))
    assert all(len(set(row)) == 12 for row in numbers.tolist())


def test_the_seed_and_not_the_threads_decides_the_order(games):
    def order(seed, threads):
        return take(games, 20, batch_size=3, seed=seed, threads=threads)["gameids"].tolist()

    assert order([1, 0], 1) == order([1, 0], 3)
    assert order([1, 0], 1) != order([1, 1], 1)


def test_warmup_skips_batches(games):
    whole, warmed = take(games, 5, batch_size=2), take(games, 2, batch_size=2, warmup=3)
    for key in ("tty_chars", "gameids", "action", "strategy"):
        np.testing.assert_array_equal(warmed[key], whole[key][24:])
    assert warmed["done"][0].all()  # The learner has no memory of the skipped frames.
    np.testing.assert_array_equal(warmed["done"][1:], whole["done"][25:])


def test_the_later_duplicate_key_wins_and_unknown_keys_are_masked(folder, select):
    data = b"".join(record(1, bytes([key])) for key in b'+"$\x01kj') + record(0, b"end")
    write_game(folder, version=2, data=data)
    frames = read_game(select().train[0], keys=nethack.ACTIONS)
    assert frames["action"].tolist() == [105, 109, 120, -1, 0, 2]
    assert frames["prev_action"].tolist() == [0, 105, 109, 120, 0, 0]


def test_no_screen_leaks_into_the_next_game(folder, select):
    write_game(folder / "a", data=record(0, b"\x1b[9;9H\x1b[31mleft over") + record(1, b"a") * 3)
    write_game(folder / "b")
    arrays = take(select().train, 8)
    screens = arrays["tty_chars"][arrays["gameids"] == 2]
    assert len(screens) > 20
    assert (screens[:, 8] == ord(" ")).all()


def test_the_end_is_none_for_good(games):
    with open_stream(games[:1], loop=False) as stream:
        assert stream.get()["valid"].sum() == 1
        assert stream.get() is None and stream.ready() and stream.get() is None
    with open_stream([], loop=False) as stream:
        assert stream.get() is None


def test_prefetching_stops_at_its_bound(games, monkeypatch):
    made, padding = [], lanes._padding
    monkeypatch.setattr(lanes, "_padding", lambda shape: (made.append(1), padding(shape))[1])
    with open_stream(games) as stream:
        wait_until(lambda: stream.ready() and len(made) >= PREFETCH)
        stream.get()
        wait_until(lambda: len(made) > PREFETCH)
        time.sleep(0.1)
        assert len(made) == PREFETCH + 1


def test_a_game_that_changes_or_vanishes_after_indexing_is_reported(games, folder, caplog):
    write_game(folder / "5", 33)
    games[4].path.unlink()
    arrays = read_all(games[4:])
    assert_made_up_frames({key: array[arrays["valid"]] for key, array in arrays.items()}, 33)
    assert f"{games[5].path}: has changed" in caplog.text
    assert f"{games[4].path}: cannot be read" in caplog.text


def test_background_errors_reach_the_caller(games, folder):
    shutil.rmtree(folder)
    with open_stream(games) as stream:
        with pytest.raises(RunError, match="my games can be read any more"):
            wait_until(stream.ready)
        with pytest.raises(RunError, match="my games can be read any more"):
            stream.get()


def test_closing_in_a_long_warmup_leaves_no_thread_or_file(games, folder):
    before = stream_threads()
    stream = open_stream(games, batch_size=4, warmup=10**9)
    wait_until(lambda: len(stream_threads() - before) > 1)
    stream.close()
    stream.close()
    assert stream_threads() <= before
    assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]
    with pytest.raises(RunError, match="closed"):
        stream.get()


def test_a_dropped_stream_ends_its_threads(games):
    before = stream_threads()
    open_stream(games).get()
    gc.collect()
    wait_until(lambda: stream_threads() <= before)


def test_a_process_exits_cleanly_with_more_lanes_open_than_its_soft_limit(games, folder, tmp_path):
    code = """
import resource, sys
from elasticrl.nethack.dataset import DatasetConfig, GameStream, select_games
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
games = select_games(DatasetConfig(dataset_path=sys.argv[1], db_filename=sys.argv[2])).train
settings = dict(batch_size=40, unroll_length=2, keys=b"abc", seed=[0], threads=2)
stream = GameStream(games, **settings)
assert stream.get()["valid"].all()
endless = GameStream(games, warmup=10**9, **settings)
"""
    command = [sys.executable, "-c", code, folder / "5", tmp_path / "games.db"]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_memory_grows_with_neither_a_games_length_nor_the_games_played(folder, select):
    write_game(folder / "long", 8000)
    write_game(folder / "short", 20)
    process = psutil.Process()
    for game in select().train:
        tracemalloc.start()
        with open_stream([game], unroll_length=16, threads=1) as stream:
            for _ in range(20):
                stream.get()
            resident = process.memory_info().rss
            for _ in range(400):
                stream.get()
            growth = process.memory_info().rss - resident
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        # Keeping the frames read would take 25 MB.
        assert peak < 4 << 20
        assert growth < 12 << 20
