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
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from elasticrl.errors import unwritable_savedir
from elasticrl.files import LATEST_RUN, URL_FILE, as_path, in_each_folder, is_url, on_disk
from elasticrl.reporting.config import ReportingConfig
from elasticrl.reporting.sinks.text_log import FileHandler
from elasticrl.reporting.sinks.uploads import Uploader
from elasticrl.run.evaluations import EVALUATIONS
from elasticrl.run.retrying import patiently

SLURM_IDS = ("JOB_ID", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT", "PROCID", "JOB_NODELIST")
PACKAGES = ("elasticrl", "torch", "numpy", "gymnasium", "nle")


class RunDirectory:
    def __init__(self, config: ReportingConfig) -> None:
        self.savedir = as_path(config.savedir)
        #: `savedir`, or where that is a URL, its stand-in on this machine.
        self.on_disk = on_disk(config.savedir)
        self.localdir = Path(config.localdir)
        own = self.localdir if is_url(self.savedir) else self.savedir / "peers" / self.localdir.name
        #: Where others find it, wherever `localdir` is.
        self.evaluations = own / EVALUATIONS
        self.text_log = FileHandler()
        self._log_interval = config.log_interval
        self._uploader: Uploader | None = None
        self._meta = ""

    def create(self) -> None:
        """Make the folders, and find out now whether they can be written to."""
        with self._writing():
            for folder in (self.on_disk, self.localdir):
                patiently(partial(_try_writing, folder), "write to", folder)
            if is_url(self.savedir):
                (self.on_disk / URL_FILE).write_text(str(self.savedir), "utf-8")
                remote = self.savedir / "peers" / self.localdir.name
                self._uploader = Uploader(self.localdir, remote, max(self._log_interval, 1.0))
        self.text_log.open(self.localdir)

    def restore(self) -> None:
        """After the folder has been deleted. The logs go on in new files by themselves."""
        self.localdir.mkdir(parents=True, exist_ok=True)
        (self.localdir / "meta.json").write_text(self._meta)

    def upload(self) -> None:
        """Make sure that `savedir` has the logs as they are now."""
        if self._uploader:
            self._uploader.upload()

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()

    def link_latest(self) -> None:
        link = Path(LATEST_RUN)
        if link.exists() and not link.is_symlink():
            return
        with contextlib.suppress(OSError):
            fresh = link.with_name(f".{link.name}.{uuid.uuid4().hex}")
            fresh.symlink_to(self.on_disk)
            fresh.replace(link)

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
        self._meta = json.dumps(meta, indent=1) + "\n"
        with self._writing():
            patiently(self.restore, "write to", self.localdir)

    def launches(self) -> int:
        """How many peers have been started in this run."""
        peers = self.savedir / "peers"
        files = patiently(partial(in_each_folder, peers, "meta.json"), "list", peers)
        return len({file.parent.name for file in files} | {self.localdir.name})

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable_savedir(self.savedir, error) from error

    def link_leader(self, first_number: int) -> int:
        """Point the next free `leader-NNN` at this peer's folder, and return its number."""
        target = os.path.relpath(self.localdir, self.on_disk)
        for number in itertools.count(first_number):
            try:
                (self.on_disk / f"leader-{number:03d}").symlink_to(target)
            except FileExistsError:
                continue
            except OSError:
                pass  # the link is a convenience
            break
        return number


def _try_writing(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"?")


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
