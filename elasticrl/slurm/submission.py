"""Checks what would otherwise fail hours later in the queue, and submits a run's jobs."""

import contextlib
import ipaddress
import logging
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from elasticrl.cluster.address import parse_address, resolve_address
from elasticrl.errors import RunError, UserError
from elasticrl.slurm import client
from elasticrl.slurm.job import seconds
from elasticrl.slurm.options import also_after
from elasticrl.slurm.records import Records, note_job, queued_jobs
from elasticrl.slurm.scripts import Script

log = logging.getLogger(__name__)

_LOCAL_FILE_SYSTEMS = ("btrfs", "ext2", "ext3", "ext4", "overlay", "tmpfs", "xfs")
_BROKER_PATIENCE = 5.0
_ENDING_PATIENCE = 90.0


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch on this machine. Run this on the cluster's login node, or add "
            "--dry to see the script. Without a cluster, use `elasticrl train --peers N`."
        )


def check_broker(connect: str) -> None:
    """It answers, and has our token."""
    try:
        connect = resolve_address(connect)
    except UserError as error:
        raise UserError(
            f"{error} Start it with --announce, or add --no-checks to have the peers wait for it."
        ) from error
    from elasticrl import cluster  # this loads torch

    cluster.check_broker(connect, _BROKER_PATIENCE)
    if _is_loopback(parse_address(connect)[0]):
        log.warning("Only peers on this very machine can reach a broker at %s.", connect)


def prepare_savedir(savedir: Path) -> None:
    folder = Records(savedir).folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for each in (savedir, folder):
            tempfile.TemporaryFile(dir=each).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {savedir}: {error.strerror}. "
            "Set savedir to a folder that all nodes can write to."
        ) from error


def warn_unless_shared(savedir: Path) -> None:
    """Only a warning, since this machine may be the one that exports the disk."""
    path = savedir.resolve()
    mounts = [each for each in psutil.disk_partitions(True) if path.is_relative_to(each.mountpoint)]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    if mount and mount.fstype in _LOCAL_FILE_SYSTEMS:
        log.warning(
            "%s is on a local disk (%s). All nodes must see the same savedir.",
            *(savedir, mount.fstype),
        )


def submit_run(records: Records, peers: Script | None, broker: Script | None) -> list[str]:
    """The ids of the jobs that now serve the run: the peers', then the broker's."""
    broker_id, is_new = _ensure_broker(records, broker) if broker else (None, False)
    if peers is None:
        return [broker_id] if broker_id else []
    # So that they hold no GPUs while their broker waits in the queue.
    options = also_after(broker_id, peers.options) if broker_id else peers.options
    try:
        peers_id = client.submit(peers.text(), options, **peers.secret_variables())
    except UserError:
        if broker_id and is_new:
            with contextlib.suppress(client.SlurmError):  # with no peers it ends by itself
                client.call("scancel", broker_id)
        raise
    note_job(records.peer_jobs, peers_id)
    try:
        # Again, since a broker that knew of no peers may have ended meanwhile.
        return [peers_id, _ensure_broker(records, broker)[0]] if broker else [peers_id]
    except RunError as error:
        raise type(error)(
            f"{error} The peers were submitted, as job array {peers_id}, so use -n 0 next time."
        ) from error


def _ensure_broker(records: Records, script: Script) -> tuple[str, bool]:
    """The id of the run's broker job, and whether it had to be submitted."""
    if job_id := _lasting_broker(records):
        return job_id, False
    # A site's or a user's defaults for GPUs and memory are meant for peers.
    for_peers = ("SBATCH_GPU", "SBATCH_GRES", "SBATCH_MEM", "SBATCH_EXCLUSIVE")
    job_id = client.submit(script.text(), script.options, without=for_peers)
    note_job(records.broker_jobs, job_id)
    return job_id, True


def _lasting_broker(records: Records) -> str | None:
    """A job on its way out may be requeued or gone for good, so this waits to see which."""
    deadline, is_waiting = time.monotonic() + _ENDING_PATIENCE, False
    while queued := queued_jobs(records.broker_jobs):
        is_ending = client.show("job", queued[-1]).get("JobState") == "COMPLETING"
        if not is_ending and client.still_queued(queued[-1:]):  # it may have just ended
            return queued[-1]
        if time.monotonic() > deadline:
            raise UserError(
                f"The broker job {queued[-1]} is still ending. Try again when it has, or delete "
                f"{records.broker_jobs} to get a new one."
            )
        if not is_waiting:
            log.warning("Waiting for the broker job %s to end.", queued[-1])
            is_waiting = True
        time.sleep(1)
    return None


def warn_if_unstartable(job_id: str) -> None:
    """By default SLURM accepts a job that exceeds its partition's limit, and never starts it."""
    with contextlib.suppress(client.SlurmError, KeyError):
        job = client.show("job", job_id)
        partitions = [client.show("partition", name) for name in job["Partition"].split(",")]
        longest = max((each.get("MaxTime", "") for each in partitions), key=seconds)
        if seconds(job.get("TimeLimit", ""), unknown=0.0) > seconds(longest):
            log.warning(
                "Job %s asks for more time than its partition allows (%s), and may never start. "
                "Lower its limit with: scontrol update job=%s TimeLimit=%s",
                *(job_id, longest, job_id, longest),
            )


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
