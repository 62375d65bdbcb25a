"""Averaging gradients over a group, from a loop that polls."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from elasticrl.cluster.averaging.gradients import Gradients, all_finite
from elasticrl.cluster.averaging.inbox import Delivery, Snapshot
from elasticrl.cluster.averaging.outbox import Parcel
from elasticrl.cluster.averaging.replica import Replica
from elasticrl.cluster.averaging.rounds import Audit, Offer, Rules
from elasticrl.cluster.averaging.weights import Weights
from elasticrl.cluster.config import ClusterConfig
from elasticrl.cluster.group import Group
from elasticrl.cluster.net.codec import pack_checked
from elasticrl.cluster.progress import Progress, Update
from elasticrl.cluster.rpc import Rpc
from elasticrl.cluster.uid import create_uid
from elasticrl.errors import UserError

#: Audits are at least this many seconds apart, and take at most this share of the time.
_AUDIT_INTERVAL, _AUDIT_SHARE = 0.25, 0.02
#: Seconds that `has_left` allows for leaving and for applying the last updates.
_LEAVE_BOUND = 2.5


class Accumulator:
    """Keeps `parameters` equal on all members of a group, by averaging their gradients.

    Call it from one thread. Parameters, buffers and `.grad` change only inside these calls.
    Settings and progress are to be given before the first `update()`.
    """

    def __init__(
        self,
        name: str,
        parameters: Iterable[torch.Tensor],
        buffers: Iterable[torch.Tensor],
        group: Group | None = None,
    ) -> None:
        self._owns_group = group is None or not group.is_vacant()
        if group is None:
            group = Group(Rpc(), name)
        elif not group.is_vacant():
            group = group.annex(name)
        self._group, self._pulse = group, group.pulse
        self._weights = Weights(parameters, buffers)
        self._gradients = Gradients(self._weights.parameters)
        self._replica = replica = Replica(group.pulse, self._gradients)
        self._inbox, self._outbox, self._standing = replica.inbox, replica.outbox, replica.standing
        replica.settings = {"accumulator": name, **self._weights.terms()}
        group.host(replica)
        group.pulse.is_needed = replica.is_needed

        self._parallel = 1
        self._began: float | None = None
        self._delivery: Delivery | None = None
        self._last_update: Update | None = None
        self._wants_state = self._has_new_state = False
        self._state: Any = None
        self._checksum: str | None = None
        self._left_by = math.inf

    # Setting up

    def connect(self, address: str | Callable[[], str | None]) -> None:
        self._group.rpc.connect(address)

    def configure(self, config: ClusterConfig) -> None:
        """Take the rules for updates; those that shape an update must match the group's."""
        ClusterConfig.check(config)
        if self._owns_group:
            self._group.configure(config)
        keys = ("virtual_batch_size", "virtual_batch_exact", "max_gradient_lag")
        self.set_settings({key: getattr(config, key) for key in keys})
        self._replica.own_rules = Rules(
            config.virtual_batch_size,
            config.virtual_batch_exact,
            config.max_gradient_lag,
            config.min_peers,
        )
        self._replica.resync_interval = config.resync_interval

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        """Add flat, plain settings to those that a peer must share to be admitted."""
        self._replica.settings |= settings

    def set_arithmetic(self, probe: str) -> None:
        """A hash of what this machine computes. A peer whose hash is not the leader's is not
        audited, and takes the leader's state every `resync_interval` updates."""
        self._replica.arithmetic = probe

    def set_checksum_tensors(self, tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
        """What must agree on all peers beside the parameters: the optimizer's state."""
        self._weights.extra, self._checksum = tensors, None

    def set_virtual_batch_size(self, size: int) -> None:
        self._set_rule(size, "The virtual batch size", virtual_batch_size=size)

    def set_parallel_gradients(self, number: int) -> None:
        """Let a gradient start while `number - 1` updates are still on their way."""
        self._set_rule(number, "The number of parallel gradients", max_lag=number - 1)
        self._parallel = number

    def set_progress(self, progress: Progress) -> None:
        """Say which state the weights are, after loading them from a checkpoint."""
        if self._standing.ever_held and len(self._replica.members) > 1:
            raise RuntimeError("Progress can only be set before other peers have joined.")
        progress = dataclasses.replace(progress, lineage=progress.lineage or create_uid())
        with self._replica.lock:
            self._inbox.applied = self._inbox.head = progress
        self._checksum = None

    def set_model_version(self, version: int) -> None:
        if version != self.model_version():
            self.set_progress(dataclasses.replace(self.progress(), version=version, lineage=""))

    def _set_rule(self, number: int, what: str, **rule: Any) -> None:
        if number < 1:
            raise UserError(f"{what} must be at least 1, not {number}.")
        self._replica.own_rules = self._replica.own_rules._replace(**rule)

    # Polling

    def update(self) -> None:
        """Take in what has arrived: a state, or one update. Raises the background's errors."""
        self._pulse.news.clear()
        self._group.poll()
        if self._began is not None:
            self._stop_computing()
        if self._delivery is not None:
            return
        inbox = self._inbox
        if inbox.audit_due == inbox.applied.version:
            self._audit()
        if inbox.snapshot is not None:
            self._install()
            return
        if inbox.buffers is not None:
            frame, inbox.buffers = inbox.buffers, None
            self._weights.load_buffers(frame)
        # An update is held back for one poll, so that the state can be given between two.
        self._wants_state = self._can_serve() and not (self._wants_state and inbox.queue)
        if inbox.queue and not self._wants_state:
            self._deliver()

    def wait(self, timeout: float) -> None:
        """Sleep until there may be something for the loop to do, or for `timeout` seconds."""
        if not (self._delivery or self._inbox.queue or self._inbox.snapshot):
            self._pulse.news.wait(timeout)

    def connected(self) -> bool:
        """In a group, and holding the group's model."""
        return self._standing.holds and self._inbox.snapshot is None

    def is_leader(self) -> bool:
        return self._replica.leads and (self.connected() or self._pulse.finished)

    def get_leader(self) -> str:
        """The leader's name; empty outside a group."""
        leader = self._replica.leader
        return leader.name if leader else ""

    def progress(self) -> Progress:
        """The state that the weights are, once any update in `.grad` has been applied."""
        return self._inbox.applied

    def model_version(self) -> int:
        return self._inbox.applied.version

    def checksum(self) -> str:
        """Of the parameters and the checksum tensors; computed once for each version."""
        if self._delivery is not None or self._has_new_state:  # They are about to change.
            return self._weights.checksum()
        self._checksum = self._checksum or self._weights.checksum()
        return self._checksum

    def _audit(self) -> None:
        began = time.monotonic()
        self._checksum = self._weights.checksum()
        audit = Audit(self.model_version(), self._checksum, self._weights.finite())
        sends_buffers = self._replica.leads and self._weights.buffers and audit.finite
        buffers = self._weights.pack_buffers() if sends_buffers else None
        cost = time.monotonic() - began
        with self._replica.lock:
            self._replica.next_audit = began + max(_AUDIT_INTERVAL, cost / _AUDIT_SHARE)
            if self._inbox.audit_due == audit.version:
                self._inbox.audit, self._inbox.audit_due = audit, None
                if self._outbox.buffers is None:
                    self._outbox.buffers = buffers

    # The state

    def wants_state(self) -> bool:
        return self._wants_state

    def set_state(self, state: Any) -> None:
        """Answer `wants_state()` with all that a peer needs beside parameters and buffers:
        plain data, tensors and dataclasses of them. It is copied."""
        if self._wants_state:
            self._outbox.state = Snapshot(self.progress(), self._weights.pack_state(state))
            self._wants_state = False
            self._pulse.bell.nudge()

    def has_new_state(self) -> bool:
        return self._has_new_state

    def state(self) -> Any:
        """What came with the new parameters, with its tensors on the CPU. Clears the flag."""
        self._has_new_state = False
        return self._state

    def _can_serve(self) -> bool:
        wanted = self._replica.state_wanted
        if wanted is None or self._outbox.state is not None or self._has_new_state:
            return False
        return self.model_version() >= wanted

    def _install(self) -> None:
        with self._replica.lock:
            snapshot, self._inbox.snapshot = self._inbox.snapshot, None
            assert snapshot is not None
            self._inbox.applied = snapshot.progress
            self._standing.installed()
        self._state = self._weights.load_state(snapshot.frame)
        self._gradients.clear()
        self._has_new_state, self._wants_state, self._checksum = True, False, None

    # Contributing

    def wants_gradients(self) -> bool:
        """A gradient begun now would be used. If so, the next update waits for it, until this
        peer calls `reduce_gradients`, `skip_gradients` or `update`."""
        if self._delivery is not None or not self.connected() or self._pulse.leave_by < math.inf:
            return False
        replica = self._replica
        with replica.lock:
            ahead = replica.updates_ahead()
            if ahead >= self._parallel:
                return False
            self._began = self._began or time.monotonic()
            if ahead == 0:
                replica.computing_since = self._began
        return True

    def skip_gradients(self) -> None:
        self._outbox.skipped = True
        self._stop_computing()

    def reduce_gradients(self, batch_size: int, *, steps: int = 0, payload: Any = None) -> bool:
        """Contribute `.grad`, as the mean over `batch_size` samples, and set it to None.

        `steps` and `payload` (small plain data) count if and when the gradient does. Returns
        false if the gradient was dropped for not being finite.
        """
        self._check_contribution(batch_size := int(batch_size))
        replica, outbox, rules = self._replica, self._outbox, self._replica.rules
        packed, grads = pack_checked(payload), self._gradients.take()
        offer = Offer(self.model_version(), batch_size, int(steps), outbox.serial, 1, len(packed))
        outbox.serial += 1
        if self._began is not None:
            replica.pace = time.monotonic() - self._began

        if not (finite := all_finite(grads)):
            name = self._group.rpc.get_name()
            with replica.lock:
                replica.narrator.warn("Dropped a gradient of %s: it was not finite", name)
                outbox.non_finite += 1
        elif not (
            batch_size >= rules.virtual_batch_size and self._commit_now(offer, grads, packed)
        ):
            divisor = max(batch_size, rules.virtual_batch_size, replica.last_samples)
            flat = self._gradients.flatten(grads, batch_size / divisor)
            self._post(Parcel(offer, flat, divisor, packed))
        self._stop_computing()
        return finite

    def _check_contribution(self, batch_size: int) -> None:
        if self._delivery is not None:
            raise RuntimeError("Apply the update in .grad and call zero_gradients() first.")
        if len(self._replica.members) == 1 and len(self._inbox.queue) >= self._inbox.limit:
            raise RuntimeError("Too many updates wait: call update() and apply them.")
        size, exact = self._replica.rules[:2]
        if batch_size < 1:
            raise UserError(f"A gradient needs at least 1 sample, not {batch_size}.")
        if exact and size % batch_size:
            raise UserError(
                f"virtual_batch_exact needs virtual_batch_size ({size}) to be a multiple of "
                f"batch_size ({batch_size})."
            )

    def _commit_now(self, offer: Offer, grads: list[torch.Tensor], payload: bytes) -> bool:
        replica, inbox = self._replica, self._inbox
        with replica.lock:
            alone = len(replica.members) == 1 == replica.rules.min_peers
            if not alone or self._outbox.parcels or inbox.head is not inbox.applied:
                return False
            replica.commit_whole(offer, grads, payload)
        return True

    def _post(self, parcel: Parcel) -> None:
        with self._replica.lock:
            self._outbox.parcels.append(parcel)
            self._replica.computing_since = None
            if self._standing.forked or not self._standing.ever_held:
                self._outbox.take([len(self._outbox.parcels) - 1])
                self._outbox.stale += 1
            elif len(self._replica.members) == 1:
                self._replica.commit_alone()
                return
        self._pulse.bell.nudge()

    def _stop_computing(self) -> None:
        was_reported = self._replica.computing_since is not None
        self._began = self._replica.computing_since = None
        if was_reported and self._replica.awaited:
            self._pulse.bell.nudge()

    # Applying

    def has_gradients(self) -> bool:
        """`.grad` holds the group's mean: step the optimizer, then call `zero_gradients()`."""
        return self._delivery is not None

    def zero_gradients(self) -> None:
        delivery, self._delivery = self._delivery, None
        self._gradients.clear()
        if delivery is not None and delivery.flat is not None:
            self._gradients.release(delivery.flat)

    def last_update(self) -> Update:
        if self._last_update is None:
            raise RuntimeError("No update has arrived yet: wait for has_gradients().")
        return self._last_update

    def get_gradient_stats(self) -> dict[str, int]:
        update = self._last_update
        return {
            "num_gradients": len(update.contributors) if update else 0,
            "num_skipped": update.skipped if update else 0,
            "batch_size": update.samples if update else 0,
        }

    def _deliver(self) -> None:
        with self._replica.lock:
            if not self._inbox.queue or self._inbox.snapshot is not None:
                return
            delivery = self._inbox.queue.popleft()
            self._inbox.applied = delivery.progress
        self._gradients.give(delivery.grads)
        self._delivery, self._last_update, self._checksum = delivery, delivery.update, None

    # Leaving

    def request_leave(self) -> None:
        """Begin to leave. Keep polling and applying updates until `has_left()`."""
        self._pulse.request_leave()

    def has_left(self) -> bool:
        if self._pulse.leave_by == math.inf:
            return False
        self._left_by = min(self._left_by, time.monotonic() + _LEAVE_BOUND)
        drained = not (self._inbox.queue or self._inbox.snapshot or self._has_new_state)
        out = not self._standing.ever_held or (self._pulse.finished and drained)
        return self._delivery is None and (out or time.monotonic() > self._left_by)

    def should_save(self) -> bool:
        """After leaving: false if a member that stays has this version, or if this peer never
        held the group's model or was found to hold a damaged one."""
        covered = self._pulse.left_in_order and self._replica.covered
        return self._standing.ever_held and not self._standing.corrupt and not covered

    def close(self) -> None:
        """Leave the group, which ends it for this peer."""
        self._group.close()
