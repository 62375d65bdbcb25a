"""Sends the package's log messages to the screen and to the peer's folder."""

import contextlib
import logging
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from elasticrl.privacy import masked
from elasticrl.reporting.sinks.files import LineFile
from elasticrl.reporting.text import printable


class Masking(logging.Filter):
    """An environment's error may quote its password."""

    def __init__(self, private: Collection[str]) -> None:
        super().__init__()
        self._private = private

    def filter(self, record: logging.LogRecord) -> bool:
        if self._private:
            record.msg, record.args = masked(record.getMessage(), self._private), None
        return True


class ScreenHandler(logging.Handler):
    """Writes to whatever standard error is at the time, since a live display redirects it."""

    #: Takes the records instead, while the dashboard has the screen.
    diversion: Callable[[logging.LogRecord], None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.diversion:
            self.diversion(record)
            return
        lines = self.format(record).expandtabs().split("\n")
        with contextlib.suppress(OSError):  # a closed terminal or a full disk
            print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


class FileHandler(logging.Handler):
    """Holds its last lines back until it is given a folder."""

    def __init__(self) -> None:
        super().__init__()
        self._file: LineFile | None = None
        self._waiting: deque[str] = deque(maxlen=1000)

    def open(self, folder: Path) -> None:
        self._file = LineFile(folder / "peer.log")
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting.append(self.format(record))
        self.flush()

    def flush(self) -> None:
        with self.lock or contextlib.nullcontext():
            while self._file and self._waiting:
                self._file.append(self._waiting.popleft())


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


@contextlib.contextmanager
def screen_diverted_to(take: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    handlers = logging.getLogger("elasticrl").handlers
    screens = [handler for handler in handlers if isinstance(handler, ScreenHandler)]
    for screen in screens:
        screen.diversion = take
    try:
        yield
    finally:
        for screen in screens:
            screen.diversion = None
