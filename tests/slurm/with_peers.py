"""Scenarios with real peers. Each takes the site and a folder of its own.

Most add one job to `site.run_settings`, a run that a peer outside SLURM keeps going.
"""

import os
import re
import signal

import psutil

from tests.slurm import gated
from tests.slurm.site import python, until, until_training


def _submit(site, *arguments):
    """The first task of a new array."""
    return re.search(r"job array (\d+)", site.elasticrl_sbatch(*arguments))[1] + "_0"


def _wrap(site, folder, prefix, *options):
    command = python("-m", "elasticrl.experiment", *site.run_settings)
    return site.sbatch(*options, "-o", folder / "out", "--wrap", f"{prefix} {command}")


def _rejoins_and_can_be_cancelled(site, job):
    until_training(site.lab.savedir, job, restarts=1)
    site.run("scancel", job)
    assert site.ending(job)[0] == "CANCELLED"


def _preempted(site, job, node):
    until_training(site.lab.savedir, job, restarts=0)
    site.preempt(node)
    _rejoins_and_can_be_cancelled(site, job)


def preemption_with_grace_time(site, folder):
    node = site.own_node()
    _preempted(site, _submit(site, "-w", node, "-p", "grace", *site.run_settings), node)


def srun_leaves_during_grace_time(site, folder):
    node = site.own_node()
    _preempted(site, _wrap(site, folder, "srun", "-w", node, "-p", "grace"), node)
    assert "because of preemption" in (folder / "out").read_text()


def a_plain_wrap_is_preempted(site, folder):
    node = site.own_node()
    _preempted(site, _wrap(site, folder, "", "-w", node), node)


def the_time_limit(site, folder):
    """Even behind a shell, which would pass on no signal."""
    job = _wrap(site, folder, "", "-w", site.common_node, "-t", "1")
    _rejoins_and_can_be_cancelled(site, job)
    output = (folder / "out").read_text()
    assert "because of the time limit" in output
    assert "DUE TO TIME LIMIT" not in output


def a_dead_node(site, folder):
    node = site.own_node()
    job = _submit(site, "-w", node, "--no-checks", *site.run_settings)
    peer = until_training(site.lab.savedir, job, restarts=0)
    # With its slurmstepd frozen, nothing reports the peer's death, as when the power goes.
    keeper = psutil.Process(peer["pid"]).parent()
    keeper.suspend()
    try:
        os.kill(peer["pid"], signal.SIGKILL)
        site.run("scontrol", "update", f"node={node}", "state=down", "reason=test")
    finally:
        keeper.resume()
    site.revive(node)
    _rejoins_and_can_be_cancelled(site, job)


def a_whole_run_with_its_broker_as_a_job(site, folder):
    node, brokers_node, address = site.own_node(), site.own_node(), folder / "broker.address"
    odd = """it's a "run" $(id) `id` #1; ü"""
    command = [
        *("-w", node, f"--broker-option=-w{brokers_node}", "--broker-listen=127.0.0.1:0"),
        *("-cn", "debug", f"savedir={folder}", f"entity={odd}", *gated.settings(folder / "gate")),
    ]
    first = _submit(site, "-n", "2", *command)
    tasks = [first, first.replace("_0", "_1")]
    for task in tasks:
        assert until_training(folder, task, restarts=0)["flags"]["entity"] == odd

    site.preempt(node)  # both at once, so the run goes on only if they saved
    for task in tasks:
        until_training(folder, task, restarts=1)
    output = "".join(file.read_text() for file in folder.glob("slurm/peer-*.out"))
    reached = max(map(int, re.findall(r"Left on SIGTERM at (\d+)", output.replace(",", ""))))
    assert re.findall(r"Resumed .*, at (\d+) steps", output) == [str(reached)] * 2

    site.preempt(brokers_node)
    until(lambda: not address.exists(), "the broker to leave")
    tasks.append(_submit(site, *command))
    until_training(folder, tasks[-1], restarts=0, peers=3)

    (folder / "gate").touch()
    assert [site.ending(task) for task in tasks] == [("COMPLETED", n) for n in (1, 1, 0)]
    (broker,) = (folder / "slurm/broker-jobs").read_text().split()
    assert site.ending(broker) == ("COMPLETED", 1)
    assert not address.exists()


def hydras_submitit_launcher(site, folder):
    node = site.own_node()
    launcher = site.lab.start(
        "submitit",
        *("-m", "elasticrl.experiment", "--multirun", "-cn", "debug", "local_name=range(2)"),
        *(f"connect={site.broker.address}", "group=submitit", f"savedir={folder}"),
        *("hydra/launcher=submitit_slurm", "hydra.launcher.partition=grace"),
        f"+hydra.launcher.additional_parameters.nodelist={node}",
        *gated.settings(folder / "gate"),
        env=site.env,
    )

    def tasks():
        listed = site.run("squeue", "-h", "-r", "-w", node, "-o", "%i").split()
        return listed if len(listed) == 2 else None

    jobs = until(tasks, "the launcher's two jobs")
    for job in jobs:
        until_training(folder, job, restarts=0)
    site.preempt(node)
    for job in jobs:
        until_training(folder, job, restarts=1)
    assert launcher.popen.poll() is None, "the launcher took the preempted jobs for done"
    (folder / "gate").touch()
    assert [site.ending(job) for job in jobs] == [("COMPLETED", 1)] * 2
    launcher.wait()


SCENARIOS = (
    a_whole_run_with_its_broker_as_a_job,
    preemption_with_grace_time,
    srun_leaves_during_grace_time,
    a_plain_wrap_is_preempted,
    the_time_limit,
    a_dead_node,
    hydras_submitit_launcher,
)
