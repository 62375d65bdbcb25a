"""NetHack's compiled helpers, and the sharing of the game's code between its instances."""

import functools
import os
from typing import Any

from nle.nethack.nethack import DLPATH

from elasticrl.errors import import_compiled


@functools.cache
def compiled() -> Any:
    """The compiled module; or None, with one warning."""
    return import_compiled("elasticrl._nethack", "NetHack will run several times more slowly")


class SharedCode:
    """Has one game run from the same memory pages as all the others.

    NetHack keeps its state in globals, so NLE loads a copy of the library for each game. Taking
    turns, a few dozen copies push one another out of the caches, and a step takes three times as
    long. Only the globals need to be apart.
    """

    def __init__(self, copy: str) -> None:
        """`copy` is the path of a copy that has just been made."""
        self._copy = copy
        self._version = _version(os.stat(DLPATH))

    def share(self) -> int:
        """Call after each reset, which loads the copy anew. Returns the segments now shared."""
        if compiled() is None:
            return 0
        try:
            with open(DLPATH, "rb") as original:
                if _version(os.fstat(original.fileno())) != self._version:
                    return 0  # NLE has been installed again, and this is other code
                return int(compiled().share_code(self._copy, original.fileno()))
        except OSError:
            return 0


def _version(file: os.stat_result) -> tuple[int, ...]:
    return file.st_ino, file.st_size, file.st_mtime_ns
