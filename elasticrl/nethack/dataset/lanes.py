"""The columns of a batch: which game each plays, and how its frames are written."""

import errno
import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from elasticrl.errors import RunError
from elasticrl.nethack.dataset.catalog import Game
from elasticrl.nethack.dataset.folder import unreadable
from elasticrl.nethack.dataset.reader import SCREEN, GameReader

log = logging.getLogger(__name__)

Recorded = dict[str, np.ndarray]

#: Lanes that open the same game are spread over at most about this many of its first frames.
#: There is no seeking: a skipped frame costs as much as a used one.
_STAGGER_FRAMES = 1024


class _Lane:
    """One column of the batches."""

    def __init__(self, column: int, actions: np.ndarray, stopping: threading.Event) -> None:
        self.column = column
        self.game: Game | None = None
        #: Rows of the present batch that are written.
        self.filled = 0
        #: Whether the game has given no frame yet.
        self.starting = True
        self._actions = actions
        self._stopping = stopping
        self._reader: GameReader | None = None
        self._skip = 0
        self._last_action = 0

    def assign(self, game: Game, skip: int) -> None:
        self.game, self._skip, self.starting, self._last_action = game, skip, True, 0

    def fill(self, batch: Recorded) -> None:
        """Write frames until the batch or the game ends. In the second case `game` becomes None."""
        if self._stopping.is_set():
            return
        reader = self._reader = self._reader or self._open()
        length = len(batch["done"])
        while reader and reader.remaining and self.filled < length:
            frames = reader.read(length - self.filled)
            if not (count := len(frames.keys)):
                break
            rows = slice(self.filled, self.filled + count), self.column
            actions = self._actions[frames.keys]
            batch["tty_chars"][rows] = frames.chars
            batch["tty_colors"][rows] = frames.colors
            batch["tty_cursor"][rows] = frames.cursor
            batch["score"][rows] = frames.scores
            batch["strategy"][rows] = frames.strategies
            batch["gameids"][rows] = reader.game.gameid
            batch["action"][rows] = actions
            previous = batch["prev_action"][rows]
            previous[0], previous[1:] = self._last_action, actions[:-1]
            batch["done"][self.filled, self.column] = self.starting
            self.filled, self.starting, self._last_action = self.filled + count, False, actions[-1]
        if not reader or not reader.remaining:
            self.game = self._reader = None

    def _open(self) -> GameReader | None:
        assert self.game
        try:
            reader = GameReader(self.game)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise RunError(
                    "Too many open files: each lane of each stream holds one. Raise `ulimit -n`, "
                    "or lower ttyrec_batch_size or ttyrec_envpool_size."
                ) from error
            log.warning("%s", unreadable(self.game.path, error))
            return None
        skip = self._skip % max(reader.remaining - 1, 1)
        while skip and reader.remaining:
            skip -= len(reader.read(skip).keys)
        return reader


class Lanes:
    """Deals games to lanes and has them fill one batch after another."""

    def __init__(
        self,
        games: Sequence[Game],
        batch_size: int,
        unroll_length: int,
        keys: Sequence[int],
        rng: np.random.Generator,
        threads: int,
        warmup: int,
        loop: bool,
    ) -> None:
        self.stopping = threading.Event()
        self._shape = (unroll_length, batch_size)
        self._warmup = warmup
        self._games = games
        self._deck = _deal(games, batch_size, unroll_length, rng, loop)
        actions = np.full(256, -1, np.int64)
        for action, key in enumerate(keys):
            actions[key] = action
        self._lanes = [_Lane(column, actions, self.stopping) for column in range(batch_size)]
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="ttyrec-decode")
        self._unusable: set[str] = set()

    def next_batch(self) -> Recorded | None:
        skipped, self._warmup = self._warmup, 0
        for _ in range(skipped):
            if not self._fill():
                return None
        batch = self._fill()
        if batch and skipped:  # To the learner, each lane begins here.
            batch["done"][0], batch["prev_action"][0] = batch["valid"][0], 0
        return batch

    def close(self) -> None:
        self._pool.shutdown()
        self._lanes.clear()

    def _fill(self) -> Recorded | None:
        batch = _padding(self._shape)
        for lane in self._lanes:
            lane.filled = 0
        # Games are dealt between rounds, in the order of the lanes, so that no thread's speed
        # decides who gets which.
        while lanes := [lane for lane in self._lanes if self._has_work(lane)]:
            if self.stopping.is_set():
                return None
            games = [lane.game for lane in lanes]
            shares = [lanes[at :: self._threads] for at in range(min(self._threads, len(lanes)))]
            list(self._pool.map(_fill_lanes, shares, itertools.repeat(batch)))
            self._check_some_game_works(lanes, games)
        np.maximum(batch["prev_action"], 0, out=batch["prev_action"])
        batch["valid"] = batch["gameids"] != 0
        return batch if batch["valid"].any() else None

    def _has_work(self, lane: _Lane) -> bool:
        if lane.filled == self._shape[0]:
            return False
        if lane.game is None and (dealt := next(self._deck, None)):
            lane.assign(*dealt)
        return lane.game is not None

    def _check_some_game_works(self, lanes: list[_Lane], games: list[Game | None]) -> None:
        for lane, game in zip(lanes, games, strict=True):
            assert game
            if lane.game is None and lane.starting:
                self._unusable.add(game.file.name)
            else:
                self._unusable.discard(game.file.name)
        if self._unusable and all(game.file.name in self._unusable for game in self._games):
            raise RunError(
                f"None of the recorded games in {self._games[0].root} can be read any more. "
                "Check that the folder is still there, and start again."
            )


def _fill_lanes(lanes: list[_Lane], batch: Recorded) -> None:
    for lane in lanes:
        lane.fill(batch)


def _deal(
    games: Sequence[Game], lanes: int, unroll_length: int, rng: np.random.Generator, loop: bool
) -> Iterator[tuple[Game, int]]:
    """Games in shuffled passes, each with the number of its first frames to skip.

    Frames are skipped only when lanes outnumber games, and only in a lane's first game: that puts
    the lanes which share a game out of step.
    """
    spacing = max(1, min(unroll_length, _STAGGER_FRAMES * len(games) // lanes))
    dealt = 0
    for lap in itertools.count() if loop else range(1):
        for position in rng.permutation(len(games)):
            shared = lap > 0 and dealt < lanes
            yield games[position], lap * spacing + int(rng.integers(spacing)) if shared else 0
            dealt += 1


def _padding(shape: tuple[int, int]) -> Recorded:
    return {
        "tty_chars": np.zeros((*shape, *SCREEN), np.uint8),
        "tty_colors": np.zeros((*shape, *SCREEN), np.int8),
        "tty_cursor": np.zeros((*shape, 2), np.uint8),
        "done": np.zeros(shape, bool),
        "prev_action": np.zeros(shape, np.int64),
        "action": np.full(shape, -1, np.int64),
        "strategy": np.full(shape, -1, np.int64),
        "gameids": np.zeros(shape, np.int32),
        "score": np.zeros(shape, np.int32),
    }
