"""Polling a remote store from a thread that can be left behind if the store freezes."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from elasticrl.cluster.net.threads import spawn
from elasticrl.cluster.net.transport import LinkError, Store

T = TypeVar("T")

_RETRY = 0.2


class Line(Generic[T]):
    """Runs `visit` on a store every `interval` seconds, reconnecting as needed.

    Its owner never blocks: it reads the attributes, and is told of changes by `notify`.
    """

    def __init__(
        self,
        connect: Callable[[], Store],
        visit: Callable[[Store], T],
        interval: float,
        notify: Callable[[], None],
        farewell: Callable[[Store], None] | None = None,
    ) -> None:
        #: When the last good visit began, and its result.
        self.latest: tuple[float, T] | None = None
        #: What went wrong since then.
        self.error: Exception | None = None
        #: When the thread last showed that it is not stuck.
        self.moved = self.opened = time.monotonic()
        self._connect, self._visit, self._notify, self._farewell = connect, visit, notify, farewell
        self._interval = interval
        self._hurry = threading.Event()
        self._closed = False
        self._thread = spawn("line", self._run)

    def set_interval(self, interval: float) -> None:
        sooner, self._interval = interval < self._interval, interval
        if sooner:
            self.hurry()

    def is_alive(self) -> bool:
        """After `close`, true for as long as a frozen store holds its thread."""
        return self._thread.is_alive()

    def hurry(self) -> None:
        self._hurry.set()

    def close(self, wait: float = 0.0, farewell: bool = True) -> None:
        if not farewell:
            self._farewell = None
        self._closed = True
        self.hurry()
        self._thread.join(wait)

    def _run(self) -> None:
        store = None
        while not self._closed:
            self._hurry.clear()
            began = self.moved = time.monotonic()
            pause, was_connected = self._interval, store is not None
            try:
                store = store or self._connect()
                if self._closed:
                    break
                result = self._visit(store)
                changed = self.latest is None or self.latest[1] != result
                self.latest, self.error = (began, result), None
            except Exception as error:
                changed = type(error) is not type(self.error)
                store, self.error = None, error.with_traceback(None)
                pause = 0.01 if was_connected else max(pause, _RETRY)
            if changed and not self._closed:
                self._notify()
            if not self._closed:
                self._hurry.wait(pause)
        if store is not None and self._farewell is not None:
            with contextlib.suppress(LinkError):
                self._farewell(store)
