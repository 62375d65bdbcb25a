"""Gets a batch job back into the queue when the scheduler made it leave unfinished work.

SLURM does so itself after a node's death, and for a job that is still there when a preemption's
grace time ends. It does not for one that saves and exits sooner, nor at the time limit.
"""

import contextlib
import itertools
import logging
import os
import signal
import threading
import time
from collections.abc import Callable

from elasticrl.signals import StopRequest, ignore_leave_signals
from elasticrl.slurm import client
from elasticrl.slurm.job import Job, own_job_id, own_restarts

log = logging.getLogger(__name__)

#: A job leaves this many seconds before its time limit, or a quarter of the limit if that is less.
TIME_TO_SAVE = 120.0
#: Seconds for which a job that has saved keeps trying to reach the controller.
LONGEST_OUTAGE = 300.0
_LONGEST_SLEEP = 3600.0
_RETRY_SECONDS = 60.0
_LOOK_SECONDS = 3.0
_REQUEUE_ATTEMPTS = 3


def run_requeueably(work: Callable[[], bool], stop: StopRequest) -> bool:
    """Run `work`, which ends on `stop` and returns whether it is finished for good."""
    if (job_id := own_job_id()) is None:
        return work()
    stay = _Stay(job_id, stop)
    for watch in (stay.leave_before_limit, stay.requeue_before_kill):
        threading.Thread(target=watch, name=watch.__name__, daemon=True).start()
    try:
        finished = work()
    except BaseException:
        try:
            stay.end(finished=False)
        except client.SlurmError as error:  # it must not hide why the work failed
            log.error("%s", error)
        raise
    stay.end(finished)
    return finished


class _Stay:
    """One run of a job on a node, from its start to its requeue."""

    def __init__(self, job_id: str, stop: StopRequest) -> None:
        self._job_id, self._stop = job_id, stop
        self._restarts = own_restarts()
        self._over = threading.Event()
        self._requeueing = threading.Lock()
        self._is_requeueable = self._is_requeued = False

    def leave_before_limit(self) -> None:
        """Unlike `--signal`, this needs no option and gets past a batch shell."""
        job_id, pause = self._job_id, 0.0
        while not self._over.wait(pause):
            try:
                job = Job.look_up(job_id)  # each time, since the limit may have been changed
            except client.SlurmError as error:
                if not pause:
                    log.warning("SLURM job %s may be unable to requeue itself: %s", job_id, error)
                pause = _RETRY_SECONDS
                continue
            self._is_requeueable = job.requeueable
            if not job.requeueable:
                return
            left = job.time_left
            spare = left - min(TIME_TO_SAVE, job.time_limit / 4)
            if spare <= 0 and job.is_running and not self._over.is_set():
                log.warning("Job %s reaches its time limit in %d s: leaving.", job_id, left)
                os.kill(os.getpid(), signal.SIGUSR1)
                return
            pause = min(max(spare, 1.0), _LONGEST_SLEEP)

    def requeue_before_kill(self) -> None:
        """A job that SLURM is ending may be killed as it saves, and a requeue does it no harm."""
        while not self._over.wait(_LOOK_SECONDS):
            if self._stop and self._is_requeueable:
                with self._requeueing, contextlib.suppress(client.SlurmError):
                    if not (job := Job.look_up(self._job_id)).is_running:
                        self._requeue_if_called_for(job)
                        return

    def end(self, finished: bool) -> None:
        self._over.set()
        if finished or not self._stop:
            return
        ignore_leave_signals()  # scontrol inherits this, or a repeated signal would kill it
        matters = self._is_requeueable and self._stop.signal != signal.SIGINT
        deadline = time.monotonic() + (LONGEST_OUTAGE if matters else 0.0)
        for attempt in itertools.count(1):
            # A refusal may mean that another task of the job was first, which the next look shows.
            try:
                self._settle()
                return
            except client.SlurmError as error:
                failure = error
            if attempt < _REQUEUE_ATTEMPTS:
                continue
            if time.monotonic() >= deadline:
                break
            if attempt == _REQUEUE_ATTEMPTS:
                log.warning("Trying for %g s to requeue the job: %s", LONGEST_OUTAGE, failure)
            time.sleep(_LOOK_SECONDS)
        message = f"If job {self._job_id} should run again, submit it again. Requeueing failed"
        if matters:
            raise client.SlurmError(f"{message}: {failure}")
        log.error("%s: %s", message, failure)

    def _settle(self) -> None:
        with self._requeueing:
            if self._is_requeued:
                return
            self._requeue_if_called_for(job := Job.look_up(self._job_id))
            if job.requeueable and not self._is_requeued:
                message = "Leaving job %s to SLURM, which reports it as %s."
                log.warning(message, self._job_id, job.state)

    def _requeue_if_called_for(self, job: Job) -> None:
        assert self._stop.signal is not None
        if reason := job.why_requeue(self._stop.signal, self._restarts):
            log.warning("Requeueing job %s because of %s.", self._job_id, reason)
            client.call("scontrol", "requeue", self._job_id)
            self._is_requeued = True
