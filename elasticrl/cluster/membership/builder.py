"""Connecting the members of a view to each other, on a thread that can be left behind."""

import threading
import time

from elasticrl.cluster.membership.board import Board
from elasticrl.cluster.membership.notices import View
from elasticrl.cluster.net.threads import spawn
from elasticrl.cluster.net.transport import LinkError, Mesh, Store, probe


class MeshBuilder:
    """Builds a view's mesh. Soon either `ready` is true or `failure()` says why not."""

    def __init__(self, view: View, board: Board) -> None:
        self.view = view
        self.ready = len(view.members) == 1
        self._board = board
        self._deadline = time.monotonic() + board.timeout + 0.05 * len(view.members)
        self._lock = threading.Lock()
        self._mesh: Mesh | None = None
        self._failure: str | None = None
        self._fetched: dict[str, bytes] = {}
        self._store: Store | None = None
        if not self.ready:
            spawn("builder", self._build)

    def failure(self) -> str | None:
        if not self.ready and time.monotonic() > self._deadline:
            self.abandon("not all members connected in time")
        return self._failure

    def take(self) -> Mesh | None:
        """The finished mesh, which is now the caller's to close; None for a view of one."""
        mesh, self._mesh = self._mesh, None
        return mesh

    def abandon(self, reason: str = "abandoned") -> None:
        with self._lock:
            self._failure, self.ready = self._failure or reason, False
            if mesh := self.take():
                mesh.close()

    def _build(self) -> None:
        me, members, timeout = self._board.card, self.view.members, self._board.timeout
        try:
            # Gloo would not say which address is at fault.
            for card in members:
                try:
                    probe(card.address, min(timeout / 2, 2.5))
                except LinkError as error:
                    raise LinkError(f"{me.name} cannot connect to {card.name}: {error}") from None
            self._store = Store.connect(members[0].address, min(timeout, 5.0))
            mesh = Mesh(members.index(me), len(members), me.host, timeout, self._post, self._fetch)
        except Exception as error:
            self.abandon(str(error))
        else:
            with self._lock:
                self._mesh, self.ready = mesh, True
            if self._failure is not None:
                self.abandon()
        self._store = None
        self._board.notify()

    def _post(self, key: str, value: bytes) -> None:
        assert self._store is not None
        key = f"{self.view.id}/{key}"
        self._store.write(key, self._board.signer.sign(key, value))

    def _fetch(self, key: str) -> bytes:
        assert self._store is not None
        key, pause = f"{self.view.id}/{key}", 0.001
        while key not in self._fetched:
            if (value := self._board.signer.verify(key, self._store.read(key))) is not None:
                self._fetched[key] = value
            elif failure := self.failure():
                raise LinkError(failure)
            else:
                time.sleep(pause := min(1.5 * pause, 0.02))
        return self._fetched[key]
