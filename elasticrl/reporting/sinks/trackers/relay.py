"""Carries calls to a tracker's process, and starts another process when that one fails."""

import contextlib
import json
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

MOST_WAITING_CALLS = 2000
#: A client that takes longer over one call is replaced.
SECONDS_PER_CALL = 600.0
SECONDS_TO_EXIT = 2.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5.0, 600.0


class TrackerError(Exception):
    pass


class Worker:
    """One client's process. It has its own session, so that Ctrl-C lets it finish."""

    def __init__(self, tracker: str, output: Path) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs, output.open("ab") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "elasticrl.reporting.sinks.trackers.worker", tracker],
                stdin=theirs.fileno(),
                stdout=file,
                stderr=file,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            ours.settimeout(SECONDS_PER_CALL)
            self._channel = ours.makefile("rw")

    def call(self, request: str) -> None:
        print(request, file=self._channel, flush=True)
        reply = json.loads(self._channel.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise TrackerError(reply["error"])
        if reply["note"]:
            log.info("%s", reply["note"])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(SECONDS_TO_EXIT)
        self.process.kill()
        self.process.wait()


class Relay:
    """`send` and `end` return at once. A call that fails is made again, so order is kept."""

    def __init__(
        self,
        tracker: str,
        options: dict[str, Any],
        output: Path,
        turn: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        """Its clients live only within `turn()`."""
        self._turn = turn
        self._tracker = tracker
        self._output = output
        self._opening = _request("open", options)
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._ended, self._abandoned = threading.Event(), threading.Event()
        self._worker: Worker | None = None
        self._is_dropping = False
        self._thread = threading.Thread(target=self._run, name=tracker, daemon=True)
        self._thread.start()

    def send(self, method: str, **arguments: Any) -> None:
        was_dropping = self._is_dropping
        self._is_dropping = self._waiting.qsize() >= MOST_WAITING_CALLS
        if not self._is_dropping:
            self._waiting.put(_request(method, arguments))
        elif not was_dropping:
            log.warning("%s is far behind, so new rows go only to metrics.jsonl.", self._tracker)

    def end(self) -> None:
        """Close the run once what was sent has gone."""
        self._waiting.put(_request("close", {}))
        self._waiting.put(None)
        self._ended.set()

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait_until(self, deadline: float) -> None:
        """After `end`: wait for the client, and kill it at this time of `time.monotonic`."""
        self._thread.join(min(2.0, max(0.0, deadline - time.monotonic())))
        if self.is_running() and (left := deadline - time.monotonic()) > 0:
            log.info("Waiting up to %.0f s for %s to finish.", left, self._tracker)
            self._thread.join(min(left, threading.TIMEOUT_MAX))
        if self.is_running():
            log.warning(
                "%s did not finish in time. Every row is in metrics.jsonl. "
                "To wait longer, raise tracker_timeout.",
                self._tracker,
            )
            self._abandoned.set()
            if worker := self._worker:
                worker.process.kill()
            self._thread.join(5.0)

    def _run(self) -> None:
        with self._turn():
            for request in iter(self._waiting.get, None):
                if not self._deliver(request):
                    break
            self._dismiss_worker()

    def _deliver(self, request: str) -> bool:
        """Tries until it succeeds, but once the run has ended gives up if a new client fails."""
        pause = FIRST_PAUSE_SECONDS
        while not self._abandoned.is_set():
            is_last_attempt = self._ended.is_set() and self._worker is None
            try:
                self._ready_worker().call(request)
                return True
            except (TrackerError, OSError) as error:
                if not self._abandoned.is_set():
                    outlook = "" if is_last_attempt else f" Trying again in {pause:g} s."
                    log.warning(
                        "%s failed: %s. Every row is in metrics.jsonl, and details are in %s.%s",
                        *(self._tracker, str(error).rstrip("."), self._output, outlook),
                    )
            self._dismiss_worker()
            if is_last_attempt:
                break
            self._ended.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        return False

    def _ready_worker(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._tracker, self._output)
            if self._abandoned.is_set():  # while it was starting, and so could not be killed
                raise TrackerError("out of time")
            self._worker.call(self._opening)
        return self._worker

    def _dismiss_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def _request(method: str, arguments: dict[str, Any]) -> str:
    return json.dumps([method, arguments], default=str)
