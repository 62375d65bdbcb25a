"""A peer's own store, where it posts its notice, and its lines to the stores of other peers."""

import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from elasticrl.cluster.address import on_free_port
from elasticrl.cluster.membership.broker_link import BrokerLink
from elasticrl.cluster.membership.notices import Card, Notice
from elasticrl.cluster.net.codec import pack, unpack
from elasticrl.cluster.net.line import Line
from elasticrl.cluster.net.signing import Signer
from elasticrl.cluster.net.transport import LinkError, RefusedError, Store
from elasticrl.errors import UserError

_KEY = "notice"
_RENEW_INTERVAL = 0.5
#: One line can be stuck on a connection that a partition broke, while a new one would get through.
_STUCK_LINES = 2


class Sighting(NamedTuple):
    """What a line has learned of a peer."""

    notice: Notice | None
    #: When the notice was read; or, with none, when the line was opened.
    time: float
    dead: bool
    error: Exception | None


def open_store(host: str, ports: range) -> Store:
    try:
        return on_free_port(lambda port: Store.serve(host, port), ports)
    except OSError as error:
        reason = "it is not known" if isinstance(error, socket.gaierror) else error.strerror
        raise UserError(
            f"Cannot listen for other peers at {host}: {reason}. "
            "Set advertise_host to an address, an interface or a subnet of this machine."
        ) from None


class Board:
    """Used by the member's thread only. No method blocks."""

    def __init__(
        self,
        notice: Notice,
        store: Store,
        broker: BrokerLink,
        signer: Signer,
        timeout: float,
        notify: Callable[[], None],
    ) -> None:
        self.notice, self.card = notice, notice.card
        self.broker, self.signer, self.timeout, self.notify = broker, signer, timeout, notify
        self._store = store
        self._lines: dict[str, Line[Notice | None]] = {}
        self._abandoned: list[tuple[str, Line[Notice | None]]] = []
        self._renewed = 0.0
        self._unused: set[str] = set()

    def post(self, **changes: Any) -> None:
        """Change this peer's notice, and let others know at once."""
        notice = self.notice._replace(**changes)
        if notice != self.notice:
            self.notice = notice
            self._publish(urgent=True)

    def renew(self, describe: Callable[[], dict[str, Any]]) -> None:
        """Now and then, refresh the fields that change all the time, and clear out the store."""
        if time.monotonic() - self._renewed < _RENEW_INTERVAL:
            return
        self._renewed = time.monotonic()
        self.notice = self.notice._replace(**describe())
        self._publish(urgent=False)
        # Keys of a view get one interval's grace: members may write before this peer hears of it.
        in_use = {_KEY, *(view.id for view in (self.notice.view, self.notice.plan) if view)}
        unused = {key for key in self._store.list_keys() if key.partition("/")[0] not in in_use}
        for key in unused & self._unused:
            self._store.delete(key)
        self._unused = unused

    def watch(self, cards: Iterable[Card], interval: float) -> None:
        """Read the notices of these peers, and of no others, every `interval` seconds."""
        wanted = {card.id: card for card in cards if card.id != self.card.id}
        self._abandoned = [(peer_id, line) for peer_id, line in self._abandoned if line.is_alive()]
        for peer_id in self._lines.keys() - wanted.keys():
            self._lines[peer_id].close()
            self._abandoned.append((peer_id, self._lines.pop(peer_id)))
        for peer_id, card in wanted.items():
            if peer_id not in self._lines:
                self._lines[peer_id] = self._open_line(card, interval)
            self._lines[peer_id].set_interval(interval)

    def is_worth_watching(self, peer_id: str) -> bool:
        """False for a frozen peer: each new line to it would cost a thread until it thaws."""
        stuck = sum(other == peer_id and line.is_alive() for other, line in self._abandoned)
        return peer_id in self._lines or stuck < _STUCK_LINES

    def sighting(self, card: Card) -> Sighting:
        line = self._lines.get(card.id)
        if line is None:
            return Sighting(None, time.monotonic(), False, None)
        (when, notice), error = line.latest or (line.opened, None), line.error
        if error is not None and not isinstance(error, LinkError):
            raise error
        # Another peer may have been given a dead one's port.
        replaced = notice is not None and notice.card.id != card.id
        dead = replaced or isinstance(error, RefusedError)
        return Sighting(None if dead else notice, when, dead, error)

    def close(self) -> None:
        self.watch((), 0.0)
        self._store.close()

    def _publish(self, urgent: bool) -> None:
        self._store.write(_KEY, self.signer.sign(_KEY, pack(self.notice.to_plain())))
        self.broker.post(self.notice, urgent)

    def _open_line(self, card: Card, interval: float) -> Line[Notice | None]:
        known: dict[bytes | None, Notice | None] = {}

        def read(store: Store) -> Notice | None:
            value = store.read(_KEY)
            if value not in known:
                message = self.signer.verify(_KEY, value)
                known.clear()
                known[value] = Notice.from_plain(unpack(message)) if message else None
            return known[value]

        return Line(lambda: Store.connect(card.address, 0.6), read, interval, self.notify)
