"""Gets a batch job back into the queue after a crash, a few times, since a bad node may be why.

A process cannot act on its own segfault, or on the kernel's killing it for memory. So in a job the
peer is the child of a small process that does nothing but wait for it.
"""

import logging
import os
import signal

from elasticrl.errors import UserError
from elasticrl.files import state_folder
from elasticrl.signals import LEAVE_SIGNALS, dying_with_this_process
from elasticrl.slurm import client
from elasticrl.slurm.job import Job, own_job_id, own_restarts

log = logging.getLogger(__name__)

MOST_CRASHES = 3


def go_on_in_a_child() -> None:
    """In a job, only the child returns. Call it before any thread has started."""
    if (job_id := own_job_id()) is None:
        return
    tie_to_parent = dying_with_this_process()
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, [*LEAVE_SIGNALS, signal.SIGCHLD])
    if (child := os.fork()) == 0:
        tie_to_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        return
    status, was_signalled = _wait_for(child)
    if status not in (0, UserError.exit_status) and not was_signalled:
        try:
            _requeue(job_id, status)
        except (client.SlurmError, OSError) as error:
            log.error("Job %s has crashed, and cannot be requeued: %s", job_id, error)
    os._exit(status if status >= 0 else 128 - status)


def _wait_for(child: int) -> tuple[int, bool]:
    """Its status, and whether it was told to leave. In that case it has seen to the job itself."""
    was_signalled = False
    while True:
        number = signal.sigwait([*LEAVE_SIGNALS, signal.SIGCHLD])
        if number != signal.SIGCHLD:
            was_signalled = True
            os.kill(child, number)
        elif (ended := os.waitpid(child, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(ended[1]), was_signalled


def _requeue(job_id: str, status: int) -> None:
    job, restarts = Job.look_up(job_id), own_restarts()
    if not (job.requeueable and job.is_running and job.restarts == restarts):
        return
    how = f"with status {status}" if status > 0 else f"of signal {-status}"
    if (crashes := _count(job_id, restarts)) > MOST_CRASHES:
        log.error("Job %s has crashed %d times, now %s, and is given up.", job_id, crashes, how)
        return
    log.warning(
        "Requeueing job %s after a crash %s (%d of %d).", job_id, how, crashes, MOST_CRASHES
    )
    client.call("scontrol", "requeue", job_id)


def _count(job_id: str, restarts: int) -> int:
    """With this one. SLURM's own count includes preemptions, of which a job may have any number."""
    file = state_folder() / "crashes" / f"{os.environ.get('SLURM_CLUSTER_NAME', '')}-{job_id}"
    file.parent.mkdir(parents=True, exist_ok=True)
    earlier = set(map(int, file.read_text().split())) if restarts and file.exists() else set()
    file.write_text(" ".join(map(str, crashes := earlier | {restarts})))
    return len(crashes)
