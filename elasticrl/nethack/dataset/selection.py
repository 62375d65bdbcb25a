"""From settings to the games that a run trains on and those that it holds out."""

import contextlib
import logging
import os
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from elasticrl.errors import UserError
from elasticrl.files import replacing
from elasticrl.nethack.dataset.catalog import Catalog, Game
from elasticrl.nethack.dataset.characters import has_traits, required_traits
from elasticrl.nethack.dataset.config import DatasetConfig
from elasticrl.nethack.dataset.folder import Problem, no_games
from elasticrl.nethack.dataset.index import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    train: list[Game]
    held_out: list[Game]

    @property
    def labelled(self) -> bool:
        """Whether any game has strategy labels."""
        return any(game.labelled for games in (self.train, self.held_out) for game in games)


def select_games(config: DatasetConfig, character: str = "@") -> Selection:
    """Index the dataset as far as needed, filter it and split it, alike on every peer."""
    DatasetConfig.check(config)  # A subclass may check other components too.
    traits = required_traits(character)
    path = _dataset_path(config)
    catalog = Catalog(path, index_location(config.db_filename), config.ttyrec_cpus)
    games = _choose(catalog, traits, config)
    for problem in sorted(catalog.problems):
        log.warning("%s", problem)
    if not games:
        if traits and catalog.ttyrecs:
            raise UserError(
                f"No usable game in {path} was played as character={character}. Set character=@ "
                "to use all games; `elasticrl dataset info` lists their characters."
            )
        raise no_games(path, catalog.problems)
    _remember_path(config, path)
    selection = _split(games, config.dataset_holdout)
    log.info(
        "Dataset %s: %d games (%d frames) to train on, %d held out",
        path,
        len(selection.train),
        sum(game.frames for game in selection.train),
        len(selection.held_out),
    )
    return selection


def index_location(db_filename: str) -> Path:
    return resolved(f"{db_filename}.index")


def resolved(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _draw(purpose: str, name: str) -> float:
    """A number in [0, 1) that depends on no other game, and so outlasts changes to the folder."""
    return int(digest(f"{purpose}:{name}"), 16) / 16**16


def _choose(catalog: Catalog, traits: frozenset[str], config: DatasetConfig) -> list[Game]:
    """Reads no ttyrec that its xlogfile line or the restriction rules out."""
    candidates = [
        file
        for file in catalog.ttyrecs
        if (logged := catalog.logged_character(file)) is None or has_traits(logged, traits)
    ]
    wanted = config.dataset_restrict_to_n_rngs
    if wanted is not None:
        purpose = f"restriction {config.dataset_restriction_seed}"
        candidates.sort(key=lambda file: _draw(purpose, file.name))
    games: list[Game] = []
    while candidates and (wanted is None or len(games) < wanted):
        count = len(candidates) if wanted is None else wanted - len(games)
        for game in catalog.games(candidates[:count]):
            if has_traits(game.character, traits):
                games.append(game)
            elif game.character is None:
                catalog.problems.append(Problem(game.path, "its character is unknown; left out"))
        del candidates[:count]
    if games and wanted is not None and len(games) < wanted:
        log.warning("dataset_restrict_to_n_rngs=%d, but only %d games qualify", wanted, len(games))
    return sorted(games, key=lambda game: game.gameid)


def _split(games: list[Game], fraction: float) -> Selection:
    if fraction == 0 or len(games) < 2:
        return Selection(games, [])
    draws = {game.gameid: _draw("holdout", game.file.name) for game in games}
    count = min(max(sum(draw < fraction for draw in draws.values()), 1), len(games) - 1)
    held = set(sorted(draws, key=draws.__getitem__)[:count])
    return Selection(
        train=[game for game in games if game.gameid not in held],
        held_out=[game for game in games if game.gameid in held],
    )


def _name_file(config: DatasetConfig) -> Path:
    return index_location(config.db_filename) / f"{digest(config.dataset)}.path"


def _dataset_path(config: DatasetConfig) -> Path:
    if config.dataset_path is not None:
        return resolved(config.dataset_path)
    with contextlib.suppress(OSError):
        return Path(os.fsdecode(_name_file(config).read_bytes()))
    database = resolved(config.db_filename)
    with contextlib.suppress(sqlite3.Error):
        uri = f"{database.as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            query = "SELECT root FROM roots WHERE dataset_name = ?"
            if row := connection.execute(query, (config.dataset,)).fetchone():
                return resolved(row[0])
    raise UserError(
        f"dataset_path is not set, and {database} knows no dataset named '{config.dataset}'. "
        "Set dataset_path to a folder of recorded games."
    )


def _remember_path(config: DatasetConfig, path: Path) -> None:
    # The index has already warned if it cannot be written.
    with contextlib.suppress(OSError):
        name_file = _name_file(config)
        if not name_file.exists() or name_file.read_bytes() != os.fsencode(path):
            with replacing(name_file) as file:
                file.write(os.fsencode(path))
