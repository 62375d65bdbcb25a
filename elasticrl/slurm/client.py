"""Calls SLURM's command-line tools."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence

from elasticrl.errors import RunError, UserError

_TIMEOUT = 60.0


class SlurmError(RunError):
    """A tool is missing, refused, or did not answer."""


def call(*command: str, stdin: str = "", env: dict[str, str] | None = None) -> str:
    """The tool's standard output."""
    try:
        done = subprocess.run(
            command,
            input=stdin,
            env=env,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_TIMEOUT,
        )
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SlurmError(f"{command[0]} did not answer in {_TIMEOUT:g} s") from error
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{command[0]} failed")
    return done.stdout


def submit(
    script: str, options: Sequence[str], without: Sequence[str] = (), **variables: str
) -> str:
    """The new job's id. `options` repeat the script's own, which SBATCH_* variables would beat.

    Variables whose names start with one of `without` are kept from it, and `variables` added.
    """
    # If this runs in a job, the new one would inherit these and take itself for that job.
    unwanted = ("SLURM_ARRAY_", "SLURM_RESTART_COUNT", *without)
    env = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
    try:
        answer = call("sbatch", "--parsable", *options, stdin=script, env=env | variables)
    except SlurmError as error:
        raise UserError(f"The job was not submitted: {error}") from error
    if not (job := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id, but said: {answer.strip()!r}. See `squeue --me`.")
    return job[1]


def still_queued(jobs: Collection[str]) -> list[str]:
    """Those of the jobs, or arrays, that wait, run or are on their way out."""
    if not jobs:
        return []
    command = ["squeue", "--all", "--noheader", "--format=%F", f"--jobs={','.join(jobs)}"]
    try:
        queued = call(*command, env=_plain_environment()).split()
    except SlurmError as error:
        if "Invalid job id" in str(error):  # it ended long ago
            return []
        raise
    return [job for job in jobs if job in queued]


def show(kind: str, name: str) -> dict[str, str]:
    """The one-word fields of a job or a partition. Times are in Unix seconds."""
    text = call("scontrol", "--all", "--oneliner", "show", kind, name, env=_plain_environment())
    # Free text could pass for fields: the job's name comes before these, and the rest after.
    text = text.partition(" UserId=")[2] or text
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def _plain_environment() -> dict[str, str]:
    """Without the user's own filters and formats."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    return kept | {"SLURM_TIME_FORMAT": "%s"}
