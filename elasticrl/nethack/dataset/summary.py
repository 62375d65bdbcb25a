"""What a dataset holds, as plain data."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from elasticrl.nethack.dataset.catalog import Catalog, Game
from elasticrl.nethack.dataset.folder import ttyrec_version


def summarize(path: Path, index_location: Path | None, threads: int) -> dict[str, Any]:
    """Every game and every problem under `path`, with totals. Fit for JSON."""
    catalog = Catalog(path, index_location, threads)
    games = catalog.games(catalog.ttyrecs)
    strategies: Counter[int] = Counter()
    for game in games:
        strategies.update(game.strategies)
    return {
        "root": str(catalog.root),
        "games": [_describe(game) for game in games],
        "frames": sum(game.frames for game in games),
        "scores": _spread([game.score for game in games]),
        "strategies": {str(label): count for label, count in sorted(strategies.items())},
        "problems": [
            {"path": str(problem.path), "message": problem.message}
            for problem in sorted(catalog.problems)
        ],
    }


def _describe(game: Game) -> dict[str, Any]:
    description = {
        "gameid": game.gameid,
        "path": str(game.path),
        "version": int(ttyrec_version(game.file.name) or 0),
        "frames": game.frames,
        "character": game.character,
        "score": game.score,
        "turns": game.turns,
        "death": game.death,
    }
    if game.labelled:
        description["strategies"] = {str(label): n for label, n in game.strategies.items()}
    return description


def _spread(scores: list[int]) -> dict[str, float] | None:
    if not scores:
        return None
    return {
        "min": min(scores),
        "median": statistics.median(scores),
        "mean": statistics.fmean(scores),
        "max": max(scores),
    }
