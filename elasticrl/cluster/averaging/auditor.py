"""Checksums of this peer's weights, by which the group finds out that its copies differ."""

import time

from elasticrl.cluster.averaging.averager import Averager
from elasticrl.cluster.averaging.rounds import Audit
from elasticrl.cluster.averaging.weights import Weights

#: Audits are at least this many seconds apart, and take at most this share of the time.
_AUDIT_INTERVAL, _AUDIT_SHARE = 0.25, 0.02


class Auditor:
    """For the main loop's thread only."""

    def __init__(self, averager: Averager, weights: Weights) -> None:
        self._averager, self._weights = averager, weights
        self._inbox, self._outbox = averager.inbox, averager.outbox
        self._checksum: str | None = None

    def checksum(self) -> str:
        self._checksum = self._checksum or self._weights.checksum()
        return self._checksum

    def weights_changed(self) -> None:
        self._checksum = None

    def audit_if_due(self) -> None:
        if self._inbox.audit_due != self._inbox.applied.version:
            return
        began = time.monotonic()
        self._checksum = self._weights.checksum()
        audit = Audit(self._inbox.applied.version, self._checksum, self._weights.finite())
        sends_buffers = self._averager.leads and self._weights.buffers and audit.finite
        buffers = self._weights.pack_buffers() if sends_buffers else None
        cost = time.monotonic() - began
        with self._averager.lock:
            self._averager.next_audit = began + max(_AUDIT_INTERVAL, cost / _AUDIT_SHARE)
            if self._inbox.audit_due == audit.version:
                self._inbox.audit, self._inbox.audit_due = audit, None
                if self._outbox.buffers is None:
                    self._outbox.buffers = buffers
