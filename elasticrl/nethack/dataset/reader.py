"""Decodes one game with NLE's converter, a few frames at a time."""

import logging
import os
import zlib
from typing import NamedTuple

import numpy as np

from elasticrl.nethack.dataset.catalog import Game
from elasticrl.nethack.dataset.folder import Problem
from elasticrl.nethack.dataset.ttyrec import scan_file

log = logging.getLogger(__name__)

SCREEN = (24, 80)
_MAX_FRAMES_PER_READ = 64


class Frames(NamedTuple):
    """Consecutive frames, each with the screen and score from before its key."""

    chars: np.ndarray
    colors: np.ndarray
    cursor: np.ndarray
    keys: np.ndarray
    scores: np.ndarray
    #: The stored label plus one; -1 where there is none.
    strategies: np.ndarray


def converter_buffers(count: int) -> tuple[np.ndarray, ...]:
    """The arguments of `Converter.convert`: chars, colors, cursor, times, keys and scores."""
    return (
        np.empty((count, *SCREEN), np.uint8),
        np.empty((count, *SCREEN), np.int8),
        np.empty((count, 2), np.int16),
        np.empty(count, np.int64),
        np.empty(count, np.uint8),
        np.zeros(count, np.int32),
    )


class GameReader:
    """Holds the file open until it is dropped. Raises OSError if the file cannot be opened."""

    def __init__(self, game: Game) -> None:
        from nle.dataset import Converter

        self.game = game
        self.remaining, self._labels = _frames_and_labels(game)
        self._inflater = zlib.decompressobj() if self._labels else None
        # A converter keeps its terminal from file to file, so each game gets a new one.
        self._converter = Converter(*SCREEN, 3)
        self._converter.load_ttyrec(os.fsencode(game.path))

    def read(self, limit: int) -> Frames:
        """The next frames: at most `limit`, and maybe fewer though the game goes on."""
        wanted = min(limit, self.remaining, _MAX_FRAMES_PER_READ)
        # The converter takes a strategy record for one more screen, with no key or score. Dropping
        # those screens is cheaper than compressing the game again without the records.
        stride = 2 if self._inflater else 1
        chars, colors, cursor, _, keys, scores = buffers = converter_buffers(wanted * stride)
        try:
            screens = wanted * stride - self._converter.convert(*buffers) if wanted else 0
        except RuntimeError:
            screens = 0
        count = (screens + stride - 1) // stride
        self.remaining -= count
        if count < wanted:
            # The converter misses a key that is the very last record of its file.
            if self.remaining > 1:
                message = f"NLE's converter stopped {self.remaining:,} frames early"
                log.warning("%s", Problem(self.game.path, message))
            self.remaining = 0
        real = slice(0, screens, stride)
        strategies = self._next_strategies(count)
        return Frames(
            chars[real], colors[real], cursor[real], keys[:count], scores[:count], strategies
        )

    def _next_strategies(self, count: int) -> np.ndarray:
        if not self._inflater or not count:
            return np.full(count, -1, np.int8)
        classes = self._inflater.decompress(self._labels, count)
        self._labels = self._inflater.unconsumed_tail
        return np.frombuffer(classes, np.int8)


def _frames_and_labels(game: Game) -> tuple[int, bytes]:
    """From the index, unless the file has changed since or the index has lost the labels."""
    status = game.path.stat()
    if (status.st_size, status.st_mtime_ns) == (game.file.size, game.file.mtime_ns):
        if not game.labelled:
            return game.frames, b""
        if game.labels and (labels := game.labels.read()):
            return game.frames, labels
        scan = scan_file(game.path)
    else:
        scan = scan_file(game.path)
        message = "; ".join(["has changed since it was indexed", *scan.problems])
        log.warning("%s", Problem(game.path, message))
    return scan.frames, scan.labels
