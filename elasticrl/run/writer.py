"""The thread that deals with storage, so that the training loop never waits for it."""

import logging
import threading
from collections.abc import Callable, Hashable

log = logging.getLogger(__name__)

SECONDS_BETWEEN_REMINDERS = 15.0


class Writer:
    """Runs jobs in order. One that waits gives its place to a later one of its name."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, Callable[[], object]] = {}
        self._running: Hashable = None
        self._changed = threading.Condition()
        self._error: Exception | None = None

    def submit(self, name: Hashable, job: Callable[[], object]) -> None:
        with self._changed:
            self._waiting[name] = job
            if self._running is None:
                self._running = name
                threading.Thread(target=self._run, name="writer", daemon=True).start()

    def has(self, name: Hashable) -> bool:
        return name == self._running or name in self._waiting

    def check(self) -> None:
        """Raise what a job has raised, once."""
        error, self._error = self._error, None
        if error:
            raise error

    def drain(self) -> None:
        with self._changed:
            while not self._changed.wait_for(
                lambda: self._running is None, SECONDS_BETWEEN_REMINDERS
            ):
                log.warning("Still waiting for the storage, to write %s.", self._running)

    def _run(self) -> None:
        while job := self._next():
            try:
                job()
            except Exception as error:
                self._error = error

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            self._running = next(iter(self._waiting), None)
            self._changed.notify_all()
            return self._waiting.pop(self._running, None)
