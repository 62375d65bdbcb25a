"""Recorded NetHack games: finding, indexing, streaming and recording ttyrec files.

Nothing here imports torch, and NLE is imported only once a game is decoded or played.
"""

from elasticrl.nethack.dataset.catalog import Game
from elasticrl.nethack.dataset.config import DatasetConfig
from elasticrl.nethack.dataset.selection import Selection, select_games
from elasticrl.nethack.dataset.stream import GameStream

__all__ = ["DatasetConfig", "Game", "GameStream", "Selection", "select_games"]
