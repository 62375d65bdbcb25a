"""Keeps a last state that its folder cannot take, until the run next starts."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from elasticrl.errors import DamagedCheckpoint, MissingCheckpoint, StorageError, UserError
from elasticrl.files import Spool, entries, remove, replacing, state_folder
from elasticrl.run.folder import newest_header, read_header, why_unwritten
from elasticrl.run.format import read_file
from elasticrl.run.identity import Identity, identity_of
from elasticrl.run.saving import Copy, Latest

log = logging.getLogger(__name__)


class Rescued(NamedTuple):
    path: Path
    #: A digest of the folder that it was meant for, and the steps that were saved there.
    folder: str
    saved_steps: int
    run_id: str
    steps: int


def rescue(copy: Copy, savedir: Path, saved: Identity | None) -> Path | None:
    """Returns where there was room for it. `saved` is the last that the folder is known to have."""
    own = copy.identity
    name = f"{_digest(savedir)}-{saved.steps if saved else 0}-{own.run_id}-{own.steps}-{own.line}"
    for refuge in _refuges():
        with contextlib.suppress(OSError):
            refuge.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(refuge):
                _write(refuge / f"{name}.tar", copy.data)
                return refuge / f"{name}.tar"
    return None


def bring_home(savedir: Path) -> None:
    """Move into the folder whatever was rescued of its run, wherever that folder was then."""
    for rescued in sorted(_rescued(), key=lambda each: each.steps, reverse=True):
        header = newest_header(savedir)
        run = identity_of(header) if header else Identity()
        is_for_here = rescued.folder == _digest(savedir)
        if not (rescued.run_id == run.run_id if header else is_for_here):
            continue
        was_damaged = header is not None and header["path"] != Latest(savedir).path
        if run.steps < rescued.saved_steps and not was_damaged:
            log.warning(
                "%s was rolled back or emptied after a peer left %s steps in %s. To use those, "
                "copy that file over checkpoint.tar; or else delete it.",
                *(savedir, f"{rescued.steps:,}", rescued.path),
            )
        elif (theirs := read_header(rescued.path)) and (
            is_for_here or identity_of(theirs).includes(run)
        ):
            _move(rescued, savedir)
            # A copy of the folder leaves it for the original.
            if is_for_here or not os.path.exists(theirs["flags"]["savedir"]):
                remove(rescued.path)


def _move(rescued: Rescued, savedir: Path) -> None:
    try:
        if Latest(savedir).keep(Copy(read_file(rescued.path))):
            log.info(
                "Took up the %s steps that were left in %s", f"{rescued.steps:,}", rescued.path
            )
    except MissingCheckpoint:
        pass  # another peer has done it
    except (OSError, StorageError, DamagedCheckpoint) as error:
        kind = StorageError if isinstance(error, StorageError) else UserError
        raise kind(
            f"{why_unwritten(savedir, error)} The run's last state stays in {rescued.path}."
        ) from error


def _rescued() -> Iterator[Rescued]:
    for refuge in _refuges():
        with contextlib.suppress(OSError):
            for path in entries(refuge) if _is_private(refuge) else ():
                if match := re.fullmatch(r"(\w+)-(\d+)-(\w+)-(\d+)-\w*\.tar", path.name):
                    yield Rescued(path, match[1], int(match[2]), match[3], int(match[4]))


def _refuges() -> list[Path]:
    """Those that outlast a job come first. They are likely to lie on several disks."""
    own, places = f"elasticrl-rescued-{os.getuid()}", []
    with contextlib.suppress(RuntimeError):  # there is no home
        places.append(state_folder() / "rescued")
    for place in (os.getcwd, tempfile.gettempdir, lambda: "/var/tmp", lambda: "/dev/shm"):
        with contextlib.suppress(OSError):
            places.append(Path(place(), own))
    return list(dict.fromkeys(places))


def _is_private(refuge: Path) -> bool:
    """Some of them lie where anyone could have made the folder."""
    status = refuge.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _write(path: Path, data: Spool) -> None:
    try:
        with replacing(path) as file:
            file.writelines(data.pieces())
    except OSError:
        path.parent.rmdir()  # if it is empty
        raise


def _digest(savedir: Path) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(str(savedir)))
