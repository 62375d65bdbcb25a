"""Makes a peer's `savedir` fail or lag, below the product's own code, when a file says so."""

import errno
import json
import os
import random
import sys
import time
from pathlib import Path

#: Python's audit events for the calls that reach a file system, each with a path first.
_CALLS = ("open", "os.rename", "os.remove", "os.listdir", "os.mkdir")
ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)
SHARE_THAT_FAILS = 0.7


def announce(orders: Path, seconds: float, *, delay: float = 0.0, code: int = 0) -> None:
    draft = orders.with_suffix(".draft")
    draft.write_text(json.dumps([time.time() + seconds, delay, code]))
    draft.replace(orders)


def obey(orders: str, savedir: str) -> None:
    """In a peer, from now on."""
    draw, real_fsync = random.SystemRandom(), os.fsync

    def strike(path: object, is_sync: bool = False) -> None:
        if str(path).startswith(savedir) and os.path.exists(orders):
            until, delay, code = json.loads(Path(orders).read_text())
            if time.time() < until:
                time.sleep(delay if is_sync else 0)
                # A full disk can still be read, and a log's last block has room.
                fails = is_sync if code == errno.ENOSPC else draw.random() < SHARE_THAT_FAILS
                if code and fails:
                    raise OSError(code, os.strerror(code), str(path))

    def fsync(descriptor: int) -> None:
        strike(os.readlink(f"/proc/self/fd/{descriptor}"), is_sync=True)
        real_fsync(descriptor)

    sys.addaudithook(lambda event, arguments: strike(arguments[0]) if event in _CALLS else None)
    os.fsync = fsync
