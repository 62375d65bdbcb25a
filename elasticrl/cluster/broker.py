"""The broker: a directory that introduces peers to each other, and holds no training state."""

import atexit
import contextlib
import errno
import threading
import time
from functools import partial

from elasticrl.cluster.address import Address, format_address, is_wildcard, parse_address
from elasticrl.cluster.directory import GREETING_KEY, Directory, Greeting
from elasticrl.cluster.net.signing import Signer, load_token
from elasticrl.cluster.net.threads import spawn
from elasticrl.cluster.net.transport import LinkError, Store, probe
from elasticrl.errors import UserError

_TICK = 0.1
#: Seconds in which the peers of an earlier broker at this address can be expected back.
_HOLD_BACK = 1.5
_SWEEP_INTERVAL = 2.0
_FORGET_AFTER = 60.0


class Broker:
    """Serves any number of groups from its own threads, from `listen` until `close`."""

    def __init__(self) -> None:
        self.name = "broker"
        #: HOST:PORT, once it listens.
        self.address: str | None = None
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def set_name(self, name: str) -> None:
        """For moolib's sake. Peers find a broker by its address, and never by this `name`."""
        self.name = name

    def listen(self, address: str, *, hold_back: bool | None = None) -> None:
        """Start serving.

        Args:
            address: HOST:PORT. Port 0 picks a free port, and the attribute then says which.
            hold_back: let no one found a group in the first moments, in case this broker replaces
                one whose peers are still training. By default true, unless the port is 0.
        """
        if self._thread is not None:
            raise RuntimeError(f"This broker has already listened at {self.address}.")
        host, port = parse_address(address)
        signer = Signer(load_token())
        try:
            store = Store.serve(host, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise UserError(
                    f"Cannot listen at {address}: the port is in use. If a broker runs there, "
                    f"join it with connect={address}; if not, choose another port."
                ) from None
            raise UserError(
                f"Cannot listen at {address} ({error.strerror}). Name an address of this "
                "machine, or 0.0.0.0 for all of them, and a port above 1023."
            ) from None
        self.address = format_address(*store.address)
        settles_at = _HOLD_BACK if (port != 0 if hold_back is None else hold_back) else 0.0
        directory = Directory(store, signer)
        directory.post(GREETING_KEY, Greeting(0.0, not settles_at, is_wildcard(store.address[0])))
        self._thread = spawn("broker", lambda: self._serve(store, directory, settles_at))
        atexit.register(self.close)

    def update(self) -> None:
        """Raise any error of the broker's thread. The broker serves without this call."""
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Stop serving. Groups train on, but no one can join them."""
        self._closing.set()
        if self._thread is not None:
            self._thread.join(2.0)
        atexit.unregister(self.close)

    def _serve(self, store: Store, directory: Directory, settles_at: float) -> None:
        clock, swept, then = 0.0, 0.0, time.monotonic()
        public = is_wildcard(store.address[0])
        try:
            while not self._closing.wait(_TICK):
                # Time spent frozen does not count, or every notice would look stale afterwards.
                now = time.monotonic()
                clock, then = clock + min(now - then, 3 * _TICK), now
                directory.post(GREETING_KEY, Greeting(clock, clock >= settles_at, public))
                for address in directory.take_call():
                    spawn("call", partial(_call, address))
                if clock - swept >= _SWEEP_INTERVAL:
                    swept = clock
                    directory.sweep(clock, _FORGET_AFTER)
        except Exception as error:
            self._error = error
        finally:
            store.close()


def _call(address: Address) -> None:
    with contextlib.suppress(LinkError):
        probe(address, 2.0)
