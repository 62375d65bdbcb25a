import errno
import fcntl
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from elasticrl.algorithms.ring import Ring
from elasticrl.control import claims, storage
from elasticrl.control.mql import read_replays
from elasticrl.errors import UserError
from tests.control.helpers import LAYOUT, drawn_states, feed

HOLDER = """
import sys; from pathlib import Path; from elasticrl.control.claims import Claim
claim = Claim(Path(sys.argv[1])); print(flush=True); sys.stdin.read()
"""


def opened(root, capacity=100, name="task"):
    replay = Ring(LAYOUT, capacity, 1)
    store = storage.ReplayStore(replay, root, [{"name": name}], interval=1e9)
    store.take_up()
    return replay, store


def fill(root, first=0, files=3, capacity=100):
    """Ten frames a file, counting from `first`."""
    replay, store = opened(root, capacity)
    for value in range(10 * files):
        feed(replay, first + value)
        if value % 10 == 9:
            store.save()
    return replay, store


def taken_up(root, **options):
    replay, store = opened(root, **options)
    store.close()
    return replay


def test_a_successor_gets_every_frame_and_starts_an_episode_of_its_own(tmp_path):
    before, store = fill(tmp_path)
    feed(before, 30, end="t")
    store.close()
    after, store = opened(tmp_path)
    np.testing.assert_equal(after.segment(0, after.end), before.segment(0, before.end))
    assert feed(after, 500) == 0 and feed(after, 501) == 1
    store.close()
    assert drawn_states(taken_up(tmp_path)) == {*range(30), 500}
    assert len(storage.stored_folders(tmp_path)) == 1


def test_old_files_are_deleted_and_a_smaller_replay_takes_the_newest(tmp_path):
    fill(tmp_path, files=9, capacity=25)[1].close()
    assert len(list(tmp_path.glob("*/*.npz"))) == 3
    assert drawn_states(taken_up(tmp_path, capacity=7)) == set(range(83, 89))


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_bad_files_are_set_aside_and_nothing_spans_the_gap(tmp_path, damage, caplog):
    fill(tmp_path)[1].close()
    middle = sorted(tmp_path.glob("*/*.npz"))[1]
    data = middle.read_bytes()
    flipped = data.replace(np.float32(15).tobytes(), np.float32(99).tobytes())
    middle.write_bytes({"cut": data[:-200], "flipped": flipped, "empty": b""}[damage])
    middle.with_name("000000000030-000000000040.npz.tmp").write_bytes(data[:100])
    assert drawn_states(taken_up(tmp_path), history=2) == {*range(9), *range(21, 29)}
    assert len(list(tmp_path.glob("*/*.damaged"))) == 2
    assert "half written" in caplog.text and "is damaged" in caplog.text


def test_a_folder_is_free_only_once_its_owner_is_dead(tmp_path):
    fill(tmp_path)[1].close()
    command = [sys.executable, "-c", HOLDER, *storage.stored_folders(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline()
        assert taken_up(tmp_path).num_transitions == 0
        owner.kill()
    assert taken_up(tmp_path).num_transitions == 29


def test_an_owner_wrongly_taken_for_dead_moves_to_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as if each machine had its own locks
    first, first_store = fill(tmp_path)
    second, second_store = opened(tmp_path)
    for value in range(5):
        feed(first, 30 + value)
        feed(second, 100 + value)
    first_store.close()
    second_store.close()
    monkeypatch.undo()
    both = [opened(tmp_path) for _ in range(2)]
    assert sorted((drawn_states(replay) for replay, _ in both), key=max) == [
        set(range(34)),
        {*range(29), *range(100, 104)},
    ]
    for _, store in both:
        store.close()


def test_without_locks_only_an_idle_folder_is_taken(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    fill(tmp_path)[1].close()
    assert taken_up(tmp_path).num_transitions == 0
    (folder,) = storage.stored_folders(tmp_path)
    long_ago = folder.stat().st_mtime - 2 * claims.ABANDONED_AFTER_SECONDS
    os.utime(folder, (long_ago, long_ago))
    assert taken_up(tmp_path).num_transitions == 29


def test_another_environment_or_format_is_left_alone(tmp_path, caplog):
    fill(tmp_path)[1].close()
    assert taken_up(tmp_path, name="other").num_transitions == 0
    (path,) = tmp_path.glob("*/replay.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": storage.FORMAT + 1}))
    assert taken_up(tmp_path).num_transitions == 0
    assert caplog.text.count("Left alone") == 2
    assert len(list(path.parent.glob("*.npz"))) == 3


def test_a_failed_write_is_made_up_for(tmp_path, caplog):
    root = tmp_path / "replay"
    root.touch()
    _, store = fill(root)
    assert "Cannot save the replay" in caplog.text
    root.unlink()
    store.close()
    assert taken_up(root).num_transitions == 29


def test_adaptation_reads_the_replays_of_live_peers_as_one(tmp_path):
    with pytest.raises(UserError, match="--replay"):
        read_replays(tmp_path, LAYOUT, 1)
    stores = [fill(tmp_path, first, files=4, capacity=20)[1] for first in (0, 100)]
    assert drawn_states(read_replays(tmp_path, LAYOUT, 1), 2) == {*range(22, 39), *range(122, 139)}
    for store in stores:
        store.close()
