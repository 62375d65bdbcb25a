"""What SLURM says of the job that this process is in, and whether that calls for a requeue."""

import math
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from elasticrl.slurm import client

#: Sites and launchers use these to say that the end is near.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
#: A SIGTERM this near the time limit is taken for `--signal=TERM@...`.
_EARLIEST_WARNING = 900.0


def own_job_id(environment: Mapping[str, str] = os.environ) -> str | None:
    # One task of an array has the whole array's number as its SLURM_JOB_ID.
    if "SLURM_ARRAY_JOB_ID" in environment and "SLURM_ARRAY_TASK_ID" in environment:
        return f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
    return environment.get("SLURM_JOB_ID")


def own_restarts() -> int:
    """How often the job had been requeued when this process began."""
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))


@dataclass(frozen=True)
class Job:
    state: str = "RUNNING"
    reason: str = "None"
    #: It is a batch job, and was not submitted with --no-requeue.
    requeueable: bool = True
    restarts: int = 0
    time_limit: float = math.inf
    time_left: float = math.inf
    #: Seconds from its PreemptTime to its end; None unless it was chosen for preemption.
    notice: float | None = None
    #: Its partition gives a grace time, and then requeues it. Only looked up once it is chosen.
    requeued_after_grace: bool = False

    @classmethod
    def look_up(cls, job_id: str) -> "Job":
        fields = client.show("job", job_id)
        if "JobState" not in fields:
            raise client.SlurmError(f"scontrol gave no state for job {job_id}")
        notice = _notice(fields)
        time_limit = seconds(fields.get("TimeLimit", ""))
        return cls(
            state=fields["JobState"],
            reason=fields.get("Reason", ""),
            requeueable=fields.get("Requeue") == "1" and fields.get("BatchFlag", "0") != "0",
            restarts=int(fields.get("Restarts", 0)),
            time_limit=time_limit,
            time_left=time_limit - seconds(fields.get("RunTime", ""), unknown=0.0),
            notice=notice,
            requeued_after_grace=notice is not None and _requeues_after_grace(fields["Partition"]),
        )

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING")  # the second, while a signal is on its way

    def why_requeue(self, received: signal.Signals, restarts: int) -> str | None:
        """What made the job's run number `restarts` leave, if it is now up to us to requeue it.

        A requeue revives even a cancelled job, and ends whatever else the job is running. So it
        takes evidence that the scheduler, and not a person, is behind the signal.
        """
        if not self.requeueable or self.restarts != restarts:  # SLURM has requeued it already
            return None
        if self.is_running:
            if self.notice is not None:
                return "preemption"
            is_late = self.time_left <= min(_EARLIEST_WARNING, self.time_limit / 2)
            if is_late and received != signal.SIGINT:
                return "the time limit"
            return received.name if received in WARNINGS else None
        if self.reason == "TimeLimit":
            return "the time limit"
        # PreemptMode=CANCEL and scancel look alike, but the first moves PreemptTime to the end.
        if self.notice is not None and self.notice <= 1 and not self.requeued_after_grace:
            return "preemption"
        return None


def _notice(fields: Mapping[str, str]) -> float | None:
    chosen_at, ends_at = fields.get("PreemptTime", ""), fields.get("EndTime", "")
    if not chosen_at.isdecimal():
        return None
    # With no time limit, the end is "Unknown" until it has come.
    return int(ends_at) - int(chosen_at) if ends_at.isdecimal() else math.inf


def _requeues_after_grace(partition: str) -> bool:
    fields = client.show("partition", partition)
    return fields.get("GraceTime", "0") != "0" and "CANCEL" not in fields.get("PreemptMode", "")


def seconds(duration: str, unknown: float = math.inf) -> float:
    """Of scontrol's `[days-]hours:minutes:seconds`. It may also say UNLIMITED or INVALID."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", duration)):
        return unknown
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest
