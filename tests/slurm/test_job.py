import math
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import pytest

from elasticrl.slurm.job import Job, own_job_id, seconds

DAY = 86400
ENDING = "COMPLETING"


@pytest.mark.parametrize(
    ("job", "received", "reason"),
    [
        (Job(notice=60, requeued_after_grace=True), SIGTERM, "preemption"),
        (Job(notice=60), SIGTERM, "preemption"),  # the grace time is a QOS's
        (Job(notice=math.inf), SIGTERM, "preemption"),  # it has no time limit
        (Job("SIGNALING", notice=60), SIGTERM, "preemption"),
        (Job("SIGNALING"), SIGUSR1, "SIGUSR1"),
        (Job(ENDING, notice=0), SIGTERM, "preemption"),  # PreemptMode=CANCEL
        (Job(ENDING, reason="TimeLimit"), SIGTERM, "the time limit"),
        (Job(time_limit=DAY, time_left=300), SIGTERM, "the time limit"),
        (Job(), SIGUSR1, "SIGUSR1"),
        (Job(), SIGUSR2, "SIGUSR2"),
    ],
)
def test_the_scheduler_is_answered_with_a_requeue(job, received, reason):
    assert job.why_requeue(received, restarts=0) == reason


@pytest.mark.parametrize(
    ("job", "received"),
    [
        pytest.param(Job(ENDING), SIGTERM, id="scancel"),
        pytest.param(Job(ENDING), SIGUSR1, id="scancel while saving after a warning"),
        pytest.param(Job(ENDING, time_limit=DAY, time_left=5), SIGTERM, id="a late scancel"),
        pytest.param(Job(ENDING, notice=4), SIGTERM, id="scancel in grace time"),
        pytest.param(Job(ENDING, notice=0, requeued_after_grace=True), SIGTERM, id="as it starts"),
        pytest.param(Job("SIGNALING"), SIGTERM, id="kill while another signal is on its way"),
        pytest.param(Job(time_limit=DAY, time_left=DAY / 2), SIGTERM, id="kill"),
        pytest.param(Job(time_limit=600, time_left=500), SIGTERM, id="kill in a short job"),
        pytest.param(Job(), SIGTERM, id="kill in a job with no limit"),
        pytest.param(Job(time_limit=DAY, time_left=5), SIGINT, id="Ctrl-C"),
        pytest.param(Job(requeueable=False, notice=60), SIGTERM, id="--no-requeue"),
        pytest.param(Job(restarts=1), SIGUSR1, id="its successor is running"),
    ],
)
def test_anything_else_is_not(job, received):
    assert job.why_requeue(received, restarts=0) is None


def test_a_task_is_named_apart_from_its_array():
    task = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    assert [own_job_id(each) for each in (task, {"SLURM_JOB_ID": "7"}, {})] == ["7_2", "7", None]


def test_durations():
    texts = ("00:01:30", "2-03:00:01", "UNLIMITED")
    assert [seconds(text) for text in texts] == [90, 2 * DAY + 3 * 3600 + 1, math.inf]
