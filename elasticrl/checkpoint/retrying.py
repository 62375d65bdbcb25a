"""Tells the errors of storage that may pass from those that need a person, and waits them out."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from elasticrl.errors import RunError, StorageError, UserError, cause_of

log = logging.getLogger(__name__)
T = TypeVar("T")

#: Seconds of pauses in all. SLURM's usual `KillWait` leaves room for this and a write.
PATIENCE = 15.0
LONGEST_PAUSE = 0.5
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG)
_OF_THE_PATH = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
#: The clients behind fsspec raise their own classes when a connection fails.
_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "azure", "paramiko")


def patiently(action: Callable[[], T], what: str) -> T:
    """Raises StorageError once its patience is spent, and an OSError that will last at once."""
    waited, pause = 0.0, 0.02
    while True:
        try:
            return action()
        except RunError:
            raise
        except Exception as error:
            if "Credential" in type(error).__name__:
                raise UserError(f"Cannot {what}: {error}.") from error
            if not may_pass(error):
                raise
            if waited >= PATIENCE:
                raise StorageError(
                    f"Cannot {what}: {cause_of(error)}, for {waited:.0f} s."
                ) from error
            if not waited:
                log.warning("Cannot %s: %s. Trying again.", what, cause_of(error))
        time.sleep(pause := min(2 * pause, LONGEST_PAUSE))
        waited += pause


def may_pass(error: Exception) -> bool:
    if isinstance(error, OSError):
        return (
            not isinstance(error, (PermissionError, *_OF_THE_PATH)) and error.errno not in _LASTING
        )
    return type(error).__module__.partition(".")[0] in _CLIENTS
