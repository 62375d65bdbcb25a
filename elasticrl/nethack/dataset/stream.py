"""Batches of demonstrations, decoded ahead of the learner on background threads.

NLE's converter runs without the GIL, and labels come ready-made from the index, so Python does a
few array copies per lane and batch and nothing per frame.
"""

import contextlib
import logging
import resource
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from elasticrl.errors import RunError, UserError
from elasticrl.nethack.dataset.catalog import Game
from elasticrl.nethack.dataset.lanes import Lanes, Recorded

log = logging.getLogger(__name__)

#: Batches decoded ahead of the one that the caller holds.
PREFETCH = 2


class GameStream:
    """`batch_size` lanes, each playing games back to back and carrying on from batch to batch.

    `keys` is the environment's key byte for each action. `seed` decides the order of the games,
    whatever the number of `threads`. The first `warmup` batches are thrown away. With `loop` the
    games are shuffled again for each pass; without, each is played once and padding follows.

    A batch holds `[unroll_length, batch_size, ...]` arrays:

    - `tty_chars`, `tty_colors`, `tty_cursor`, `score`: what the player saw;
    - `action`: what the player then did; -1 for padding and for keys outside `keys`;
    - `strategy`: that key's stored label plus one; -1 for padding and where there is none;
    - `prev_action`: the action of the frame before; 0 if that is masked or of another game;
    - `done`: true on the first frame that a lane shows of a game;
    - `valid`, `gameids`: false and 0 for padding.
    """

    def __init__(
        self,
        games: Sequence[Game],
        *,
        batch_size: int,
        unroll_length: int,
        keys: Sequence[int],
        seed: Sequence[int],
        threads: int,
        warmup: int = 0,
        loop: bool = True,
    ) -> None:
        if min(batch_size, unroll_length, threads) < 1:
            raise UserError("A stream's batch size, unroll length and threads must be at least 1.")
        if loop and not games:
            raise UserError("There are no games to stream.")
        _allow_open_files()
        rng = np.random.default_rng([int(part) % 2**64 for part in seed])
        self._lanes = Lanes(games, batch_size, unroll_length, keys, rng, threads, warmup, loop)
        # One worker, so that batches are made in order.
        self._maker = ThreadPoolExecutor(1, thread_name_prefix="ttyrec-batch")
        self._ahead: deque[Future[Recorded | None]] = deque(
            self._maker.submit(self._lanes.next_batch) for _ in range(PREFETCH)
        )

    def ready(self) -> bool:
        """Whether `get` would return at once. Raises what went wrong in the background."""
        upcoming = self._upcoming()
        if done := upcoming.done():
            upcoming.result()
        return done

    def get(self) -> Recorded | None:
        """The next batch, which the caller owns, or None once a stream without `loop` is over."""
        upcoming = self._upcoming()
        while True:
            try:
                upcoming.exception(timeout=30)
                break
            except TimeoutError:
                log.info("Waiting for recorded games to be decoded")
        if (batch := upcoming.result()) is not None:
            self._ahead.popleft()
            self._ahead.append(self._maker.submit(self._lanes.next_batch))
        return batch

    def close(self) -> None:
        """Stop the threads and close the files."""
        self._lanes.stopping.set()
        self._maker.shutdown(cancel_futures=True)
        self._lanes.close()
        self._ahead.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _upcoming(self) -> Future[Recorded | None]:
        if not self._ahead:
            raise RunError("The stream of recorded games is closed.")
        return self._ahead[0]


def _allow_open_files() -> None:
    """Each lane holds a file open, and the usual soft limit of 1,024 is too low for big batches."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
