import pytest

from elasticrl.nethack.dataset import DatasetConfig, select_games


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "my games"
    path.mkdir()
    return path


@pytest.fixture
def select(folder, tmp_path):
    """`select_games` on `folder`, holding nothing out unless asked to."""

    def select(character="@", **settings):
        defaults = {
            "dataset_path": str(folder),
            "db_filename": str(tmp_path / "games.db"),
            "dataset_holdout": 0,
            "ttyrec_cpus": 2,
        }
        return select_games(DatasetConfig(**defaults | settings), character)

    return select


@pytest.fixture(autouse=True)
def only_warnings_are_captured(caplog):
    caplog.set_level("WARNING", "elasticrl")
