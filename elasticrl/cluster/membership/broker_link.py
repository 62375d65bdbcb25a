"""A peer's dealings with the broker, none of which can hold up training."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from elasticrl.cluster.address import Address, format_address, reachable_host
from elasticrl.cluster.directory import Directory, WrongTokenError, no_broker, prefix
from elasticrl.cluster.membership.notices import Notice
from elasticrl.cluster.net.line import Line
from elasticrl.cluster.net.signing import Signer
from elasticrl.cluster.net.transport import LinkError, Store
from elasticrl.cluster.rpc import Rpc
from elasticrl.errors import UserError

logger = logging.getLogger(__name__)

_SEEKER_INTERVAL, _HEAD_INTERVAL, _MEMBER_INTERVAL = 0.1, 0.2, 0.5
_QUIET = 1.5
_REMINDER_INTERVAL = 10.0


class Listing(NamedTuple):
    """The result of one visit: the other peers' live notices, read after posting `posted`."""

    route: str
    public: bool
    settled: bool
    posted: Notice | None
    others: tuple[Notice, ...]
    #: The ids of those among them that have missed several renewals.
    quiet: frozenset[str]
    #: By id, when each was last renewed, on the broker's clock.
    stamps: dict[str, float]


class BrokerLink:
    def __init__(self, rpc: Rpc, signer: Signer, lifetime: float, notify: Callable[[], None]):
        self._rpc, self._signer, self._notify = rpc, signer, notify
        #: Seconds after which a notice that was not renewed means nothing.
        self._lifetime = max(lifetime, 3.0)
        self._notice: Notice | None = None
        self._key: str | None = None
        self._address = "(no address given)"
        self._patience = max(rpc.timeout, 2.5)
        #: For each address where a connection hangs: when it was last tried, and how often.
        self._stuck: dict[Address, tuple[float, int]] = {}
        self._started = self._reminded = time.monotonic()
        self._answering = True
        self._silent_since: float | None = None
        self._line = self._open()

    def own_host(self, connect_timeout: float) -> str | None:
        """The address to advertise, or None until the broker has answered."""
        if self._line.latest is not None:
            listing = self._line.latest[1]
            return reachable_host(listing.route, listing.public)
        if isinstance(self._line.error, WrongTokenError):
            raise self._line.error
        self._replace_if_stuck()
        now = time.monotonic()
        if now - self._started > connect_timeout and not self._rpc.broker_moves():
            raise no_broker(self._address, connect_timeout, self._line.error)
        if now - self._reminded > _REMINDER_INTERVAL:
            self._reminded = now
            logger.warning("Still waiting for the broker: %s", self._line.error or "no answer")
        return None

    def post(self, notice: Notice, urgent: bool) -> None:
        self._notice = notice
        interval = _HEAD_INTERVAL if notice.is_head else _MEMBER_INTERVAL
        self._line.set_interval(_SEEKER_INTERVAL if notice.is_outside else interval)
        if urgent:
            self._line.hurry()
        self._replace_if_stuck()
        self._log_outage()

    def listing(self) -> Listing | None:
        """The latest listing, unless the broker has stopped answering."""
        latest = self._line.latest
        if latest is None or self._line.error or time.monotonic() - latest[0] > self._lifetime:
            return None
        return latest[1]

    def close(self) -> None:
        self._line.close(wait=0.2)

    def _open(self) -> Line[Listing]:
        return Line(self._connect, self._visit, _SEEKER_INTERVAL, self._notify, self._withdraw)

    def _replace_if_stuck(self) -> None:
        """Calls to a frozen broker never return, and its successor may be elsewhere."""
        error = self._line.error
        if error is not None and not isinstance(error, LinkError | OSError | UserError):
            raise error
        if time.monotonic() - self._line.moved > self._patience:
            self._line.close(farewell=False)
            self._line = self._open()

    def _log_outage(self) -> None:
        answering, now = self.listing() is not None, time.monotonic()
        self._silent_since = None if answering else self._silent_since or now
        # It may be this process that stood still, as it does while an Atari game is loaded.
        if self._silent_since and now - self._silent_since < _QUIET and not self._line.error:
            return
        if answering and not self._answering:
            logger.info("The broker at %s is back", self._address)
        elif self._answering and not answering:
            logger.warning(
                "Lost the broker at %s (%s). Training goes on; new peers can join when it is back",
                self._address,
                self._line.error or "it does not answer",
            )
        self._answering = answering

    # The rest runs on the line's thread.

    def _connect(self) -> Store:
        address = self._rpc.broker_address()
        if address is None:
            raise LinkError("its address is not known yet")
        self._address = format_address(*address)
        now = time.monotonic()
        since, tries = self._stuck.get(address, (now, 0))
        # Each try at a frozen broker costs a thread, so they come ever more rarely.
        if tries and now - since < self._patience * 2**tries:
            raise LinkError("it does not answer")
        self._stuck[address] = now, tries + 1
        try:
            return Store.connect(address, min(self._rpc.timeout, 2.0))
        finally:
            self._stuck.pop(address, None)

    def _visit(self, store: Store) -> Listing:
        directory, notice = Directory(store, self._signer), self._notice
        greeting = directory.greeting()
        entries: list[tuple[Notice, float]] = []
        if notice is not None:
            speaks = notice.is_head or notice.is_outside
            self._key = prefix(notice.group) + notice.card.id
            brief = notice if speaks else notice._replace(view=None, plan=None, terms={})
            directory.post_notice(self._key, brief, greeting.clock)
            if speaks:
                party = {card.id for card in notice.party}
                entries = directory.entries(greeting.clock, prefix(notice.group), skip=party)
        others = tuple(other for other, age in entries if age < self._lifetime)
        quiet = frozenset(other.card.id for other, age in entries if age > _QUIET)
        stamps = {other.card.id: round(greeting.clock - age, 1) for other, age in entries}
        route, public, settled = store.local_host, greeting.public, greeting.settled
        return Listing(route, public, settled, notice, others, quiet, stamps)

    def _withdraw(self, store: Store) -> None:
        if self._key is not None:
            store.delete(self._key)
