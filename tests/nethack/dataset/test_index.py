import errno
import fcntl
import json
import shutil
import subprocess
import sys

import pytest

from elasticrl.nethack.dataset import catalog, index
from tests.nethack.dataset.games import assert_made_up_frames, read_game, write_game


@pytest.fixture
def reads(monkeypatch):
    """The folders' names of the files that get read, ttyrecs and xlogfiles alike."""
    names = []
    for function in ("scan_file", "read_xlogfile"):
        original = getattr(catalog, function)
        monkeypatch.setattr(
            catalog, function, lambda path, f=original: (names.append(path.parent.name), f(path))[1]
        )
    return names


def test_only_what_changed_is_read_again(folder, select, reads):
    for name in ("same", "grown", "removed"):
        write_game(folder / name, 10)
    first = select()
    reads.clear()
    assert select() == first
    assert reads == []

    write_game(folder / "grown", 30, character=None)
    write_game(folder / "new", 5)
    shutil.rmtree(folder / "removed")
    games = select().train
    assert sorted(reads) == ["grown", "new", "new"]
    assert [game.frames for game in games] == [30, 5, 10]
    for game in games:
        assert_made_up_frames(read_game(game), game.frames)


def test_a_restriction_reads_only_the_games_that_it_keeps(folder, select, reads):
    for number in range(10):
        write_game(folder / str(number), character=None)
    select(dataset_restrict_to_n_rngs=3)
    assert len(reads) == 3


def test_interrupted_indexing_is_not_repeated(folder, select, reads, monkeypatch):
    for name in "abc":
        write_game(folder / name, character=None)
    scan = catalog.scan_file
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(catalog, "scan_file", lambda p: 1 / 0 if p.parent.name == "c" else scan(p))
        select()
    assert len(select().train) == 3
    assert sorted(reads) == ["a", "b", "c"]


PEER = """
import json, sys, time
from elasticrl.nethack.dataset import DatasetConfig, catalog, select_games

scanned, scan = [], catalog.scan_file
catalog.scan_file = lambda path: (scanned.append(path), time.sleep(0.02), scan(path))[-1]
print("ready", flush=True)
sys.stdin.read()
config = DatasetConfig(dataset_path=sys.argv[1], db_filename=sys.argv[2], ttyrec_cpus=1)
selection = select_games(config, "@")
games = [[(g.file.name, g.frames) for g in part] for part in (selection.train, selection.held_out)]
print(json.dumps({"scanned": len(scanned), "games": games}))
"""


def test_peers_that_start_together_index_once_and_agree(folder, tmp_path):
    for number in range(12):
        write_game(folder / str(number), number + 1)
    command = [sys.executable, "-c", PEER, folder, tmp_path / "shared.db"]
    peers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)
    ]
    for peer in peers:
        assert peer.stdout.readline() == b"ready\n"
    for peer in peers:
        peer.stdin.close()
    results = []
    for peer in peers:
        with peer:
            results.append(json.loads(peer.stdout.read()))
    assert sum(result["scanned"] for result in results) == 12
    assert sum(map(len, results[0]["games"])) == 12
    assert all(result["games"] == results[0]["games"] for result in results)


def test_a_frozen_holder_of_the_lock_is_passed_by(folder, select, tmp_path, monkeypatch, caplog):
    write_game(folder / "1")
    select()
    write_game(folder / "2", character=None)
    monkeypatch.setattr(index, "PATIENCE_SECONDS", 0.1)
    (lock,) = tmp_path.glob("games.db.index/*/lock")
    with lock.open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert len(select().train) == 2
    assert "seems stuck" in caplog.text


def test_a_file_system_without_locks_works(folder, select, reads, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    write_game(folder, character=None)
    assert select() == select()
    assert len(reads) == 1


@pytest.mark.parametrize("keep", [0, 30, -3])
def test_a_damaged_index_costs_only_time(keep, folder, select, tmp_path):
    write_game(folder)
    select()
    for shard in tmp_path.glob("games.db.index/*/*.shard"):
        shard.write_bytes(shard.read_bytes()[:keep])
    assert_made_up_frames(read_game(select().train[0]), 20)


def test_an_index_of_another_format_is_not_used(folder, select, reads, monkeypatch):
    write_game(folder, character=None)
    select()
    monkeypatch.setattr(index, "FORMAT", index.FORMAT + 1)
    select()
    assert len(reads) == 2


def test_nothing_is_written_among_the_games(folder, select):
    write_game(folder / "1")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    read_game(select().train[0])
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


def test_an_index_among_the_games_is_no_stray(folder, select, caplog):
    write_game(folder / "1")
    for _ in range(2):
        select(db_filename=str(folder / "games.db"))
    assert not caplog.messages


def test_an_index_that_cannot_be_written_costs_only_time(folder, select, caplog):
    path = write_game(folder)
    (game,) = select(db_filename=str(path / "games.db")).train
    assert_made_up_frames(read_game(game), 20)
    (message,) = caplog.messages
    assert "Cannot write the index" in message
