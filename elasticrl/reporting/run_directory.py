"""The folders and links of a run, and the description of each peer in it."""

import contextlib
import itertools
import json
import os
import platform
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from elasticrl.errors import UserError
from elasticrl.files import LATEST_RUN
from elasticrl.reporting.config import ReportingConfig

SLURM_IDS = ("JOB_ID", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT", "PROCID", "JOB_NODELIST")
PACKAGES = ("elasticrl", "torch", "numpy", "gymnasium", "nle")


class RunDirectory:
    def __init__(self, config: ReportingConfig) -> None:
        self.savedir = Path(config.savedir)
        self.localdir = Path(config.localdir)

    def create(self) -> None:
        """Make the folders, and find out now whether they can be written to."""
        with self._writing():
            for folder in (self.savedir, self.localdir):
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                    probe.write(b"?")

    def link_latest(self) -> None:
        _replace_link(Path(LATEST_RUN), self.savedir)

    def describe_peer(self, **description: Any) -> None:
        """Write `meta.json`. It never holds the process's environment, which has secrets."""
        meta = {
            "date_start": time.strftime("%Y-%m-%d %H:%M:%S%z"),
            "host": platform.node(),
            "pid": os.getpid(),
            **description,
            "versions": {"python": platform.python_version(), **_package_versions()},
            "git": _git_state(),
            "slurm": {key.lower(): os.environ.get(f"SLURM_{key}") for key in SLURM_IDS},
        }
        with self._writing():
            (self.localdir / "meta.json").write_text(json.dumps(meta, indent=1) + "\n")

    def launches(self) -> int:
        """How many peers have been started in this run."""
        return sum(1 for _ in self.savedir.glob("peers/*/meta.json"))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.savedir}: {error.strerror}. "
                "Set savedir to a folder that you can write to, on a disk with free space."
            ) from error

    def link_leader(self, first_number: int) -> int:
        """Point the next free `leader-NNN` at this peer's folder, and return its number."""
        target = os.path.relpath(self.localdir, self.savedir)
        for number in itertools.count(first_number):
            try:
                (self.savedir / f"leader-{number:03d}").symlink_to(target)
            except FileExistsError:
                continue
            except OSError:
                pass  # the link is a convenience
            break
        return number


def _replace_link(link: Path, target: Path) -> None:
    if link.exists() and not link.is_symlink():
        return
    with contextlib.suppress(OSError):
        fresh = link.with_name(f".{link.name}.{uuid.uuid4().hex}")
        fresh.symlink_to(target)
        fresh.replace(link)


def _package_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _git_state() -> dict[str, Any] | None:
    """Of the working directory."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=5, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.splitlines()
    headers = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    return {
        "commit": headers.get("branch.oid"),
        "branch": headers.get("branch.head"),
        "is_dirty": len(lines) > len(headers),
    }
