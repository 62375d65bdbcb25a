"""What `savedir` remembers of a run's jobs, so that later commands and the broker find them."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elasticrl.run.admission import renamings, require_same_experiment
from elasticrl.slurm import client

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 3.0, 60.0


class Records:
    def __init__(self, savedir: Path) -> None:
        self.address = savedir / "broker.address"
        self.folder = savedir / "slurm"
        self.peer_jobs = self.folder / "peer-jobs"
        self.broker_jobs = self.folder / "broker-jobs"
        self._submitted = self.folder / "submitted.json"

    def claim(self, terms: Mapping[str, Any]) -> None:
        """Raises UserError if jobs that are still queued train another experiment here."""
        here, earlier = os.path.realpath(self.folder), {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            earlier = json.loads(self._submitted.read_bytes())
        if earlier.get("folder", here) != here:  # it is a copy, and those jobs are the original's
            for file in (self.address, self.peer_jobs, self.broker_jobs):
                file.unlink(missing_ok=True)
        elif earlier and queued_jobs(self.peer_jobs):
            require_same_experiment(self.folder.parent, renamings(earlier["terms"], terms))
            return
        self._submitted.write_text(json.dumps({"folder": here, "terms": terms}))


def note_job(record: Path, job_id: str) -> None:
    with record.open("a") as file:
        file.write(f"{job_id}\n")


def queued_jobs(record: Path) -> list[str]:
    """Those that are listed in the file and have not ended."""
    try:
        words = record.read_text(errors="replace").split()
    except FileNotFoundError:
        return []
    return client.still_queued([word for word in words if word.isdecimal()])


class JobWatch:
    """Notices that all of the listed jobs have ended, and asks SLURM ever less often."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._started = time.monotonic()
        self._next_look = self._started + _SHORTEST_PAUSE
        self._empty_looks = 0

    def all_ended(self) -> bool:
        """It takes two looks, since a job may have been submitted and not yet listed."""
        if (now := time.monotonic()) >= self._next_look:
            pause = min(max((now - self._started) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            try:
                self._empty_looks = 0 if queued_jobs(self._record) else self._empty_looks + 1
            except (client.SlurmError, OSError) as error:
                log.warning("Cannot tell whether the run's jobs have ended: %s", error)
                self._empty_looks, pause = 0, _LONGEST_PAUSE
            self._next_look = time.monotonic() + (_SHORTEST_PAUSE if self._empty_looks else pause)
        return self._empty_looks >= 2
