"""Folders as people have them: the right games, and a message that names each odd file."""

import bz2
import os

import pytest

from elasticrl.errors import UserError
from tests.nethack.dataset.games import assert_made_up_frames, read_game, write_game, xlog_line


def test_a_tidy_folder_has_no_problems(folder, select, caplog):
    write_game(folder / "1")
    (game,) = select().train
    assert (game.gameid, game.frames, game.score, game.turns) == (1, 20, 5, 9)
    assert not caplog.messages


@pytest.mark.parametrize("xlog", [None, b"", b"\xff\x00 junk\n", b"points=3\n"])
def test_a_game_with_no_xlogfile_line_is_used(xlog, folder, select, caplog):
    path = write_game(folder, character=None)
    if xlog is not None:
        (folder / "nle.1.xlogfile").write_bytes(xlog)
    (game,) = select().train
    assert game.score == 190
    assert f"{path}: has no xlogfile line" in caplog.text
    assert ("nle.1.xlogfile: " in caplog.text) == (xlog is not None)


def test_an_xlogfile_from_windows_is_read(folder, select, caplog):
    path = write_game(folder)
    line = xlog_line(path.name, "Val-Dwa-Law-Fem", points=77)
    (folder / "nle.1.xlogfile").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    (game,) = select("val").train
    assert (game.character, game.score) == ("val-dwa-law-fem", 77)
    assert not caplog.messages


def test_a_line_whose_game_is_gone_is_reported(folder, select, caplog):
    write_game(folder / "1")
    write_game(folder / "2").unlink()
    assert len(select().train) == 1
    assert "2/nle.1.xlogfile: names nle.1.0.ttyrec4.bz2" in caplog.text


def test_versions_mix_at_any_depth_under_any_name(folder, select):
    places = {2: folder, 3: folder / "a b" / "[c]*" / "é", 4: folder / os.fsdecode(b"\xff\n")}
    for version, place in places.items():
        write_game(place, 10 + version, version)
    for selection in (select(), select()):  # The second comes from the index.
        assert selection.labelled
        assert len(selection.train) == 3
        for game in selection.train:
            version = game.frames - 10
            assert game.path.parent == places[version]
            assert_made_up_frames(read_game(game), game.frames, version == 4, version > 2)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("notes.txt", b"hello", "neither a ttyrec nor an xlogfile"),
        ("a.ttyrec4.bz2", b"", "empty"),
        ("._a.ttyrec4.bz2", b"\x00\x05\x16\x07", "not bzip2"),
        ("a.ttyrec4.bz2", b"BZh9" + bytes(range(200)), "the bzip2 data is damaged"),
        ("a.ttyrec3.bz2", bz2.compress(b"Some text that is no game."), "a record has the unknown"),
        ("a.ttyrec3.bz2", bz2.compress(b""), "no key was recorded"),
        ("a.ttyrec.bz2", b"", "a ttyrec of version 1"),
        ("a.ttyrec5.bz2", b"", "a ttyrec of the unknown version 5"),
        ("a.ttyrec3", b"", "not compressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_every_time(name, content, problem, folder, select, caplog):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=problem):
        select()
    write_game(folder / "1")
    caplog.clear()
    assert len(select().train) == 1
    assert f"{folder / name}: {problem}" in caplog.text


def test_links_are_followed_once_and_pipes_are_not_opened(folder, select, tmp_path, caplog):
    write_game(folder / "real")
    write_game(tmp_path / "elsewhere")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "latest").symlink_to("real")
    (folder / "real" / "loop").symlink_to("..")
    (folder / "broken.ttyrec4.bz2").symlink_to("nothing")
    os.mkfifo(folder / "pipe.ttyrec4.bz2")
    assert [game.path.parent.name for game in select().train] == ["linked", "real"]
    for text in ("latest: the same", "loop: the same", "broken.ttyrec4.bz2: cannot", "pipe.tty"):
        assert text in caplog.text


def test_one_file_is_a_dataset(folder, select):
    (game,) = select(dataset_path=str(write_game(folder))).train
    assert game.character == "mon-hum-neu-mal"


def test_a_missing_or_empty_folder_is_the_users_error(folder, select):
    with pytest.raises(UserError, match=r"No usable game in .*my games"):
        select()
    with pytest.raises(UserError, match="typo: No such file"):
        select(dataset_path=str(folder / "typo"))
