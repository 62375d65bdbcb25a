"""Scenarios about what `elasticrl sbatch` hands to SLURM. No peer gets to run."""

import re

from tests.slurm.site import python, until

HELD = ("--hold", "--broker-option=--hold", "--broker-listen=127.0.0.1:0")


def _jobs(folder, kind):
    return (folder / f"slurm/{kind}-jobs").read_text().split()


def _broker_that_stays(site, folder):
    """Arguments for a broker job that has a peer in the queue to wait for."""
    (folder / "slurm").mkdir()
    (folder / "slurm/peer-jobs").write_text(site.sbatch("--hold", "--wrap", "true"))
    where = [f"--broker-option=-w{site.common_node}", "--broker-listen=127.0.0.1:0"]
    return [*where, f"savedir={folder}"]


def sbatch_reads_the_dry_script_as_it_was_meant(site, folder):
    comment, savedir = """a "b" 'c' #d \\e $f=g""", folder / "50% of #it"
    script = site.elasticrl_sbatch(
        *("--dry", "--comment", comment, "-H", "-c", "3", "--mem", "5M", "-t", "7"),
        *("-p", "grace", f"savedir={savedir}", "connect=127.0.0.1:1"),
    )
    shown = site.run("scontrol", "show", "job", site.sbatch(stdin=script))
    assert f"Comment={comment}" in shown
    assert re.search(r"StdOut=.*/50%+ of #it/slurm/peer-", shown)
    for field in ("CPUs/Task=3", "MinMemoryNode=5M", "TimeLimit=00:07:00", "Partition=grace"):
        assert field in shown


def a_refused_submission_leaves_no_broker(site, folder):
    options = ["--broker-option=--hold", "--broker-listen=127.0.0.1:0", "-Cno-such-feature"]
    assert "not submitted" in site.elasticrl_sbatch(*options, f"savedir={folder}", status=2)
    assert site.ending(*_jobs(folder, "broker")) == ("CANCELLED", 0)


def peers_wait_for_the_broker_and_for_the_users_job(site, folder):
    earlier = site.sbatch("--hold", "--wrap", "true")
    site.elasticrl_sbatch(*HELD, "-d", f"afterok:{earlier}", f"savedir={folder}")
    (peers,), (broker,) = _jobs(folder, "peer"), _jobs(folder, "broker")
    awaited = re.findall(r"after\w*:\d+", site.field(peers, "Dependency"))
    assert sorted(awaited) == [f"after:{broker}", f"afterok:{earlier}"]


def a_broker_that_is_ending_is_replaced(site, folder):
    node = site.own_node()
    ending = site.sbatch("-w", node, "-o", folder / "out", "--wrap", "sleep 1000")
    until((folder / "out").exists, "the job to start")
    (folder / "slurm").mkdir()
    (folder / "slurm/broker-jobs").write_text(f"{ending}\n")
    with site.frozen(node):
        site.run("scancel", ending)
        command = ["-m", "elasticrl", "sbatch", "-n0", *HELD, f"savedir={folder}"]
        submitter = site.lab.start("resubmit", *command, env=site.env)
        submitter.until_said(f"roker job {ending} to end")
    submitter.wait()
    assert site.field(_jobs(folder, "broker")[1], "JobState") == "PENDING"


def a_job_that_its_partition_will_never_start(site, folder):
    options = ["-n0", "-p", "short", "-t", "60", *_broker_that_stays(site, folder)]
    submitter = site.lab.start("too-long", "-m", "elasticrl", "sbatch", *options, env=site.env)
    submitter.wait()
    (job,) = _jobs(folder, "broker")
    until(lambda: site.field(job, "Reason") == "PartitionTimeLimit", "SLURM to pass it over")
    site.run(*re.search(r"scontrol update .*", submitter.output)[0].split())
    until((folder / "broker.address").exists, "the broker")
    site.run("scancel", job)


def a_submission_from_a_task_of_an_array(site, folder):
    """The broker must not take itself for that task, which it would then requeue."""
    command = python("-m", "elasticrl", "sbatch", "-n0", *_broker_that_stays(site, folder))
    site.ending(
        site.sbatch("--array=3", "-w", site.common_node, "-o", folder / "out", "--wrap", command)
    )
    until((folder / "broker.address").exists, "the broker")
    (broker,) = _jobs(folder, "broker")
    site.run("scancel", "--batch", "--signal=USR1", broker)
    until(lambda: site.field(broker, "Restarts") == "1", "the broker's requeue")
    site.run("scancel", broker)


SCENARIOS = (
    sbatch_reads_the_dry_script_as_it_was_meant,
    a_refused_submission_leaves_no_broker,
    peers_wait_for_the_broker_and_for_the_users_job,
    a_broker_that_is_ending_is_replaced,
    a_job_that_its_partition_will_never_start,
    a_submission_from_a_task_of_an_array,
)
