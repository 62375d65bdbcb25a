"""A run's checkpoint files: which there are, and which of them a peer resumes from."""

import contextlib
import logging
import re
import time
from functools import partial
from pathlib import Path

from elasticrl.checkpoint.fencing import write_fenced as write_fenced
from elasticrl.checkpoint.format import Checkpoint, position, progress_of, read_checkpoint
from elasticrl.checkpoint.retrying import patiently
from elasticrl.errors import DamagedCheckpoint, MissingCheckpoint, StorageError, UserError, cause_of
from elasticrl.files import CHECKPOINT, entries, is_url

log = logging.getLogger(__name__)

_HISTORY = r"checkpoint_v(\d+)\.tar"


def history_files(savedir: Path) -> list[Path]:
    """Oldest first."""
    return sorted(_named(savedir, _HISTORY), key=lambda path: int(path.stem.partition("_v")[2]))


def prune_history(savedir: Path, keep: int) -> None:
    for old in (*history_files(savedir)[:-keep], *_named(savedir, rf"{_HISTORY}\.tmp\..*")):
        patiently(partial(old.unlink, missing_ok=True), f"delete {old}")


def read_header(path: Path) -> Checkpoint | None:
    """The file without its tensors; None if it is missing or damaged. An I/O error is neither."""
    try:
        return read_checkpoint(path, header_only=True)
    except (MissingCheckpoint, DamagedCheckpoint):
        return None


def load_newest(savedir: Path) -> tuple[Path, Checkpoint] | None:
    """The newest checkpoint that is whole; None if the run has never saved one."""
    latest = savedir / CHECKPOINT
    damage, damaged = "", None
    for _ in range(2):  # a failing disk may also give wrong bytes once
        try:
            damaged = patiently(partial(_identity, latest), f"read {latest}")
            return latest, read_checkpoint(latest)
        except (FileNotFoundError, NotADirectoryError, MissingCheckpoint):
            damage = ""
        except DamagedCheckpoint as error:
            damage = f"{error} "

    others = _named(savedir, rf"{_HISTORY}|best_.*checkpoint\.tar")
    headers = {path: header for path in others if (header := read_header(path))}
    for path in sorted(headers, key=lambda path: position(headers[path]), reverse=True):
        try:
            checkpoint = read_checkpoint(path)
        except (MissingCheckpoint, DamagedCheckpoint) as error:
            log.warning("%s", error)
            continue
        if damage:
            log.warning("%sIt is set aside, and %s is used instead.", damage, path.name)
            _set_aside(latest, damaged)
        return path, checkpoint

    if damage or others or _named(savedir, rf"{CHECKPOINT}\.damaged.*"):
        raise UserError(
            f"{damage}No checkpoint in {savedir} is whole, and nothing was changed. "
            "Restore one, or choose another savedir to start afresh."
        )
    return None


def set_run_aside(savedir: Path, run_id: str) -> None:
    """Its checkpoints keep their names, with `.displaced-` and its id after them."""
    for path in _named(savedir, r".*checkpoint.*\.tar"):
        if (header := read_header(path)) and progress_of(header).run_id == run_id:
            with contextlib.suppress(FileNotFoundError):  # another peer has done it
                aside = path.with_name(f"{path.name}.displaced-{run_id}")
                patiently(partial(path.rename, aside), f"rename {path}")


def why_unwritten(savedir: Path, error: OSError | StorageError) -> str:
    if isinstance(error, StorageError):
        return str(error)
    return (
        f"Cannot write a checkpoint in {savedir}: {cause_of(error)}. "
        "Free some space, or choose another savedir."
    )


def _named(savedir: Path, pattern: str) -> list[Path]:
    found = patiently(partial(entries, savedir), f"list {savedir}")
    return [path for path in found if re.fullmatch(pattern, path.name)]


def _identity(path: Path) -> object:
    """It changes when the file is replaced."""
    return path.fs.ukey(path.path) if is_url(path) else path.stat().st_ino  # type: ignore[attr-defined]


def _set_aside(path: Path, identity: object) -> None:
    # Another peer may have done this already, and the leader may have written a good one since.
    with contextlib.suppress(FileNotFoundError):
        if _identity(path) == identity:
            path.rename(path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"))
