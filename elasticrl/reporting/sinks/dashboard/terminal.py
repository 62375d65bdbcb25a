"""Access to a terminal that may be stuck, resized or gone."""

import io
import os
from collections.abc import Callable
from typing import TextIO

FALLBACK_SIZE = (80, 24)


def is_interactive(stream: TextIO | None) -> bool:
    """A terminal that can redraw, and on which this process is not a background job."""
    if stream is None or not stream.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    try:
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    except OSError:  # not the controlling terminal, so there is no job control
        return True


class Terminal(io.TextIOBase):
    """Writes to the descriptor, so that a write that never returns holds no lock of `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self._descriptor = stream.fileno()
        self._encoding = stream.encoding

    def size(self) -> tuple[int, int]:
        columns, lines = os.get_terminal_size(self._descriptor)
        return (columns, lines) if columns and lines else FALLBACK_SIZE

    def write(self, text: str) -> int:
        data = text.encode(self._encoding, errors="replace")
        while data:
            data = data[os.write(self._descriptor, data) :]
        return len(text)


class LineCatcher(io.TextIOBase):
    """Stands in for `stream`, so that a `print` neither blocks nor tears the picture."""

    def __init__(self, stream: TextIO, take: Callable[[str], None]) -> None:
        self._stream = stream
        self._take = take
        self._unfinished = ""

    def write(self, text: str) -> int:
        if self.closed:  # kept by someone, such as a logging handler, beyond the dashboard's end
            return self._stream.write(text)
        *lines, unfinished = (self._unfinished + text).split("\n")
        self._unfinished = unfinished.rpartition("\r")[2]
        for line in lines:
            self._take(line)
        return len(text)

    def flush(self) -> None:
        """Only whole lines are passed on."""

    def fileno(self) -> int:
        return self._stream.fileno()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def close(self) -> None:
        if self._unfinished:
            self.write("\n")
        super().close()
