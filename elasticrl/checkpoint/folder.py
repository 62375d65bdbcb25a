"""A run's checkpoint files. Saved progress never goes back, whoever writes and whenever."""

import contextlib
import logging
import os
import random
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from elasticrl.checkpoint.format import Checkpoint, position, read_checkpoint
from elasticrl.errors import DamagedCheckpoint, UserError
from elasticrl.files import CHECKPOINT

log = logging.getLogger(__name__)

MOST_ATTEMPTS = 8


def history_files(savedir: Path) -> list[Path]:
    """Oldest first."""
    matches = (re.fullmatch(r"checkpoint_v(\d+)\.tar", path.name) for path in savedir.glob("*"))
    return [savedir / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]


def read_header(path: Path) -> Checkpoint | None:
    """The file without its tensors; None if it is missing or damaged."""
    try:
        return read_checkpoint(path, header_only=True) if path.exists() else None
    except DamagedCheckpoint:
        return None


def load_newest(savedir: Path) -> tuple[Path, Checkpoint] | None:
    """The newest checkpoint that is whole; None if the run has never saved one."""
    latest = savedir / CHECKPOINT
    damage, damaged_inode = "", None
    if latest.exists():
        inode = latest.stat().st_ino
        try:
            return latest, read_checkpoint(latest)
        except DamagedCheckpoint as error:
            damage, damaged_inode = f"{error} ", inode

    others = [*history_files(savedir), *savedir.glob("best_*checkpoint.tar")]
    headers = {path: header for path in others if (header := read_header(path))}
    for path in sorted(headers, key=lambda path: position(headers[path]), reverse=True):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpoint as error:
            log.warning("%s", error)
            continue
        if damaged_inode is not None:
            log.warning("%sIt is set aside, and %s is used instead.", damage, path.name)
            _set_aside(latest, damaged_inode)
        return path, checkpoint

    if damage or others or any(savedir.glob(f"{CHECKPOINT}.damaged*")):
        raise UserError(
            f"{damage}No checkpoint in {savedir} is whole, and nothing was changed. "
            "Restore one, or choose another savedir to start afresh."
        )
    return None


def write_fenced(path: Path, data: bytes | memoryview, is_superseded: Callable[[], bool]) -> bool:
    """Replace `path` atomically unless the file there supersedes `data`. Returns whether it did.

    Before looking, a writer deletes all other writers' temporary files. So one that looked and
    then froze cannot rename its stale file later: it finds the file gone, and has to look again.
    """
    for attempt in range(MOST_ATTEMPTS):
        temporary = path.with_name(f"{path.name}.tmp.{uuid.uuid4().hex}")
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            for other in path.parent.glob(f"{path.name}.tmp.*"):
                if other != temporary:
                    other.unlink(missing_ok=True)
            if is_superseded():
                return False
            with contextlib.suppress(FileNotFoundError):
                temporary.replace(path)
                _sync_folder(path.parent)
                return True
        finally:
            temporary.unlink(missing_ok=True)
        # Two live writers may have deleted each other's files: let one of them get ahead.
        time.sleep(random.SystemRandom().uniform(0, 0.05 * 2**attempt))
        if is_superseded():
            return False
    raise TimeoutError(f"other writers kept interrupting, {MOST_ATTEMPTS} times")


def why_unwritten(savedir: Path, error: OSError) -> str:
    return (
        f"Cannot write a checkpoint in {savedir}: {error.strerror or error}. "
        "Those already there are intact. Free some space, or choose another savedir."
    )


def _set_aside(path: Path, inode: int) -> None:
    # Another peer may have done this already, and the leader may have written a good one since.
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_ino == inode:
            path.rename(path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems refuse this
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
