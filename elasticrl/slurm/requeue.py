"""Gets a batch job back into the queue when the scheduler made it leave unfinished work.

SLURM does so itself after a node's death, and for a job that is still there when a preemption's
grace time ends. It does not for one that saves and exits sooner, nor at the time limit.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable

from elasticrl.signals import StopRequest, ignore_leave_signals
from elasticrl.slurm import client
from elasticrl.slurm.job import Job, own_job_id

log = logging.getLogger(__name__)

#: A job leaves this many seconds before its time limit, or a quarter of the limit if that is less.
TIME_TO_SAVE = 120.0
_LONGEST_SLEEP = 3600.0
_RETRY_SECONDS = 60.0
_REQUEUE_ATTEMPTS = 3


def run_requeueably(work: Callable[[], bool], stop: StopRequest) -> bool:
    """Run `work`, which ends on `stop` and returns whether it is finished for good."""
    if (job_id := own_job_id()) is None:
        return work()
    over, finished = threading.Event(), False
    threading.Thread(
        target=_leave_before_limit, args=(job_id, over), name="time-limit", daemon=True
    ).start()
    try:
        finished = work()
    finally:
        over.set()
        if stop.signal and not finished:
            _requeue_if_called_for(job_id, stop.signal)
    return finished


def _leave_before_limit(job_id: str, over: threading.Event) -> None:
    """Unlike `--signal`, this needs no option and gets past a batch shell."""
    pause, has_answered = 0.0, False
    while not over.wait(pause):
        try:
            job = Job.look_up(job_id)  # each time, since the limit may have been changed
        except client.SlurmError as error:
            if not has_answered and not pause:
                log.warning("SLURM job %s may be unable to requeue itself: %s", job_id, error)
            pause = _RETRY_SECONDS
            continue
        has_answered = True
        if not job.requeueable:
            return
        spare = job.time_left - min(TIME_TO_SAVE, job.time_limit / 4)
        if spare <= 0 and job.is_running and not over.is_set():
            log.warning("Job %s reaches its time limit in %d s: leaving.", job_id, job.time_left)
            os.kill(os.getpid(), signal.SIGUSR1)
            return
        pause = min(max(spare, 1.0), _LONGEST_SLEEP)


def _requeue_if_called_for(job_id: str, received: signal.Signals) -> None:
    ignore_leave_signals()  # scontrol inherits this, or a repeated signal would kill it
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    for _ in range(_REQUEUE_ATTEMPTS):
        # A refusal may mean that another task of the job was first, which the next look shows.
        try:
            job = Job.look_up(job_id)
            if reason := job.why_requeue(received, restarts):
                log.warning("Requeueing job %s because of %s.", job_id, reason)
                client.call("scontrol", "requeue", job_id)
            elif job.requeueable:
                log.warning("Leaving job %s to SLURM, which reports it as %s.", job_id, job.state)
            return
        except client.SlurmError as error:
            failure = error
    log.error("If job %s should run again, submit it again. Requeueing failed: %s", job_id, failure)
