"""Made-up games, in which every part of a frame says which frame it is."""

import bz2
import struct

import numpy as np

from elasticrl.nethack.dataset import GameStream

KEYS = tuple(b"abcdefg")


def record(channel, payload, length=None):
    return struct.pack("<iiiB", 1, 2, len(payload) if length is None else length, channel) + payload


def label_of(index):
    return (index * index) % 13 - 1


def frame(index, labelled=True, scored=True, extra=b""):
    data = record(0, extra + b"\x1b[H%07d" % index)
    if scored:
        data += record(2, struct.pack("<i", 10 * index))
    data += record(1, bytes([KEYS[index % len(KEYS)]]))
    return data + record(3, struct.pack("<i", label_of(index))) if labelled else data


def game_bytes(frames, **parts):
    return b"".join(frame(index, **parts) for index in range(frames)) + record(0, b"The end")


def xlog_line(name, character="Mon-Hum-Neu-Mal", points=5):
    role, race, align, gender = character.split("-")
    traits = f"role={role}\trace={race}\tgender={gender}\talign={align}"
    return f"points={points}\t{traits}\tdeath=killed by a newt\tturns=9\tttyrecname={name}"


def write_game(folder, frames=20, version=4, data=None, character="Mon-Hum-Neu-Mal"):
    """With no `character` there is no xlogfile."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"nle.1.0.ttyrec{version}.bz2"
    if data is None:
        data = game_bytes(frames, labelled=version == 4, scored=version > 2)
    path.write_bytes(bz2.compress(data, 1))
    if character:
        (folder / "nle.1.xlogfile").write_text(xlog_line(path.name, character) + "\n")
    return path


def open_stream(games, **settings):
    defaults = {"batch_size": 1, "unroll_length": 8, "keys": KEYS, "seed": [0], "threads": 2}
    return GameStream(games, **defaults | settings)


def joined(batches):
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def take(games, count, **settings):
    with open_stream(games, **settings) as stream:
        return joined([stream.get() for _ in range(count)])


def read_all(games, **settings):
    with open_stream(games, loop=False, **settings) as stream:
        return joined(list(iter(lambda: stream.get() or None, None)))


def read_game(game, **settings):
    """One game's frames, without the lane's axis and the padding."""
    arrays = read_all([game], **settings)
    return {key: array[arrays["valid"]] for key, array in arrays.items()}


def frame_numbers(arrays):
    digits = arrays["tty_chars"][..., 0, :7].astype(int) - ord("0")
    return digits @ 10 ** np.arange(6, -1, -1)


def assert_made_up_frames(arrays, count, labelled=True, scored=True):
    numbers = np.arange(count)
    np.testing.assert_array_equal(frame_numbers(arrays), numbers)
    np.testing.assert_array_equal(arrays["action"], numbers % len(KEYS))
    np.testing.assert_array_equal(arrays["score"], 10 * numbers * scored)
    np.testing.assert_array_equal(arrays["strategy"], label_of(numbers) + 1 if labelled else -1)
