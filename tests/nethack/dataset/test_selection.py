import subprocess
import sys

import nle.dataset
import pytest

from elasticrl.errors import UserError
from elasticrl.nethack.dataset import DatasetConfig
from tests.nethack.dataset.games import write_game


def names(games):
    return {game.path.parent.name for game in games}


def write_games(folder, numbers):
    for number in numbers:
        write_game(folder / str(number), 2)


@pytest.mark.parametrize(
    ("character", "expected"),
    [
        ("@", {"monk", "valkyrie", "dwarf", "unknown"}),
        ("mon-hum-neu-mal", {"monk"}),
        ("Valkyrie", {"valkyrie", "dwarf"}),
        ("val-dwa-law-fem", {"dwarf"}),
    ],
)
def test_character_chooses_by_role_and_race(character, expected, folder, select, caplog):
    write_game(folder / "monk", character="Mon-Hum-Neu-Fem")
    write_game(folder / "valkyrie", character="Val-Hum-Law-Fem")
    write_game(folder / "dwarf", character="Val-Dwa-Law-Fem")
    write_game(folder / "unknown", character=None)
    assert names(select(character).train) == expected
    assert ("its character is unknown" in caplog.text) == (character != "@")


def test_a_character_that_fits_nothing_is_the_users_error(folder, select):
    write_game(folder)
    with pytest.raises(UserError, match="character=wiz"):
        select("wiz")
    with pytest.raises(UserError, match="'wzi' is no role"):
        select("wzi")


def test_restriction_keeps_nested_seeded_subsets_of_usable_games(folder, select, caplog):
    write_games(folder, range(20))
    for number in range(20, 40):
        write_game(folder / str(number), data=b"")
    three, six = (names(select(dataset_restrict_to_n_rngs=n).train) for n in (3, 6))
    assert (len(three), len(six)) == (3, 6)
    assert three < six
    assert names(select(dataset_restrict_to_n_rngs=6, dataset_restriction_seed=3).train) != six
    assert len(select(dataset_restrict_to_n_rngs=99).train) == 20
    assert "only 20 games qualify" in caplog.text


def test_holdout_outlasts_growth_and_a_move(folder, select):
    write_games(folder, range(100))
    before = select(dataset_holdout=0.2)
    assert 10 <= len(before.held_out) <= 30
    assert len(names(before.train) | names(before.held_out)) == 100
    assert not names(before.train) & names(before.held_out)

    write_games(folder, range(100, 150))
    after = select(dataset_holdout=0.2, dataset_path=str(folder.rename(folder.with_name("moved"))))
    assert names(before.held_out) < names(after.held_out)
    assert names(before.train) < names(after.train)


@pytest.mark.parametrize(
    ("games", "fraction", "held_out"), [(1, 0.5, 0), (2, 1e-9, 1), (3, 0.99999, 2), (3, 0, 0)]
)
def test_holdout_leaves_neither_side_empty(games, fraction, held_out, folder, select):
    write_games(folder, range(games))
    selection = select(dataset_holdout=fraction)
    assert (len(selection.train), len(selection.held_out)) == (games - held_out, held_out)


def test_a_name_stands_for_the_folder_last_indexed_under_it(folder, select):
    write_games(folder, range(2))
    select(dataset="first", dataset_path=str(folder / "0"))
    select(dataset="second/..", dataset_path=str(folder / "1"))
    assert names(select(dataset="first", dataset_path=None).train) == {"0"}
    assert names(select(dataset="second/..", dataset_path=None).train) == {"1"}
    with pytest.raises(UserError, match="no dataset named 'third'"):
        select(dataset="third", dataset_path=None)


def test_nles_database_gives_the_folder_and_is_left_alone(folder, select, tmp_path):
    write_game(folder / "1", version=3)
    database = tmp_path / "games.db"
    nle.dataset.db.create(str(database))
    nle.dataset.add_nledata_directory(str(folder), "theirs", str(database))
    content = database.read_bytes()
    assert names(select(dataset="theirs", dataset_path=None).train) == {"1"}
    assert database.read_bytes() == content


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dataset_holdout", 1),
        ("dataset_holdout", float("nan")),
        ("dataset_restrict_to_n_rngs", 0),
        ("dataset_warmup", -1),
        ("ttyrec_batch_size", 0),
        ("ttyrec_cpus", 0),
        ("dataset_path", ""),
    ],
)
def test_an_impossible_setting_is_named(key, value):
    with pytest.raises(UserError, match=key):
        DatasetConfig(**{key: value}).check()


def test_importing_the_settings_and_the_command_is_light():
    code = (
        "import sys, elasticrl.nethack.dataset.config, elasticrl.nethack.command\n"
        "print(*{'torch', 'nle', 'gymnasium'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b""
