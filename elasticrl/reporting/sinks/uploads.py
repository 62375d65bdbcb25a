"""Copies a peer's logs, which are written locally, to a savedir that is a URL."""

import logging
import threading
import time
from pathlib import Path

from elasticrl.errors import StorageError
from elasticrl.files import entries
from elasticrl.run.retrying import patiently

log = logging.getLogger(__name__)

LOGS = ("meta.json", "evaluations.jsonl", "metrics.jsonl", "logs.tsv", "peer.log")
#: Objects cannot be added to, so a long log is sent ever more rarely.
MOST_TIME_FOR_UPLOADS = 0.05


class Uploader:
    def __init__(self, local: Path, remote: Path, interval: float) -> None:
        self._local, self._remote, self._interval = local, remote, interval
        self._sent: dict[str, tuple[int, int]] = {}
        self._sending, self._closing = threading.Lock(), threading.Event()
        patiently(self._fetch_earlier, "read", remote)
        threading.Thread(target=self._run, name="uploads", daemon=True).start()

    def upload(self) -> None:
        with self._sending:
            patiently(self._send_changed, "upload to", self._remote)

    def close(self) -> None:
        self._closing.set()
        self._upload_or_report()

    def _fetch_earlier(self) -> None:
        """A peer of this name may have run on another machine, and its logs must be kept."""
        for theirs in entries(self._remote):
            own = self._local / theirs.name
            if own.name in LOGS and (
                not own.exists() or own.stat().st_size < theirs.stat().st_size
            ):
                own.write_bytes(theirs.read_bytes())

    def _send_changed(self) -> None:
        for file in (self._local / name for name in LOGS if (self._local / name).exists()):
            stamp = (status := file.stat()).st_size, status.st_mtime_ns
            if self._sent.get(file.name) != stamp:
                (self._remote / file.name).write_bytes(file.read_bytes())
                self._sent[file.name] = stamp

    def _upload_or_report(self) -> None:
        try:
            self.upload()
        except (OSError, StorageError) as error:
            log.warning("The logs are only in %s so far. %s", self._local, error)

    def _run(self) -> None:
        pause = self._interval
        while not self._closing.wait(pause):
            began = time.monotonic()
            self._upload_or_report()
            took = time.monotonic() - began
            pause = max(self._interval, min(took / MOST_TIME_FOR_UPLOADS, 600))
