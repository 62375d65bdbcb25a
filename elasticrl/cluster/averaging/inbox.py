"""Updates and states, from when they arrive until the main loop applies them."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from elasticrl.cluster.averaging.gradients import Flat
from elasticrl.cluster.averaging.rounds import Audit
from elasticrl.cluster.progress import Progress, Update
from elasticrl.cluster.uid import create_uid
from elasticrl.files import Spool

_MAX_BYTES = 256 << 20
_FEWEST_UPDATES, _MOST_UPDATES = 8, 1024


class Delivery(NamedTuple):
    update: Update
    #: The state that applying it leads to.
    progress: Progress
    grads: Sequence[torch.Tensor]
    #: The buffer that `grads` are views of, if any.
    flat: Flat | None
    audited: bool = False
    #: In place of `grads` and `flat`, for a large one that has to wait.
    parked: Spool | None = None


class Snapshot(NamedTuple):
    progress: Progress
    frame: Spool


class Inbox:
    """Guarded by the averager's lock.

    A peer that lacks the group's state *follows*: it keeps the group's updates, so that a snapshot
    of any version since then brings it up to date, and no one has to wait for it.
    """

    def __init__(self, update_bytes: int) -> None:
        self.limit = min(max(_MAX_BYTES // update_bytes, _FEWEST_UPDATES), _MOST_UPDATES)
        #: The state that the main loop has; and the one it will have once it has applied
        #: `snapshot` and then `queue`.
        self.applied = self.head = Progress(lineage=create_uid())
        self.snapshot: Snapshot | None = None
        self.queue: deque[Delivery] = deque()
        self.buffers: torch.Tensor | None = None
        #: The version that is to be hashed next, and the last that was.
        self.audit_due: int | None = None
        self.audit: Audit | None = None
        #: While following: the group's state when that began, and its updates since.
        self.base: Progress | None = None
        self._backlog: list[Delivery] = []

    def is_backed_up(self) -> bool:
        """Whether an update that came now would not be the next thing to be applied."""
        return bool(self.queue or self.snapshot or self.base)

    def put(self, delivery: Delivery) -> bool:
        """Queue an update. If there are too many, forget them all and return false."""
        self.queue.append(delivery)
        self.head = delivery.progress
        if delivery.audited:
            self.audit_due = delivery.update.version
        if len(self.queue) <= self.limit:
            return True
        self.queue.clear()
        self.audit_due = None
        self.head = self.snapshot.progress if self.snapshot else self.applied
        return False

    def follow(self, best: Progress | None) -> None:
        """Keep updates from the group's state `best` on; with None, keep none."""
        tip = self._backlog[-1].progress if self._backlog else self.base
        if best != tip or len(self._backlog) > self.limit:
            self.base, self._backlog = best, []

    def keep(self, delivery: Delivery) -> None:
        if self.base is not None:
            self._backlog.append(delivery)

    def catch_up(self, snapshot: Snapshot) -> bool:
        """Take a snapshot in place of this peer's state, if the kept updates continue from it."""
        states = [self.base, *(delivery.progress for delivery in self._backlog)]
        if snapshot.progress not in states:
            return False
        self.snapshot = snapshot
        self.buffers = self.audit = self.audit_due = None
        self.queue = deque(self._backlog[states.index(snapshot.progress) :])
        self.head = self.queue[-1].progress if self.queue else snapshot.progress
        self.follow(None)
        return True
