"""Replaces a file unless the one there is ahead, whoever else writes and whenever they freeze."""

import contextlib
import os
import random
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from elasticrl.errors import StorageError, UserError
from elasticrl.files import Spool, entries, is_url, remove, rename
from elasticrl.run.retrying import patiently, s3_code

MOST_ATTEMPTS = 8


def write_fenced(
    path: Path,
    data: Spool | bytes,
    is_superseded: Callable[[], bool],
    abandoned: threading.Event | None = None,
) -> bool:
    """Atomically, unless the file there supersedes `data`. Returns whether it did.

    Missing folders are made, and errors that may pass are waited out. A write that is `abandoned`
    meanwhile stops without disturbing any other.
    """
    spool = data if isinstance(data, Spool) else Spool.of(lambda file: file.write(data))
    way = _by_condition if _is_s3(path) else _by_renaming
    attempt = partial(
        way, path, spool, is_superseded, abandoned or threading.Event(), uuid.uuid4().hex
    )
    for number in range(MOST_ATTEMPTS):
        if (is_written := patiently(attempt, "write", path)) is not None:
            return is_written
        # Two live writers may have spoiled each other's attempts: let one of them get ahead.
        time.sleep(random.SystemRandom().uniform(0, 0.05 * 2**number))
    raise StorageError(f"Cannot write {path}: other writers interrupted {MOST_ATTEMPTS} times.")


def require_conditional_writes(folder: Path) -> None:
    """Some stores that speak S3 pass over the conditions, and then nothing would fence a writer."""
    if not _is_s3(folder):
        return
    probe = folder / f".probe-{uuid.uuid4().hex}"
    _put(probe, b"?")
    try:
        obeys = not _put(probe, b"!", IfNoneMatch="*") and not _put(
            probe, b"!", IfMatch=f'"{0:032}"'
        )
    finally:
        remove(probe)
    if not obeys:
        raise UserError(
            f"The store of {folder} passes over If-Match and If-None-Match, so a stale peer could "
            "replace a newer checkpoint. Upgrade the store, or use a folder as savedir."
        )


def _by_renaming(
    path: Path, data: Spool, is_superseded: Callable[[], bool], abandoned: threading.Event, own: str
) -> bool | None:
    """None if another writer got in the way.

    Before looking, a writer deletes all other writers' temporary files. So one that looked and
    then froze cannot rename its stale file later: it finds the file gone, and has to look again.
    """
    temporary = path.with_name(f"{path.name}.tmp.{own}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.writelines(data.pieces())
            if not is_url(path):
                file.flush()
                os.fsync(file.fileno())
        if abandoned.is_set():
            return False
        for other in entries(path.parent):
            if other.name.startswith(f"{path.name}.tmp.") and other.name != temporary.name:
                remove(other)
        if is_superseded():
            return False
        rename(temporary, path)
        if not is_url(path):
            _sync_folder(path.parent)
        return True
    except FileNotFoundError:
        return False if is_superseded() else None
    finally:
        with contextlib.suppress(OSError):
            remove(temporary)


def _by_condition(
    path: Any, data: Spool, is_superseded: Callable[[], bool], abandoned: threading.Event, own: str
) -> bool | None:
    """The store refuses the write unless the object is still the one that was looked at."""
    bucket, key, _ = path.fs.split_path(path.path)
    try:
        there = path.fs.call_s3("head_object", Bucket=bucket, Key=key)
    except FileNotFoundError:
        there = {}
    if own in there.get("Metadata", {}).values():  # only the answer to an attempt was lost
        return True
    if abandoned.is_set() or is_superseded():
        return False
    condition = {"IfMatch": there["ETag"]} if there else {"IfNoneMatch": "*"}
    return _put(path, b"".join(data.pieces()), Metadata={"writer": own}, **condition) or None


def _put(path: Any, body: bytes, **options: Any) -> bool:
    """False for S3's answers to a lost race: 412, 409, or 404 if the object has been deleted."""
    bucket, key, _ = path.fs.split_path(path.path)
    try:
        path.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=body, **options)
    except OSError as error:
        if s3_code(error) in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
            return False
        raise
    return True


def _is_s3(path: Path) -> bool:
    return getattr(path, "protocol", "") in ("s3", "s3a")


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems refuse this
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
