"""Sends the package's log messages to the screen and to the peer's folder."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from elasticrl.reporting.files import LineFile


class ScreenHandler(logging.Handler):
    """Writes to whatever standard error is at the time, since a live display redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal or a full disk
            print(self.format(record), file=sys.stderr, flush=True)


class FileHandler(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file = LineFile(folder / "peer.log")

    def emit(self, record: logging.LogRecord) -> None:
        self._file.append(self.format(record))


@contextlib.contextmanager
def logging_to(handler: logging.Handler, line_format: str) -> Iterator[None]:
    logger = logging.getLogger("elasticrl")
    before = logger.level, logger.propagate
    handler.setFormatter(logging.Formatter(line_format))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
