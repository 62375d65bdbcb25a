"""Whether this peer holds the group's state, and if not, when it asks for it."""

import logging
import math
import time

from elasticrl.cluster.averaging.inbox import Inbox, Snapshot
from elasticrl.cluster.averaging.rounds import Decision

logger = logging.getLogger(__name__)

_LONGEST_BACK_OFF = 60.0
#: Seconds of keeping up after which earlier lapses are forgotten.
_FORGIVEN_AFTER = 300.0


class SyncState:
    """Guarded by the averager's lock."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        #: Its inbox leads to the group's state.
        self.holds = self.ever_held = False
        #: Its weights are the ones that its lineage names.
        self.sound = True
        #: The main loop's weights failed an audit.
        self.corrupt = False
        #: They are not an earlier state of the group's, so gradients from them are worthless.
        self.forked = False
        #: The version at which it last took the state from another peer.
        self.fetched_at = 0
        self._ask_at = self._back_off = 0.0
        self._lapsed_at = -math.inf

    def review(self, decision: Decision, rank: int, away: bool) -> None:
        self.holds = rank in decision.holders
        if self.holds:
            self.sound = self.ever_held = True
            if self._inbox.snapshot is None:
                if self.corrupt:
                    logger.warning(
                        "No member holds a better state; this peer goes on from weights that "
                        "lost an audit"
                    )
                self.forked = self.corrupt = False
        elif rank in decision.diverged:
            self.sound, self.forked, self.corrupt = False, True, True
        elif self.sound:
            self.forked = True
        asks = not (self.holds or away) and time.monotonic() >= self._ask_at
        self._inbox.follow(decision.best if asks else None)

    def receive(self, snapshot: Snapshot) -> None:
        if self._inbox.catch_up(snapshot):
            self.holds = self.ever_held = self.sound = True
            self.fetched_at = snapshot.progress.version

    def installed(self) -> None:
        """The main loop has loaded the snapshot."""
        self.forked, self.corrupt = not self.holds, False

    def resync(self) -> None:
        """Take the state again, because this peer's arithmetic has let it drift."""
        self.holds = self.sound = False

    def fall_behind(self) -> None:
        """Ask again ever later, so that this peer's state transfers do not slow the rest."""
        now = time.monotonic()
        again = now - self._lapsed_at < _FORGIVEN_AFTER
        self._back_off = min(max(2 * self._back_off, 1.0), _LONGEST_BACK_OFF) if again else 0.0
        self.holds, self._lapsed_at, self._ask_at = False, now, now + self._back_off
        logger.warning(
            "This peer has fallen too far behind the group; it takes the group's state again "
            "when its main loop polls, in %g s at the earliest",
            self._back_off,
        )
