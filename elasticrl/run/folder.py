"""A run's checkpoint files: which there are, and which of them is the run."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elasticrl.errors import DamagedCheckpoint, MissingCheckpoint, StorageError, UserError, cause_of
from elasticrl.files import CHECKPOINT, as_path, entries, is_url, rename
from elasticrl.run.exported import exported_folder
from elasticrl.run.format import Checkpoint, position, read_file
from elasticrl.run.identity import Identity, identity_of
from elasticrl.run.retrying import patiently

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

HISTORY = r"checkpoint_v(\d+)\.tar"
#: The files that are kept beside `checkpoint.tar`.
EARLIER = rf"{HISTORY}|best_.*checkpoint\.tar"


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A file, an exported folder, or what a peer would resume from in a run's folder."""
    path = as_path(path)
    if not patiently(lambda: path.is_dir() and not exported_folder(path), "read", path):
        return read_file(path)
    return load_newest(path) or read_file(path / CHECKPOINT)


def read_weights(path: str | os.PathLike[str]) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """A checkpoint's state dict and the settings that it was trained with."""
    checkpoint = read_checkpoint(path)
    return checkpoint["learner_state"]["model"], checkpoint["flags"]


def read_header(path: Path) -> Checkpoint | None:
    """The file without its tensors; None if it is missing or damaged. An I/O error is neither."""
    try:
        return read_file(path, header_only=True)
    except (MissingCheckpoint, DamagedCheckpoint):
        return None


def newest_header(savedir: Path) -> Checkpoint | None:
    """What the run in this folder is. None if it has never saved."""
    return read_header(savedir / CHECKPOINT) or next(_earlier_headers(savedir), None)


def saved_identity(savedir: Path) -> Identity | None:
    return identity_of(header) if (header := newest_header(savedir)) else None


def load_newest(savedir: Path, *, repair: bool = False) -> Checkpoint | None:
    """The newest checkpoint that is whole; None if the run has never saved one.

    With `repair`, a damaged `checkpoint.tar` is set aside.
    """
    latest = savedir / CHECKPOINT
    damage, damaged = "", None
    for _ in range(2):  # a failing disk may also give wrong bytes once
        try:
            damaged = patiently(partial(_version_of, latest), "read", latest)
            return read_file(latest)
        except (FileNotFoundError, NotADirectoryError, MissingCheckpoint):
            damage = ""
        except DamagedCheckpoint as error:
            damage = f"{error} "

    for header in _earlier_headers(savedir):
        try:
            checkpoint = read_file(header["path"])
        except (MissingCheckpoint, DamagedCheckpoint) as error:
            log.warning("%s", error)
            continue
        log.warning("%sUsing %s instead.", damage or f"There is no {latest}. ", header["path"].name)
        if damage and repair:
            _set_damaged_aside(latest, damaged)
        return checkpoint

    if damage or named(savedir, rf"{EARLIER}|{CHECKPOINT}\.damaged.*"):
        raise UserError(
            f"{damage}No checkpoint in {savedir} is whole, and nothing was changed. "
            "Restore one, or choose another savedir to start afresh."
        )
    return None


def why_unwritten(savedir: Path, error: Exception) -> str:
    if isinstance(error, StorageError | UserError):
        return str(error)
    return (
        f"Cannot write a checkpoint in {savedir}: {cause_of(error)}. "
        "Free some space, or choose another savedir."
    )


def named(savedir: Path, pattern: str) -> list[Path]:
    found = patiently(partial(entries, savedir), "list", savedir)
    return [path for path in found if re.fullmatch(pattern, path.name)]


def _earlier_headers(savedir: Path) -> Iterator[Checkpoint]:
    """The furthest first."""
    headers = filter(None, map(read_header, sorted(named(savedir, EARLIER))))
    return iter(sorted(headers, key=position, reverse=True))


def _version_of(path: Path) -> object:
    """It changes when the file is replaced."""
    return path.fs.ukey(path.path) if is_url(path) else path.stat().st_ino  # type: ignore[attr-defined]


def _set_damaged_aside(path: Path, version: object) -> None:
    # Another peer may have done this already, and the leader may have written a good one since.
    with contextlib.suppress(FileNotFoundError):
        if _version_of(path) == version:
            rename(path, path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"))
