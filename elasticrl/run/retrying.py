"""Tells the errors of storage that may pass from those that need a person, and waits them out."""

import errno
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from elasticrl.errors import RunError, StorageError, UserError, cause_of

log = logging.getLogger(__name__)
T = TypeVar("T")

#: Seconds. SLURM's usual `KillWait` leaves room for this and a write.
PATIENCE = 15.0
LONGEST_PAUSE = 0.5
_FIRST_PAUSE = 0.02
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG)
_OF_THE_PATH = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
#: The clients behind fsspec raise their own classes when a connection fails.
_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "azure", "paramiko")


def patiently(action: Callable[[], T], verb: str, path: Path) -> T:
    """Raises StorageError once its patience is spent, and an OSError that will last at once.

    Credentials that fail are a mistake only until the store of `path` has first answered.
    """
    store: Any = getattr(path, "fs", None)
    began, pause = time.monotonic(), _FIRST_PAUSE
    while True:
        try:
            result = action()
        except RunError:
            raise
        except Exception as error:
            if _is_of_credentials(error):
                if not getattr(store, "has_answered", False):
                    raise UserError(f"Cannot {verb} {path}: {cause_of(error)}.") from error
            elif not may_pass(error):
                raise
            if (waited := time.monotonic() - began) >= PATIENCE:
                raise StorageError(
                    f"Cannot {verb} {path}: {cause_of(error)}, for {waited:.0f} s."
                ) from error
            if pause == _FIRST_PAUSE:
                log.warning("Cannot %s %s: %s. Trying again.", verb, path, cause_of(error))
        else:
            if store is not None:
                store.has_answered = True
            return result
        time.sleep(pause := min(2 * pause, LONGEST_PAUSE))


def s3_code(error: Exception) -> str | None:
    """The store's own name for what went wrong."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_of_credentials(error: Exception) -> bool:
    """None can be had, or those at hand have expired."""
    is_stale = isinstance(error, RuntimeError) and "credentials" in str(error).lower()
    return "Credential" in type(error).__name__ or s3_code(error) in _EXPIRED or is_stale


def may_pass(error: Exception) -> bool:
    if isinstance(error, OSError):
        is_of_the_path = isinstance(error, (PermissionError, *_OF_THE_PATH))
        return not is_of_the_path and error.errno not in _LASTING
    return type(error).__module__.partition(".")[0] in _CLIENTS or _is_of_credentials(error)
