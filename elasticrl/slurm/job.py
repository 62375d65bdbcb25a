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


@dataclass(frozen=True)
class Job:
    state: str = "RUNNING"
    reason: str = "None"
    #: It is a batch job, and was not submitted with --no-requeue.
    requeueable: bool = True
    restarts: int = 0
    time_limit: float = math.inf
    time_left: float = math.inf
    #: Seconds from the choice to preempt it until its end; None unless it was chosen.
    notice: float | None = None
    #: The notice that its partition gives.
    grace_time: float = 0.0

    @classmethod
    def look_up(cls, job_id: str) -> "Job":
        fields = client.show("job", job_id)
        if "JobState" not in fields:
            raise client.SlurmError(f"scontrol gave no state for job {job_id}")
        notice, grace_time = None, 0.0
        if fields.get("PreemptTime", "").isdecimal() and fields.get("EndTime", "").isdecimal():
            notice = int(fields["EndTime"]) - int(fields["PreemptTime"])
            grace_time = float(client.show("partition", fields["Partition"]).get("GraceTime", 0))
        time_limit = seconds(fields.get("TimeLimit", ""))
        return cls(
            state=fields["JobState"],
            reason=fields.get("Reason", ""),
            requeueable=fields.get("Requeue") == "1" and fields.get("BatchFlag", "0") != "0",
            restarts=int(fields.get("Restarts", 0)),
            time_limit=time_limit,
            time_left=time_limit - seconds(fields.get("RunTime", ""), unknown=0.0),
            notice=notice,
            grace_time=grace_time,
        )

    def why_requeue(self, received: signal.Signals, restarts: int) -> str | None:
        """What made the job's run number `restarts` leave, if it is now up to us to requeue it.

        A requeue revives even a cancelled job, and ends whatever else the job is running. So it
        takes evidence that the scheduler, and not a person, is behind the signal.
        """
        if not self.requeueable or self.restarts != restarts:  # SLURM has requeued it already
            return None
        if self.state in ("RUNNING", "SIGNALING"):  # the second, while a signal is on its way
            if self.notice is not None:
                return "preemption"
            is_late = self.time_left <= min(_EARLIEST_WARNING, self.time_limit / 2)
            if is_late and received != signal.SIGINT:
                return "the time limit"
            return received.name if received in WARNINGS else None
        if self.reason == "TimeLimit":
            return "the time limit"
        # PreemptMode=CANCEL and scancel look alike, except that scancel cuts the notice short.
        if self.notice is not None and self.notice >= self.grace_time:
            return "preemption" if self.grace_time or self.notice <= 1 else None
        return None


def seconds(duration: str, unknown: float = math.inf) -> float:
    """Of scontrol's `[days-]hours:minutes:seconds`. It may also say UNLIMITED or INVALID."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", duration)):
        return unknown
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest
