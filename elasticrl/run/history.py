"""The files beside `checkpoint.tar`. Those of another line are set aside, and never deleted."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from elasticrl.files import CHECKPOINT, Spool, remove, rename
from elasticrl.run.fencing import write_fenced
from elasticrl.run.folder import EARLIER, HISTORY, named, read_header
from elasticrl.run.format import Checkpoint, position
from elasticrl.run.identity import Identity, identity_of
from elasticrl.run.retrying import patiently

log = logging.getLogger(__name__)

_ABANDONED = ".abandoned-"


def history_files(savedir: Path) -> list[Path]:
    """Oldest first."""
    return sorted(named(savedir, HISTORY), key=lambda path: int(path.stem.partition("_v")[2]))


def prune_history(savedir: Path, keep: int) -> None:
    for old in (*history_files(savedir)[:-keep], *named(savedir, rf"{HISTORY}\.tmp\..*")):
        patiently(partial(remove, old), "delete", old)


def abandoned(path: Path, identity: Identity) -> Path:
    """Where a file of a line that did not go on is kept."""
    return path.with_name(f"{path.name}{_ABANDONED}{identity.line or identity.run_id}")


def displaced(path: Path, identity: Identity) -> Path:
    """Where a file of a run that gave way to another is kept."""
    return path.with_name(f"{path.name}.displaced-{identity.run_id}")


def write_unless_behind(path: Path, data: Spool | bytes, identity: Identity) -> bool:
    is_behind = partial(_has_reached, path, identity)
    return not is_behind() and write_fenced(path, data, is_behind)


def sort_out(savedir: Path, belongs: Callable[[str, Checkpoint], bool]) -> None:
    """Leave just the files that `belongs(name, header)`, with any that were set aside before."""
    strays = [
        header
        for header in filter(None, map(read_header, named(savedir, EARLIER)))
        if not belongs(header["path"].name, header)
    ]
    for header in strays:
        _move(header["path"], abandoned(header["path"], identity_of(header)))
    if strays:
        log.warning(
            "These are of an abandoned line or an earlier task, and now end in %s: %s.",
            *(f"{_ABANDONED}*", ", ".join(sorted(header["path"].name for header in strays))),
        )
    aside = filter(None, map(read_header, named(savedir, rf"({EARLIER})\{_ABANDONED}\w+")))
    for header in sorted(aside, key=position, reverse=True):
        home = savedir / header["path"].name.partition(_ABANDONED)[0]
        if belongs(home.name, header) and not home.exists():
            _move(header["path"], home)


def set_run_aside(savedir: Path, data: Spool, identity: Identity) -> Path:
    """All its checkpoints, with `data` as the last. Returns where that is."""
    for path in named(savedir, rf"{EARLIER}|{CHECKPOINT}"):
        header = read_header(path)
        if header and (saved := identity_of(header)).run_id == identity.run_id:
            if _has_reached(displaced(path, saved), saved):  # by another peer's doing
                patiently(partial(remove, path), "delete", path)
            else:
                _move(path, displaced(path, saved))
    write_unless_behind(last := displaced(savedir / CHECKPOINT, identity), data, identity)
    return last


def _has_reached(path: Path, identity: Identity) -> bool:
    return (header := read_header(path)) is not None and position(header) >= identity.position


def _move(path: Path, target: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another peer has done it
        patiently(partial(rename, path, target), "rename", path)
