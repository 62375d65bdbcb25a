import bz2
import random
import struct
import tracemalloc

import numpy as np
import pytest

from elasticrl.nethack.dataset.catalog import Catalog
from elasticrl.nethack.dataset.characters import character_welcomed
from elasticrl.nethack.dataset.ttyrec import scan_file
from tests.nethack.dataset.games import (
    assert_made_up_frames,
    frame,
    game_bytes,
    read_game,
    record,
    write_game,
)

SCORE, KEY, LABEL = record(2, bytes(4)), record(1, b"a"), record(3, bytes(4))


@pytest.mark.parametrize(
    ("tail", "problem"),
    [
        (record(0, b"x", length=2**31 - 1), "impossible length of 2147483647"),
        (record(0, b"x", length=-5), "impossible length of -5"),
        (record(0, b""), "impossible length of 0"),
        (record(2, b"x"), "impossible length of 1"),
        (record(9, b"x"), "unknown channel 9"),
        (SCORE * 100, "two scores"),
        (KEY + LABEL, "only some keys have a score"),
        (SCORE + KEY + SCORE, "only some keys have a strategy"),
        (LABEL, "no key before it"),
        (record(0, b"\x1b[999999999b"), "impossible escape sequence"),
    ],
)
def test_a_game_is_used_up_to_its_first_bad_record(tail, problem, folder, select, caplog):
    path = write_game(folder, data=game_bytes(10) + tail + game_bytes(5))
    (game,) = select().train
    assert_made_up_frames(read_game(game), 10)
    (message,) = caplog.messages
    assert message.startswith(str(path))
    assert problem in message


def test_an_absurd_length_is_refused_without_reading_on(folder):
    path = write_game(folder, data=record(0, bytes(8 << 20), length=2**31 - 1))
    tracemalloc.start()
    scan = scan_file(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scan.frames == 0
    assert peak < 2 << 20


def test_records_may_stop_at_any_byte(folder):
    first, second = frame(0) + frame(1), frame(2)
    for cut in range(len(second) + 1):
        scan = scan_file(write_game(folder, data=first + second[:cut]))
        assert scan.frames == (3 if cut == len(second) else 2)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_file_that_ends_on_its_last_frame_loses_at_most_that(version, folder, select, caplog):
    parts = {"labelled": version == 4, "scored": version > 2}
    write_game(folder, version=version, data=b"".join(frame(n, **parts) for n in range(16)))
    frames = read_game(select().train[0])
    assert len(frames["action"]) in (15, 16)
    assert_made_up_frames(frames, len(frames["action"]), **parts)
    assert not caplog.messages


def test_the_content_and_not_the_name_decides_whether_there_are_labels(folder, select):
    write_game(folder, version=3, data=game_bytes(20, labelled=True))
    assert_made_up_frames(read_game(select().train[0]), 20)


def test_unknown_labels_are_masked(folder, select, caplog):
    labels = (11, 12, -2, 2**31 - 1, -1)
    data = b"".join(SCORE + KEY + record(3, struct.pack("<i", label)) for label in labels)
    write_game(folder, data=data + SCORE)
    assert read_game(select().train[0])["strategy"].tolist() == [12, -1, -1, -1, 0]
    assert "3 frames have an unknown strategy" in caplog.text


@pytest.fixture(scope="module")
def blocks():
    """A game of 1,000 frames in three bzip2 blocks."""
    rng = random.Random(0)
    noise = [b"\x1b[2;1H" + bytes(rng.choices(b"abcd", k=200)) for _ in range(1000)]
    return bz2.compress(b"".join(frame(n, extra=noise[n]) for n in range(1000)) + SCORE, 1)


def test_a_cut_file_gives_its_whole_blocks(blocks, folder, select, caplog):
    write_game(folder).write_bytes(blocks[:-100])
    (game,) = select().train
    assert 600 < game.frames < 1000
    assert_made_up_frames(read_game(game), game.frames)
    assert "cut off" in caplog.text


def test_a_block_with_a_wrong_checksum_gives_no_frames(blocks, folder):
    path = write_game(folder)
    path.write_bytes(blocks[:10] + bytes([blocks[10] ^ 1]) + blocks[11:])  # The first checksum.
    scan = scan_file(path)
    assert (scan.frames, scan.strategies) == (0, {})
    assert "damaged" in scan.problems[0]


def test_data_after_the_first_stream_is_reported(folder, select, caplog):
    path = write_game(folder, 12)
    path.write_bytes(path.read_bytes() * 2)
    assert_made_up_frames(read_game(select().train[0]), 12)
    assert "more data follows" in caplog.text


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 4, 13, 14, 17, 68])
        other = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, size])] = rng.choice(
            [b"", rng.randbytes(size), bytes(size), b"\xff" * size, data[other : other + size]]
        )
    return bytes(data)


def test_fuzzed_compressed_bytes_never_give_a_wrong_frame(blocks, folder, caplog):
    rng = random.Random(1)
    for number in range(20):
        write_game(folder / str(number)).write_bytes(mutated(blocks, rng))
    catalog = Catalog(folder)
    games = catalog.games(catalog.ttyrecs)
    assert len({problem.path for problem in catalog.problems}) >= 15
    assert len(games) >= 3
    for game in games:
        assert_made_up_frames(read_game(game, unroll_length=64), game.frames)
    assert not caplog.messages


def plain_frames(data, count, labelled):
    """The first `count` keys, each with the score before it and the label after it."""
    frames, at, score = [], 0, 0
    channel = None
    while len(frames) < count or (labelled and channel != 3):
        length, channel = struct.unpack_from("<iB", data, at + 8)
        value = int.from_bytes(data[at + 13 : at + 13 + length], "little", signed=channel != 1)
        at += 13 + length
        if channel == 3:
            frames[-1][2] = value + 1 if -1 <= value <= 11 else -1
        elif channel == 2:
            score = value
        elif channel == 1:
            frames.append([value, score, -1])
    return frames


def test_fuzzed_records_are_decoded_as_far_as_they_are_counted(folder, caplog):
    rng = random.Random(2)
    originals = {3: game_bytes(12, labelled=False), 4: game_bytes(12)}
    for number in range(300):
        version = 3 + number % 2
        write_game(folder / str(number), version=version, data=mutated(originals[version], rng))
    catalog = Catalog(folder)
    games = catalog.games(catalog.ttyrecs)
    named = {problem.path for problem in catalog.problems}
    assert len(named) > 100 and len(games) > 100
    assert named | {game.path for game in games} == set(folder.glob("*/*.bz2"))
    for game in games:
        frames = read_game(game, keys=range(256), unroll_length=16)
        found = np.stack([frames[key] for key in ("action", "score", "strategy")], 1).tolist()
        assert game.frames - len(found) in (0, 1)
        data = bz2.decompress(game.path.read_bytes())
        assert found == plain_frames(data, len(found), game.labelled)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("output", "character"),
    [
        (b"You are a lawful dwarven Valkyrie.", "val-dwa-law-fem"),
        (b"You are a neutral gnomish Caveman.", "cav-gno-neu-mal"),
        (b"You are a chaotic female elven\x1b[K\r\nRanger.", "ran-elf-cha-fem"),
        (b"You are hungry.", None),
    ],
)
def test_the_greeting_names_the_character(output, character):
    assert character_welcomed(output) == character
