"""Gives each live peer a folder of its own, and a dead peer's folder to the next that asks.

A lock on a file in the folder shows that its owner lives; the kernel drops it however the owner
ends. Taking a folder also renames it. So where locks fail to reach other machines, an owner that
was wrongly taken for dead finds its path gone, and still cannot write among another's files.
"""

import contextlib
import errno
import fcntl
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

LOCK = "lock"
NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
#: On a file system with no locks, a folder that has not changed for this long has no owner.
ABANDONED_AFTER_SECONDS = 600


class Claim:
    def __init__(self, folder: Path, *, is_new: bool = False) -> None:
        """Raises OSError if the folder has a live owner, or another peer took it first."""
        self.folder = folder.with_name(uuid.uuid4().hex[:12])
        with contextlib.ExitStack() as on_failure:
            self._lock = on_failure.enter_context((folder / LOCK).open("ab"))
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                idle = is_new or time.time() - folder.stat().st_mtime > ABANDONED_AFTER_SECONDS
                if not (error.errno in NO_LOCKS_HERE and idle):
                    raise
            folder.rename(self.folder)
            on_failure.pop_all()

    @classmethod
    def first_free(cls, folders: Iterable[Path]) -> "Claim | None":
        for folder in folders:
            with contextlib.suppress(OSError):
                return cls(folder)
        return None

    @classmethod
    def new(cls, root: Path) -> "Claim":
        """The folder is hidden until it is locked."""
        hidden = root / f".{uuid.uuid4().hex}"
        hidden.mkdir(parents=True)
        return cls(hidden, is_new=True)

    def release(self) -> None:
        self._lock.close()
