"""Scenarios about SLURM alone. Each takes the site and a folder of its own."""

import os
import re
import shutil
import signal

from tests.slurm.site import python, until

IDLER = python("-m", "tests.slurm.idler")


def _start(site, folder, node, *options, command=f"exec {IDLER}"):
    job = site.sbatch("-w", node, "-o", folder / "out", *options, "--wrap", command)
    _until_idling(folder / "out", 0)
    return job


def _until_idling(output, restarts):
    until(lambda: output.exists() and f"run {restarts}" in output.read_text(), f"run {restarts}")


def a_partition_that_cancels_what_it_preempts(site, folder):
    node = site.own_node()
    _start(site, folder, node, "-p", "cancel")
    site.preempt(node)
    _until_idling(folder / "out", 1)
    assert "because of preemption" in (folder / "out").read_text()


def a_partition_that_cancels_after_a_grace_time(site, folder):
    node = site.own_node()
    _start(site, folder, node, "-p", "cancel_later")
    site.preempt(node)
    _until_idling(folder / "out", 1)
    assert "because of preemption" in (folder / "out").read_text()


def srun_is_preempted_in_a_job_with_no_time_limit(site, folder):
    """SLURM gives such a job no EndTime, not even in its grace time."""
    node = site.own_node()
    job = site.sbatch("-w", node, "-p", "grace", "-o", folder / "out", "--wrap", f"srun {IDLER}")
    _until_idling(folder / "out", 0)
    site.run("scontrol", "update", f"job={job}", "TimeLimit=UNLIMITED")  # backfill sets a year
    site.preempt(node)
    _until_idling(folder / "out", 1)
    assert "because of preemption" in (folder / "out").read_text()


def sigterm_overtakes_the_sigcont_before_it(site, folder):
    """A grace time starts with both, and the job is SIGNALING until its node confirms the first."""
    node = site.own_node()
    job = _start(site, folder, node, "-p", "grace")
    with site.frozen(node):
        site.preempt(node)
        until(lambda: site.field(job, "JobState") == "SIGNALING", "the SIGCONT to be sent")
        os.kill(int(re.search(r"process (\d+)", (folder / "out").read_text())[1]), signal.SIGTERM)
        until(lambda: "job" in (folder / "out").read_text(), "the job to decide")
    assert "because of preemption" in (folder / "out").read_text()
    _until_idling(folder / "out", 1)


def scancel_during_grace_time(site, folder):
    node = site.own_node()
    job = _start(site, folder, node, "-p", "grace")
    site.preempt(node)
    until(lambda: site.field(job, "PreemptTime") != "None", "the notice")
    site.run("scancel", job)
    assert site.ending(job) == ("CANCELLED", 0)


def a_time_limit_that_is_brought_forward(site, folder):
    job = _start(site, folder, site.common_node, "-t", "60")
    site.run("scontrol", "update", f"job={job}", "EndTime=now+3")
    _until_idling(folder / "out", 1)
    assert "because of the time limit" in (folder / "out").read_text()


def srun_under_a_shell_that_traps_sigterm(site, folder):
    """As the docs advise for a batch script. A bare shell's death would cut the leaving short."""
    script = f"trap : TERM; srun {IDLER}"
    job = site.sbatch("-w", site.common_node, "-o", folder / "out", "--wrap", script)
    _until_idling(folder / "out", 0)
    site.run("scancel", job)
    assert site.ending(job) == ("CANCELLED", 0)
    assert "saved" in (folder / "out").read_text()


def a_person_sends_sigterm(site, folder):
    job = _start(site, folder, site.common_node)
    site.run("scancel", "--batch", "--signal=TERM", job)
    assert site.ending(job) == ("COMPLETED", 0)


def a_job_that_keeps_crashing_is_requeued_three_times(site, folder):
    job, output = _start(site, folder, site.common_node), folder / "out"
    for run, number in enumerate([signal.SIGKILL, signal.SIGSEGV, signal.SIGKILL, signal.SIGKILL]):
        _until_idling(output, run)
        os.kill(int(re.findall(r"as process (\d+)", output.read_text())[-1]), number)
    until(lambda: "is given up" in output.read_text(), "the last crash")
    assert site.ending(job) == ("FAILED", 3)


def no_requeue_is_obeyed(site, folder):
    job = _start(site, folder, site.common_node, "--no-requeue")
    site.run("scancel", "--batch", "--signal=USR1", job)
    assert site.ending(job) == ("COMPLETED", 0)
    assert "Requeue" not in (folder / "out").read_text()


def a_warned_task_requeues_only_itself(site, folder):
    options = ["-w", site.common_node, "--array=0-1", "-o", folder / "%a"]
    job = site.sbatch(*options, "--wrap", f"exec {IDLER}")
    for task in "01":
        _until_idling(folder / task, 0)
    site.run("scancel", "--batch", "--signal=USR1", f"{job}_1")  # the one with the array's own id
    _until_idling(folder / "1", 1)
    assert site.field(f"{job}_0", "Restarts") == "0"


def a_cancelling_partition_kills_a_job_that_saves_slowly(site, folder):
    node = site.own_node()
    _start(site, folder, node, "-p", "cancel", command=f"exec {IDLER} --seconds-to-save=100")
    site.preempt(node)
    _until_idling(folder / "out", 1)
    assert "saved" not in (folder / "out").read_text()


def _warned_during_an_outage(site, folder, arguments=""):
    """The controller serves all scenarios, so this job's scontrol only acts as if it were away."""
    scontrol = folder / "scontrol"
    scontrol.write_text(
        f"""#!/bin/sh
        test -e "$0.away" && echo >> "$0.refused" && echo "no controller" >&2 && exit 1
        {shutil.which("scontrol")} "$@" && touch "$0.answered"
        """
    )
    scontrol.chmod(0o755)
    command = f"PATH={folder}:$PATH exec {IDLER} {arguments}"
    job = _start(site, folder, site.common_node, command=command)
    until((folder / "scontrol.answered").exists, "the first look")
    (folder / "scontrol.refused").touch()
    (folder / "scontrol.away").touch()
    site.run("scancel", "--batch", "--signal=USR1", job)
    return job


def the_controller_is_away_for_a_while(site, folder):
    _warned_during_an_outage(site, folder)
    until(lambda: (folder / "scontrol.refused").stat().st_size > 3, "many attempts")
    (folder / "scontrol.away").unlink()
    _until_idling(folder / "out", 1)


def the_controller_stays_away(site, folder):
    job = _warned_during_an_outage(site, folder, "--longest-outage=1")
    assert site.ending(job) == ("FAILED", 0)
    assert "submit it again" in (folder / "out").read_text()


SCENARIOS = (
    a_partition_that_cancels_what_it_preempts,
    a_partition_that_cancels_after_a_grace_time,
    srun_is_preempted_in_a_job_with_no_time_limit,
    sigterm_overtakes_the_sigcont_before_it,
    scancel_during_grace_time,
    a_time_limit_that_is_brought_forward,
    srun_under_a_shell_that_traps_sigterm,
    a_person_sends_sigterm,
    a_job_that_keeps_crashing_is_requeued_three_times,
    no_requeue_is_obeyed,
    a_warned_task_requeues_only_itself,
    a_cancelling_partition_kills_a_job_that_saves_slowly,
    the_controller_is_away_for_a_while,
    the_controller_stays_away,
)
