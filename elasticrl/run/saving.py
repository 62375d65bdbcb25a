"""Puts a state into `checkpoint.tar`, without losing the one that is there."""

import logging
import threading
from functools import partial
from pathlib import Path

from elasticrl.errors import UserError
from elasticrl.files import CHECKPOINT
from elasticrl.run.fencing import write_fenced
from elasticrl.run.folder import read_header
from elasticrl.run.format import Checkpoint, serialised
from elasticrl.run.history import abandoned, write_unless_behind
from elasticrl.run.identity import Identity, identity_of
from elasticrl.run.retrying import patiently

log = logging.getLogger(__name__)

_LIGHT_PARTS = ("progress", "experiment", "best", "train_time", "model_version", "global_stats")


class FolderTaken(UserError):
    """Another run's checkpoint has appeared in the folder."""


class Copy:
    """A state that later updates leave alone, and that any thread can write out."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        state = checkpoint["learner_state"]
        self.data = serialised(checkpoint)
        self.identity = identity_of(checkpoint)
        self.header = checkpoint | {
            "learner_state": {key: state[key] for key in _LIGHT_PARTS if key in state}
        }


class Latest:
    """A folder's `checkpoint.tar`."""

    def __init__(self, savedir: Path) -> None:
        self.path = savedir / CHECKPOINT
        #: What it held at the last look.
        self.seen: Identity | None = None

    def look(self) -> Identity | None:
        self.seen = identity_of(header) if (header := read_header(self.path)) else None
        return self.seen

    def advance(self, copy: Copy, given_up: threading.Event | None = None) -> bool:
        """Returns whether it wrote `copy`, which it does unless the file is at least as far."""
        own, is_superseded = copy.identity, partial(self._is_superseded, copy.identity)
        if is_superseded():
            return False
        if (there := self.seen) and not own.includes(there):
            data = patiently(self.path.read_bytes, "read", self.path)
            write_unless_behind(aside := abandoned(self.path, there), data, there)
            _say_abandoned(there, own, aside)
        if not write_fenced(self.path, copy.data, is_superseded, given_up):
            return False
        self.seen, version = own, own.progress.version
        log.info("Saved version %d (%d steps) to %s", version, own.steps, self.path)
        return True

    def keep(self, copy: Copy) -> bool:
        """`advance`, for a last state: it goes beside the file, if another line is ahead there."""
        if self.advance(copy):
            return True
        if (there := self.seen) and not there.includes(own := copy.identity):
            write_unless_behind(aside := abandoned(self.path, own), copy.data, own)
            _say_abandoned(own, there, aside)
        return False

    def _is_superseded(self, own: Identity) -> bool:
        if (there := self.look()) is None:
            return False
        if there.run_id != own.run_id and there.steps:
            raise FolderTaken(f"Another run is saving to {self.path.parent}.")
        return there.position >= own.position


def _say_abandoned(loser: Identity, winner: Identity, aside: Path) -> None:
    log.warning(
        "Two lines of this run have parted, and the one at %s steps goes on. The other, with %s "
        "steps of its own, is kept in %s.",
        *(f"{winner.steps:,}", f"{loser.steps_missing_from(winner):,}", aside),
    )
