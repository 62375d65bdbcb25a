"""A real SLURM for the tests, and what they do to its jobs."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.integration.lab import ROOT

PROGRAMS = ("slurmctld", "slurmd", "munged", "sbatch", "setpriv")
ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")
PATIENCE = 150


def why_unavailable():
    path = f"{os.environ.get('PATH', '')}:/usr/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        return f"SLURM is not installed (no {', '.join(missing)}): see tools/slurm/cluster.py"
    return "SLURM's daemons need root" if os.geteuid() else None


def until(condition, what):
    """Polls gently, since most conditions start a process."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1)
    return value


def python(*arguments):
    return shlex.join([sys.executable, *map(str, arguments)])


class Site:
    """Scenarios run side by side, so each one that disturbs a node takes one for itself."""

    def __init__(self, lab, nodes):
        self.lab = lab
        self._daemons = lab.start("slurm", ROOT / "tools/slurm/cluster.py", "--nodes", nodes + 1)
        self._daemons.until_said("SLURM_CONF=")
        conf = re.search(r"SLURM_CONF=(\S+)", self._daemons.output)[1]
        self._folder = Path(conf).parent
        self.env = {"SLURM_CONF": conf, "PYTHONPATH": str(ROOT), "XDG_STATE_HOME": str(lab.folder)}
        self.common_node, *self._free = (f"node{index}" for index in range(nodes + 1))
        self._lock = threading.Lock()

    def close(self):
        self._daemons.stop()

    def own_node(self):
        with self._lock:
            return self._free.pop()

    def run(self, *command, status=0, stdin=None):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.lab.folder,
            env=os.environ | self.env,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, f"{command}: {done.stdout}{done.stderr}"
        return done.stderr if status else done.stdout

    def elasticrl_sbatch(self, *arguments, status=0):
        return self.run(sys.executable, "-m", "elasticrl", "sbatch", *arguments, status=status)

    def sbatch(self, *arguments, stdin=None):
        return self.run(
            "sbatch", "--parsable", "--open-mode=append", *arguments, stdin=stdin
        ).strip()

    def preempt(self, node):
        self.sbatch("-p", "high", "-w", node, "--exclusive", "-o", os.devnull, "--wrap", "true")

    @contextlib.contextmanager
    def frozen(self, node):
        """Its slurmd answers nothing meanwhile, but its jobs run on."""
        slurmd = int((self._folder / f"{node}.pid").read_text())
        os.kill(slurmd, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(slurmd, signal.SIGCONT)

    def revive(self, node):
        try:
            self.run("scontrol", "update", f"node={node}", "state=resume")
        except AssertionError:  # refused if the node's slurmd has reported back first
            assert "State=DOWN" not in self.run("scontrol", "show", "node", node)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[1]

    def ending(self, job):
        """Its last state and how often it was requeued, once all of its processes are gone."""
        until(lambda: self.field(job, "JobState") in ENDED, f"the end of job {job}")
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))


def until_training(savedir, job, restarts, peers=2):
    """The `meta.json` of the job's peer, once that has contributed among so many, or more."""

    def is_it(ids):
        name = ids["job_id"]
        if ids["array_job_id"]:
            name = f"{ids['array_job_id']}_{ids['array_task_id']}"
        return name == job and int(ids["restart_count"] or 0) >= restarts

    def training():
        for file in savedir.glob("peers/*/metrics.jsonl"):
            meta = json.loads(file.with_name("meta.json").read_text())
            rows = [json.loads(line) for line in file.read_text().split("\n")[:-1]]
            if is_it(meta["slurm"]) and any(
                row["num_peers"] >= peers and row["local/env_train_steps"] for row in rows
            ):
                return meta
        return None

    return until(training, f"job {job} to train among {peers} after {restarts} restart(s)")
