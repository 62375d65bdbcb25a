"""Waking a peer's background thread, from its own process or from another member.

A status round needs every member, so one that has news rings the others with a datagram and an
idle group can sleep. A ring is only a hint: if it is lost, the round comes at the next tick.
"""

import contextlib
import select
import socket
import time
from collections.abc import Iterable

from elasticrl.cluster.address import Address, family_of, on_free_port


class Doorbell:
    def __init__(self) -> None:
        #: Whether a datagram has ever got through.
        self.works = False
        self._inside, self._button = socket.socketpair()
        self._inside.setblocking(False)
        self._button.setblocking(False)
        self._outside: socket.socket | None = None
        self._local, self._both = select.poll(), select.poll()
        self._local.register(self._inside, select.POLLIN)
        self._both.register(self._inside, select.POLLIN)

    def listen(self, host: str, ports: range = range(1)) -> int:
        """Accept rings at this address; returns the port."""
        self._outside = outside = socket.socket(family_of(host), socket.SOCK_DGRAM)
        self._outside.setblocking(False)
        on_free_port(lambda port: outside.bind((host, port)), ports)
        self._both.register(self._outside, select.POLLIN)
        return self._outside.getsockname()[1]

    def nudge(self) -> None:
        """End the current or the next `wait`. Safe from any thread and in a signal handler."""
        with contextlib.suppress(OSError):
            self._button.send(b"!")

    def ring(self, addresses: Iterable[Address], password: bytes) -> None:
        assert self._outside is not None
        for address in addresses:
            with contextlib.suppress(OSError):
                self._outside.sendto(password, address)

    def wait(self, timeout: float, password: bytes | None = None) -> bool:
        """Sleep until nudged, or rung with `password`; true if it was rung."""
        deadline = time.monotonic() + timeout
        poller = self._local if password is None else self._both
        while ready := poller.poll(max(deadline - time.monotonic(), 0) * 1000):
            nudged = rung = False
            for descriptor, _ in ready:
                if descriptor == self._inside.fileno():
                    nudged = bool(self._inside.recv(4096))
                else:
                    rung = self._was_rung(password)
            if nudged or rung or time.monotonic() > deadline:
                return rung
        return False

    def _was_rung(self, password: bytes | None) -> bool:
        assert self._outside is not None
        with contextlib.suppress(OSError):
            for _ in range(1024):  # A flood of junk must not hold the thread.
                heard = self._outside.recv(64)
                self.works = True
                if heard == password:
                    return True
        return False

    def close(self) -> None:
        for end in (self._inside, self._button, self._outside):
            if end is not None:
                end.close()
